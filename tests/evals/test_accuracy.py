"""The short form of the accuracy checks, on SmolLM2-135M behind real servers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from blockfp8.convert import Conversion
from blockfp8.convert.target import Request
from evals import answers
from evals.drift import Prediction, measure_drift, predict
from evals.server import QUANTIZED, serve
from tests.checkpoint.forms import edit_tensors, read_tensors
from tests.paths import MODEL

pytestmark = pytest.mark.slow

TEXTS = [
    "Question: A baker sells 12 loaves in the morning and twice as many in the afternoon. How many "
    "loaves does she sell that day?\nAnswer: In the afternoon she sells 2 * 12 = 24 loaves. That "
    "makes 12 + 24 = 36 loaves.\n#### 36",
    "Rivers carry water from the mountains to the sea. On the way they wear down the rock, and "
    "where they slow down they leave behind the sand and mud that make the best farmland.",
    "def mean(values):\n    return sum(values) / len(values)\n\n\nprint(mean([1, 2, 3]))\n",
]


@pytest.fixture(scope="module")
def baseline():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    predictions = []
    for tokens in map(torch.tensor, AutoTokenizer.from_pretrained(MODEL)(TEXTS).input_ids):
        with torch.no_grad():
            logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1)
        for row, token in zip(logprobs, tokens[1:], strict=True):
            predictions.append(Prediction(float(row[token]), int(row.argmax())))
    return predictions


@pytest.fixture
def data(tmp_path):
    rows = [
        {"question": f"What is {n} + 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"}
        for n in range(8)
    ]
    for split, part in ("train", rows[:5]), ("test", rows[5:]):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, part)))
    return tmp_path


def test_blockfp8_stays_near_the_baseline(server, baseline):
    drift = measure_drift(baseline, predict(server.url, TEXTS))
    assert drift.is_acceptable and drift.mean_logprob_drift > 0.01
    assert drift.top1_agreement > 0.8 and drift.perplexity < 1.15 * drift.baseline_perplexity


def test_the_check_fails_when_scales_are_misplaced(tmp_path, baseline):
    folder = tmp_path / "fp8"
    Conversion(MODEL, folder, Request("fp8")).run(workers=2, advance=lambda size: None)
    # In one projection only, each block takes its neighbour's scale.
    scales = {n: t for n, t in read_tensors(folder).items() if "down_proj.weight_scale" in n}
    edit_tensors(folder, {name: grid.roll(1, dims=1) for name, grid in scales.items()})
    with serve(folder, *QUANTIZED, "--kv-cache-memory-bytes", "256M") as misplaced:
        assert not measure_drift(baseline, predict(misplaced.url, TEXTS)).is_acceptable


def test_lm_eval_asks_our_server_and_resumes_from_its_cache(server, data):
    def requests():
        return server.log.count("POST /v1/completions")

    before = requests()
    first = answers.ask(server.url, data, data, limit=2)
    resumed = answers.ask(server.url, data, data, limit=3)
    assert requests() - before == 3 + 2  # each question once, and the drift's texts twice
    assert resumed["answers"][:2] == first["answers"] and resumed["answers"] == ["6", "7", "8"]
    assert resumed["correct"] == dict.fromkeys(answers.FILTERS, [True] * 3)


def test_lm_eval_can_ask_in_the_chat_template(server, data):
    before = server.log.count("POST /v1/chat/completions")
    assert answers.ask(server.url, data, data, limit=1, as_chat=True)["answers"] == ["6"]
    assert server.log.count("POST /v1/chat/completions") == before + 1


def test_lm_evals_own_vllm_model(data):
    (data / "task.yaml").write_text(yaml.safe_dump(answers.task_config(data)))
    arguments = f"pretrained={MODEL},quantization=blockfp8,kv_cache_memory_bytes={2**28}"
    command = [
        Path(sys.executable).with_name("lm_eval"),
        "--model",
        "vllm",
        "--model_args",
        arguments,
    ]
    command += ["--tasks", data / "task.yaml", "--output_path", data / "out"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "blockfp8: 120 linear layers on " in run.stdout + run.stderr
    [file] = (data / "out").rglob("results*.json")
    assert json.loads(file.read_text())["results"]["gsm8k"]["exact_match,strict-match"] == 1
