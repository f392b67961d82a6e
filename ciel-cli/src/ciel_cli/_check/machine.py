"""Checking which sandbox works on this machine."""

from __future__ import annotations

from collections.abc import Iterator

from ciel_cli._check.finding import Finding, Level


def check_sandboxes(wanted: set[str]) -> Iterator[Finding]:
    """Test each sandbox. A failure is an error only if a tenant's setting in `wanted` needs it."""
    try:
        from ciel_sandbox import probe_sandboxes
    except ImportError:
        yield Finding("ok", "machine", "ciel-sandbox is not installed, so no sandbox is needed.")
        return
    faults = probe_sandboxes()
    working = [name for name, fault in faults.items() if fault is None]
    if working:
        yield Finding("ok", "machine", f"Sandboxes that work: {', '.join(working)}.")
    else:
        level: Level = "error" if "auto" in wanted else "warning"
        fix = "\n".join(f"{name}: {fault}" for name, fault in faults.items())
        message = "No sandbox works, so `shell` and isolated toolsets run nothing."
        yield Finding(level, "machine", message, fix or "Use Linux, WSL 2 or macOS.")
    for name in sorted(wanted - {"auto", "none", *working}):
        fix = faults.get(name) or 'Set sandbox = "auto" in [settings.shell].'
        yield Finding("error", "machine", f"The config asks for {name}, which fails here.", fix)
