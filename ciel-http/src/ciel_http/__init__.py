"""The toolset `http`: fetch public pages and call public APIs."""

from ciel_http._client import guarded_transport
from ciel_http._settings import HttpSettings
from ciel_http._tools import http_get, http_request, toolset

__all__ = ["HttpSettings", "guarded_transport", "http_get", "http_request", "toolset"]

HttpSettings.__module__ = __name__  # Reprs and pickles name the public module.
