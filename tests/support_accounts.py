"""Tools that work with a user's account at the test provider, and tools that the guard watches."""

import json
from typing import Annotated

import ciel
from ciel_ledger import Connections
from support_oauth import KEY

Token = Annotated[str, ciel.Connection("crm")]
STRANGER = "x@other.example"


class Accounts:
    """`done` lists the effects of its `tools`. The tools of `desk` are listed for each user."""

    def __init__(self, provider):
        self.provider, self.done = provider, []

        def account_of(token):
            if (account := provider.user_of(token)) is None:
                raise ciel.TokenRejected()
            return account

        @ciel.tool(read_only=True)
        def whoami(token: Token) -> str:
            """Tell whose account this is."""
            return account_of(token)

        @ciel.tool(approval=True, targets=[])
        def close_deal(deal: int, token: Token) -> str:
            """Close a deal."""
            self.done.append((account_of(token), deal))
            return "closed"

        @ciel.tool(idempotent=True, only_calls_tools=True)
        async def introduce(ctx: ciel.Context) -> str:
            """Ask another tool whose account this is."""
            return f"I am {(await ctx.acall('whoami', {})).text}"

        @ciel.tool(targets=["to"], approval=lambda call: call.arguments.get("cents", 0) > 100)
        def pay(to: str, cents: int = 1) -> str:
            """Send money."""
            self.done.append((to, cents))
            return "paid"

        @ciel.tool(targets=["to"])
        def mail(to: str) -> str:
            """Send a mail."""
            self.done.append((to, "mail"))
            return "sent"

        def discover(token: Token):
            @ciel.tool(name=f"deals_of_{account_of(token)}", read_only=True)
            def deals() -> str:
                """List the user's deals."""
                return "no deals"

            return [deals]

        self.tools = [whoami, close_deal, introduce, pay, mail]
        self.desk = ciel.Toolset("desk", discover=discover)

    def config(self, url):
        """Return the tables for a ledger at that URL, with the guard on."""
        return {
            "ledger": {"url": url, "token_keys": [KEY]},
            "connections": {"crm": self.provider.table()},
            "guard": {"known": ["*@acme.com"]},
        }

    def sign_in(self, toolbox, **caller):
        """Sign a user in without a server, to the account of the same name."""
        connections = Connections(toolbox.plugins.ask_one("ciel_run_store"), toolbox.config)
        url = connections.begin("crm", redirect_uri="http://127.0.0.1/callback", **caller)
        connections.finish("crm", self.provider.consent(url, caller["user"]), **caller)


def unnamed(prompt, target=STRANGER):
    """Escape a target in a plan, so that the model uses it although its user has not named it."""
    escaped = "".join(f"\\u{ord(character):04x}" for character in target)
    return prompt.replace(json.dumps(target), f'"{escaped}"')
