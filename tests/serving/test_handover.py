"""Checkpoints that only vLLM's own `fp8` can run."""

import pytest
import torch

from tests.checkpoint.forms import Form, edit_config
from tests.serving.loading import loaded
from tests.serving.models import FP8_CONFIG
from tests.serving.tiny import quantize, tiny_model

pytestmark = pytest.mark.slow

SMALL_BLOCKS = FP8_CONFIG | {"weight_block_size": [64, 64]}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/gpusim runs it with no GPU")
def test_a_gpu_runs_it_on_vllms_method_and_says_so(tmp_path, log):
    tiny_model("qwen3").save_pretrained(tmp_path)
    quantize(tmp_path, SMALL_BLOCKS, Form(block=(64, 64)))
    with loaded(tmp_path, linear_backend="triton") as model:
        assert model.model.layers[0].mlp.down_proj.quant_method.weight_block_size == [64, 64]
    assert "the whole model runs on vLLM's fp8, since blocks of 64x64" in log.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is of the host platform")
@pytest.mark.parametrize(
    ("quantization", "changes", "cause"),
    [
        (SMALL_BLOCKS, {}, "blocks of 64x64 cut a group"),
        (FP8_CONFIG | {"routed_experts_quant_method": "mxfp4"}, {}, "FP4 experts"),
        (FP8_CONFIG, {"ple_layer_ids": [1]}, "n-gram table"),
    ],
)
def test_a_cpu_refuses_it_with_the_cause(tmp_path, quantization, changes, cause):
    tiny_model("qwen3").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=quantization, **changes)
    with pytest.raises(ValueError, match=f"needs vLLM's fp8 and so a GPU, since .*{cause}"):
        loaded(tmp_path).__enter__()
