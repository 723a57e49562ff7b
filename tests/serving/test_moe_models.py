"""Small mixtures of experts in a real engine, against the same quantization in transformers."""

import pytest

from tests.serving.models import moe_model, save_fp8, simulate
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
