import json

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from blockfp8 import quantize_q3k
from blockfp8.cli import app
from tests import oracle
from tests.checkpoint.forms import (
    FORMS,
    FP8,
    edit_config,
    edit_tensors,
    is_projection,
    read_config,
    read_tensors,
    toy_folder,
)
from tests.cli.converting import convert, refusal
from tests.targets import same_bits

UP, DOWN = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "down"))


def inspect(folder, exit_code=0):
    result = CliRunner().invoke(app, ["inspect", str(folder), "--json"], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def test_from_bf16_and_back(source, out, tmp_path):
    reals = toy_folder(source)
    printed = convert(source, out, "q3k", "--keep-fp8", "0.self_attn.k_proj", "--ignore", "o_proj")
    assert "2 of the weights, such as model.layers.0.self_attn.q_proj.weight, run in" in printed
    assert "down_proj.weight, have inputs that are not a multiple of 256. They stay FP8" in printed
    assert all(count in printed for count in ("7 in Q3_K", "5 in FP8", "6 in BF16"))
    written, stands_for = read_tensors(out), dict(reals)
    for name, real in reals.items():
        if not is_projection(name) or "o_proj" in name:
            assert same_bits(written.pop(name), real)
        elif "down_proj" in name or "0.self_attn" in name:
            codes, scales = oracle.quantize(real, (128, 128))
            assert same_bits(written.pop(name), codes)
            assert same_bits(written.pop(f"{name}_scale_inv"), scales)
            stands_for[name] = oracle.dequantize(codes, scales, (128, 128)).float()
        else:
            assert torch.equal(written[name], quantize_q3k(real).blocks)
            stands_for[name] = oracle.dequantize_q3k(written.pop(name))
    assert not written
    worst = max(oracle.error(stands_for[name], real.double()) for name, real in reals.items())
    assert f"Worst error: {worst:.2%}" in printed

    config = read_config(out)["quantization_config"]
    assert "lm_head" in config.pop("modules_to_not_convert")
    assert config == {
        "quant_method": "blockfp8",
        "format": "q3k",
        "version": 1,
        "weight_block_size": [128, 128],
    }
    served = {
        m: each["served"] for each in json.loads(inspect(out))["layers"] for m in each["modules"]
    }
    assert served[UP.removesuffix(".weight")] == "Q3_K, blocks of 256"
    assert served[DOWN.removesuffix(".weight")] == "FP8, 128x128 blocks"

    convert(out, tmp_path / "bf16", "bf16")
    back = read_tensors(tmp_path / "bf16")
    assert back.keys() == reals.keys() and "quantization_config" not in read_config(
        tmp_path / "bf16"
    )
    assert all(same_bits(back[name], stands_for[name].bfloat16()) for name in reals)


@pytest.mark.parametrize("form", [name for name in FORMS if "mxfp8" not in name])
def test_from_each_dialect_what_stays_fp8_keeps_its_values(source, out, tmp_path, form):
    reals, stored = toy_folder(source, FORMS[form]), read_tensors(source)
    convert(source, out, "q3k")
    written = read_tensors(out)
    assert torch.equal(written[UP], quantize_q3k(reals[UP]).blocks)
    assert same_bits(written[DOWN], stored[DOWN]) and not any(
        n.startswith(UP + "_") for n in written
    )
    convert(out, tmp_path / "bf16", "bf16")
    assert same_bits(read_tensors(tmp_path / "bf16")[DOWN], reals[DOWN].bfloat16())


def test_transposed_fp8_stacks_are_taken_apart(source, out):
    toy_folder(source, FORMS["deepseek"])
    stacks, reals = {}, {}
    for name, shape in ("gate_up_proj", (2, 256, 1024)), ("down_proj", (2, 512, 256)):
        pairs = [oracle.quantize(matrix, (128, 128)) for matrix in torch.randn(shape)]
        codes, scales = map(torch.stack, zip(*pairs, strict=True))
        name = f"model.layers.0.mlp.experts.{name}"
        stacks |= {name: codes.view(FP8), f"{name}_scale_inv": scales}
        reals[name] = oracle.dequantize(*pairs[1], (128, 128)).float().T
    save_file(stacks, source / "model.safetensors")
    convert(source, out, "q3k")
    gate_up, down = reals.values()
    for name, real in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
        got = read_tensors(out)[f"model.layers.0.mlp.experts.1.{name}_proj.weight"]
        assert torch.equal(got, quantize_q3k(real).blocks)


def test_q3k_is_never_rounded_again(source, out, tmp_path):
    toy_folder(tmp_path / "bf16")
    convert(tmp_path / "bf16", source, "q3k")
    assert "a second time" in refusal(source, out, "fp8")
    assert "--keep-fp8 would round" in refusal(source, out, "q3k", "--keep-fp8", "up_proj")
    assert "Worst error: 0," in convert(source, out, "q3k")
    assert torch.equal(read_tensors(out)[UP], read_tensors(source)[UP])


def test_what_cannot_be_done_is_refused(source, out):
    reals = toy_folder(source)
    assert "--block does not apply" in refusal(source, out, "q3k", "--block", "tensor")
    assert "--keep-fp8 does not apply" in refusal(source, out, "fp8", "--keep-fp8", "mlp")
    assert "no layer is left" in refusal(source, out, "q3k", "--keep-fp8", "layers")
    reals[UP][7, 9] = torch.nan
    edit_tensors(source, {UP: reals[UP]})
    assert f"{UP} holds NaN" in refusal(source, out, "q3k")
    (source / "model.safetensors").rename(source / "consolidated.safetensors")
    (source / "config.json").rename(source / "params.json")
    assert "not Mistral's" in refusal(source, out, "q3k")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version=2"),
        ({"version": True}, "version=True"),
        ({"version": None}, "version=None"),
        ({"format": "q4k"}, "format='q4k'"),
    ],
)
def test_an_unknown_version_is_refused_by_name(source, out, change, message):
    toy_folder(source)
    convert(source, out, "q3k")
    edit_config(out, quantization_config=read_config(out)["quantization_config"] | change)
    assert message in inspect(out, exit_code=1)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({UP: torch.zeros(320, 111, dtype=torch.uint8)}, f"{UP} is not Q3_K"),
        ({f"{UP}_scale_inv": torch.ones(3, 2)}, f"{UP} is not Q3_K"),
        ({UP: torch.zeros(320, 256)}, "all of them must be Q3_K or none"),
    ],
)
def test_tensors_that_do_not_fit_are_named(source, out, tensors, message):
    toy_folder(source)
    convert(source, out, "q3k")
    edit_tensors(out, tensors)
    assert message in inspect(out, exit_code=1)
