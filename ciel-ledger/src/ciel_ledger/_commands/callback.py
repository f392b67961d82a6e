"""Getting a provider's redirect into a terminal: from a listener on loopback, or pasted."""

from __future__ import annotations

import queue
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Self
from urllib.parse import parse_qs, urlsplit

import click

from ciel_ledger._connections.settings import is_loopback
from ciel_ledger._connections.store import LINK_MINUTES


class Callback:
    """Listens at the redirect URI if that is on this machine. The port 0 takes any free one."""

    def __init__(self, uri: str, *, listens: bool) -> None:
        self.uri = uri
        self._listens = listens
        self._server: _Server | None = None

    def __enter__(self) -> Self:
        parts = urlsplit(self.uri)
        host, port = parts.hostname or "", 80 if parts.port is None else parts.port
        if self._listens and parts.scheme == "http" and is_loopback(host):
            try:
                self._server = _Server(host, port)
            except OSError as error:
                raise click.ClickException(
                    f"Cannot listen on port {port}: {error.strerror}. Pass --paste, or another "
                    "--redirect-uri."
                ) from None
            if port == 0:
                netloc = f"{parts.netloc.rpartition(':')[0]}:{self._server.server_address[1]}"
                self.uri = parts._replace(netloc=netloc).geturl()
        return self

    def __exit__(self, *_: object) -> None:
        if self._server:
            self._server.server_close()

    def wait(self, link: str) -> str:
        """Return the URL that the browser was sent back to, after it opened the link."""
        if self._server is None:
            question = "Paste the address that the browser ends at, even if it shows an error"
            return str(click.prompt(question, err=True))
        self._server.state = _state_in(link)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        try:
            return self._server.answers.get(timeout=LINK_MINUTES * 60)
        except queue.Empty:
            raise click.ClickException(
                f"Nobody signed in within {LINK_MINUTES} minutes. If the browser is on another "
                "machine, pass --paste."
            ) from None
        finally:
            self._server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True  # A browser opens spare connections, and sends nothing on them.

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.state: list[str] = []
        self.answers = queue.Queue[str]()
        super().__init__((host, port), _Handler)

    def handle_error(self, *_: object) -> None:
        """A browser that hangs up is no reason for a traceback."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        """Any page can make a browser call this port, so only the right state ends the wait."""
        is_answer = _state_in(self.path) == self.server.state
        try:
            self.send_response(200 if is_answer else 404)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(b"You can go back to the terminal." if is_answer else b"Not found.")
        finally:
            if is_answer:
                self.server.answers.put(self.path)

    def log_message(self, format: str, *args: object) -> None:
        """The request line holds the code."""


def _state_in(url: str) -> list[str]:
    return parse_qs(url.partition("?")[2]).get("state", [])
