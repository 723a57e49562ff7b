"""Four-bit experts beside FP8 attention. vLLM's kernels for those come without PTX."""

import pytest
import torch

from tests.checkpoint.forms import FORMS, Form, edit_tensors, quantize_folder, read_tensors
from tests.serving.loading import loaded
from tests.serving.models import FP8_CONFIG
from tests.serving.test_mixed import nvfp4
from tests.serving.tiny import tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/gpusim runs it"),
]


def mxfp4(module, rows, columns):
    return {
        f"{module}.weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        f"{module}.weight_scale": torch.randint(115, 125, (rows, columns // 32), dtype=torch.uint8),
    }


def int4(module, rows, columns):
    return {
        f"{module}.weight": torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8),
        f"{module}.weight_scale_inv": torch.rand(rows, columns // 128).bfloat16(),
        f"{module}.input_scale": torch.ones(1),
    }


NVFP4_EXPERTS = {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "group_size": 16}
NVFP4_EXPERTS |= {"moe_quant_format": "nvfp4-pack-quantized"}
MIXES = {
    "mxfp4": (Form(FP8_CONFIG | {"store_dtype": "mxfp4"}), mxfp4),
    "int4": (Form({"quant_method": "w4afp8"}), int4),
    "nvfp4": (
        FORMS["mxfp8, modelopt"].but(config=NVFP4_EXPERTS),
        lambda *where: nvfp4(*where)[0],
    ),
}


@pytest.fixture
def experts_stay_as_loaded(monkeypatch):
    from vllm.model_executor.layers.quantization import mxfp4, w4afp8
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w4a4_nvfp4 as nvfp4,
    )

    for method in (
        mxfp4.Mxfp4MoEMethod,
        w4afp8.CompressedTensorsW4A8Fp8MoEMethod,
        nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod,
    ):
        monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)


def experts_of(model):
    experts = model.model.layers[0].mlp.experts.routed_experts
    tensors = {name: each.cpu().view(torch.uint8) for name, each in experts.named_parameters()}
    return type(experts.quant_method), tensors


@pytest.mark.parametrize("mix", MIXES)
def test_they_load_as_without_the_flag(tmp_path, log, experts_stay_as_loaded, mix):
    form, four_bit = MIXES[mix]
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    experts = [n.removesuffix(".weight") for n in read_tensors(tmp_path) if ".experts." in n]
    skips = {"ignored_layers": ["lm_head", "model.layers.0.mlp.gate"]}
    reals = quantize_folder(tmp_path, form.but(config=form.config | skips), experts)
    for module in experts:
        edit_tensors(tmp_path, four_bit(module, *reals[f"{module}.weight"].shape))

    with loaded(
        tmp_path, None, linear_backend="emulation" if mix == "nvfp4" else "triton"
    ) as model:
        method, tensors = experts_of(model)
    with loaded(tmp_path) as model:
        assert experts_of(model)[0] is method
        torch.testing.assert_close(experts_of(model)[1], tensors)
        linear = model.model.layers[0].self_attn.o_proj
        x = 448 * torch.eye(linear.input_size, dtype=torch.bfloat16)[::37].cuda()
        got = linear.quant_method.apply(linear, x).cpu()
    want = 448 * reals["model.layers.0.self_attn.o_proj.weight"].T[::37]
    torch.testing.assert_close(got, want.bfloat16())
    assert "linear layers on" in log.text and "1 other layers run on vLLM" in log.text
