"""One thing that `ciel check` has to say."""

from __future__ import annotations

from typing import Literal

import attrs

Level = Literal["ok", "warning", "error"]


@attrs.frozen
class Finding:
    """`mend` says what to do about it. A finding that is `ok` has none."""

    level: Level
    subject: str
    message: str
    mend: str | None = None
