import json

import pytest
import torch

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.convert import steps, writer
from blockfp8.measure.inspection import inspect_model
from blockfp8.measure.sharding import Layout
from tests import oracle
from tests.checkpoint.forms import (
    FORMS,
    FP8,
    Form,
    edit_config,
    edit_tensors,
    is_projection,
    read_config,
    read_tensors,
    toy_folder,
)
from tests.cli.converting import convert, refusal
from tests.targets import same_bits

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("format", "suffix", "options", "block"),
    [
        ("fp8", "_scale_inv", [], (128, 128)),
        ("fp8", "_scale_inv", ["--pow2"], (128, 128)),
        ("compressed-tensors", "_scale", ["--block", "tensor"], (-1, -1)),
    ],
)
def test_from_bf16(source, out, monkeypatch, format, suffix, options, block):
    monkeypatch.setattr(writer, "SHARD_BYTES", 200_000)
    reals = toy_folder(source, width=384)
    printed = convert(source, out, format, *options, "--ignore", "layers.0.*.o_proj")
    written, errors = read_tensors(out), {}
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == written.keys()
    for name, real in reals.items():
        if is_projection(name) and "0.self_attn.o_proj" not in name:
            codes, scales = oracle.quantize(real, block, "--pow2" in options)
            assert same_bits(written.pop(name), codes)
            assert same_bits(written.pop(name + suffix).view(scales.shape), scales)
            errors[name] = oracle.error(oracle.dequantize(codes, scales, block), real.double())
        else:
            assert same_bits(written.pop(name), real)
    assert not written
    worst = max(errors, key=errors.get)
    assert f"Worst error: {errors[worst]:.2%}, in {worst}" in printed
    assert "Weight matrices: 13 in FP8 (" in printed and "), 5 in BF16." in printed
    assert read_config(out)["quantization_config"]["quant_method"] == format
    assert ("scale_fmt" in read_config(out)["quantization_config"]) == ("--pow2" in options)


