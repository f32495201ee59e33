"""Converting a Llama-architecture model from safetensors to GGUF, with no PyTorch.

A wrong conversion loads and then talks nonsense, so whatever is not known to convert is refused.
"""

import json
from pathlib import Path
from typing import Any

from agent_fsm.core.errors import ConfigurationError
from agent_fsm.extras import needs_extra

with needs_extra("local"):
    import gguf
    from gguf.utility import LocalTensor, SafetensorsLocal

# llama.cpp has its pre-tokenizers built in, by name. This is the one that it calls "smollm".
_PRE_TOKENIZER = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Digits", "individual_digits": True},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
    ],
}
_TYPES = {kind.name: kind for kind in gguf.GGMLQuantizationType}
# Half the size of 16-bit weights. The `gguf` package writes no K-quants, and its 4-bit types are crude.
QUANT = gguf.GGMLQuantizationType.Q8_0


def check_convertible(folder: Path) -> None:
    """Refuse a model that `convert` would get wrong. This needs none of the weights."""
    config = _read(folder, "config.json")
    if config.get("architectures") != ["LlamaForCausalLM"]:
        problem = f"its architecture is {config.get('architectures')}, not Llama"
    elif _rope(config).get("rope_type", "default") != "default" or config.get("rope_scaling"):
        problem = "it uses RoPE scaling"
    elif config.get("quantization_config"):
        problem = "its weights are quantised"
    elif _read(folder, "tokenizer.json").get("pre_tokenizer") != _PRE_TOKENIZER:
        problem = "its tokenizer is not of the SmolLM kind"
    elif not _chat_template(folder):
        problem = "it has no chat template"
    else:
        return
    raise ConfigurationError(f"it can't be converted to GGUF, as {problem}. Use a GGUF build of it")


def convert(folder: Path, target: Path) -> None:
    """Write the model in a folder as one quantised GGUF file."""
    check_convertible(folder)
    config = _read(folder, "config.json")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    key_heads = config.get("num_key_value_heads", heads)
    head_size = config.get("head_dim") or config["hidden_size"] // heads

    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope(config).get("rope_theta", 10000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, folder, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(folder.glob("model*.safetensors")):
        for name, tensor in _tensors(file).items():
            gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if gguf_name is None:
                raise ConfigurationError(f"it can't be converted to GGUF, as the tensor {name} is not one of Llama's")
            rotary_heads = heads if ".q_proj." in name else key_heads if ".k_proj." in name else None
            kind = _stored_type(tensor.shape)
            writer.add_tensor(gguf_name, gguf.quantize(_values(tensor, rotary_heads), kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _tensors(file: Path) -> dict[str, LocalTensor]:
    try:
        return SafetensorsLocal(file).tensors
    except ValueError as error:
        raise ConfigurationError(f"{file} is not a whole safetensors file") from error


def _values(tensor: LocalTensor, rotary_heads: int | None) -> Any:
    values = gguf.dequantize(tensor.mmap_bytes(), _TYPES[tensor.dtype]).reshape(tensor.shape)
    if rotary_heads:  # Transformers rotates the two halves of a head, and llama.cpp its adjacent pairs.
        values = values.reshape(rotary_heads, 2, -1, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
    return values


def _stored_type(shape: tuple[int, ...]) -> gguf.GGMLQuantizationType:
    """llama.cpp wants vectors at full precision, and a quantised row is a whole number of blocks."""
    if len(shape) == 1:
        return gguf.GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[QUANT]
    return gguf.GGMLQuantizationType.F16 if shape[-1] % block_size else QUANT


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = _read(folder, "tokenizer.json")
    tokens = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    table = [tokens.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in table])
    writer.add_token_types([kind for _, kind in table])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _chat_template(folder: Path) -> bool:
    return (folder / "chat_template.jinja").is_file() or "chat_template" in _read(folder, "tokenizer_config.json")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_parameters") or config  # Transformers 5 moved these into their own table.


def _read(folder: Path, name: str) -> Any:
    return json.loads((folder / name).read_bytes())
