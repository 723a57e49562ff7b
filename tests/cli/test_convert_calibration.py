import json
import re

import pytest
import torch

from blockfp8 import quantize_q3k
from blockfp8.convert import calibration
from blockfp8.convert.calibration.text import load_tokenizer, tokenize
from blockfp8.text.prompts import SAMPLE, read_prompts
from tests import oracle
from tests.checkpoint.forms import edit_config, edit_tensors, read_config, read_tensors
from tests.cli.converting import convert, refusal
from tests.engine import VOCABULARY
from tests.serving.models import (
    dequantized_model,
    moe_model,
    random_model,
    save_bytewise_tokenizer,
    save_fp8,
)
from tests.serving.tiny import tiny_model

pytestmark = pytest.mark.slow

BRIEFLY = "--tokens", "2560"
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}


def save(model, folder):
    model.save_pretrained(folder)
    save_bytewise_tokenizer(folder)
    return model


def as_stored(folder):
    """The model that the folder's tensors stand for."""
    tensors = read_tensors(folder)
    for name in [name for name in tensors if name.endswith("weight")]:
        if (scales := tensors.pop(f"{name}_scale_inv", None)) is not None:
            codes = tensors[name].view(torch.uint8)
            tensors[name] = oracle.dequantize(codes, scales, (128, 128)).float()
        elif tensors[name].dtype == torch.uint8:
            tensors[name] = oracle.dequantize_q3k(tensors[name])
    return dequantized_model(folder, tensors)


def windows_of(file, folder, tokens):
    return tokenize(load_tokenizer(folder, None), read_prompts(file), tokens)


@torch.no_grad()
def divergence(source, result, windows):
    want, got = (model(windows).logits[:, :-1].log_softmax(-1) for model in (source, result))
    return float((want.exp() * (want - got)).sum(-1).mean())


def layout(folder):
    return {name: (each.dtype, each.shape) for name, each in read_tensors(folder).items()}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3"])
def test_by_default_it_is_nearer_to_its_source_in_the_same_format(source, out, tmp_path, kind):
    model = save(tiny_model(kind), source)
    assert "Calibrated on 2048 tokens" in convert(source, out, "q3k", *BRIEFLY)
    plain = tmp_path / "plain"
    assert "Calibrated" not in convert(source, plain, "q3k", "--no-calibrate")
    assert layout(out) == layout(plain) and read_config(out) == read_config(plain)
    windows = windows_of(SAMPLE, source, 2048)
    ours, theirs = (divergence(model, as_stored(each), windows) for each in (out, plain))
    assert ours < 0.7 * theirs


def test_the_distance_is_the_written_models_on_held_out_text(source, out):
    """From FP8, with experts of which the down projections stay so."""
    save_fp8(moe_model("qwen3_moe", **WIDE), source)
    save_bytewise_tokenizer(source)
    printed = convert(source, out, "q3k", "--calibrate", str(SAMPLE), *BRIEFLY)
    want = divergence(as_stored(source), as_stored(out), windows_of(SAMPLE, source, 2560)[-1:])
    [said] = re.findall(r"On 511 others, against the source: mean KL divergence ([\d.]+)", printed)
    assert float(said) == pytest.approx(want, abs=1e-3) and want > 0.01


def test_an_expert_that_no_token_reaches_is_rounded_by_its_weights(source, out):
    model = tiny_model("deepseek_v3")
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([2, 2, 0, 2]))
    save(model, source)
    convert(source, out, "q3k", *BRIEFLY)
    reals, written = read_tensors(source), read_tensors(out)
    plain = {
        name
        for name, blocks in written.items()
        if blocks.dtype == torch.uint8 and blocks.equal(quantize_q3k(reals[name]).blocks)
    }
    parts = "gate", "up", "down"
    assert plain == {f"model.layers.1.mlp.experts.2.{part}_proj.weight" for part in parts}


