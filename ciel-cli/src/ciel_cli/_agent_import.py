"""Importing the agent that `--agent` names."""

from __future__ import annotations

import os
import pkgutil
import sys

import click

import ciel


def import_agent(target: str) -> ciel.Agent:
    """The agent that `MODULE:NAME` names. It is closed when the running command ends."""
    sys.path.insert(0, os.getcwd())
    try:
        agent = pkgutil.resolve_name(target.replace(".py:", ":"))
    except ciel.CielError:
        raise
    except Exception as error:
        problem = f"{target!r} cannot be imported ({type(error).__name__}: {error})"
    else:
        if isinstance(agent, ciel.Agent):
            click.get_current_context().call_on_close(agent.close)
            return agent
        problem = f"{target!r} is a {type(agent).__name__}, not a ciel.Agent"
    raise ciel.ConfigError(f"{problem}. For `agent` in app.py, write --agent app:agent.")