@pytest.mark.parametrize("name", FORMS)
def test_from_each_dialect_no_value_and_no_scale_changes(tmp_path, source, name):
    form = FORMS[name]
    reals, stored = toy_folder(source, form, width=384), read_tensors(source)
    scales = stored[UP.replace("weight", form.scale_name)]
    steps = [("compressed-tensors", "_scale")] + [("fp8", "_scale_inv")] * (form.block != (1, -1))
    if form.block[1] == 32:
        steps, scales = (
            [("mxfp8", "_scale")],
            scales.view(torch.uint8).repeat_interleave(form.block[0], 0),
        )
    else:
        scales = (
            scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        ).float()
    if form.block in [(256, 256), (48, 128)]:  # these are repeated over the usual blocks
        rows, columns = (
            torch.arange(0, 384, 1 if form.block[0] % 128 else 128),
            torch.tensor([0, 128]),
        )
        scales = scales[rows // form.block[0]][:, columns // form.block[1]]
    for format, suffix in steps:
        assert "Worst error: 0," in convert(source, tmp_path / format, format)
        written = read_tensors(source := tmp_path / format)
        assert len(written) == len(stored) and not (source / "hf_quant_config.json").exists()
        assert all(same_bits(written[weight], stored[weight]) for weight in reals)
        assert same_bits(written[UP + suffix].flatten(), scales.flatten())
        assert read_config(source)["quantization_config"].get("scale_fmt") == form.config.get(
            "scale_fmt"
        )

    convert(source, tmp_path / "bf16", "bf16")
    written = read_tensors(tmp_path / "bf16")
    assert written.keys() == reals.keys()
    assert all(same_bits(written[name], real.bfloat16()) for name, real in reals.items())
    assert "quantization_config" not in read_config(tmp_path / "bf16")


def test_to_mxfp8(source, out):
    reals = toy_folder(source)
    assert "Weight matrices: 14 in MXFP8 (1x32 groups)" in convert(source, out, "mxfp8")
    written, (codes, scales) = read_tensors(out), oracle.quantize(reals[UP], (1, 32), pow2=True)
    assert same_bits(written[UP], codes) and written[f"{UP}_scale"].dtype == torch.uint8
    assert same_bits(written[f"{UP}_scale"], scales.to(torch.float8_e8m0fnu))
    assert read_config(out)["quantization_config"]["format"] == "mxfp8-quantized"


@pytest.mark.parametrize("name", ["deepseek", "ministral"])
def test_pow2_rounds_fp8_again_and_says_what_that_adds(source, out, tmp_path, name):
    block, reals = FORMS[name].block, toy_folder(source, FORMS[name], width=384)
    printed, written, errors = convert(source, out, "fp8", "--pow2"), read_tensors(out), []
    for weight in filter(is_projection, reals):
        codes, scales = oracle.quantize(reals[weight], block, pow2=True)
        assert same_bits(written[weight], codes)
        assert same_bits(written[f"{weight}_scale_inv"].view(scales.shape), scales)
        errors.append(oracle.error(oracle.dequantize(codes, scales, block), reals[weight].double()))
    assert "a second time" in printed and f"Worst error: {max(errors):.2%}" in printed
    config = read_config(out)["quantization_config"]
    assert (config["scale_fmt"], config["activation_scheme"]) == ("ue8m0", "dynamic")
    again = convert(out, tmp_path / "again", "fp8", "--pow2")
    assert "Worst error: 0," in again and "a second time" not in again


def test_one_scale_a_tensor_can_be_repeated_over_blocks(source, out):
    toy_folder(source, FORMS["ministral"], width=384)
    convert(source, out, "fp8", "--block", "128x128")
    config = read_config(out)["quantization_config"]
    assert (config["quant_method"], config["activation_scheme"]) == ("fp8", "dynamic")
    assert not any("activation_scale" in name for name in read_tensors(out))
    scale = f"{UP}_scale_inv"
    assert torch.equal(read_tensors(out)[scale], read_tensors(source)[scale].expand(3, 2))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("deepseek", ["mxfp8"], "--format mxfp8 would round FP8 weights a second time"),
        ("mxfp8, modelopt", ["fp8"], "--format fp8 would round MXFP8 weights a second time"),
        ("deepseek", ["fp8", "--block", "tensor"], "--block tensor would round"),
        (
            "deepseek",
            ["fp8", "--ignore", "up_proj"],
            "--ignore would round model.layers.0.mlp.up_proj",
        ),
        ("deepseek", ["bf16", "--pow2"], "--pow2 does not apply"),
        ("modelopt, per channel", ["fp8"], "--format fp8 has no scales per channel"),
        ("modelopt, per channel", ["compressed-tensors", "--block", "128x128"], "128x128 would"),
    ],
)
def test_options_that_would_round_again_are_refused(source, out, name, arguments, message):
    toy_folder(source, FORMS[name])
    assert message in refusal(source, out, *arguments)


def test_only_the_kv_caches_scales_are_dropped_or_renamed(source, out, tmp_path):
    toy_folder(source, FORMS["modelopt, per tensor"])
    attention, other = "model.layers.0.self_attn", "model.layers.0.altup.correct_output_scale"
    edit_tensors(source, {f"{attention}.k_proj.k_scale": torch.ones(()), other: torch.ones(4)})
    convert(source, out, "compressed-tensors")
    assert {f"{attention}.k_scale", other} <= read_tensors(out).keys()
    convert(source, tmp_path / "bf16", "bf16")
    assert [name for name in read_tensors(tmp_path / "bf16") if "scale" in name] == [other]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("width", [128, 256])  # with either, one stack's matrices are square