def test_size_goes_to_the_layer_that_gains_most(source, out, tmp_path):
    model = tiny_model("llama", num_hidden_layers=3)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.data /= 30
        layer.mlp.down_proj.weight.data /= 30 if number != 1 else 1
        layer.mlp.up_proj.weight.data /= 3
    save(model, source)
    convert(source, least := tmp_path / "least", "q3k", *BRIEFLY)
    size = sum(each.nbytes for each in read_tensors(least).values())
    printed = convert(source, out, "q3k", *BRIEFLY, "--size", f"{size / 1000 + 40}KB")
    assert "keeps these in FP8: model.layers.1.mlp.down_proj." in printed
    assert size < sum(each.nbytes for each in read_tensors(out).values()) <= size + 40_000
    windows = windows_of(SAMPLE, source, 2048)
    assert divergence(model, as_stored(out), windows) < divergence(model, as_stored(least), windows)

    other = tmp_path / "other"
    assert f"({size} bytes)" in refusal(source, other, "q3k", "--size", f"{(size - 1) / 1000}KB")
    assert "Use --format fp8" in refusal(source, other, "q3k", *BRIEFLY, "--size", "1GB")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: [each.unlink() for each in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: edit_config(folder, model_type="novel"), "no model_type 'novel'"),
        (lambda folder: edit_tensors(folder, {"model.norm.weight": None}), "checkpoint lacks"),
        (
            lambda folder: random_model("llama", vocab_size=99, **WIDE).save_pretrained(folder),
            "no embedding",
        ),
    ],
)
def test_a_model_that_cannot_be_run_is_rounded_plainly_unless_asked(source, out, spoil, cause):
    save(random_model("llama", **WIDE), source)
    spoil(source)
    assert cause in refusal(source, out, "q3k", "--calibrate")
    printed = convert(source, out, "q3k")
    assert "It is not calibrated" in printed and cause in printed
    name = "model.layers.0.mlp.up_proj.weight"
    assert read_tensors(out)[name].equal(quantize_q3k(read_tensors(source)[name]).blocks)


@pytest.mark.parametrize(("kind", "cause"), [("falcon", "plain linear"), ("falcon_h1", "Mamba")])
def test_layers_that_would_not_be_streamed_in_little_memory_are_not_run(source, out, kind, cause):
    save(tiny_model(kind), source)
    printed = convert(source, out, "q3k")
    assert cause in printed and "Calibrated on" not in printed


def test_a_config_cannot_choose_code_to_run(source, out):
    save(tiny_model("llama", num_hidden_layers=1), source)
    edit_config(source, attn_implementation="absent", _attn_implementation="absent")
    assert "Calibrated on" in convert(source, out, "q3k", *BRIEFLY)


def test_with_a_large_vocabulary_fewer_tokens_are_scored(source, out, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_LOGITS", 128 * VOCABULARY)
    model = save(tiny_model("llama", num_hidden_layers=1), source)
    printed = convert(source, out, "q3k", "--calibrate", str(SAMPLE), *BRIEFLY)
    [window] = windows_of(SAMPLE, source, 2560)[-1:]
    loss = torch.nn.functional.cross_entropy(model(window[None]).logits[0, ::4], window[1::4])
    [said] = re.findall(r"On 128 others, .* for ([\d.]+)\.", printed)
    assert float(said) == pytest.approx(loss.exp().item(), abs=0.01)


def test_text_gives_the_same_bytes_however_it_was_saved(source, tmp_path):
    save(tiny_model("llama", num_hidden_layers=1), source)
    text = SAMPLE.read_text().strip()
    files = {
        "clean.txt": text.encode(),
        "notepad.txt": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "records.jsonl": json.dumps({"text": text}).encode(),
    }
    written = set()
    for name, content in files.items():
        (file := tmp_path / name).write_bytes(content)
        convert(source, out := tmp_path / file.stem, "q3k", f"--calibrate={file}", *BRIEFLY)
        written.add((out / "model.safetensors").read_bytes())
    assert len(written) == 1


def test_what_cannot_be_calibrated_is_refused(source, out, tmp_path):
    save(tiny_model("llama"), source)
    (short := tmp_path / "short.txt").write_text("Too short.")
    assert "has 12 tokens, and" in refusal(source, out, "q3k", "--calibrate", str(short))
    assert "absent.txt" in refusal(source, out, "q3k", "--calibrate", "absent.txt")
    assert "--calibrate does not apply to --format fp8" in refusal(
        source, out, "fp8", "--calibrate"
    )
    assert "--size does not apply" in refusal(source, out, "q3k", "--no-calibrate", "--size", "1GB")
    assert "contradicts" in convert(
        source, out, "q3k", "--calibrate", "--no-calibrate", exit_code=2
    )
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(source, {name: torch.full((256, 256), torch.inf)})
    assert f"{name} holds NaN" in refusal(source, out, "q3k", *BRIEFLY)
