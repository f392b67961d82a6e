"""A llama.cpp server in a child process, where its logs and its crashes stay.

It listens on a loopback port under a random key, without which only `/health` answers. Web pages
are refused by CORS, and no proxy is used. After a crash, the next request starts it again.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import urllib.request
import weakref
from pathlib import Path

from ciel import ConfigError
from ciel.providers import ProviderError

_SCRIPT = Path(__file__).with_name("_serve.py")
_DEFAULT_CONTEXT = 16_384
_MOST_DEFAULT_THREADS = 8  # beyond this, memory bandwidth is the limit


class Server:
    """Serves one GGUF file on loopback, under a random key. Building it waits for the model."""

    def __init__(self, path: Path) -> None:
        self.api_key = secrets.token_urlsafe(32)
        settings = {
            "path": str(path),
            "name": path.stem,
            "key": self.api_key,
            "context": _count("CIEL_LOCAL_CONTEXT", _DEFAULT_CONTEXT, most=2**20),
            "threads": _count("CIEL_LOCAL_THREADS", min(_cpus(), _MOST_DEFAULT_THREADS), most=512),
        }
        with tempfile.TemporaryFile() as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                # Threads that spin while they wait slow a busy machine to a crawl.
                env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
                start_new_session=True,  # Ctrl-C is for the host program to handle
            )
            self.stop = weakref.finalize(self, _end, process)
            assert process.stdin is not None
            assert process.stdout is not None
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(settings).encode() + b"\n")
            self.url = process.stdout.readline().decode().strip()
            if not self.url:
                self.stop()
                log.seek(0)
                raise ProviderError(
                    f"llama.cpp could not load {path}. If the file is damaged, delete it and fetch "
                    f"it again; if memory is short, lower CIEL_LOCAL_CONTEXT.\n{_gist(log.read())}"
                )
        self.template_has_tools = self._template_has_tools()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def _template_has_tools(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        headers = {"Authorization": f"Bearer {self.api_key}"}
        with direct.open(urllib.request.Request(f"{self.url}/props", headers=headers)) as reply:
            abilities = json.load(reply)["chat_template_caps"]
        return bool(abilities["supports_tools"] and abilities["supports_tool_calls"])


def _end(process: subprocess.Popen[bytes]) -> None:
    with process:  # closes the pipes and waits
        process.kill()


def _cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _count(variable: str, default: int, *, most: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
        raise ConfigError(f"{variable} is a whole number from 1 to {most}, not {text!r}.")
    return int(text)


def _gist(log: bytes) -> str:
    """The first errors, which name the cause. They can quote the file, so controls are dropped."""
    lines = log.decode(errors="replace").strip().splitlines()
    shown = lines if len(lines) <= 4 else [*lines[:3], lines[-1]]
    return "\n".join("  " + "".join(filter(str.isprintable, line[:300])) for line in shown)