def test_stacks_are_taken_apart_whichever_way_they_lie(source, out, width, is_transposed):
    toy_folder(source, layers=0)
    edit_config(source, model_type="qwen3_moe")
    experts = "model.layers.0.mlp.experts"
    stacks = {
        "gate_up_proj": torch.randn(2, 2 * width, 256),
        "down_proj": torch.randn(2, 256, width),
    }
    stored = {name: stack.mT if is_transposed else stack for name, stack in stacks.items()}
    edit_tensors(source, {f"{experts}.{name}": s.contiguous() for name, s in stored.items()})
    convert(source, out, "compressed-tensors")
    for name, real in ("up", stacks["gate_up_proj"][1, width:]), ("down", stacks["down_proj"][1]):
        codes = read_tensors(out)[f"{experts}.1.{name}_proj.weight"]
        assert same_bits(codes, oracle.quantize(real, (128, 128))[0])


def test_one_scale_for_a_whole_stack_converts_to_bf16(source, out):
    toy_folder(source, FORMS["modelopt, per tensor"], layers=0)
    stack, values = "model.layers.0.feed_forward.experts.down_proj", torch.randn(3, 8, 16).to(FP8)
    edit_tensors(source, {stack: values, f"{stack}_weight_scale": torch.tensor(2.0)})
    convert(source, out, "bf16")
    assert torch.equal(read_tensors(out)[stack], 2 * values.bfloat16())


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8", FP8), ("compressed-tensors", torch.bfloat16)]
)
def test_llama_4s_queries_get_only_scales_that_vllm_can_load(source, out, format, dtype):
    toy_folder(source, width=768)
    edit_config(source, model_type="llama4_text")
    convert(source, out, format)
    assert read_tensors(out)["model.layers.0.self_attn.q_proj.weight"].dtype == dtype


def test_under_mxfp8_what_is_joined_to_a_reordered_weight_is_fp8_too(source, out):
    toy_folder(source, width=328)  # off the grid, which gives it our own label
    edit_tensors(source, {"model.layers.0.mlp.down_proj.weight": torch.ones(4096, 328)})
    edit_config(source, model_type="llama4_text")
    printed = convert(source, out, "mxfp8")
    for count in "8 in MXFP8", "4 in FP8 (one scale a tensor)", "2 in FP8 (128x128 blocks)":
        assert count in printed


def test_zero_blocks_stay_zero(source, out, tmp_path):
    weight = toy_folder(source)[UP]
    weight[128:256] = 0
    edit_tensors(source, {UP: weight, UP.replace("up", "gate"): weight * 0})
    assert "nan" not in convert(source, out, "fp8")
    convert(out, tmp_path / "back", "bf16")
    back = read_tensors(tmp_path / "back")
    assert not back[UP][128:256].any() and not back[UP.replace("up", "gate")].any()


@pytest.mark.parametrize(
    ("form", "name", "value", "format"),
    [
        (None, UP, torch.nan, "fp8"),
        (None, UP, -torch.inf, "fp8"),
        (None, "lm_head.weight", torch.nan, "fp8"),
        (Form(), UP, torch.nan, "bf16"),
        (Form(), UP, torch.nan, "compressed-tensors"),
    ],
)
def test_a_nan_weight_is_refused_by_name(source, out, form, name, value, format):
    toy_folder(source, form)
    weight = read_tensors(source)[name]
    spoiled = weight.float()
    spoiled[-1, -1] = value
    edit_tensors(source, {name: spoiled.to(weight.dtype)})
    assert f"{name} holds NaN" in refusal(source, out, format)


def test_ignore_cannot_take_a_whole_projection_of_experts_and_a_typo_is_refused(source, out):
    toy_folder(source)
    names = [f"model.layers.0.mlp.experts.{expert}.up_proj.weight" for expert in (0, 1)]
    downs = [name.replace("up_proj", "down_proj") for name in names]
    edit_tensors(source, {name: torch.ones(4, 4) for name in names + downs})
    printed = refusal(source, out, "fp8", "--ignore", "experts.*.down_proj")
    assert f"{downs[0]} is unquantized" in printed
    printed = refusal(source, out, "fp8", "--ignore", "experts", "--ignore", "down_porj")
    assert "--ignore 'down_porj' names no layer" in printed and "mean 'down_proj'?" in printed
    convert(source, out, "fp8", "--ignore", "experts")
    assert read_tensors(out)[names[0]].dtype == torch.float32 and read_tensors(out)[UP].dtype == FP8


