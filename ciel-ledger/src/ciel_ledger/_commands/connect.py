"""`ciel connect`."""

from __future__ import annotations

import shlex
import sys
import webbrowser

import click

import ciel
import ciel_cli
from ciel.runtime import did_you_mean
from ciel_cli import Setup
from ciel_ledger._commands import shared
from ciel_ledger._commands.callback import Callback
from ciel_ledger._connections.api import Connections
from ciel_ledger._connections.encryption import new_key
from ciel_ledger._values import ConnectionStatus

DEFAULT_REDIRECT_URI = "http://127.0.0.1:8765/callback"


def _print_new_key(context: click.Context, _: click.Parameter, is_given: bool) -> None:
    """It runs before the config is read, since that may name the key that is being made."""
    if is_given and not context.resilient_parsing:
        click.echo(new_key())
        context.exit()


@click.command()
@click.argument("name", required=False)
@click.option("--user", help="Who signs in, as in the calls that act for them.")
@click.option("--resource", metavar="URL", help="The MCP server, if no call has asked yet.")
@click.option(
    "--redirect-uri",
    metavar="URL",
    default=DEFAULT_REDIRECT_URI,
    show_default=True,
    help="As it is registered with the provider.",
)
@click.option("--paste", is_flag=True, help="Do not listen; ask for the redirected URL instead.")
@click.option("--disconnect", is_flag=True, help="Delete and revoke the user's tokens.")
@click.option("--rotate-key", is_flag=True, help="Encrypt all tokens under the newest key.")
@click.option(
    "--new-key",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_new_key,
    help="Print a new key for CIEL_TOKEN_KEYS.",
)
@shared.ledger_option
@click.option("--json", "as_json", is_flag=True, help="Print the list as a JSON array.")
@ciel_cli.pass_setup(tools=False)
def connect(
    setup: Setup,
    name: str | None,
    user: str | None,
    resource: str | None,
    redirect_uri: str,
    paste: bool,
    disconnect: bool,
    rotate_key: bool,
    url: str | None,
    as_json: bool,
) -> None:
    """Sign a user in to a service. Without NAME, list the user's connections."""
    if rotate_key and (name or user or disconnect or setup.tenant_id):
        raise click.UsageError("--rotate-key is for all tenants, users and connections at once.")
    if not rotate_key and not user:
        raise click.UsageError("Say whose connections are meant, with --user NAME.")
    if not name and (disconnect or paste or resource):
        raise click.UsageError("Name the connection, as in: ciel connect gitea --user NAME")
    connections = Connections(shared.open_ledger(setup, url), setup.config)
    if not user:
        ciel_cli.print_text(f"Encrypted anew: {connections.rotate_key()}")
        return
    tenant_id = shared.chosen_tenant(setup)
    # It is no error, since a tenant source may know tenants that the config does not declare.
    declared = setup.config.tenants
    if tenant_id and tenant_id not in declared and (hint := did_you_mean(tenant_id, declared)):
        ciel_cli.print_text(f"The config declares no tenant {tenant_id!r}.{hint}", err=True)
    if not name:
        _list(connections.list(tenant_id=tenant_id, user=user), as_json)
    elif not disconnect:
        connection = ciel.Connection(name, resource=resource)
        _sign_in(connections, connection, tenant_id, user, redirect_uri, paste)
    elif connections.disconnect(name, tenant_id=tenant_id, user=user):
        ciel_cli.print_text(f"Disconnected {user} from {name}.")
    else:
        raise click.ClickException(f"The user {user!r} is not connected to {name!r}.")


def _sign_in(
    connections: Connections,
    connection: ciel.Connection,
    tenant_id: str | None,
    user: str,
    redirect_uri: str,
    paste: bool,
) -> None:
    with shared.refusing_bad_values(), Callback(redirect_uri, listens=not paste) as callback:
        link = connections.begin(
            connection, tenant_id=tenant_id, user=user, redirect_uri=callback.uri
        )
        ciel_cli.print_text("Open this address, and sign in:", err=True)
        click.echo(link, err=True)
        if not paste and sys.stdin.isatty() and sys.stderr.isatty():
            webbrowser.open(link)
        answer = callback.wait(link)
    done = connections.finish(connection.name, answer, tenant_id=tenant_id, user=user)
    ciel_cli.print_text(f"Connected {user} to {connection.name}.")
    config_path = click.get_current_context().params["config_path"]
    options = ["--config", str(config_path)] if config_path else []
    options += ["--tenant", tenant_id] if tenant_id else []
    for run_id in dict.fromkeys(entry.run_id for entry in done.completed if entry.run_id):
        command = shlex.join(["ciel", "resume", run_id, *options])
        ciel_cli.print_text(f"A run has waited for this. To go on: {command}", err=True)


def _list(found: list[ConnectionStatus], as_json: bool) -> None:
    if as_json:
        ciel_cli.print_json([status.to_dict() for status in found])
    elif found:
        ciel_cli.print_table(("NAME", "SIGNED IN", "SCOPES"), map(_row, found))
    else:
        ciel_cli.print_text("There are no connections. Add a [connections.NAME] table.", err=True)


def _row(status: ConnectionStatus) -> tuple[object, ...]:
    since = shared.local_time(status.signed_in_at) if status.signed_in_at else "no"
    return status.name, since, shared.printable(" ".join(status.scopes))
