"""The `local` models: llama.cpp on this machine, with no key."""

from __future__ import annotations

import importlib.util

import ciel
from ciel.providers import ChatProvider

_LIBRARIES = "xllamacpp", "gguf", "huggingface_hub", "openai", "filelock", "platformdirs"


@ciel.hookimpl
def ciel_provider(scheme: str, model: str | None, base_url: str | None) -> ChatProvider | None:
    if scheme != "local":
        return None
    if base_url:
        raise ciel.ConfigError(
            "A local model has no base_url. For a server of your own, use 'ollama:MODEL' with it."
        )
    if absent := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise ciel.PluginError(
            f"The local model needs {', '.join(absent)}. "
            "In Ciel's folder, run: pip install ./ciel-core './ciel-models[local]'"
        )
    from ciel_models._local._provider import LocalProvider

    return LocalProvider(model or None)
