"""Addresses, and serving an ASGI app on one."""

import contextlib
import ipaddress
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ciel

_SHUTDOWN_SECONDS = 5


def is_loopback(host: str) -> bool:
    """Whether a host name or an IP address stands for this machine alone."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def read_origin(origin: str) -> str:
    """An origin from a config, as a browser sends it. A bad one raises `ValueError`."""
    origin = origin.strip().removesuffix("/")
    if not re.fullmatch(r"[A-Za-z][\w+.-]*://(\[[\w:]+\]|[\w.-]+)(:(\d+|\*))?", origin, re.ASCII):
        raise ValueError('an origin is a scheme and a host, such as "https://app.example.com".')
    # A browser leaves the default port out.
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def serve_asgi(app: Any, *, host: str, port: int, on_listening: Callable[[str], object]) -> None:
    """Serve an app with uvicorn until SIGTERM or Ctrl-C. `on_listening` gets its base URL."""
    import uvicorn  # The plugin `mcp` loads this module, and must stay quick to import.

    settings = uvicorn.Config(
        app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    server = uvicorn.Server(settings)
    with _listen(host, port) as listener, _handling_sigterm(server.handle_exit):
        address = f"[{host}]" if ":" in host else host
        on_listening(f"http://{address}:{listener.getsockname()[1]}")
        server.run([listener])


@contextlib.contextmanager
def _handling_sigterm(handler: Callable[..., None]) -> Iterator[None]:
    """Catch the SIGTERM that uvicorn raises again after it stops, so that resources can close."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        problem = f"Cannot listen on {host!r}, port {port}: {error}. Choose another address."
        raise ciel.ConfigError(problem) from None
    # Connections inherit this. Without it, each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
