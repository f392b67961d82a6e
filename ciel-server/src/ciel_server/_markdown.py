"""A model's Markdown as HTML that runs nothing and loads nothing.

Raw HTML stays text. An image becomes a link, because a browser would fetch its address at once,
and an address can carry data out. A link shows the host that it leads to.
"""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup

# Parsing holds the event loop, so a longer text is shown as it was written.
LONGEST_MARKDOWN = 50_000

_LINK = Markup('<a href="{}" target="_blank" rel="noopener noreferrer nofollow">')
_HOST = Markup(' <span class="host">({})</span>')


def render(text: str) -> str:
    """Return the text as HTML."""
    if len(text) > LONGEST_MARKDOWN:
        return str(Markup('<p class="plain">{}</p>').format(text))
    return str(_parser.render(text))


def destination(url: str) -> str | None:
    """Return the host or mailbox that a link leads to, or None if it may not be a link."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    if parts.scheme == "mailto":
        return parts.path or None
    # Browsers read a backslash as a slash, and would go to another host than the one shown.
    if parts.scheme in ("http", "https") and "\\" not in parts.netloc:
        return parts.hostname
    return None


class _Renderer(RendererHTML):
    """Each method renders the token of its name. `env` is one dictionary for a whole text."""

    def link_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        url = str(tokens[index].attrs["href"])
        if not url:  # The parser does not validate an empty address.
            return "<a>"
        is_spelled_out = tokens[index].markup == "autolink"
        env["after_link"] = "" if is_spelled_out else str(_HOST.format(destination(url)))
        return str(_LINK.format(url))

    def link_close(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return f"</a>{env.pop('after_link', '')}"

    def image(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        url = str(tokens[index].attrs["src"])
        label = Markup("Image: {}").format(tokens[index].content or "no description")
        if "after_link" in env or not url:  # A link cannot hold another.
            return str(label)
        return str(_LINK.format(url) + label + Markup("</a>") + _HOST.format(destination(url)))

    def heading_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        # A reply's headings are not part of the page's outline.
        return f'<p class="heading {tokens[index].tag}"><strong>'

    def heading_close(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return "</strong></p>\n"

    def fence(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return str(Markup("<pre><code>{}</code></pre>\n").format(tokens[index].content))

    def table_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return '<div class="scrolls" tabindex="0"><table>\n'

    def table_close(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return "</table></div>\n"

    def td_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        # The parser aligns a cell with a style attribute, which the page's policy forbids.
        side = str(tokens[index].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[index].tag} class="{side}">'

    th_open = td_open


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(url) and destination(url) is not None

    def normalizeLinkText(self, link: str) -> str:
        # The default decodes the address, which can make it look like another.
        return self.normalizeLink(link)


_parser = _Parser("commonmark", {"html": False, "breaks": True}, renderer_cls=_Renderer)
_parser.enable(["table", "strikethrough"])
