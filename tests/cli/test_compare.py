"""`blockfp8 compare` with real engines, against the same models in transformers."""

import copy
import json
import shlex

import pytest
import torch
from typer.testing import CliRunner

from blockfp8.cli import app
from evals.gsm8k import DRIFT_LIMIT
from tests.checkpoint.forms import edit_tensors, read_tensors, toy_folder
from tests.cli.converting import convert
from tests.paths import MODEL
from tests.serving.models import block_linears, moe_model, save_bytewise_tokenizer, simulate

SYSTEM = {"role": "system", "content": "Answer in a few words."}
QUESTIONS = [
    "Why do rivers wear down the rock on their way from the mountains to the sea?",
    "A baker sells 12 loaves in the morning and twice as many later. How many is that?",
]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def compare(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def save_model(folder, **changes):
    """Returns the model, and the token ids of the two chats."""
    bytewise = save_bytewise_tokenizer(folder, TEMPLATE)
    (model := moe_model("qwen3_moe", **changes)).save_pretrained(folder)
    chats = [{"messages": [SYSTEM, {"role": "user", "content": each}]} for each in QUESTIONS]
    (folder.parent / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    texts = [f"<system>{SYSTEM['content']}<user>{each}<assistant>" for each in QUESTIONS]
    return model, [bytewise.encode(text).ids for text in texts]


def logprobs(model, texts):
    """What the two chats share counts once."""
    with torch.no_grad():
        first, second = (model(torch.tensor([each[:-1]])).logits[0] for each in texts)
    shared = len(f"<system>{SYSTEM['content']}<user>") - 1
    targets = torch.tensor(texts[0][1:] + texts[1][1 + shared :])
    return torch.cat([first, second[shared:]]).log_softmax(-1), targets


def mean_kl(model, other, texts):
    (p, _), (q, _) = logprobs(model, texts), logprobs(other, texts)
    return float(torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True))


def with_one_layer_rounded(model, modules):
    other = copy.deepcopy(model)
    simulate(other, unquantized=block_linears(other).keys() - set(modules))
    for name, module in other.named_modules():
        if name.endswith(".experts") and name not in modules:
            del module.forward
    return other


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [(), pytest.param(("-tp", 2, "--enable-expert-parallel"), marks=pytest.mark.long)]
)
def test_the_report_agrees_with_transformers(tmp_path, layout):
    folder = tmp_path / r"$\x$"
    # Every token takes every expert, since a changed route would outweigh the rounding.
    model, texts = save_model(folder, num_experts_per_tok=4)
    printed = compare(
        *(folder, "--prompts", tmp_path / "chats.jsonl", "--dtype", "float32", *layout),
        *("--budget", "0.2MiB", "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"),
        *("--max-kl", 1e-4, "--additional-config", '{"blockfp8": {"backend": "cpu"}}'),
        exit_code=1,
    )
    report = json.loads((tmp_path / "out.json").read_text())
    found, (exact, targets) = report["divergence"], logprobs(model, texts)
    assert not report["passed"] and "FAILED" in printed.stdout
    assert found["tokens"] == len(targets)
    perplexity = float(torch.nn.functional.nll_loss(exact, targets).exp())
    assert found["baseline_perplexity"]["value"] == pytest.approx(perplexity, rel=1e-3)
    want = mean_kl(model, simulate(copy.deepcopy(model)), texts)
    assert found["mean_kl"]["value"] == pytest.approx(want, rel=0.15)

    assert len(report["layers"]) == 6
    for layer in report["layers"]:
        want = mean_kl(model, with_one_layer_rounded(model, layer["modules"]), texts)
        assert layer["kl"] == pytest.approx(want, rel=0.4), layer
    [line] = (each for each in printed.stdout.splitlines() if each.startswith("--additional"))
    assert json.loads(shlex.split(line)[1]) == {"blockfp8": {"ignore": report["advice"]["modules"]}}
    assert 0 < report["advice"]["extra_bytes"] <= 0.2 * 2**20
    assert folder.name in printed.stdout and folder.name in (tmp_path / "out.svg").read_text()
    assert "Ranking the layers" in printed.stderr


@pytest.mark.slow
@pytest.mark.long
def test_misplaced_scales_fail_against_a_dequantized_baseline(tmp_path):
    for name in "sound", "faulty":
        convert(MODEL, tmp_path / name, "fp8")
    # In one projection only, each block takes its neighbour's scale.
    scales = {
        n: t for n, t in read_tensors(tmp_path / "sound").items() if "down_proj.weight_s" in n
    }
    edit_tensors(tmp_path / "faulty", {name: grid.roll(1, dims=1) for name, grid in scales.items()})
    options = "--baseline", tmp_path / "sound", "--tokens", 128, "--json", tmp_path / "out.json"
    assert "FAILED" in compare(tmp_path / "faulty", *options, exit_code=1).stdout
    found = json.loads((tmp_path / "out.json").read_text())["divergence"]
    assert found["mean_logprob_drift"]["value"] > DRIFT_LIMIT
    assert found["baseline_perplexity"]["value"] < 40


@pytest.mark.slow
@pytest.mark.long
def test_q3k_layers_add_up_to_the_whole_and_are_advised_as_fp8(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts_per_tok": 4}
    save_model(tmp_path / "source", **sizes)
    convert(tmp_path / "source", tmp_path / "q3k", "q3k")
    printed = compare(
        *(tmp_path / "q3k", "--baseline", tmp_path / "source", "--tokens", 512),
        *("--budget", "0.1MiB", "--max-kl", 9, "--json", tmp_path / "out.json"),
    )
    report = json.loads((tmp_path / "out.json").read_text())
    whole = report["divergence"]["mean_kl"]["value"]
    assert sum(layer["kl"] for layer in report["layers"]) == pytest.approx(whole, rel=0.3)
    assert "\n--keep-fp8 model.layers." in printed.stdout


@pytest.mark.slow
@pytest.mark.long
def test_an_option_that_vllm_lacks_is_named(source):
    toy_folder(source)
    assert "--basline" in compare(source, "--basline", source, exit_code=2).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--plot", "out.txt"), "must end in one of .png"),
        (("--plot", "no/such/out.png"), "there is no folder no/such"),
        (("--budget", "500"), "no size with a unit"),
        (("--prompts", "absent.txt"), "'absent.txt' does not exist"),
        (("--prompts", "out/config.json", "--json", "out/config.json"), "write over the prompts"),
        (("--max-kl", "-1"), "--max-kl"),
        (("--baseline", __file__), "is not a folder"),
        (("--layers",), "needs the model that Q3_K was made from"),
    ],
)
def test_a_wrong_argument_is_named_before_any_engine_starts(
    monkeypatch, source, out, options, message
):
    monkeypatch.chdir(out.parent)
    toy_folder(source, layers=1)
    convert(source, out, "q3k")
    assert message in compare(out, *options, exit_code=2).stderr
