"""HTML to Markdown, in a process of its own.

A page is a stranger's input, and a small one can make a converter take gigabytes or minutes.
A process, unlike a thread, can be given a memory limit and stopped at the deadline. This file is
also that process's script, so it imports nothing of Ciel.
"""

import re
import sys
from contextlib import suppress
from html import unescape
from subprocess import DEVNULL, PIPE

_MEMORY_BYTES = 1 << 30
_MAX_CHARACTERS = 20_000_000


async def to_markdown(html: str, url: str) -> str | None:
    """The page as Markdown with absolute links, or None if it cannot be converted in full."""
    import asyncio  # not at the top, which the child runs too

    try:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", __file__, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        )
    except (OSError, NotImplementedError):
        return None
    try:
        markdown, _ = await process.communicate(f"{url}\n{html}".encode(errors="replace"))
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()  # reaps it, and drains the pipe
        raise
    return markdown.decode() if process.returncode == 0 else None


def _convert() -> None:
    from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

    with suppress(ImportError, ValueError):  # only Linux enforces this limit
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    url, _, html = sys.stdin.buffer.read().decode().partition("\n")
    options = ConversionOptions(
        base_url=url,
        compact_tables=True,
        extract_metadata=False,
        inline_data_media="alt_text_only",
        hidden_content="reachable",
        # Some sites wrap the whole page in a form, and a model finds its way by the menus.
        preprocessing=PreprocessingOptions(remove_forms=False, remove_navigation=False),
    )
    result = convert(html, options)
    markdown = (result.content or "").strip()
    title = re.search(r"<title[^<>]*>([^<]+)</title", html[:100_000], re.IGNORECASE)
    if title and not markdown.startswith("# "):
        markdown = f"# {' '.join(unescape(title[1]).split())}\n\n{markdown}".strip()
    if len(markdown) > _MAX_CHARACTERS or any("depth" in w.message for w in result.warnings):
        sys.exit(1)
    sys.stdout.buffer.write(markdown.encode())


if __name__ == "__main__":
    _convert()
