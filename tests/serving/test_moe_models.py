"""Small mixtures of experts in a real engine, against the same quantization in transformers."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests import oracle
from tests.checkpoint.forms import FORMS, quantize_folder
from tests.engine import VOCABULARY
from tests.experts import batch, want
from tests.gpusim.simulator import long
from tests.serving.models import FP8_CONFIG, dequantized_model, moe_model, save_fp8, simulate
from tests.serving.ranks import PROJECTIONS, checkpoint_weight, run_experts
from tests.serving.served import assert_dummy_weights_give_way_to, assert_same_model, ours

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"tensor_parallel_size": 2}),
        ("qwen3_moe", {"pipeline_parallel_size": 2}),
        ("qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("qwen3_moe", {"compilation_config": {"mode": 3}}),
    ],
    ids=str,
)
def test_an_fp8_checkpoint(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    model = moe_model(kind)
    save_fp8(model, tmp_path)
    with ours(tmp_path, **settings) as llm:
        assert_same_model(llm, simulate(model))


def test_dummy_weights_and_then_a_reload(tmp_path):
    model = moe_model("qwen3_moe")
    save_fp8(model, tmp_path)
    assert_dummy_weights_give_way_to(simulate(model), tmp_path)


def test_a_scale_that_never_arrives_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"
    save_fp8(moe_model("qwen3_moe"), tmp_path, edit=lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"{name} is missing"), ours(tmp_path):
        pass


def test_step_3_5_has_a_stack_for_each_projection(tmp_path):
    """transformers has no text-only model of it, so only its experts are compared."""
    layer, size = "model.layers.0", 256
    matrices = [f"{layer}.self_attn.{part}_proj" for part in "qkvo"]
    matrices += [f"{layer}.share_expert.{part}" for part in PROJECTIONS]
    shapes = {f"{name}.weight": (size, size) for name in matrices}
    shapes |= {f"{name}.weight": (VOCABULARY, size) for name in ("lm_head", "model.embed_tokens")}
    shapes |= {f"{layer}.{name}.weight": (4, size) for name in ("moe.gate", "self_attn.g_proj")}
    shapes |= {f"{layer}.{n}_layernorm.weight": (size,) for n in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{part}_norm.weight": (64,) for part in "qk"}
    shapes |= {f"{layer}.moe.router_bias": (4,), "model.norm.weight": (size,)}
    tensors = {name: torch.randn(shape) / 16 for name, shape in shapes.items()}
    stacks = [checkpoint_weight(4, size, size) for _ in PROJECTIONS]
    for part, stack in zip(PROJECTIONS, stacks, strict=True):
        tensors[f"{layer}.moe.{part}.weight"] = stack.values
        tensors[f"{layer}.moe.{part}.weight_scale_inv"] = stack.scales
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"]}
    config |= dict.fromkeys(["hidden_size", "moe_intermediate_size", "share_expert_dim"], size)
    config |= dict.fromkeys(["num_attention_heads", "num_attention_groups", "moe_num_experts"], 4)
    config |= dict.fromkeys(["use_moe_router_bias", "need_fp32_gate", "norm_expert_weight"], True)
    config |= {"num_hidden_layers": 1, "moe_layers_enum": "0", "moe_top_k": 2, "head_dim": 64}
    config |= {"vocab_size": VOCABULARY, "use_head_wise_attn_gate": True}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_CONFIG}))
    inputs = batch(9, size, 2, 4)
    with ours(tmp_path) as llm:
        [got] = llm.apply_model(
            lambda model: run_experts(model.model.layers[0].moe.experts.routed_experts, *inputs)
        )
    oracle.assert_experts_close(got, want(stacks, *inputs))


@pytest.mark.parametrize("settings", [{}, long({"compilation_config": {"mode": 3}})], ids=str)
def test_an_unquantized_matrix_among_the_experts(tmp_path, monkeypatch, settings):
    """With activations that stay unquantized, so that the dequantized model is the oracle."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    form = FORMS["compressed-tensors, old string, weight only"]
    spared = [f"model.layers.0.mlp.experts.{name}" for name in ("1.down_proj", "2.up_proj")]

    def save():
        moe_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
        return dequantized_model(tmp_path, quantize_folder(tmp_path, form, spared))

    model = save()
    with ours(tmp_path, **settings) as llm:
        assert_same_model(llm, model)
        model = save()
        llm.collective_rpc("reload_weights")
        assert_same_model(llm, model)
