"""`ciel worker`."""

from __future__ import annotations

import logging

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
    Worker(ciel_cli.import_agent(target) if target else setup.agent(), queues=queues).run()


@ciel.hookimpl
def ciel_commands() -> list[click.Command]:
    return [worker]
