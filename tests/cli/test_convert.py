import json
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch

from blockfp8.checkpoint.convert import writer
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
    reals = toy_folder(source)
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
    assert ("off the 128 grid" in printed) == (block == (128, 128))
    assert ("scale_fmt" in read_config(out)["quantization_config"]) == ("--pow2" in options)


@pytest.mark.parametrize("name", FORMS)
def test_from_each_dialect_no_value_and_no_scale_changes(tmp_path, source, name):
    form = FORMS[name]
    reals, stored = toy_folder(source, form), read_tensors(source)
    scales = stored[UP.replace("weight", form.scale_name)]
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    steps = [("compressed-tensors", "_scale")] + [("fp8", "_scale_inv")] * (form.block != (1, -1))
    for format, suffix in steps:
        assert "Worst error: 0," in convert(source, tmp_path / format, format)
        written = read_tensors(source := tmp_path / format)
        assert len(written) == len(stored) and not (source / "hf_quant_config.json").exists()
        assert all(same_bits(written[weight], stored[weight]) for weight in reals)
        assert same_bits(written[UP + suffix].flatten(), scales.float().flatten())
        assert read_config(source)["quantization_config"].get("scale_fmt") == form.config.get(
            "scale_fmt"
        )

    convert(source, tmp_path / "bf16", "bf16")
    written = read_tensors(tmp_path / "bf16")
    assert written.keys() == reals.keys()
    assert all(same_bits(written[name], real.bfloat16()) for name, real in reals.items())
    assert "quantization_config" not in read_config(tmp_path / "bf16")


def test_one_scale_a_tensor_can_be_repeated_over_blocks(source, out):
    toy_folder(source, FORMS["ministral"])
    convert(source, out, "fp8", "--block", "128x128")
    scale = f"{UP}_scale_inv"
    assert torch.equal(read_tensors(out)[scale], read_tensors(source)[scale].expand(3, 2))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("deepseek", ["fp8", "--pow2"], "--pow2 would round"),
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
    toy_folder(source)
    edit_config(source, model_type="llama4_text")
    convert(source, out, format)
    assert read_tensors(out)["model.layers.0.self_attn.q_proj.weight"].dtype == dtype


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


def test_ignore_cannot_split_a_layers_experts_and_a_typo_is_refused(source, out):
    toy_folder(source)
    names = [f"model.layers.0.mlp.experts.{expert}.up_proj.weight" for expert in (0, 1)]
    edit_tensors(source, {name: torch.ones(4, 4) for name in names})
    assert f"{names[1]} is unquantized" in refusal(source, out, "fp8", "--ignore", "experts.1")
    printed = refusal(source, out, "fp8", "--ignore", "experts", "--ignore", "down_porj")
    assert "--ignore 'down_porj' names no layer" in printed and "mean 'down_proj'?" in printed
    convert(source, out, "fp8", "--ignore", "experts")
    assert read_tensors(out)[names[0]].dtype == torch.float32 and read_tensors(out)[UP].dtype == FP8


def test_side_files_come_along_but_no_other_weights_and_nothing_from_outside(source, out):
    toy_folder(source)
    edit_config(source, note="Grüße \ud800")
    for name in "tokenizer.json", "templates/chat.jinja", ".git/config", "pytorch_model.bin":
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(b"\xef\xbb\xbf[bold]\r\n")
    (source.parent / "secret").touch()
    (source / "vocab.txt").symlink_to("../secret")
    printed = convert(source, out, "fp8")
    assert "pytorch_model.bin" in printed and "vocab.txt is a link that leaves" in printed
    written = {str(file.relative_to(out)) for file in out.rglob("*.*")}
    assert written == {"config.json", "model.safetensors", "tokenizer.json", "templates/chat.jinja"}
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert "Grüße" in (out / "config.json").read_text() and read_config(out)["note"][-1] == "\ud800"


def test_it_never_overwrites(source, out):
    toy_folder(source)
    out.mkdir()
    convert(source, out, "fp8")  # an empty folder holds nothing to lose
    before = (out / "model.safetensors").read_bytes()
    for taken in out, source, out / "model.safetensors":
        assert "never overwrites" in convert(source, taken, "bf16", exit_code=1)
    assert (out / "model.safetensors").read_bytes() == before


def start(source, out, **options):
    command = [sys.executable, "-m", "blockfp8", "convert", source, out, "--format", "fp8"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def large_folder(folder, layers):
    """Its weights are holes in a file: 8 MiB of zeros each."""
    toy_folder(folder, layers=0)
    size = 2 * 2048 * 2048
    entries = {
        f"model.layers.{layer}.mlp.up_proj.weight": {
            "dtype": "BF16",
            "shape": [2048, 2048],
            "data_offsets": [layer * size, (layer + 1) * size],
        }
        for layer in range(layers)
    }
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + layers * size)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_leaves_nothing_that_looks_complete(source, out, ending):
    large_folder(source, layers=400)
    process = start(source, out, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not any(out.parent.glob("out.partial-*/*.safetensors")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.send_signal(ending)
    assert "Traceback" not in process.communicate()[1] and process.returncode
    assert not out.exists() and not any(out.parent.glob("out*/config.json"))
    toy_folder(source)
    assert ("is unfinished" in convert(source, out, "fp8")) == (ending == signal.SIGKILL)


@pytest.mark.slow
def test_a_write_that_fails_leaves_nothing(source, out):
    large_folder(source, layers=2)
    limit = (5 << 20,) * 2
    process = start(
        source, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert "error: [Errno 27] File too large" in process.communicate()[1]
    assert process.returncode == 1 and list(out.parent.iterdir()) == [source]


@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_size(source, tmp_path):
    peaks = []
    for layers in 10, 100:
        large_folder(source, layers)
        command = [sys.executable, "-c", PEAK, "convert", source, tmp_path / str(layers)]
        result = subprocess.run([*command, "--format", "fp8"], capture_output=True, check=True)
        peaks.append(int(result.stdout.split()[-2]))
    assert peaks[1] - peaks[0] < 100 << 10  # KiB, for 720 MiB more of weights


PEAK = """
import atexit, re
atexit.register(lambda: print(re.search("VmHWM.*", open("/proc/self/status").read())[0]))
from blockfp8.cli import app
app()
"""
