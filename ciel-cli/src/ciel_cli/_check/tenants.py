"""Checking the config as each tenant would meet it. No tool runs and no model is asked."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ciel
from ciel.runtime import Config, Plugins, Tool, did_you_mean, run_sync
from ciel.testing import ScriptedProvider
from ciel_cli._check.finding import Finding
from ciel_cli._faults import fault_line, read_faults
from ciel_cli._setup import Setup

_ANYONE_ELSE = "any-other-tenant"
_NO_MODEL = "none"
_FILE_WRITERS = ("file_write", "file_edit")
_FIX_FOR_FAULT = "Check its server and its settings. `ciel --verbose check` also shows the log."
_FIX_IF_ISOLATED = "Check its settings. It reaches only what [isolation.{}] grants."
_KEY_VARIABLES = {
    "openai": ["OPENAI_API_KEY"],
    "anthropic": ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"],
    "gemini": ["GEMINI_API_KEY", "GOOGLE_API_KEY"],
}


class ConfigCheck:
    """Checks each tenant, and collects what the later checks need.

    Attributes:
        tools: Every tenant's tools, whatever their roles.
        sandboxes: The values of the tenants' `sandbox` settings.
        is_readable: A toolbox could be built from the config.
        faulty: The names of the toolsets that have a fault for any tenant.
    """

    def __init__(self, setup: Setup) -> None:
        self.tools: dict[Tool, None] = {}
        self.sandboxes: set[str] = set()
        self.faulty: set[str] = set()
        self.is_readable = False
        self._setup = setup
        self._models = _ModelRecorder()

    def findings(self) -> Iterator[Finding]:
        try:
            toolbox = self._setup.toolbox(plugins=[self._models])
        except ciel.CielError as error:
            yield from findings_of("config", error)
            return
        self.is_readable = True
        yield from _misspelt_connections(toolbox.config)
        chosen = self._setup.tenant_id
        everyone: tuple[str | None, ...] = toolbox.config.tenants or (None,)
        for written in everyone if chosen is None else [chosen]:
            subject = "config" if written is None else f"tenant {written}"
            tenant_id = _ANYONE_ELSE if written == "*" else written
            try:
                yield from self._check(toolbox, tenant_id, subject)
            except ciel.TenantRequired:
                message = "The file declares no tenant, so no tenant's settings were checked."
                yield Finding("warning", subject, message, "Name one with --tenant ID.")
            except ciel.CielError as error:
                yield from findings_of(subject, error)

    def _check(
        self, toolbox: ciel.Toolbox, tenant_id: str | None, subject: str
    ) -> Iterator[Finding]:
        faults = read_faults(toolbox, tenant_id)
        self.faulty.update(faults)
        isolated = toolbox.config.isolated
        for name, reason in faults.items():
            fix = _FIX_IF_ISOLATED.format(name) if name in isolated else _FIX_FOR_FAULT
            yield Finding("error", subject, fault_line(name, reason), fix)
        tools = {tool.name: tool for tool in toolbox.all_tools(tenant_id=tenant_id)}
        self.tools.update(dict.fromkeys(tools.values()))
        owners = {t.toolset.name for t in tools.values() if t.toolset and t.toolset.settings}
        settings: dict[str, Any] = {}
        for name in sorted(owners):
            try:
                settings[name] = toolbox.settings(name, tenant_id=tenant_id)
            except ciel.ConfigError as error:
                yield from findings_of(subject, error)
        shell = settings.get("shell")
        if isinstance(shell, ciel.WorkspaceSettings) and hasattr(shell, "sandbox"):
            self.sandboxes.add(shell.sandbox)
            yield from _check_shell(subject, tools, settings)
        if settings.keys() == owners:
            model = self._models.of(toolbox, tenant_id)
            if variable := self._models.missing_key():
                message = f"The model {model} has no key."
                yield Finding("warning", subject, message, f"Set {variable}, or model.api_key.")
            count = f"{len(tools)} tool{'' if len(tools) == 1 else 's'}"
            if not faults:
                yield Finding("ok", subject, f"{count}, model: {model}.")


def findings_of(subject: str, error: ciel.CielError) -> Iterator[Finding]:
    """Turn an error into findings. Each of its lines states a problem and then the fix."""
    is_plugin = isinstance(error, ciel.PluginError)
    for line in [str(error)] if is_plugin else str(error).splitlines():
        problem, _, fix = line.rpartition(". ")
        if is_plugin:
            yield Finding("error", subject, line, "Repair, reinstall or uninstall that package.")
        elif problem:
            yield Finding("error", subject, f"{problem}.", fix)
        else:
            yield Finding("error", subject, line, "Correct it there.")


def _misspelt_connections(config: Config) -> Iterator[Finding]:
    """A connection needs no table if a vault or discovery serves it, so only near names warn."""
    declared = config.section("connections") if "connections" in config.plugins else {}
    for kind in ("mcp", "openapi") if declared else ():
        try:
            tables = config.section(kind)
        except ciel.ConfigError:  # The check of a tenant that needs the variable reports it.
            continue
        for name, table in tables.items():
            wanted = table.get("connection") if isinstance(table, Mapping) else None
            if wanted and wanted not in declared and (hint := did_you_mean(wanted, declared)):
                message = (
                    f"There is no table [connections.{wanted}], so a sign-in may be impossible."
                )
                yield Finding("warning", f"toolset {name}", message, hint.strip())


def _check_shell(
    subject: str, tools: Mapping[str, Tool], settings: Mapping[str, Any]
) -> Iterator[Finding]:
    shell, file = settings["shell"], settings.get("file")
    unconfined = shell.sandbox == "none"
    if unconfined:
        message = "Commands run without a sandbox, so they reach all that this process does."
        yield Finding("warning", subject, message, 'Set sandbox = "auto" in [settings.shell].')
    shells = [tool for tool in tools.values() if tool.toolset and tool.toolset.name == "shell"]
    if not isinstance(file, ciel.WorkspaceSettings) or all(t.approval is True for t in shells):
        return
    guard = _guard_on_writing(tools, file)
    if guard and (unconfined or _overlap(shell.root, file.root)):
        yield Finding(
            "warning",
            subject,
            f"Writing files {guard}, but `shell` can write {file.root} freely.",
            'Put "shell" under deny or approval too, or sandbox it in a root of its own.',
        )


def _guard_on_writing(tools: Mapping[str, Tool], file: ciel.WorkspaceSettings) -> str | None:
    toolsets = [tool.toolset.name for tool in tools.values() if tool.toolset]
    # `builtins` offers file_read without the writers, which denies nothing.
    never_offered = "builtins" in toolsets and toolsets.count("file") == 1
    writers = [tool for tool in tools.values() if _writes_files(tool)]
    if not file.writable or not (never_offered or len(writers) == len(_FILE_WRITERS)):
        return "is denied"
    if any(tool.approval for tool in writers):
        return "needs approval"
    return None


def _writes_files(tool: Tool) -> bool:
    """Tell whether it is `file_write` or `file_edit`, perhaps with a prefix."""
    return bool(tool.toolset and tool.toolset.name == "file") and tool.name.endswith(_FILE_WRITERS)


def _overlap(one: Path, other: Path) -> bool:
    one, other = one.resolve(), other.resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)


class _ModelRecorder:
    """A plugin that learns which model an agent would pick, and answers in its place."""

    def __init__(self) -> None:
        self._asked: dict[str, Any] = {}

    @ciel.hookimpl
    def ciel_provider(
        self, scheme: str, model: str | None, api_key: str | None, base_url: str | None
    ) -> ScriptedProvider:
        def reply(_: object) -> str:
            self._asked = asked
            return "Checked."

        asked = {"scheme": scheme, "model": model, "api_key": api_key, "base_url": base_url}
        return ScriptedProvider(reply)

    def of(self, toolbox: ciel.Toolbox, tenant_id: str | None) -> str:
        """The name of a tenant's model. Raises if a variable or its provider is missing."""
        steps = ciel.Agent(toolbox=toolbox, model=None if toolbox.config.model else _NO_MODEL).steps
        run_sync(steps.ask(run_sync(steps.start("Check.", tenant_id=tenant_id))))
        scheme, model = self._asked["scheme"], self._asked["model"]
        if scheme != _NO_MODEL and len(toolbox.plugins.ask("ciel_provider", **self._asked)) == 1:
            Plugins([scheme], group="ciel.providers").ask("ciel_provider", **self._asked)
        return f"{scheme}:{model}" if model else str(scheme)

    def missing_key(self) -> str | None:
        """The variable from which that model would take its key, if it is not set."""
        variables = _KEY_VARIABLES.get(self._asked["scheme"])
        if not variables or self._asked["api_key"] is not None or self._asked["base_url"]:
            return None
        return None if any(map(os.environ.get, variables)) else variables[0]
