"""A result that comes later."""

from typing import Any

import attrs

from ciel._values.markers import public


@public("ciel")
@attrs.frozen
class Deferred:
    """Return it from a tool whose result a job or a person supplies later, with `ledger.complete`.

    The run waits, and holds nothing meanwhile. The tool is not run again. `data` is for whoever
    supplies the result, such as a job's id or a question, and the model does not read it.
    """

    data: Any = None
