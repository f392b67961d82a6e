"""A Ciel agent on the web: AG-UI, the AI SDK's protocol, a JSON API and a console."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ciel_server._app import App, app
    from ciel_server._serve import serve

__all__ = ["App", "app", "serve"]

# Every program that reads a config with `[server]` imports this package, so names load on use.
_LAZY = {"App": "_app", "app": "_app", "serve": "_serve"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'ciel_server' has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
