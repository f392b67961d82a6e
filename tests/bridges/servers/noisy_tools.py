"""Tools that write to standard output in every way there is."""

import asyncio
import atexit
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import ciel

print("noise at import", flush=True)
os.write(1, b"raw noise at import")
atexit.register(print, "noise at exit")


@ciel.tool
def shout(ctx: ciel.Context) -> str:
    """Make noise, and try to read the client's requests."""
    print("noise from print", end="")
    os.write(1, b"noise from a descriptor")
    subprocess.run(["sh", "-c", "printf 'noise from a child'; cat"], check=True)
    return f"{ctx.tenant_id} read {sys.stdin.read()!r}"


@ciel.tool
def repeat(text: str) -> str:
    """Give the text back."""
    return text


async def connect():
    yield
    Path("closed").touch()


@ciel.tool
async def wait(connection: Annotated[None, ciel.Resource(connect)], ctx: ciel.Context) -> None:
    """Wait to be cancelled."""
    ctx.progress(1, 2, "waiting")
    try:
        await asyncio.sleep(600)
    finally:
        Path("cancelled").touch()


@ciel.tool(approval=True)
def launch() -> str:
    """Needs approval."""
    return "launched"
