"""Small checkpoints, and our quantization simulated in transformers. Both use the oracle."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from tests import oracle
from tests.checkpoint.forms import Form, edit_config, read_config, read_tensors
from tests.engine import VOCABULARY

BLOCK = (128, 128)
FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


# Experts of 320 cut a block at two ranks. Other row-parallel layers do not, since there each rank
# would round its own part of a group.
EXPERTS = {"moe_intermediate_size": 320, "num_experts_per_tok": 2, "intermediate_size": 256}
MOE_MODELS = {
    "qwen3_moe": EXPERTS | {"num_experts": 4, "head_dim": 64},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 8, "n_shared_experts": 4, "first_k_dense_replace": 1}
    | {"n_group": 4, "topk_group": 2, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    | {"num_key_value_heads": 4, "q_lora_rank": 160, "kv_lora_rank": 144, "v_head_dim": 64}
    | {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "head_dim": 16},
}


def compressed_tensors_config(preset="FP8_BLOCK"):
    """As the library itself writes it."""
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    return config.model_dump(mode="json")


def block_linears(model):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }


def random_model(kind, **changes):
    """No width is a multiple of 128, so every fused part ends inside a block."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2, "head_dim": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **sizes | heads | tokens | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for module in block_linears(model).values():
        module.weight.data = oracle.uneven(*module.weight.shape) * torch.rand(()).add(0.5) / 12
        if module.bias is not None:
            module.bias.data.normal_(std=0.2)
    for name, weight in model.named_parameters():
        if weight.ndim == 3:  # a stack of experts
            weight.data = torch.stack([oracle.uneven(*weight.shape[1:]) / 12 for _ in weight])
        if name.endswith("mlp.gate.weight"):
            weight.data.normal_(std=0.1)
        if "norm" in name:  # with ones, many inputs would lie exactly between two codes
            weight.data.uniform_(0.5, 1.5)
    model.lm_head.weight.data.normal_(std=0.15)
    return model


def moe_model(kind, **changes):
    return random_model(kind, **MOE_MODELS[kind] | changes)


def save_bytewise_tokenizer(folder, chat_template=None):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=chat_template)
    wrapped.save_pretrained(folder)
    return bytewise


def dequantized_model(folder, reals):
    """The model of `folder`, with these unquantized tensors in the place of its own."""
    from transformers import AutoModelForCausalLM

    config = read_config(folder)
    config.pop("quantization_config", None)
    config.pop("transformers_weights", None)
    with TemporaryDirectory() as plain:
        Path(plain, "config.json").write_text(json.dumps(config))
        save_file({n: t.clone() for n, t in reals.items()}, Path(plain, "model.safetensors"))
        return AutoModelForCausalLM.from_pretrained(plain, attn_implementation="eager")


def save_fp8(model, folder, unquantized=(), edit=lambda tensors: None, **config_changes):
    """Writes the model in DeepSeek's format."""
    model.save_pretrained(folder)
    tensors = read_tensors(folder)
    experts = {name.removesuffix(".weight") for name in tensors if ".experts." in name}
    for name in (block_linears(model).keys() | experts) - set(unquantized):
        tensors |= Form().quantize(f"{name}.weight", tensors[f"{name}.weight"])[0]
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=FP8_CONFIG | config_changes)


def simulate(model, unquantized=(), pow2=False, block=BLOCK, is_q3k=lambda depth: False, span=128):
    """Rounds each linear layer's weight, unless `block` is None, and from now on its inputs."""

    def round_weight(matrix):
        return oracle.rounded(matrix, block) if block else matrix

    def round_input(module, inputs):
        [x] = inputs
        rows = oracle.rounded_input(x.flatten(0, -2), is_q3k(x.shape[-1]), pow2, span)
        return rows.to(x.dtype).view_as(x)

    def run_experts(stacks, x, ids, weights):
        formats = [is_q3k(stack[0].shape[1]) for stack in stacks[1:]]
        return oracle.experts(x, ids, weights, *stacks, pow2=pow2, q3k=formats, span=span).to(
            x.dtype
        )

    for name, module in block_linears(model).items():
        if name not in unquantized:
            module.weight.data = round_weight(module.weight.data).float()
            if not name.endswith("kv_b_proj"):  # which MLA folds into the attention
                module.register_forward_pre_hook(round_input)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            stacks = (*module.gate_up_proj.data.chunk(2, dim=1), module.down_proj.data)
            rounded = [[round_weight(matrix) for matrix in stack] for stack in stacks]
            module.forward = partial(run_experts, rounded)
    return model
