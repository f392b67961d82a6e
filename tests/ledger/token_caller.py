"""Forks into COUNT processes: `token_caller.py CONFIG COUNT`.

When each of them has read one character, they all make a call at once and print its token.
"""

import json
import multiprocessing
import os
import sys
from typing import Annotated

import ciel
import ciel_ledger._connections.refresh  # noqa: F401  The processes then need not each import it.

count = int(sys.argv[2])
together = multiprocessing.get_context("fork").Barrier(count)
for _ in range(count - 1):
    if not os.fork():
        break


@ciel.tool(read_only=True)
def show(token: Annotated[str, ciel.Connection("git")]) -> None:
    """Print the token."""
    os.write(1, f"{token}\n".encode())


with ciel.Toolbox(tools=[show], config=json.loads(sys.argv[1])) as toolbox:
    os.write(1, b"ready\n")
    while os.read(0, 1):
        together.wait(60)
        if error := toolbox.call("show", {}, tenant_id="acme", user="ann").error:
            os.write(1, f"{error}\n".encode())
