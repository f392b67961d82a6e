"""The plugin `semantic`: tool search by meaning as well as by keywords."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence

import ciel
from ciel.runtime import Config, ToolSpec
from ciel_models._semantic._settings import SemanticSettings, model_of

_LIBRARIES = "onnxruntime", "tokenizers", "numpy", "huggingface_hub", "filelock", "platformdirs"


@ciel.hookimpl
def ciel_ranker(config: Config) -> Callable[[str, Sequence[ToolSpec], int], list[str]]:
    if absent := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise ciel.PluginError(
            f"Semantic search needs {', '.join(absent)}. "
            "In Ciel's folder, run: pip install ./ciel-core './ciel-models[semantic]'"
        )
    settings = config.read("semantic", SemanticSettings)
    model = model_of(settings, config.folder)

    def rank(query: str, specs: Sequence[ToolSpec], limit: int) -> list[str]:
        # This runs in a thread, and only for a caller with too many tools to be offered them all.
        from ciel_models._semantic._ranker import shared_ranker

        ranker = shared_ranker(model, settings.cached_tools)
        return ranker.rank(query, specs, limit, wait=settings.wait)

    return rank
