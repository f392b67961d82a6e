"""A host with one connection, `git`, and tools that act as the signed-in user."""

import contextlib
from typing import Annotated

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Connections, Ledger
from support_oauth import KEY, Provider

BACK = "https://app.example/connect/git/callback"
ANN = {"tenant_id": "acme", "user": "ann"}
STALE = "UPDATE ciel_grants SET refresh_at = signed_in_at"
EXPIRED = f"{STALE}, expires_at = signed_in_at"


class Host:
    """`posts` has what the tool `post` really did, and `tokens` what the tools were given."""

    def __init__(self, ledger, provider, tables, *, resource=None, approval=False, plugins=()):
        self.ledger, self.provider, self.posts, self.tokens = ledger, provider, [], []
        self.needed_scope = None
        token = Annotated[str, ciel.Connection("git", resource=resource)]

        @ciel.tool(read_only=True)
        def whoami(token: token) -> str:
            """Say who the user is."""
            return self._user_of(token)

        @ciel.tool(approval=approval)
        def post(text: str, token: token) -> str:
            """Post a text."""
            self.posts.append((self._user_of(token), text))
            return f"Posted with {token}."

        @ciel.tool(idempotent=True)
        async def post_twice(ctx: ciel.Context) -> str:
            """Post two texts."""
            for text in "ab":
                await ctx.acall("post", {"text": text})
            return "Posted both."

        self.toolbox = ciel.Toolbox(
            tools=[whoami, post, post_twice],
            config={"connections": tables} if tables else None,
            plugins=[ledger, *plugins],
        )
        self.connections = Connections(ledger, self.toolbox.config)

    def _user_of(self, token):
        self.tokens.append(token)
        if not (user := self.provider.user_of(token)):
            raise ciel.TokenRejected(challenge='Bearer error="invalid_token"')
        if self.needed_scope and self.needed_scope not in self.provider.scopes_of(token):
            challenge = f'Bearer error="insufficient_scope", scope="{self.needed_scope}"'
            raise ciel.TokenRejected(challenge=challenge)
        return user

    def begin(self, **options):
        return self.connections.begin("git", **ANN | {"redirect_uri": BACK} | options)

    def finish(self, answer, **caller):
        return self.connections.finish("git", answer, **ANN | caller)

    def sign_in(self, **caller):
        answer = self.provider.consent(self.begin(**caller), (ANN | caller)["user"])
        return self.finish(answer, **caller)

    def whoami(self, **options):
        return self.toolbox.call("whoami", {}, **ANN | options)

    def start(self, tool="post", *, remember=False, **options):
        arguments = {"text": "Hi"} if tool == "post" else {}
        model = ScriptedProvider(tool_call(tool, **arguments), "Done.")
        agent = ciel.Agent(provider=model, toolbox=self.toolbox, remember=remember)
        return agent.run("Post it.", **ANN | options)

    def resume(self, run, *, remember=False):
        model = ScriptedProvider("Done.")
        agent = ciel.Agent(provider=model, toolbox=self.toolbox, remember=remember)
        return agent.resume(run.run_id, tenant_id="acme")

    def is_connected(self, **caller):
        return any(status.connected for status in self.connections.list(**ANN | caller))


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def open_host(url, provider):
    """Open a host with a ledger of its own, as another process would."""
    with contextlib.ExitStack() as stack:

        def open_host(tables=None, *, keys=(KEY,), **options):
            ledger = stack.enter_context(Ledger(url, token_keys=keys))
            tables = {"git": provider.table()} if tables is None else tables
            host = Host(ledger, provider, tables, **options)
            stack.enter_context(host.toolbox)
            return host

        yield open_host


@pytest.fixture
def host(open_host):
    return open_host()
