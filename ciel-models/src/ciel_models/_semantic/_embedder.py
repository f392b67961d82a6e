"""From a text to a vector, with a sentence-embedding model in ONNX."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ciel_models._semantic._settings import TOKENIZER, Model

Vector = NDArray[np.float32]

_MAX_TOKENS = 256


class Embedder:
    """Loads a model, after downloading it if need be. Any thread may then embed with it."""

    def __init__(self, model: Model) -> None:
        import onnxruntime  # type: ignore[import-untyped]
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(str(_file(model, TOKENIZER)))
        tokenizer.truncation, tokenizer.padding = tokenizers.Truncation(_MAX_TOKENS), None
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        # Each text runs in its caller's thread, so a query never queues behind a catalogue.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            str(_file(model, model.file)), options, providers=["CPUExecutionProvider"]
        )
        self._inputs = [given.name for given in self._session.get_inputs()]
        self._output = [self._session.get_outputs()[0].name]
        self.embed("A model that cannot do this must fail here.")

    def embed(self, text: str) -> Vector:
        """Return the mean of a text's token vectors, at length 1.

        Texts are never batched. An int8 model scales its numbers by the whole batch, so a text's
        vector would depend on its neighbours.
        """
        encoding = self._tokenizer.encode(text.encode(errors="replace").decode())
        ids = np.array([encoding.ids or [0]], dtype=np.int64)
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        (output,) = self._session.run(self._output, {name: known[name] for name in self._inputs})
        vector = output[0].mean(axis=0) if output.ndim == 3 else output[0]
        unit: Vector = (vector / (np.linalg.norm(vector) or 1)).astype(np.float32)
        return unit


def _file(model: Model, name: str) -> Path:
    if isinstance(model.place, Path):
        return model.place / name
    from ciel_models._local._weights import hub_file

    return hub_file(model.place, name, model.revision, "set [semantic] model to a folder")
