import json
import os
import re
import select
import subprocess
import sys
import textwrap
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from click.testing import CliRunner

TOOLS = '''
    import asyncio, pathlib
    import ciel, pydantic

    class WeatherSettings(ciel.Settings):
        api_key: pydantic.SecretStr = pydantic.SecretStr("k-0123456789")
        url: str = "https://example.com"

    weather = ciel.Toolset("weather", description="Forecasts.", settings=WeatherSettings)

    @weather.tool(read_only=True)
    def forecast(city: str, days: int = 1, *, ctx: ciel.Context) -> dict:
        """Tell the coming weather of a city.

        Args:
            city: Its name.
            days: How far ahead.
        """
        ctx.progress(1, 1, "asked the station")
        return {"city": city, "days": days, "tenant": ctx.tenant_id, "user": ctx.user}

    @weather.tool
    def broken(settings: WeatherSettings):
        """Always fails."""
        raise RuntimeError("bad key " + settings.api_key.get_secret_value())

    @ciel.tool
    def echo(text: str, tags: list[int] | None = None):
        """Repeat a text."""
        print("debugging")
        return text if tags is None else [text, tags]

    @ciel.tool(approval=True)
    def refund(order: str):
        """Pay an order back."""
        pathlib.Path("refunded-" + order).touch()
        return "refunded"

    @ciel.tool
    async def wait(ctx: ciel.Context):
        """Wait for a long time."""
        ctx.progress(0, None, "dozing")
        await asyncio.sleep(50)
'''


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, and what it imports from there is forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write():
    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text), encoding="utf-8")
        return name

    return write


@pytest.fixture
def tools(write):
    """The options that offer a file of tools."""
    return "--tools", write("tools.py", TOOLS)


@pytest.fixture
def model(write):
    """The options that choose a model with the given script, which is Python source."""

    def model(script):
        source = f"""
            import ciel
            from ciel.providers import *
            from ciel.testing import ScriptedProvider, tool_call

            def heard(request):
                return "heard " + "|".join(message.content for message in request.messages)

            @ciel.hookimpl
            def ciel_provider(scheme):
                return ScriptedProvider({script})
        """
        return "--tools", write("model.py", source), "--model", "scripted"

    return model


@pytest.fixture(scope="session")
def cli():
    """Run `ciel` in this process. It must exit with `code`, and never with a traceback."""
    main = entry_points(group="console_scripts")["ciel"].load()

    def cli(*words, code=0, charset="utf-8", **options):
        result = CliRunner(charset).invoke(main, words, catch_exceptions=False, **options)
        assert result.exit_code == code, result.output
        if "--json" in words and result.stdout:
            result.data = json.loads(result.stdout)
        return result

    return cli


class Terminal:
    """`ciel` in a process of its own, on a real terminal of 80 columns."""

    def __init__(self, words):
        termios = pytest.importorskip("termios")
        self._keyboard, device = os.openpty()
        termios.tcsetwinsize(device, (24, 80))
        start = (
            "import os, runpy, signal; os.login_tty(0); "
            "signal.signal(signal.SIGINT, signal.default_int_handler); "
            "runpy.run_module('ciel_cli', run_name='__main__')"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, *words],
            stdin=device,
            stdout=device,
            stderr=device,
            env={**os.environ, "COLUMNS": "80", "TERM": "xterm", "PYTHONUTF8": "1"},
        )
        os.close(device)
        self.raw, self._seen = b"", 0

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*[A-Za-z]|\r", "", self.raw.decode(errors="replace"))

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def expect(self, text):
        while text not in self.text[self._seen :]:
            assert self._read(), f"{text!r} is not in:\n{self.text}"
        self._seen = self.text.index(text, self._seen) + len(text)

    def finish(self):
        while self._read():
            pass
        assert "Traceback" not in self.text
        return self.process.wait(60)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def _read(self):
        assert select.select([self._keyboard], [], [], 40)[0], f"it hangs after:\n{self.text}"
        try:
            more = os.read(self._keyboard, 65536)
        except OSError:
            return False
        self.raw += more
        return bool(more)


@pytest.fixture
def terminal():
    opened = []

    def terminal(*words):
        opened.append(Terminal(words))
        return opened[-1]

    yield terminal
    for each in opened:
        each.close()
