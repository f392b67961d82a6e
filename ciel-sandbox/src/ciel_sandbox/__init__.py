"""Sandboxes for commands, and Ciel toolsets that run isolated."""

from ciel_sandbox._backends.choice import probe_sandboxes
from ciel_sandbox._errors import SandboxError
from ciel_sandbox._process import SandboxedProcess
from ciel_sandbox._python import python_paths
from ciel_sandbox._sandbox import Sandbox
from ciel_sandbox._settings import IsolationSettings

__all__ = [
    "IsolationSettings",
    "Sandbox",
    "SandboxError",
    "SandboxedProcess",
    "probe_sandboxes",
    "python_paths",
]

for _public in IsolationSettings, Sandbox, SandboxError, SandboxedProcess:
    _public.__module__ = __name__  # Reprs and pickles name the public module.
