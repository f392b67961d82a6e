import contextlib

import attrs
import pytest
import sqlalchemy as sa

import ciel
import support_postgres
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger
from ledger import servers
from ledger.signing_in import host, open_host, provider  # noqa: F401  They are fixtures.

POSTGRES = pytest.param("postgresql", marks=pytest.mark.slow)
TABLES = (
    *("runs", "approvals", "calls", "audit", "steps", "contents"),
    *("sessions", "messages", "turns", "requests", "totals", "rates"),
    *("grants", "authorizations", "registrations", "vault_sign_ins"),
)


@pytest.fixture(params=["sqlite", POSTGRES])
def new_url(request, tmp_path):
    """A database that no ledger has opened yet."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/ciel.db"
    else:
        with support_postgres.database() as url:
            yield url


@pytest.fixture(params=["sqlite", POSTGRES])
def own_url(request, tmp_path):
    """A database on which a test may cause `servers.outage`."""
    return f"sqlite:///{tmp_path}/ciel.db" if request.param == "sqlite" else servers.own_database()


@pytest.fixture(scope="session", params=["sqlite", POSTGRES])
def migrated_url(request, tmp_path_factory):
    def migrated(url):
        with Ledger(url) as ledger:
            ledger.pending()
        return url

    if request.param == "sqlite":
        yield migrated(f"sqlite:///{tmp_path_factory.mktemp('ledger')}/ciel.db")
    else:
        with support_postgres.database() as url:
            yield migrated(url)


@pytest.fixture
def sql(migrated_url):
    """Run a statement behind the ledger's back."""
    engine = sa.create_engine(migrated_url, poolclass=sa.NullPool)

    def execute(*statements):
        with engine.begin() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    return execute


@pytest.fixture
def url(migrated_url, sql):
    """An empty ledger's."""
    sql(*[f"DELETE FROM ciel_{table}" for table in TABLES])
    return migrated_url


@pytest.fixture
def ledger(url):
    with Ledger(url) as ledger:
        yield ledger


@pytest.fixture
def journal(ledger):
    return ledger.ciel_call_journal()


@pytest.fixture
def expire(sql):
    """Let the time of every approval run out."""
    return lambda: sql("UPDATE ciel_approvals SET expires_at = requested_at")


@attrs.define
class Desk:
    """Tools over a ledger, and the refunds that they really made."""

    ledger: Ledger
    refunds: list = attrs.Factory(list)

    def toolbox(self, *tools, approval=True, plugins=(), **options):
        @ciel.tool(approval=approval)
        def refund(order: str, cents: int = 100) -> dict:
            """Refund an order."""
            self.refunds.append((order, cents))
            return {"refunded": cents}

        return ciel.Toolbox(tools=[refund, *tools], plugins=[self.ledger, *plugins], **options)

    def call(self, order="A1", *, key=None, tenant_id="acme", user="u1", **options):
        with self.toolbox(**options) as toolbox:
            return toolbox.call(
                "refund", {"order": order}, tenant_id=tenant_id, user=user, idempotency_key=key
            )

    def start(self, tenant_id="acme", session_id="s1", **options):
        """A run that asks for one refund."""
        model = ScriptedProvider(tool_call("refund", order="A1"), "Done.")
        agent = ciel.Agent(provider=model, toolbox=self.toolbox(**options))
        return agent.run("Refund A1.", tenant_id=tenant_id, user="u1", session_id=session_id)

    def resume(self, run, tenant_id="acme", **options):
        agent = ciel.Agent(provider=ScriptedProvider("Done."), toolbox=self.toolbox(**options))
        return agent.resume(run.run_id, tenant_id=tenant_id)

    def approve(self, tenant_id="acme"):
        """Approve the one call that waits."""
        (waiting,) = self.ledger.pending(tenant_id=tenant_id)
        return self.ledger.approve(waiting.id, tenant_id=tenant_id, by="manager")

    def outcomes(self, tenant_id="acme"):
        return [record.outcome for record in self.ledger.audit(tenant_id=tenant_id)]


@pytest.fixture
def desk(ledger):
    return Desk(ledger)


@pytest.fixture
def open_desk():
    """Open a desk with a ledger of its own, as another process would."""
    with contextlib.ExitStack() as stack:
        yield lambda url, **options: Desk(stack.enter_context(Ledger(url, **options)))


@pytest.fixture
def on_engines():
    """Listen to an event of every SQLAlchemy engine, until the test ends."""
    with contextlib.ExitStack() as stack:

        def listen(name, listener):
            sa.event.listen(sa.Engine, name, listener)
            stack.callback(sa.event.remove, sa.Engine, name, listener)

        yield listen
