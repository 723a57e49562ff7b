"""Checkpoints in which some layers are ours, and the rest are for vLLM's own method."""

import pytest
import torch

from blockfp8.checkpoint.dialects import read_scheme
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import Header
from blockfp8.checkpoint.mixed import split_by_owner
from blockfp8.measure.inspection import inspect_model
from blockfp8.measure.sharding import Layout
from tests.checkpoint.forms import (
    SCALAR,
    edit_config,
    edit_tensors,
    modelopt,
    quantize_folder,
    read_tensors,
)
from tests.serving.models import FP8_CONFIG, dequantized_model, moe_model, random_model, simulate
from tests.serving.served import assert_same_model, ours

MLP = [f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up", "down")]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
INPUT_SCALE = torch.tensor([16.0])


def two_groups(preset, targets):
    """As the library writes it, with static FP8 for every other linear layer."""
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    groups = {"theirs": preset_name_to_scheme(preset, targets)}
    groups["ours"] = preset_name_to_scheme("FP8", ["re:.*self_attn.*proj"])
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"]).model_dump(mode="json")
    formats = {"theirs": "nvfp4-pack-quantized", "ours": "float-quantized"}
    for name, group in config["config_groups"].items():
        group["format"] = formats[name]
    return config | {"format": "mixed-precision"}


def nvfp4(module, rows, columns):
    """Random tensors in compressed-tensors' form, and the weight that they stand for."""
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    scales = (1 + 3 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    values = torch.cat([E2M1, -E2M1])[codes.long()]
    tensors = {
        f"{module}.weight": None,
        f"{module}.weight_packed": codes[:, ::2] | codes[:, 1::2] << 4,
        f"{module}.weight_scale": scales,
        f"{module}.weight_global_scale": torch.tensor([128.0]),
        f"{module}.input_global_scale": INPUT_SCALE.clone(),
    }
    return tensors, values * scales.float().repeat_interleave(16, dim=1) / 128


def save_mixed(model, folder, modules):
    model.save_pretrained(folder)
    form = SCALAR.but(config=two_groups("NVFP4", ["re:.*mlp.*proj"]), shape=lambda grid: (1,))
    reals = quantize_folder(folder, form, modules)
    for module in modules:
        tensors, reals[f"{module}.weight"] = nvfp4(module, *reals[f"{module}.weight"].shape)
        edit_tensors(folder, tensors)
    return reals


@pytest.mark.slow
def test_nvfp4_layers_run_on_vllms_method(tmp_path, log, monkeypatch):
    """On its emulation of NVFP4, which it does not offer on a CPU by itself."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
        ref_nvfp4_quant_dequant,
    )
    from vllm.platforms import PlatformEnum

    def round_input(module, inputs):
        return ref_nvfp4_quant_dequant(inputs[0][0], INPUT_SCALE, 16)[None]

    emulation = [linear.EmulationNvFp4LinearKernel]
    monkeypatch.setitem(linear._POSSIBLE_NVFP4_KERNELS, PlatformEnum.CPU, emulation)
    reals = save_mixed(random_model("qwen3", num_hidden_layers=1), tmp_path, MLP)
    want = simulate(dequantized_model(tmp_path, reals), MLP, block=None)
    for module in MLP:
        want.get_submodule(module).register_forward_pre_hook(round_input)
    with ours(tmp_path) as llm:
        assert_same_model(llm, want)
    assert "2 linear layers on cpu" in log.text
    assert "2 other layers run on vLLM's compressed-tensors." in log.text
    with pytest.raises(CheckpointError, match="this command cannot read them"):
        inspect_model(str(tmp_path), Layout())


@pytest.mark.slow
def test_a_fused_layer_in_two_formats_is_refused(tmp_path):
    save_mixed(random_model("qwen3", num_hidden_layers=1), tmp_path, MLP[1:])
    with pytest.raises(ValueError, match="up_proj is in another format than"), ours(tmp_path):
        pass


@pytest.mark.slow
def test_a_layer_that_vllm_cannot_run_here_is_named(tmp_path):
    model = moe_model("qwen3_moe", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    experts = [n.removesuffix(".weight") for n in read_tensors(tmp_path) if ".experts." in n]
    save_mixed(model, tmp_path, experts)
    with (
        pytest.raises(ValueError, match=r"mlp.experts is left to .* cannot run it"),
        ours(tmp_path),
    ):
        pass


@pytest.mark.slow
def test_a_checkpoint_with_no_layer_of_ours_is_refused(tmp_path):
    random_model("qwen3", num_hidden_layers=1).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=FP8_CONFIG | {"store_dtype": "mxfp4"})
    with (
        pytest.raises(ValueError, match="none of this checkpoint's weights is FP8"),
        ours(tmp_path),
    ):
        pass


def test_modelopts_mixed_precision():
    def scheme(*algorithms):
        config = modelopt("MIXED_PRECISION")
        layers = {f"layers.{n}.mlp": {"quant_algo": each} for n, each in enumerate(algorithms)}
        config["quantization"]["quantized_layers"] = layers
        return read_scheme(config)

    assert scheme("FP8", "NVFP4").other_method == "modelopt_mixed"
    assert scheme("FP8", "FP8_PB_WO").other_method is None
    assert scheme("FP8", "FP8_PB_WO", "NVFP4").blocks == ((-1, -1), (128, 128))
    with pytest.raises(CheckpointError, match="nvfp4"):
        scheme("NVFP4")


def test_whose_each_tensor_is():
    tensors = {
        "blocks.weight": ("F8_E4M3", (256, 256)),
        "blocks.weight_scale": ("U8", (2, 2)),
        "plain.weight": ("BF16", (256, 256)),
        "mxfp8.weight": ("F8_E4M3", (256, 256)),
        "mxfp8.weight_scale": ("U8", (256, 8)),
        "int8.weight": ("I8", (256, 256)),
        "int4.weight_packed": ("I32", (256, 32)),
        "mlp.experts.7.up_proj.weight": ("U8", (256, 128)),
        "mlp.experts.7.up_proj.weight_scale": ("F8_E4M3", (256, 16)),
    }
    kept, theirs = split_by_owner({name: Header(*each, 0) for name, each in tensors.items()})
    assert list(kept) == list(tensors)[:5]
    assert theirs == {"int8", "int4", "mlp.experts"}
