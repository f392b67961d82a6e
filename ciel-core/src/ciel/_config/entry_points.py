"""Finding installed extensions. Nothing is imported until it is asked for."""

from typing import TYPE_CHECKING, Any

import attrs

from ciel._values.errors import ConfigError, PluginError
from ciel._values.markers import public
from ciel._values.names import did_you_mean

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint

TOOLSETS = "ciel.toolsets"
PROVIDERS = "ciel.providers"
PLUGINS = "ciel.plugins"
EXPORTS = "ciel.exports"

# Our own distributions are in no registry, so each is installed from its folder.
_SIBLINGS = {
    (TOOLSETS, "builtins"): "./ciel-file ./ciel-http ./ciel-sandbox ./ciel-shell ./ciel-builtins",
    (TOOLSETS, "shell"): "./ciel-sandbox ./ciel-shell",
    **{(TOOLSETS, name): f"./ciel-{name}" for name in ("file", "http", "code")},
    **{(PROVIDERS, n): f"'./ciel-models[{n}]'" for n in ("openai", "anthropic", "gemini", "local")},
    **{(PROVIDERS, name): "'./ciel-models[openai]'" for name in ("ollama", "openai-compatible")},
    (EXPORTS, "OpenAICompatibleProvider"): "'./ciel-models[openai]'",
    (EXPORTS, "OpenAIProvider"): "'./ciel-models[openai]'",
    (EXPORTS, "AnthropicProvider"): "'./ciel-models[anthropic]'",
    (EXPORTS, "GeminiProvider"): "'./ciel-models[gemini]'",
    (PLUGINS, "connections"): "./ciel-http './ciel-ledger[connections]'",
    (PLUGINS, "isolation"): "./ciel-sandbox",
    (PLUGINS, "openapi"): "./ciel-http ./ciel-openapi",
    (PLUGINS, "semantic"): "'./ciel-models[semantic]'",
    (PLUGINS, "ledger"): "./ciel-ledger",
    (PLUGINS, "mcp"): "./ciel-http './ciel-bridges[mcp]'",
    (PLUGINS, "server"): "./ciel-ledger ./ciel-bridges ./ciel-server",
    (PLUGINS, "temporal"): "./ciel-ledger ./ciel-temporal",
}


@public("ciel.runtime")
@attrs.frozen
class Installed:
    """An entry point, as its distribution's metadata describes it."""

    name: str
    distribution: str
    version: str
    summary: str


def installed(group: str = TOOLSETS) -> list[Installed]:
    """What is installed in a group of entry points, from metadata alone."""
    found = []
    for entry in _entry_points(group):
        about: Any = (entry.dist and entry.dist.metadata) or {}
        details = (about.get(field) or "" for field in ("Name", "Version", "Summary"))
        found.append(Installed(entry.name, *details))
    return sorted(found, key=attrs.astuple)


def names(group: str) -> set[str]:
    return {entry.name for entry in _entry_points(group)}


def absence(group: str, name: str, known: set[str]) -> str:
    """Say that a name is not installed, with what to install or the nearest known name."""
    paths = _SIBLINGS.get((group, name))
    fix = f" In a checkout of Ciel, run: pip install ./ciel-core {paths}" if paths else ""
    hint = fix or did_you_mean(name, known, or_list=True)
    return f"No {_kind(group)} named {name!r} is installed.{hint}"


def load(group: str, name: str) -> Any:
    """Import the one entry point of that name."""
    entries, kind = _entry_points(group), _kind(group)
    matches = [entry for entry in entries if entry.name == name]
    if not matches:
        raise ConfigError(absence(group, name, {entry.name for entry in entries}))
    if len(matches) > 1:
        rivals = " and ".join(sorted(map(_distribution, matches)))
        raise PluginError(f"The {kind} {name!r} is declared by {rivals}. Uninstall all but one.")
    try:
        return matches[0].load()
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"The {kind} {name!r} of {_distribution(matches[0])} failed to load: "
            f"{type(error).__name__}: {error}"
        ) from error


def _entry_points(group: str) -> "list[EntryPoint]":
    import importlib_metadata

    return list(importlib_metadata.entry_points(group=group))


def _distribution(entry: "EntryPoint") -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value


def _kind(group: str) -> str:
    return "class" if group == EXPORTS else group.removeprefix("ciel.").removesuffix("s")
