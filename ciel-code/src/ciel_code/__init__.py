"""Code mode for Ciel: the model writes a script that calls tools.

A tool is an async function with keyword arguments, under a Python name: `get-user` becomes
`get_user`, and `from` becomes `from_`. It returns JSON values with secrets masked, and images do
not reach the script. A failed or refused call raises `ToolError`, which the script may catch. A
call that ends as `outcome_unknown` stops the script, and so does one that must wait, without
running any `except` or `finally`.

The description of `run_code` holds up to 8,000 characters of typed stubs, and `await
find_tools("keywords")` returns more. Monty has modules such as `json`, `re`, `datetime` and `csv`,
but no `yield`, `del` or custom exceptions.

In a script, the clock stands still at the first start's time, in UTC. Each start counts as one call
against `calls_per_minute`, and each replayed call adds a row to the audit trail. Outside Linux,
`cpu_seconds` is measured by the wall clock.
"""

from ciel_code._tool import toolset

__all__ = ["toolset"]
