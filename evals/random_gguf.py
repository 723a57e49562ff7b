"""Writes a GGUF file with a model's shapes and random weights, which is enough for timing."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# The types of the layers and of the output head, as llama.cpp's quantizer chooses them.
RECIPES = {"Q8_0": (Type.Q8_0, Type.Q8_0), "Q3_K_S": (Type.Q3_K, Type.Q6_K)}
_SCALE_OFFSETS = {Type.Q8_0: 0, Type.Q3_K: 108, Type.Q6_K: 208}  # of a block's float16


def write_gguf(config: Any, recipe: str, path: Path) -> None:
    """`config` is transformers'. Granite has the layers of a Llama with experts."""
    if config.model_type not in ("llama", "granitemoe"):
        raise ValueError("only the shapes of Llama and Granite MoE are written for it")
    hidden, width, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head = getattr(config, "head_dim", hidden // heads)
    queries, keys = heads * head, config.num_key_value_heads * head
    experts = getattr(config, "num_local_experts", 0)
    layer_type, head_type = RECIPES[recipe]
    random = np.random.default_rng(0)

    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)

    def add(name: str, *shape: int, kind: Any = layer_type) -> None:
        (columns, size), offset = gguf.GGML_QUANT_SIZES[kind], _SCALE_OFFSETS[kind]
        if shape[-1] % columns:
            raise ValueError(f"{kind.name} needs rows of a multiple of {columns}")
        blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // columns, size), np.uint8)
        blocks[..., offset : offset + 2] = np.array([1e-4], np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=kind)

    add("token_embd", config.vocab_size, hidden, kind=head_type)
    if not config.tie_word_embeddings:
        add("output", config.vocab_size, hidden, kind=head_type)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for layer in (f"blk.{number}" for number in range(config.num_hidden_layers)):
        for norm in "attn_norm", "ffn_norm":
            writer.add_tensor(f"{layer}.{norm}.weight", np.ones(hidden, np.float32))
        for name, rows in ("q", queries), ("k", keys), ("v", keys):
            add(f"{layer}.attn_{name}", rows, hidden)
        add(f"{layer}.attn_output", hidden, queries)
        suffix, stack = ("_exps", [experts]) if experts else ("", [])
        for name in "gate", "up":
            add(f"{layer}.ffn_{name}{suffix}", *stack, width, hidden)
        add(f"{layer}.ffn_down{suffix}", *stack, hidden, width)
        if experts:
            router = random.standard_normal((experts, hidden), np.float32) / 32
            writer.add_tensor(f"{layer}.ffn_gate_inp.weight", router)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