def test_only_layers_that_fp8_applies_to_can_be_kept_in_it(source, out):
    toy_folder(source)
    assert "--keep-fp8 'lm_head' names no" in refusal(source, out, "q3k", "--keep-fp8", "lm_head")
    edit_tensors(source, {"lm_head.weight": None})
    convert(source, out, "fp8", "--ignore", "lm_head")  # which a tied model has no tensor for


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_bf16_leaves_no_other_real_numbers(source, out, dtype, monkeypatch):
    monkeypatch.setattr(steps, "COPY_BYTES", 40_000)
    reals = {name: torch.randn(t.shape).to(dtype) for name, t in toy_folder(source).items()}
    exact = {
        "model.layers.0.mlp.gate.e_score_correction_bias": torch.rand(4),
        "ids": torch.arange(3).int(),
    }
    mask = torch.tensor([torch.finfo(torch.float32).min, -torch.inf])
    edit_tensors(source, reals | exact)
    name = str(dtype).removeprefix("torch.")
    edit_config(source, dtype=name, vision_config={"torch_dtype": name})
    worst = max(oracle.error(real.bfloat16(), real.double()) for real in reals.values())
    assert f"Worst error: {worst:.2%}" in convert(source, out, "bf16")
    written, want = read_tensors(out), {n: real.bfloat16() for n, real in reals.items()} | exact
    assert all(written[n].dtype == t.dtype and same_bits(written[n], t) for n, t in want.items())
    assert name not in (out / "config.json").read_text().replace("bfloat16", "")

    edit_tensors(source, {"mask": mask})
    convert(source, out / "again", "bf16")
    assert read_tensors(out / "again")["mask"].isfinite().tolist() == [True, False]


def test_float16s_largest_weight_stays_finite_under_pow2(source, out):
    weight = toy_folder(source)[UP].half()
    weight[0, 0] = 65504
    edit_tensors(source, {UP: weight})
    convert(source, out, "fp8", "--pow2")
    written = read_tensors(out)
    assert written[UP][0, 0].float() * written[f"{UP}_scale_inv"][0, 0] == 61440


EXPERTS = "model.layers.0.mlp.experts"


def test_stacks_with_a_bias_are_refused_here_as_by_inspect(source, out):
    shapes = {"gate_up_proj": (2, 8, 8), "down_proj": (2, 4, 8), "down_proj_bias": (2, 8)}
    message = f"{EXPERTS} are stacks with a bias"
    toy_folder(source)
    edit_tensors(source, {f"{EXPERTS}.{name}": torch.ones(shape) for name, shape in shapes.items()})
    assert message in refusal(source, out, "fp8")
    with pytest.raises(CheckpointError, match=message):
        inspect_model(str(source), Layout())
    convert(source, out, "fp8", "--ignore", "experts")


@pytest.mark.parametrize(("name", "shape"), [("fc1.weight", (2, 4, 4)), ("mlp.w1", (8, 4))])
def test_experts_in_an_unknown_layout_are_passed_over_only_if_named(source, out, name, shape):
    toy_folder(source)
    edit_tensors(source, {f"{EXPERTS}.{name}": torch.ones(shape)})
    assert f"{name} holds experts in a layout" in refusal(source, out, "fp8")
    convert(source, out, "fp8", "--ignore", "experts")
    assert torch.equal(read_tensors(out)[f"{EXPERTS}.{name}"], torch.ones(shape))


