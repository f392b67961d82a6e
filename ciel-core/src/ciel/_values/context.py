"""What the host tells a tool about a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

ProgressHandler = Callable[[float, float | None, str | None], object]


@attrs.frozen(kw_only=True)
class Context:
    """Who is calling. Annotate a parameter with it: the host fills it, and no model sees it.

    `idempotency_key` is the same in every attempt at one call, so pass it on to services that
    take one.
    """

    tenant_id: str | None = None
    session_id: str | None = None
    user: str | None = None
    tool_call_id: str = ""
    metadata: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    idempotency_key: str = ""
    _on_progress: ProgressHandler | None = attrs.field(default=None, repr=False, eq=False)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Tell whoever is watching how far the call has come. Safe from any thread."""
        if self._on_progress is not None:
            self._on_progress(done, total, message)


def copy_as(kind: type[Context], context: Context, **changes: Any) -> Context:
    """The same context as an instance of `kind`, which may be a user's subclass."""
    fields = {str(field.alias): getattr(context, field.name) for field in attrs.fields(Context)}
    return kind(**fields | changes)
