"""Any architecture at a tiny size, with block-FP8 weights that stock `fp8` could load too."""

import torch
from safetensors.torch import save_file

from blockfp8.checkpoint.roles import may_quantize
from tests.checkpoint.forms import Form, edit_config, read_tensors
from tests.engine import VOCABULARY
from tests.serving.models import FP8_CONFIG

# With these, a model must agree with its dequantized twin to the last bits.
WEIGHT_ONLY = {"quant_method": "blockfp8", "format": "fp8", "version": 1}
WEIGHT_ONLY |= {"weight_block_sizes": [[128, 128]], "activations": "unquantized"}
MAX_PARAMETERS = 40e6
SIZES = {
    256: "hidden_size n_embd d_model intermediate_size ffn_dim n_inner moe_intermediate_size "
    "shared_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "moe_shared_expert_intermediate_size word_embed_proj_dim ffn_hidden_size "
    "expert_ffn_hidden_size share_expert_dim vocab_size_per_layer_input",
    128: "q_lora_rank o_lora_rank hidden_size_per_layer_input",
    64: "head_dim v_head_dim",
    32: "rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head num_experts num_local_experts "
    "n_routed_experts moe_num_experts num_attention_groups linear_num_key_heads "
    "linear_num_value_heads",
    2: "num_hidden_layers n_layer num_layers num_experts_per_tok moe_top_k moe_k moe_topk o_groups",
    1: "n_group topk_group first_k_dense_replace",
}
# vLLM's MLA kernels take only the published sizes of a head.
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# Published configs have keys that vLLM reads and transformers' classes lack.
DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 64}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
CHANGES = {
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
    "deepseek_v4": {"head_dim": 512, "qk_rope_head_dim": 64, "expert_dtype": "fp8"}
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention"]}
    | {"mlp_layer_types": ["hash_moe", "moe"], "index_n_heads": 4, "topk_method": "noaux_tc"},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 512},
    "falcon": {"ffn_hidden_size": 1024},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK,
    "glm_moe_dsa": DEEPSEEK,
    "glm4_moe_lite": DEEPSEEK | {"first_k_dense_replace": 1},
    "glm4_moe": {"head_dim": 64},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 256},
    "lfm2": {"block_dim": 256, "conv_dim": 256},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen4_exp_text": {"output_gate_type": "sigmoid"},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "gpt_bigcode": {"num_key_value_heads": 1},
} | dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"], HYBRID)


def tiny_config(config_class, **changes):
    defaults = config_class().to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in defaults}
    if "kv_lora_rank" in defaults:
        sizes |= MLA if defaults.get("qk_rope_head_dim") else MLA | {"qk_rope_head_dim": 0}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return config_class(**sizes | tokens | CHANGES.get(config_class.model_type, {}) | changes)


def tiny_model(kind, **changes):
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    config = tiny_config(CONFIG_MAPPING[kind], **changes)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("it has sizes of its own")
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.is_floating_point() and "embed" not in name:
            weight.data.normal_(std=0.06)
    return model.eval()


def quantize(folder, config=FP8_CONFIG, form=None, chosen=may_quantize):
    """Under scales that differ several times over. Returns the tensors that it then stands for."""
    tensors = read_tensors(folder)
    reals, skipped = dict(tensors), set()
    for name, weight in reals.items():
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and name.endswith(".weight") and chosen(module):
            rows, columns = (torch.arange(size) // 128 for size in weight.shape)
            factors = 0.3 + torch.rand(rows[-1] + 1, columns[-1] + 1)
            stored, reals[name] = (form or Form()).quantize(
                name, weight * factors[rows][:, columns]
            )
            tensors |= stored
        elif weight.ndim > 1 and name.endswith((".weight", "_proj")):
            skipped.add(name.rpartition(".")[0])
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=config | {"modules_to_not_convert": sorted(skipped)})
    return reals
