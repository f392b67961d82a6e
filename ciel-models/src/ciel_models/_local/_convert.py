"""Turn a Llama or dense Granite checkpoint into an 8-bit GGUF file, with numpy alone."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoehybrid": gguf.MODEL_ARCH.GRANITE}
_ROWS_AT_ONCE = 4096  # keeps the 32-bit copy of a large matrix small


def convert(checkpoint: Path, target: Path, *, pre_tokenizer: str) -> None:
    """Write `target`. `pre_tokenizer` is llama.cpp's name for how the model splits text."""
    config = _read_json(checkpoint / "config.json")
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    try:
        _add_shape(writer, config)
        _add_tokenizer(writer, checkpoint, config, pre_tokenizer)
        names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
        for source, weights in _in_llama_layout(checkpoint / "model.safetensors", config):
            name = names[source.removesuffix(".weight")] + ".weight"
            if weights.ndim == 1:
                writer.add_tensor(name, _widen(weights))
            else:
                writer.add_tensor(name, _quantize(weights), raw_dtype=_Q8_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _add_shape(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    if config["model_type"] == "granitemoehybrid":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(
    writer: gguf.GGUFWriter, checkpoint: Path, config: Mapping[str, Any], pre_tokenizer: str
) -> None:
    tokenizer = _read_json(checkpoint / "tokenizer.json")
    known = {id: (text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        known[added["id"]] = added["content"], kind
    tokens = [known[id] for id in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    # The merges, the special tokens and the chat template.
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)


def _tensors(path: Path) -> Iterator[tuple[str, NDArray[np.uint16]]]:
    """The bfloat16 tensors of a safetensors file, as raw bits: numpy has no such type."""
    file = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}; only BF16 weights can be converted.")
        begin, end = entry["data_offsets"]
        yield (
            name,
            np.asarray(file[start + begin : start + end]).view("<u2").reshape(entry["shape"]),
        )


def _in_llama_layout(
    path: Path, config: Mapping[str, Any]
) -> Iterator[tuple[str, NDArray[np.uint16]]]:
    for name, weights in _tensors(path):
        if "q_proj" in name:
            yield name, _interleave(weights, config["num_attention_heads"])
        elif "k_proj" in name:
            yield name, _interleave(weights, config["num_key_value_heads"])
        elif "shared_mlp.input_linear" in name:
            gate, up = np.split(weights, 2)
            yield name.replace("shared_mlp.input_linear", "mlp.gate_proj"), gate
            yield name.replace("shared_mlp.input_linear", "mlp.up_proj"), up
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weights


def _interleave(weights: NDArray[np.uint16], heads: int) -> NDArray[np.uint16]:
    """llama.cpp rotates neighbouring rows of a head, where the checkpoint pairs its two halves."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def _widen(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    """A bfloat16 is the upper half of a float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _quantize(bits: NDArray[np.uint16]) -> NDArray[np.uint8]:
    parts = (bits[row : row + _ROWS_AT_ONCE] for row in range(0, len(bits), _ROWS_AT_ONCE))
    return np.concatenate([gguf.quantize(_widen(part), _Q8_0) for part in parts])
