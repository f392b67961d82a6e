"""An OAuth provider on loopback, which is strict about PKCE, codes and rotating tokens."""

import base64
import hashlib
import json
import secrets
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

KEY = "a-key-for-tests-that-is-long-enough"
CLIENT_ID, CLIENT_SECRET = "ciel-tests", "client/secret+of the tests"


class Provider:
    """Use it in `with`. It serves /authorize, /token, /revoke, /register and /me.

    It is also the protected resource `url + "/mcp"`, with the metadata for discovery.

    Attributes:
        user: Who is signed in, when a browser comes to /authorize.
        expires_in: What token answers say, or None to leave it out.
        rotates: Each refresh token works once, and a second use revokes its grant.
        answer: `answer(form, fields)` may return `(status, content type, text)` to send instead.
        before_token: `before_token(form)` runs first, and may block or return such an answer.
        requests: `(path, parameters)` of all that it was sent. `auth` has a Basic header's pair.
    """

    def __init__(self, *, user="ann", expires_in=3600, rotates=True):
        self.user, self.expires_in, self.rotates = user, expires_in, rotates
        self.answer = self.before_token = None
        self.requests, self.issued = [], []
        self.clients = {CLIENT_ID: CLIENT_SECRET}
        self._codes, self._access, self._refresh = {}, {}, {}
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def table(self, **more):
        """Return a `[connections.NAME]` table."""
        return {
            "authorize_url": f"{self.url}/authorize",
            "token_url": f"{self.url}/token",
            "revocation_url": f"{self.url}/revoke",
            "client_id": CLIENT_ID,
            "client_secret": CLIENT_SECRET,
            "scopes": ["read"],
        } | more

    def consent(self, url, user=None):
        """Play the browser at the provider. Return the URL that it is redirected to."""
        assert url.startswith(f"{self.url}/authorize?"), url
        query = dict(parse_qsl(urlsplit(url).query))
        self.requests.append(("/authorize", query))
        assert query["client_id"] in self.clients
        assert (query["response_type"], query["code_challenge_method"]) == ("code", "S256")
        code = secrets.token_urlsafe(16)
        self._codes[code] = query | {"user": user or self.user}
        answer = urlencode({"code": code, "state": query["state"], "iss": self.url})
        return query["redirect_uri"] + ("&" if "?" in query["redirect_uri"] else "?") + answer

    def user_of(self, token):
        """Return whose access token it is, or None if it is not valid."""
        grant = self._access.get(token)
        return grant["user"] if grant and not grant.get("revoked") else None

    def scopes_of(self, token):
        return self._access[token].get("scope", "").split()

    def expire_all(self):
        """Refuse the access tokens, but not the refresh tokens."""
        self._access.clear()

    def revoke_all(self):
        for grant in [*self._access.values(), *(grant for grant, _ in self._refresh.values())]:
            grant["revoked"] = True

    def sent(self, grant_type):
        """Return the token requests of that type."""
        return [form for _, form in self.requests if form.get("grant_type") == grant_type]

    def _token(self, form):
        if self.before_token and (instead := self.before_token(form)):
            return instead
        with self._lock:
            status, fields = self._grant(form)
        return (self.answer and self.answer(form, fields)) or as_json(fields, status)

    def _grant(self, form):
        client, secret = form.get("auth") or (form.get("client_id"), form.get("client_secret"))
        if "client_assertion" in form:  # The test checks its signature.
            client = CLIENT_ID
        elif client not in self.clients or self.clients[client] != secret:
            return 401, {"error": "invalid_client"}
        if form["grant_type"] == "client_credentials":
            return 200, self._issue({"user": client, "scope": form.get("scope", "")}, False)
        if form["grant_type"] == "authorization_code":
            grant = self._codes.pop(form["code"], None)
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            proof = (base64.urlsafe_b64encode(digest).decode().rstrip("="), form["redirect_uri"])
            if grant and proof == (grant["code_challenge"], grant["redirect_uri"]):
                return 200, self._issue(grant, True)
        elif found := self._refresh.get(form["refresh_token"]):
            grant, is_used = found
            grant["revoked"] = grant.get("revoked") or is_used
            if not grant["revoked"]:
                self._refresh[form["refresh_token"]] = (grant, self.rotates)
                return 200, self._issue(grant, self.rotates)
        return 400, {"error": "invalid_grant"}

    def _issue(self, grant, with_refresh):
        fields = {"access_token": f"access-{secrets.token_hex(12)}", "token_type": "Bearer"}
        self._access[fields["access_token"]] = grant
        self.issued.append(fields["access_token"])
        if with_refresh:
            fields["refresh_token"] = f"refresh-{secrets.token_hex(12)}"
            self._refresh[fields["refresh_token"]] = (grant, False)
            self.issued.append(fields["refresh_token"])
        return fields if self.expires_in is None else fields | {"expires_in": self.expires_in}

    def _respond(self, path, form, headers):
        if path == "/token":
            return self._token(form)
        if path == "/revoke":
            grant = self._access.get(form["token"]) or self._refresh.get(form["token"], [{}])[0]
            grant["revoked"] = True
            return as_json({})
        if path == "/register":
            self.clients[client := f"client-{len(self.clients)}"] = None
            return as_json(form | {"client_id": client, "token_endpoint_auth_method": "none"}, 201)
        if path.startswith("/.well-known/oauth-protected-resource"):
            about = {"resource": f"{self.url}/mcp", "authorization_servers": [self.url]}
            return as_json(about | {"scopes_supported": ["read"]})
        if path == "/.well-known/oauth-authorization-server":
            return as_json(self._metadata())
        if path in ("/me", "/mcp"):
            user = self.user_of(headers.get("Authorization", "").removeprefix("Bearer "))
            return as_json({"user": user}, 200 if user else 401)
        return as_json({}, 404)

    def _metadata(self):
        paths = {"authorization": "authorize", "revocation": "revoke", "registration": "register"}
        endpoints = {f"{name}_endpoint": f"{self.url}/{path}" for name, path in paths.items()}
        return endpoints | {
            "issuer": self.url,
            "token_endpoint": f"{self.url}/token",
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["client_secret_post", "none"],
            "authorization_response_iss_parameter_supported": True,
        }


def as_json(fields, status=200):
    return status, "application/json", json.dumps(fields)


def status_of(url, token=None):
    """Return the status of a GET request to a server of the tests."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.server.provider
        if self.path.startswith("/authorize?"):
            self._send(302, "text/plain", "", Location=provider.consent(provider.url + self.path))
        else:
            self._serve({})

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        is_json = "json" in self.headers.get("Content-Type", "")
        self._serve(json.loads(body or "{}") if is_json else dict(parse_qsl(body)))

    def _serve(self, form):
        scheme, _, pair = self.headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            form["auth"] = tuple(map(unquote, base64.b64decode(pair).decode().split(":", 1)))
        provider, path = self.server.provider, urlsplit(self.path).path
        provider.requests.append((path, form))
        self._send(*provider._respond(path, form, self.headers))

    def _send(self, status, content_type, text, **headers):
        headers |= {"Content-Type": content_type, "Content-Length": len(text.encode())}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        try:
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())
        except OSError:  # The client has left.
            pass

    def log_message(self, *_):
        pass
