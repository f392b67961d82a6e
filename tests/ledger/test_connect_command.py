"""`ciel connect`, and sign-ins and concerns in `ciel approvals`."""

import json
import socket
import threading
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest

from ledger.test_commands import MODEL, ciel
from support_oauth import KEY, status_of

TOOLS = '''
from typing import Annotated

import ciel

@ciel.tool(targets=["to"])
def send(to: str, token: Annotated[str, ciel.Connection("git")]) -> str:
    """Send a mail."""
    return "sent"
'''
CONNECT = "connect git --user ann --redirect-uri http://127.0.0.1:0/back"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, provider):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CIEL_TOKEN_KEYS", KEY)
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in provider.table().items())
    Path("ciel.toml").write_text(f"[guard]\n[ledger]\n[connections.git]\n{keys}")
    Path("mail.py").write_text(TOOLS)


@pytest.fixture
def on_link(monkeypatch, provider):
    """Have a function called with the link that the command prints."""
    echo = click.echo

    def on_link(function):
        def watch(message=None, *arguments, **options):
            echo(message, *arguments, **options)
            if str(message).startswith(provider.url):
                function(message)

        monkeypatch.setattr(click, "echo", watch)

    return on_link


def test_signing_in_on_loopback_listing_and_disconnecting(provider, on_link):
    send = ["call --tools mail.py --user ann send", json.dumps({"to": "x\x1b@x.example"})]
    ciel(*send, exits=3)
    assert 'waits for a sign-in to "git"' in ciel("approvals list --kind sign_in").stdout
    strays = []

    def browse(link):
        back = provider.consent(link)
        strays.append(status_of(urlsplit(back)._replace(query="state=x&code=y").geturl()))
        status_of(back)

    on_link(lambda link: threading.Thread(target=browse, args=[link]).start())
    done = ciel(CONNECT)
    assert (done.stdout, strays) == ("Connected ann to git.\n", [404])
    assert not any(token in done.output for token in provider.issued)
    assert json.loads(ciel("connect --user ann --json").stdout)[0]["connected"]

    ciel(*send, exits=3)
    listing = ciel("approvals list").stdout
    assert ("(concern: " in listing, "\x1b" in listing) == (True, False)
    assert "Concern: " in ciel(f"approvals deny {listing.splitlines()[1].split()[0]}").stderr

    assert "Disconnected" in ciel("connect git --user ann --disconnect").stdout
    assert ciel("connect --user ann").stdout.split()[-3:] == ["git", "no", "read"]
    assert "not connected" in ciel("connect git --user ann --disconnect", exits=1).stderr


@pytest.fixture
def paste(provider, on_link, monkeypatch):
    """Sign a user in by pasting the address that the browser ends at."""
    answers = []
    on_link(lambda link: answers.append(provider.consent(link)))
    monkeypatch.setattr(click, "prompt", lambda *_, **__: f" {answers[-1]} ")
    return lambda options: ciel(f"connect git --paste {options}")


def test_the_advice_names_the_runs_user_and_config(paste):
    Path("model.py").write_text(MODEL)
    Path("ciel.toml").rename("other.toml")
    options = "--config other.toml --tools mail.py --tools model.py --model scripted:any"
    prompt = json.dumps(["send", {"to": "x@x.example"}])
    waiting = ciel(f"run {options} --user ann --json", prompt, exits=3)
    run_id = json.loads(waiting.stdout)["run_id"]
    again = ciel(f"resume {run_id} {options}", exits=3)
    assert "ciel connect git --config other.toml --user ann\n" in again.stderr
    done = paste("--config other.toml --user ann")
    assert f"ciel resume {run_id} --config other.toml\n" in done.stderr


def test_erasing_revokes_tokens_and_needs_no_key(provider, paste, monkeypatch):
    paste("--user ann"), paste("--user bob")
    assert ciel("ledger erase --user ann --yes").stdout == "Records deleted: 1\n"
    assert [provider.user_of(token) for token in provider.issued[::2]] == [None, "ann"]
    monkeypatch.delenv("CIEL_TOKEN_KEYS")
    done = ciel("ledger erase --user bob --yes")
    assert (done.stdout, "without being revoked" in done.stderr) == ("Records deleted: 1\n", True)


def test_rotating_the_key(paste, monkeypatch):
    paste("--user ann")
    new = ciel("connect --new-key").stdout.strip()
    monkeypatch.setenv("CIEL_TOKEN_KEYS", f"{new},{KEY}")
    assert ciel("connect --rotate-key").stdout == "Encrypted anew: 1\n"
    monkeypatch.setenv("CIEL_TOKEN_KEYS", new)
    assert json.loads(ciel("connect --user ann --json").stdout)[0]["connected"]


def test_mistakes_are_explained():
    assert "--user" in ciel("connect git", exits=2).stderr
    assert "Did you mean 'git'" in ciel("connect gitt --user ann --paste", exits=1).stderr
    assert "https" in ciel("connect git --user ann --redirect-uri back", exits=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = CONNECT.replace(":0/", f":{taken.getsockname()[1]}/")
        assert "--paste" in ciel(line, exits=1).stderr
    with open("ciel.toml", "a") as config:
        config.write("[tenants.acme]")
    assert "Did you mean 'acme'" in ciel("connect --tenant acmee --user ann").stderr
