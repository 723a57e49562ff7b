"""Checks and times the kernels on this machine's GPU, within nine minutes. It needs no vLLM."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from blockfp8.measure.machine import describe_machine
from blockfp8.ops.selection import BACKENDS
from evals.command import RESULTS, positive, print_table

SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck"
CHECKS_SHARE = 0.45  # of the time; bench gets the rest, and whatever the checks leave
KEPT_LINES = 60  # of the output of a step that did not pass

Step = dict[str, Any]


def run_step(command: list[str], deadline: float, **variables: str) -> tuple[Step, str]:
    """The step's record and its output. At the deadline it is ended, with its subprocesses."""
    start = time.monotonic()
    with subprocess.Popen(
        command,
        # Few threads each, since the checks run side by side.
        env=os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "2"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=deadline - start)
            status = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, status = process.communicate()[0], "out of time"
    step: Step = {"status": status, "seconds": round(time.monotonic() - start)}
    if status != "passed":
        step["output"] = output.splitlines()[-KEPT_LINES:]
    return step, output


def run_command(name: str, deadline: float) -> Step:
    """Runs `blockfp8 NAME`, and keeps as much of its report as it came to write."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        command = [sys.executable, "-m", "blockfp8", name, "--json", str(file)]
        step, output = run_step(command, deadline)
        report = {}
        with suppress(FileNotFoundError, json.JSONDecodeError):  # if it was ended as it wrote
            report = json.loads(file.read_text())
    print(output, flush=True)
    return step | {key: value for key, value in report.items() if key != "machine"}


def sanitize(tool: str, backend: str, deadline: float) -> Step:
    if not (sanitizer := shutil.which("compute-sanitizer")):
        return {"status": "not run", "output": ["compute-sanitizer is not on the PATH"]}
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "4"]
    options += ["--kernel-name-exclude", "kns=2at6native"]  # torch's own kernels, as mangled
    step, output = run_step(
        [sanitizer, *options, sys.executable, "-m", "evals.gpu_cases", backend],
        deadline,
        # Otherwise tensors share large allocations, and an access past one of them is not seen.
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )
    return step | {
        "cases": len(re.findall(r"^passed ", output, re.MULTILINE)),
        "summary": re.findall(r"\w+ SUMMARY: .*", output),
    }


def run_steps(seconds: int) -> dict[str, Step]:
    start, gpu = time.monotonic(), torch.device("cuda")
    checks_deadline = start + CHECKS_SHARE * seconds
    backends = [name for name in ("cutlass", "triton") if not BACKENDS[name].unsupported(gpu)]
    with ThreadPoolExecutor(1 + len(SANITIZER_TOOLS) * len(backends)) as pool:
        checks = {"verify": pool.submit(run_command, "verify", checks_deadline)} | {
            f"{tool} {backend}": pool.submit(sanitize, tool, backend, checks_deadline)
            for tool in SANITIZER_TOOLS
            for backend in backends
        }
    steps = {name: check.result() for name, check in checks.items()}
    return steps | {"bench": run_command("bench", start + seconds)}  # with the GPU to itself


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=RESULTS, help="where gpu-CARD.json goes")
    parser.add_argument("--seconds", type=positive, default=520, help="for all steps together")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")

    card = re.sub(r"\W+", "-", torch.cuda.get_device_name().removeprefix("NVIDIA "))
    file = arguments.folder / f"gpu-{card}.json"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    steps = run_steps(arguments.seconds)
    report = {"command": "make gpu-report", "machine": describe_machine(), **steps}
    file.write_text(json.dumps(report, indent=1) + "\n")

    rows = [(name, step["status"], step.get("seconds", "")) for name, step in steps.items()]
    print_table([("Step", "Result", "Seconds"), *rows])
    print(f"\nRecorded in {file}")
    return int(any(step["status"] != "passed" for step in steps.values()))


if __name__ == "__main__":
    sys.exit(main())
