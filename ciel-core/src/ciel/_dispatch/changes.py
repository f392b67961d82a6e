"""Telling what middleware has changed in a call's arguments, also in place."""

from __future__ import annotations

import copy
from typing import Any

from ciel._tools.call import Call


class Snapshot:
    """A call's arguments as middleware got them."""

    def __init__(self, call: Call) -> None:
        self._sent = call._sent
        # An object that equals only itself cannot be compared with a copy.
        self._before = {
            name: value if (copied := copy.deepcopy(value)) != value else copied
            for name, value in call.arguments.items()
        }

    def to_validate(self, changed: Call) -> dict[str, Any] | None:
        """None if nothing changed. Untouched values are as sent, so no validator runs twice."""
        before, sent, now = self._before, self._sent, changed.arguments
        if now == before:
            return None
        if not sent.keys() <= before.keys():  # Some came under an alias.
            return dict(now)
        untouched = {name for name, value in before.items() if now.get(name, ...) == value}
        return {
            name: sent[name] if name in untouched else value
            for name, value in now.items()
            if name not in untouched or name in sent
        }
