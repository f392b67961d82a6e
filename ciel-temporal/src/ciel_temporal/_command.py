"""`ciel worker`."""

from __future__ import annotations

import logging
import os
import pkgutil
import sys

import click

import ciel
import ciel_cli
from ciel_temporal._worker import Worker


@click.command()
@click.option(
    "--queue",
    "queues",
    metavar="NAME",
    multiple=True,
    help="Serve this task queue instead of the main one. Repeatable.",
)
@click.option(
    "--agent",
    "target",
    metavar="MODULE:NAME",
    help="Serve this ciel.Agent of yours, instead of one built from the config.",
)
@ciel_cli.pass_setup(tenant=False, model=True)
def worker(setup: ciel_cli.Setup, queues: tuple[str, ...], target: str | None) -> None:
    """Do the steps of runs on Temporal, until Ctrl-C or SIGTERM."""
    if target and setup != ciel_cli.Setup():
        raise click.UsageError(
            "An --agent brings its own config, tools and model. Leave out the options for those."
        )
    logging.getLogger("ciel.temporal").setLevel(logging.INFO)
    Worker(_import_agent(target) if target else setup.agent(), queues=queues).run()


def _import_agent(target: str) -> ciel.Agent:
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


@ciel.hookimpl
def ciel_commands() -> list[click.Command]:
    return [worker]
