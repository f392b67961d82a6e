"""`ciel serve`."""

import click

import ciel
import ciel_cli
import ciel_server


@click.command()
@ciel_cli.pass_setup(model=True)
@click.option("--instructions", metavar="TEXT", help="The system message.")
@click.option(
    "--agent",
    "target",
    metavar="MODULE:NAME",
    help="Serve this ciel.Agent of yours, instead of one built from the config.",
)
@click.option("--user", metavar="ID", help="Without tokens: the user of the sign-in link.")
@click.option(
    "--role",
    "roles",
    metavar="NAME",
    multiple=True,
    help="Without tokens: a role of that user. Repeatable. By default, it may decide everything.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port; 0 picks a free one.",
)
def serve(
    setup: ciel_cli.Setup,
    instructions: str | None,
    target: str | None,
    user: str | None,
    roles: tuple[str, ...],
    host: str,
    port: int,
) -> None:
    """Serve an agent to chat front ends, with a console and an inbox for approvals.

    Without a ledger in the config, it keeps everything in ciel.db.
    """
    if not target:
        # Named twice, a plugin is still loaded once.
        agent = setup.agent(toolbox=setup.toolbox(plugins=["ledger"]), instructions=instructions)
    elif instructions or setup != ciel_cli.Setup(tenant_id=setup.tenant_id):
        raise click.UsageError(
            "An --agent brings its own config, tools and model. Leave out the options for those."
        )
    else:
        agent = ciel_cli.import_agent(target)
    ciel_server.serve(
        agent, host=host, port=port, tenant_id=setup.tenant_id, user=user, roles=roles or None
    )


@ciel.hookimpl
def ciel_commands() -> list[click.Command]:
    return [serve]
