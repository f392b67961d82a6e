"""The error that says what to install when an extra is missing."""

import importlib.util

import ciel

_PACKAGES = {
    "mcp": "mcp",
    "pydantic-ai": "pydantic_ai",
    "openai-agents": "agents",
    "langchain": "langchain",
}


class MissingExtra(ciel.PluginError, ImportError):
    """A library that a bridge needs is not installed."""


def require_sibling(name: str, what: str) -> None:
    """No extra names a sibling, because pip would then look for it in a registry."""
    if importlib.util.find_spec(f"ciel_{name}") is None:
        raise MissingExtra(
            f"{what} needs ciel-{name}. In a checkout of Ciel, run: "
            f"pip install ./ciel-core ./ciel-{name} './ciel-bridges[mcp]'"
        )


def require(extra: str) -> None:
    if importlib.util.find_spec(_PACKAGES[extra]) is None:
        raise MissingExtra(
            f"This needs the extra {extra!r} of ciel-bridges. In a checkout of Ciel, run: "
            f"pip install ./ciel-core './ciel-bridges[{extra}]'"
        )
