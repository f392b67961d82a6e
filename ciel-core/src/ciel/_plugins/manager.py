"""Asking plugins for their answers."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import pluggy

from ciel._config import entry_points
from ciel._config.config import ISOLATION, Config
from ciel._plugins import hooks
from ciel._tools.tool import Toolset
from ciel._values.errors import CielError, ConfigError, PluginError
from ciel._values.markers import public
from ciel._values.names import did_you_mean
from ciel._values.provider import ChatProvider

_HOOKS = [name for name in vars(hooks) if name.startswith("ciel_")]
_MODEL_NAMES = {
    "openai": r"gpt-?\d|gpt-|chatgpt-|o\d",
    "anthropic": r"claude-",
    "gemini": r"gemini-",
    "ollama": r"(llama|qwen|gemma|granite|phi)-?\d|mistral\b|deepseek-",
}


@public("ciel.runtime")
class Plugins:
    """Plugins, each an object or an installed name in `group`, in the order given."""

    def __init__(
        self,
        plugins: Iterable[object] = (),
        *,
        config: Config | None = None,
        group: str = entry_points.PLUGINS,
    ) -> None:
        self._config = config or Config()
        self._manager = pluggy.PluginManager("ciel")
        self._manager.add_hookspecs(hooks)
        self._plugins: list[int] = []
        for plugin in plugins:
            self._register(entry_points.load(group, plugin) if isinstance(plugin, str) else plugin)
        self._built = self.ask("ciel_configure")
        for plugin in self._built:
            self._register(plugin)

    def ask(self, hook: str, **arguments: Any) -> list[Any]:
        """Every answer to a hook other than None, in order, with `tryfirst` ones first."""
        arguments["config"] = self._config
        answers = []
        implementations = getattr(self._manager.hook, hook).get_hookimpls()
        for implementation in sorted(implementations, key=self._rank):
            try:
                answers.append(
                    implementation.function(*(arguments[n] for n in implementation.argnames))
                )
            except CielError:
                raise
            except Exception as error:
                raise PluginError(
                    f"The plugin {_name(implementation.plugin)} failed in {hook}: "
                    f"{type(error).__name__}: {error}"
                ) from error
        return [answer for answer in answers if answer is not None]

    def ask_one(self, hook: str) -> Any:
        """The answer to a hook that only one plugin may answer, or None."""
        answers = self.ask(hook)
        if len(answers) > 1:
            rivals = " and ".join(map(_name, answers))
            raise PluginError(f"Only one plugin may answer {hook}, but got {rivals}. Remove one.")
        return answers[0] if answers else None

    def close(self) -> None:
        """Close the plugins that `ciel_configure` built."""
        for plugin in self._built:
            if hasattr(plugin, "close"):
                plugin.close()

    def _rank(self, implementation: pluggy.HookImpl) -> tuple[int, int]:
        position = self._plugins.index(id(implementation.plugin))
        return implementation.trylast - implementation.tryfirst, position

    def _register(self, plugin: object) -> None:
        """A policy that silently does nothing is worse than none, so every slip is an error."""
        if self._manager.is_registered(plugin):
            return
        self._plugins.append(id(plugin))
        name = _name(plugin)
        if inspect.isclass(plugin):
            raise PluginError(f"The plugin {name} is a class. Pass an instance of it.")
        try:
            self._manager.register(plugin, f"{name} ({id(plugin):x})")
        except pluggy.PluginValidationError as error:
            raise PluginError(str(error)) from None
        answered = {caller.name for caller in self._manager.get_hookcallers(plugin) or ()}
        if hook := min(answered.difference(_HOOKS), default=""):
            hint = did_you_mean(hook, _HOOKS, or_list=True)
            raise PluginError(f"The plugin {name} has an unknown hook {hook}.{hint}")
        if hook := min(set(_HOOKS).intersection(dir(plugin)) - answered, default=""):
            raise PluginError(f"Mark {hook} of the plugin {name} with @ciel.hookimpl.")
        if not answered:
            raise PluginError(f"The plugin {name} answers no hook. Mark one with @ciel.hookimpl.")
        for hook in answered:
            for implementation in getattr(self._manager.hook, hook).get_hookimpls():
                function = implementation.function
                if (
                    inspect.iscoroutinefunction(function)
                    or implementation.wrapper
                    or implementation.hookwrapper
                ):
                    raise PluginError(
                        f"{hook} of the plugin {name} must be a plain function: neither async nor "
                        "a wrapper. What it returns may be async."
                    )


def functions_of(plugins: Plugins, hook: str) -> list[Callable[..., Any]]:
    """Return the answers to a hook that must each be a function."""
    answers = plugins.ask(hook)
    if not all(map(callable, answers)):
        raise PluginError(f"{hook} must return one function. For several, use several plugins.")
    return answers


def load_toolset(name: str, *, config: Config | None = None) -> Toolset:
    """Import the installed toolset of that name, unless the config isolates it."""
    if config and name in config.isolated:
        return isolated_toolset(name, Plugins([ISOLATION], config=config))
    plugins = Plugins([name], config=config, group=entry_points.TOOLSETS)
    offered = toolsets_of(plugins)
    if name not in offered:
        raise PluginError(
            f"The entry point {name!r} offers {', '.join(offered) or 'no toolset'}. "
            "Give the entry point and its toolset the same name."
        )
    return offered[name]


def isolated_toolset(name: str, plugins: Plugins) -> Toolset:
    answers = plugins.ask("ciel_isolated_toolset", name=name)
    if len(answers) != 1 or not isinstance(answers[0], Toolset) or answers[0].name != name:
        raise PluginError(f"Exactly one plugin must answer ciel_isolated_toolset for {name!r}.")
    answers[0].isolated = True
    return answers[0]


def load_provider(
    model: str, *, api_key: str | None = None, base_url: str | None = None
) -> ChatProvider:
    """The installed provider for a string such as `"local"` or `"openai:NAME"`."""
    scheme = model.partition(":")[0]
    try:
        plugin = _provider_plugin(scheme)
    except ConfigError:
        if spelling := _right_spelling(model):
            problem = f"The model {model!r} does not name its provider. Did you mean {spelling!r}?"
            raise ConfigError(problem) from None
        raise
    if provider := provider_from(plugin, model, api_key, base_url):
        return provider
    raise PluginError(f"The provider {scheme!r} does not answer for {model!r}.")


def _right_spelling(model: str) -> str | None:
    """Guess "openai:gpt-4o" from "gpt-4o" or from "openai/gpt-4o"."""
    vendor, _, name = model.partition("/")
    if name and vendor in entry_points.names(entry_points.PROVIDERS):
        return f"{vendor}:{name}"
    name = model.rpartition("/")[2]
    for provider, pattern in _MODEL_NAMES.items():
        if re.match(pattern, name, re.IGNORECASE):
            return f"{provider}:{name}"
    return None


@functools.cache
def _provider_plugin(scheme: str) -> Plugins:
    return Plugins([scheme], group=entry_points.PROVIDERS)


def provider_from(
    plugins: Plugins, model: str, api_key: str | None, base_url: str | None
) -> ChatProvider | None:
    scheme, _, name = model.partition(":")
    answers = plugins.ask(
        "ciel_provider", scheme=scheme, model=name or None, api_key=api_key, base_url=base_url
    )
    return answers[0] if answers else None


def toolsets_of(plugins: Plugins) -> dict[str, Toolset]:
    found: dict[str, Toolset] = {}
    for answer in plugins.ask("ciel_toolsets"):
        for toolset in [answer] if isinstance(answer, Toolset) else answer:
            if not isinstance(toolset, Toolset):
                raise PluginError(f"ciel_toolsets must return ciel.Toolset objects: {toolset!r}.")
            if found.setdefault(toolset.name, toolset) is not toolset:
                raise PluginError(f"Two plugins offer a toolset {toolset.name!r}. Rename one.")
    return found


def _name(plugin: object) -> str:
    return str(getattr(plugin, "__name__", type(plugin).__name__))
