"""The table `[semantic]`, and where its model is."""

from __future__ import annotations

import os
import re
from pathlib import Path

import attrs
import pydantic

import ciel

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
TOKENIZER = "tokenizer.json"

_DEFAULT_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
_SEGMENT = r"[A-Za-z0-9_][A-Za-z0-9_.+-]*"


class SemanticSettings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    model: str = pydantic.Field(default=DEFAULT_MODEL, min_length=1)
    file: str = pydantic.Field(
        default="onnx/model_quantized.onnx", pattern=rf"^({_SEGMENT}/)*{_SEGMENT}\.onnx$"
    )
    revision: str | None = pydantic.Field(default=None, pattern=rf"^{_SEGMENT}$")
    # The core gives a ranker 30 s, and the rest of a search needs some of them.
    wait: float = pydantic.Field(default=15, ge=0, le=20)
    cached_tools: int = pydantic.Field(default=50_000, ge=1)


@attrs.frozen
class Model:
    """An embedding model. Its `place` is a folder, or the name of a repository on the hub."""

    place: Path | str
    file: str
    revision: str | None


def model_of(settings: SemanticSettings, base: Path) -> Model:
    folder = base / os.path.expanduser(settings.model)
    if os.path.isdir(folder):
        for name in (TOKENIZER, settings.file):
            if not os.path.isfile(folder / name):
                raise ciel.ConfigError(
                    f"[semantic]: the model's folder {folder} has no {name}. It needs {TOKENIZER} "
                    "and the ONNX file that the key `file` names."
                )
        return Model(folder.absolute(), settings.file, None)
    if not re.fullmatch(f"{_SEGMENT}/{_SEGMENT}", settings.model):
        raise ciel.ConfigError(
            f"[semantic]: there is no folder {folder}. Set `model` to a folder, or to a name on "
            f"the Hugging Face hub such as {DEFAULT_MODEL!r}."
        )
    pinned = _DEFAULT_REVISION if settings.model == DEFAULT_MODEL else None
    return Model(settings.model, settings.file, settings.revision or pinned)
