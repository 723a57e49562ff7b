"""The short form of the accuracy checks, on SmolLM2-135M behind real servers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from evals import answers
from evals.gsm8k import DRIFT_LIMIT
from tests.paths import MODEL, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    rows = [
        {"question": f"What is {n} + 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"}
        for n in range(8)
    ]
    for split, part in ("train", rows[:5]), ("test", rows[5:]):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, part)))
    return tmp_path


def test_lm_eval_asks_our_server_and_resumes_from_its_cache(server, data):
    def requests():
        return server.log.count("POST /v1/completions")

    before = requests()
    first = answers.ask(server.url, data, data, limit=2)
    resumed = answers.ask(server.url, data, data, limit=3)
    assert requests() - before == 3  # each question once
    assert resumed["answers"][:2] == first["answers"] and resumed["answers"] == ["6", "7", "8"]
    assert resumed["correct"] == dict.fromkeys(answers.FILTERS, [True] * 3)


def test_lm_eval_can_ask_in_the_chat_template(server, data):
    before = server.log.count("POST /v1/chat/completions")
    assert answers.ask(server.url, data, data, limit=1, as_chat=True)["answers"] == ["6"]
    assert server.log.count("POST /v1/chat/completions") == before + 1


@pytest.mark.long
def test_the_whole_command_records_scores_and_drift(data):
    command = [sys.executable, "-m", "evals.gsm8k", MODEL, "--data", data, "--output", data / "out"]
    subprocess.run([*command, "--kv-cache-memory-bytes", "256M"], cwd=ROOT, check=True)
    record = json.loads((data / "out").read_text())
    assert record["answers"]["blockfp8"] == ["6", "7", "8"]
    assert 0.01 < record["drift"]["mean_logprob_drift"] < DRIFT_LIMIT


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
