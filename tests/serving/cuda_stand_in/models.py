"""Configs of FP8 checkpoints at their published widths, cut to two layers."""

import json

from tests.serving.models import FP8_CONFIG

TOKENS, VOCABULARY = 7, 1024
COMMON = {
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "dtype": "bfloat16",
    "quantization_config": FP8_CONFIG,
}
ROUTERS = ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
QWEN3 = {"hidden_size": 4096, "head_dim": 128, "intermediate_size": 12288}
CONFIGS = {
    "qwen3": QWEN3  # Qwen3-8B
    | {"architectures": ["Qwen3ForCausalLM"], "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3_moe": QWEN3  # Qwen3-235B-A22B
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "norm_topk_prob": True,
        "quantization_config": FP8_CONFIG | {"modules_to_not_convert": ROUTERS},
    },
    "deepseek_v3": {  # transformers' defaults are its sizes
        "architectures": ["DeepseekV3ForCausalLM"],
        "first_k_dense_replace": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
}


def save_config(folder, kind):
    (folder / "config.json").write_text(json.dumps(COMMON | CONFIGS[kind] | {"model_type": kind}))
