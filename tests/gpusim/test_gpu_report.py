"""As much of `make gpu-report` as a simulator can run: all but the sanitizer and real sizes."""

import json
import os
import sys
import time

import pytest

from evals.gpu_report import run_command, run_step
from tests.gpusim.simulator import assert_passes, assert_tests_pass, simulate

pytestmark = pytest.mark.slow  # they need `make cuda`


@pytest.fixture(autouse=True)
def sanitizer_that_only_runs_its_program(tmp_path, monkeypatch):
    script = tmp_path / "compute-sanitizer"
    script.write_text('#!/bin/sh\nwhile [ "$2" != -m ]; do shift; done\nexec "$@"')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_steps_that_run_out_of_time_are_recorded(tmp_path):
    assert simulate(90, "make", "gpu-report", f"ARGS=--folder {tmp_path} --seconds 1").returncode
    report = json.loads((tmp_path / "gpu-Simulated-H100.json").read_text())
    tools = "memcheck", "racecheck", "synccheck"
    steps = ["verify", *(f"{t} {b}" for t in tools for b in ("cutlass", "triton")), "bench"]
    assert list(report) == ["command", "machine", *steps]
    assert {report[step]["status"] for step in steps} == {"out of time"}


def test_a_failed_step_keeps_its_last_lines():
    command = [sys.executable, "-c", "print(*range(99), sep='\\n'); raise SystemExit('broken')"]
    step, _ = run_step(command, time.monotonic() + 600)
    assert step["status"] == "failed" and step["output"][-2:] == ["98", "broken"]


def test_the_sanitizers_cases_stay_within_their_tensors():
    code = (
        "import json, time; from evals.gpu_report import sanitize\n"
        "print(json.dumps(sanitize('memcheck', 'cutlass', time.monotonic() + 1800)))"
    )
    step = json.loads(assert_passes(90, sys.executable, "-c", code))
    assert step["status"] == "passed" and step["cases"] >= 4 * 6, step


@pytest.mark.long
def test_a_commands_report_joins_its_step():
    step = run_command("verify", time.monotonic() + 1800)
    assert step["status"] == "passed" and step["findings"]


@pytest.mark.long
def test_bench_on_small_layers():
    assert_tests_pass(90, "tests/cli/test_bench.py")