def test_a_bf16_deepseek_v4_is_not_sent_to_its_bf16_model(source, out):
    toy_folder(source)
    for changes in {"expert_dtype": "fp4"}, {"model_type": "deepseek_v4"}:
        edit_config(source, **changes)
        message = refusal(source, out, "fp8")
        assert "--quantization blockfp8" in message and "BF16" not in message


def test_a_qkv_whose_order_vllm_takes_from_its_type_is_not_quantized(source, out):
    toy_folder(source)
    edit_tensors(source, {"model.layers.2.self_attn.qkv_proj.weight": torch.ones(768, 256)})
    edit_config(source, model_type="mimo_v2", num_key_value_heads=2)
    assert "--ignore qkv_proj" in refusal(source, out, "fp8")


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "falcon"])
def test_it_quantizes_what_inspect_foresees(source, out, model_type):
    toy_folder(source)
    others = ["score", "h.0.attn.c_attn", "h.0.query_key_value", "visual.blocks.0.fc"]
    edit_tensors(source, {f"{name}.weight": torch.ones(384, 128) for name in others})
    edit_config(source, model_type=model_type)
    convert(source, out, "fp8")
    before, after = (
        {
            m
            for each in inspect_model(str(folder), Layout()).layers
            if "FP8" in each.served
            for m in each.modules
        }
        for folder in (source, out)
    )
    assert before == after and before & set(others) == set(others[1:3])


def label(folder):
    return read_config(folder)["quantization_config"]["quant_method"]


@pytest.mark.parametrize(
    ("format", "odd", "spared"),
    [
        ("fp8", "v", "qkv"),
        ("compressed-tensors", "k", "qkv"),
        ("compressed-tensors", "v", ""),
        ("fp8", "o", "o"),
    ],
)
def test_a_few_layers_that_others_would_misread_stay_unquantized(source, out, format, odd, spared):
    toy_folder(source, width=384)
    attention = "model.layers.0.self_attn"
    edit_tensors(source, {f"{attention}.{odd}_proj.weight": torch.ones(192, 256)})
    assert ("They stay unquantized" in convert(source, out, format)) == bool(spared)
    written = read_tensors(out)
    plain = {name for name in written if is_projection(name) and written[name].dtype != FP8}
    assert label(out) == format and plain == {f"{attention}.{x}_proj.weight" for x in spared}


@pytest.mark.parametrize(
    ("form", "width"),
    [(None, 320), ("deepseek", 320), ("compressed-tensors, old string, weight only", 384)],
)
def test_what_others_would_misread_gets_our_label(source, out, form, width):
    toy_folder(source, FORMS.get(form), width=width)
    assert "labelled blockfp8" in convert(source, out, "fp8")
    found, before = (inspect_model(str(folder), Layout()) for folder in (out, source))
    assert label(out) == "blockfp8" and read_tensors(out)[UP].dtype == FP8
    assert found.scheme.activations == (before.scheme.activations if form else "1x128")


def test_reordered_weights_cannot_be_given_blocks(source, out):
    toy_folder(source)
    edit_tensors(source, {"h.0.c_fc.weight": torch.ones(128, 128)})
    edit_config(source, model_type="gpt2")
    assert "only one scale" in refusal(source, out, "fp8", "--block", "128x128")


def test_a_folder_off_the_grid_from_the_first_release_still_opens(source, out):
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    config |= {"weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]}
    reals = toy_folder(source, Form(config))
    stack = "model.layers.0.block_sparse_moe.output_linear.weight"
    stored, reals[stack] = Form().quantize(stack, torch.randn(128, 128))
    edit_tensors(source, {name: tensor[None] for name, tensor in stored.items()})
    assert (
        sum(
            len(each.modules)
            for each in inspect_model(str(source), Layout()).layers
            if "FP8" in each.served
        )
        == 15
    )
    convert(source, out, "bf16")
    written = read_tensors(out)
    assert all(same_bits(written[name].squeeze(0), real.bfloat16()) for name, real in reals.items())
