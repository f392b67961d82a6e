"""An MCP server on loopback that wants bearer tokens, and serves the documents that a test sets."""

import http.server
import itertools
import json
import queue
import threading
from typing import NamedTuple


class Seen(NamedTuple):
    path: str
    method: str | None
    headers: dict
    body: object


class ProtectedServer(http.server.ThreadingHTTPServer):
    """It speaks streamable HTTP at /mcp, and the older transport at /sse.

    Attributes:
        users: The user of each valid token. If it is None, no token is needed.
        tools: Each user's tools. The key None is for everyone else.
        refusals: The status and challenge that a token gets for a call of a tool.
        documents: The JSON, or the status, headers and body, for a path or a JSON-RPC method.
    """

    def __init__(self, users=None, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.origin = f"http://{host}:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.users = users
        self.challenge = "Bearer"
        self.tools = {None: [{"name": "whoami"}]}
        self.refusals, self.documents, self.streams = {}, {}, {}
        self.seen, self.ran = [], []
        self.session_ids = map(str, itertools.count(1))

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        for stream in self.streams.values():
            stream.put(None)
        self.shutdown()
        self.server_close()

    def count(self, method):
        return sum(seen.method == method for seen in self.seen)

    def handle_error(self, *_):
        """A client may hang up at any time."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: ProtectedServer

    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        headers = {name.lower(): value for name, value in self.headers.items()}
        server.seen.append(Seen(path, body.get("method", self.command), headers, body))
        token = headers.get("authorization", "").removeprefix("Bearer ")
        if body.get("method") in server.documents:
            self.reply(*server.documents[body["method"]])
        elif path in server.documents or path not in ("/mcp", "/sse", "/messages"):
            found = server.documents.get(path, (404, {}, b""))
            self.reply(*found if isinstance(found, tuple) else (200, {}, found))
        elif server.users is not None and token not in server.users:
            self.reply(401, {"www-authenticate": server.challenge})
        elif body.get("method") == "tools/call" and token in server.refusals:
            status, challenge = server.refusals[token]
            self.reply(status, {"www-authenticate": challenge})
        elif path == "/sse":
            self.stream()
        elif "id" not in body:
            self.reply(202 if self.command == "POST" else 405, {})
        else:
            self.answer(body, (server.users or {}).get(token))

    do_GET = do_DELETE = do_POST

    def answer(self, request, user):
        server, message = self.server, {"jsonrpc": "2.0", "id": request["id"]}
        session = self.headers["mcp-session-id"] or self.path.partition("?")[2]
        if request["method"] == "initialize":
            session = session or next(server.session_ids)
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
            message["result"] = about | {"protocolVersion": "2025-11-25"}
        elif request["method"] == "tools/list":
            message["result"] = {"tools": server.tools.get(user, server.tools[None])}
        elif request["method"] == "tools/call":
            server.ran.append((user, request["params"].get("arguments")))
            said = {"user": user, "session": session, "sent": self.headers["authorization"]}
            message["result"] = {"content": [], "structuredContent": said}
        else:
            message["error"] = {"code": -32601, "message": "No such method"}
        if session in server.streams:
            self.reply(202, {})
            server.streams[session].put(f"data: {json.dumps(message)}\n\n")
        else:
            self.reply(200, {"mcp-session-id": session} if session else {}, message)

    def stream(self):
        session = next(self.server.session_ids)
        events = self.server.streams[session] = queue.Queue()
        events.put(f"event: endpoint\ndata: /messages?{session}\n\n")
        self.reply(200, {"content-type": "text/event-stream"})
        for event in iter(events.get, None):
            self.wfile.write(event.encode())

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"content-type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass
