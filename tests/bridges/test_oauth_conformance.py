"""The official conformance suite's scenarios for a client's authorization."""

import json
import re
import socketserver
import sys
import threading

import httpx2
import pytest

import ciel
from ciel_ledger import Connections, Ledger, SignInError
from support import node_modules, program, run
from support_bridges import SERVERS

pytestmark = pytest.mark.slow

SUITE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"
WORKING = """
    metadata-default metadata-var1 metadata-var2 metadata-var3 basic-cimd pre-registration
    scope-from-www-authenticate scope-from-scopes-supported scope-omitted-when-undefined
    scope-step-up token-endpoint-auth-basic token-endpoint-auth-post token-endpoint-auth-none
    2025-03-26-oauth-metadata-backcompat 2025-03-26-oauth-endpoint-fallback
    offline-access-scope offline-access-not-supported authorization-server-migration
    iss-supported iss-not-advertised client-credentials-jwt client-credentials-basic
"""
# In these the server misbehaves, and the client must give up for this reason.
REFUSED = {
    "scope-retry-limit": "scope",
    "resource-mismatch": "not this server",
    "metadata-issuer-mismatch": "another issuer",
    **dict.fromkeys(
        ["iss-supported-missing", "iss-wrong-issuer", "iss-unexpected", "iss-normalized"], "refused"
    ),
}
REDIRECT = "http://127.0.0.1/callback"  # The test reads the redirect, and never follows it.


def connection_table(scenario, context):
    table = {key: context[key] for key in ("client_id", "client_secret") if key in context}
    if "private_key_pem" in context:
        table["private_key"] = context["private_key_pem"]
        table["signing_algorithm"] = context["signing_algorithm"]
    if "client-credentials" in scenario:
        table["grant"] = "client_credentials"
    if scenario == "auth/basic-cimd":  # This is only an id, which nobody fetches.
        table["client_metadata_url"] = "https://conformance-test.local/client-metadata.json"
    return {"connections": {"suite": table}} if table else {}


def use_server(ledger, browser, scenario, url, context):
    """Call the server's tool as a user who agrees to every sign-in. Return what went wrong."""
    config = {"mcp": {"suite": {"url": url, "connection": "suite"}}}
    caller = {"tenant_id": scenario.removeprefix("auth/"), "user": "ann"}
    config |= connection_table(scenario, context)
    with ciel.Toolbox(config=config, plugins=[ledger]) as toolbox:
        connections = Connections(ledger, toolbox.config)
        for _ in range(6):  # This is more than the suite allows, so Ciel itself must stop.
            names = [spec.name for spec in toolbox.specs(**caller)]
            if not names:
                return toolbox.faults(**caller)["suite"]
            result = toolbox.call(names[0], {}, **caller)
            if result.error_kind != "sign_in_pending":
                return result.error or ("" if result.text == "test" else result.text)
            asked = {"redirect_uri": REDIRECT, "sign_in_id": result.metadata["sign_in_id"]}
            try:
                link = httpx2.URL(connections.begin("suite", **asked, **caller))
                assert link.host in ("localhost", "127.0.0.1")
                connections.finish("suite", browser.get(link).headers["location"], **caller)
            except SignInError as error:
                return f"{error.kind}: {error}"
    return "It never stopped asking."


def test_the_official_scenarios_for_authorization(tmp_path):
    expected, problems = [*WORKING.split(), *REFUSED], {}

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            scenario, url, context = json.loads(self.rfile.readline())
            if (name := scenario.removeprefix("auth/")) in expected:
                problems[name] = use_server(ledger, browser, scenario, url, context)
            self.wfile.write(problems.get(name, "It is not tried.").encode())

    script = node_modules(SUITE) / "@modelcontextprotocol/conformance/dist/index.js"
    command = [program("node"), "--import", SERVERS / "node_20.mjs", script, "client"]
    with (
        Ledger(f"sqlite:///{tmp_path}/ledger.db", token_keys=["k" * 32]) as ledger,
        httpx2.Client(trust_env=False, timeout=60) as browser,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay,
    ):
        relay.socket.listen(100)
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        client = f"{sys.executable} -S {SERVERS / 'conformance_relay.py'} {relay.server_address[1]}"
        options = ["--suite", "all", "--command", client, "--timeout", 300_000]
        output = run(*command, *options, cwd=tmp_path, check=False).stdout
        relay.shutdown()

    assert {name for name, problem in problems.items() if problem} == REFUSED.keys(), problems
    assert all(reason in problems[name] for name, reason in REFUSED.items()), problems
    passed = re.findall(r"✓ auth/(\S+): [1-9]\d* passed, 0 failed$", output, re.MULTILINE)
    assert set(expected) <= set(passed), output
