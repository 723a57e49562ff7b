"""Checkpoints that only vLLM's own methods can run."""

import shutil

import pytest
import torch

from tests.checkpoint.forms import FORMS, Form, edit_config
from tests.serving.loading import loaded
from tests.serving.models import FP8_CONFIG
from tests.serving.tiny import quantize, tiny_model

pytestmark = pytest.mark.slow

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/gpusim runs it")
TORCHAO = {"_type": "Float8DynamicActivationFloat8WeightConfig", "_version": 2, "_data": {}}


def blocks_of(size):
    return FP8_CONFIG | {"weight_block_size": [size, size]}


@on_a_gpu
@pytest.mark.parametrize("size", [32, 64])
def test_a_gpu_runs_it_on_vllms_method_and_says_so(tmp_path, log, size):
    tiny_model("qwen3").save_pretrained(tmp_path)
    quantize(tmp_path, blocks_of(size), Form(block=(size, size)))
    with loaded(tmp_path, linear_backend="triton") as model:
        assert model.model.layers[0].mlp.down_proj.quant_method.weight_block_size == [size, size]
    assert f"the whole model runs on vLLM's fp8, since blocks of {size}x{size}" in log.text


@on_a_gpu
def test_a_state_that_vllms_method_saved_goes_back_to_it(tmp_path, log):
    from vllm.model_executor.model_loader import ShardedStateLoader

    tiny_model("qwen3").save_pretrained(source := tmp_path / "source")
    quantize(source)
    (state := tmp_path / "state").mkdir()
    shutil.copy(source / "config.json", state)
    with loaded(source, "fp8", linear_backend="triton") as model:
        ShardedStateLoader.save_model(model, str(state))
        want = {name: each.cpu().float() for name, each in model.named_parameters()}
    with loaded(state, load_format="sharded_state", linear_backend="triton") as model:
        got = {name: each.cpu().float() for name, each in model.named_parameters()}
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert "the whole model runs on vLLM's fp8, since its sharded state" in log.text


@on_a_gpu
def test_deepseek_v41_gets_its_own_method():
    from transformers import PretrainedConfig

    from blockfp8.serving.handover import choose_method

    class Config(PretrainedConfig):
        model_type = "deepseek_v41"

    assert choose_method(FP8_CONFIG, Config()) == "deepseek_v4_fp8"


@on_a_gpu
def test_deepseek_v4_on_rocm(monkeypatch):
    from transformers import DeepseekV4Config
    from vllm.platforms import current_platform

    from blockfp8.serving.handover import choose_method

    assert choose_method(FP8_CONFIG, DeepseekV4Config()) == "blockfp8"
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: True)
    assert choose_method(FP8_CONFIG, DeepseekV4Config()) == "deepseek_v4_fp8"


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is of the host platform")
@pytest.mark.parametrize(
    ("kind", "quantization", "changes", "method", "cause"),
    [
        ("qwen3", blocks_of(64), {}, "fp8", "blocks of 64x64 cut a group"),
        ("qwen3", blocks_of(32), {}, "fp8", "MXFP8 only with a scale_fmt of ue8m0"),
        ("qwen3", FP8_CONFIG | {"routed_experts_quant_method": "mxfp4"}, {}, "fp8", "FP4 experts"),
        ("qwen3", FP8_CONFIG, {"ple_layer_ids": [1]}, "fp8", "n-gram table"),
        ("qwen3", {"quant_method": "torchao", "quant_type": TORCHAO}, {}, "torchao", "its own FP8"),
        ("deepseek_v4", blocks_of(64), {}, "deepseek_v4_fp8", "cut a group"),
        ("deepseek_v4", FORMS["fbgemm"].config, {}, "fbgemm_fp8", "V4's code reads"),
        ("deepseek_v4", FORMS["mxfp8, modelopt"].config, {}, "modelopt_mxfp8", "V4's code reads"),
    ],
)
def test_a_cpu_refuses_it_with_the_cause(tmp_path, kind, quantization, changes, method, cause):
    tiny_model(kind).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=quantization, **changes)
    with pytest.raises(ValueError, match=f"needs vLLM's {method} and so a GPU, since .*{cause}"):
        loaded(tmp_path).__enter__()
