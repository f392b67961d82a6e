"""A real Gitea on loopback, with two users, and their browsers.

Import the fixture with `from support_gitea import gitea  # noqa: F401`, and mark the test slow.
"""

import html
import os
import re
import socket
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager

import httpx2
import pytest

from support import ROOT, missing, program

USERS = ("ana", "bob")
PASSWORD = "a-password-for-tests-1"
SCOPES = ["write:issue", "write:repository", "read:user"]


class Gitea:
    """`url` is its address, `api_url` that of its API, and `spec_url` that of its description."""

    def __init__(self, folder, port):
        self.folder = folder
        self.url = f"http://127.0.0.1:{port}"
        self.api_url = f"{self.url}/api/v1"
        self.spec_url = f"{self.url}/swagger.v1.json"

    def api(self, user, method, path, body=None):
        """Call the API with a user's password, and return the answer's JSON."""
        with _browser(auth=(user, PASSWORD)) as client:
            return client.request(method, self.api_url + path, json=body).raise_for_status().json()

    def connection(self, redirect_uri):
        """Register an OAuth application, and return its table for `[connections.NAME]`."""
        body = {"name": "ciel", "redirect_uris": [redirect_uri], "confidential_client": True}
        application = self.api(USERS[0], "POST", "/user/applications/oauth2", body)
        return {
            "authorize_url": f"{self.url}/login/oauth/authorize",
            "token_url": f"{self.url}/login/oauth/access_token",
            "client_id": application["client_id"],
            "client_secret": application["client_secret"],
            "scopes": SCOPES,
        }

    def authorize(self, user, link, *, grant=True):
        """Sign in, open a link to the authorize page and answer it. Return the callback's URL."""
        with _browser(base_url=self.url) as browser:
            _submit(browser, "/user/login", user_name=user, password=PASSWORD)
            page = browser.get(link)
            if not page.is_redirect:  # Gitea asks only once for each application.
                form = _hidden_fields(page) | {"granted": str(grant).lower()}
                page = browser.post("/login/oauth/grant", data=form)
            assert page.is_redirect, page.text
            return page.headers["location"]

    def tokens_issued(self):
        """Count the refresh tokens that were ever issued: one for each sign-in and refresh."""
        with closing(sqlite3.connect(self.folder / "gitea.db", timeout=30)) as database:
            return database.execute("SELECT total(counter) FROM oauth2_grant").fetchone()[0]


@contextmanager
def running_gitea(folder, *, token_seconds=3600):
    template = ROOT.parent / "shared" / "gitea.ini"
    if not template.is_file():
        missing(f"Gitea's test config is not at {template}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    text = re.sub(r"\bPORT\b", str(port), template.read_text()).replace("FOLDER", str(folder))
    text = text.replace("[oauth2]", f"[oauth2]\nACCESS_TOKEN_EXPIRATION_TIME = {token_seconds}")
    # The default, RS256, takes seconds to make its key.
    text = text.replace("[oauth2]", "[oauth2]\nJWT_SIGNING_ALGORITHM = HS256")
    (folder / "app.ini").write_text(text)
    command = [program("gitea"), "web", "-c", folder / "app.ini"]
    environment = os.environ | {"HOME": str(folder)}
    server = Gitea(folder, port)
    with (
        open(folder / "output.log", "wb") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_until_up(server, process)
            for user in USERS:
                with _browser(base_url=server.url) as browser:
                    account = {"user_name": user, "email": f"{user}@example.com"}
                    _submit(browser, "/user/sign_up", password=PASSWORD, retype=PASSWORD, **account)
            yield server
        finally:
            process.kill()


@pytest.fixture(scope="module")
def gitea(tmp_path_factory):
    with running_gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server


def _browser(**options):
    return httpx2.Client(trust_env=False, verify=False, timeout=60, **options)  # It is plain HTTP.


def _hidden_fields(page):
    found = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text)
    return {name: html.unescape(value) for name, value in found}


def _submit(browser, path, **fields):
    answer = browser.post(path, data=_hidden_fields(browser.get(path)) | fields)
    assert answer.is_redirect, answer.text


def _wait_until_up(server, process):
    deadline = time.monotonic() + 120
    with _browser() as browser:
        while process.poll() is None and time.monotonic() < deadline:
            try:
                browser.get(f"{server.api_url}/version").raise_for_status()
                return
            except httpx2.HTTPError:
                time.sleep(0.05)
    pytest.fail(f"Gitea did not start:\n{(server.folder / 'output.log').read_text()}")
