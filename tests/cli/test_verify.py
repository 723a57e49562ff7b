import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from blockfp8.cli import app, verify_command
from blockfp8.ops.selection import BACKENDS
from tests.selftest.faulty import Faulty


@pytest.mark.slow
def test_every_variant_passes_without_vllm_or_pydantic(tmp_path):
    for package in "vllm", "pydantic":
        (tmp_path / f"{package}.py").write_text("raise ImportError('not installed')")
    # The working folder comes first on the path, here and in the check's subprocess.
    # Arguments are not parsed, since recent releases of typer do that with pydantic themselves.
    code = (
        "import pathlib; from blockfp8.cli import bench_command, verify_command\n"
        "raise SystemExit(verify_command.run(pathlib.Path('report.json')))"
    )
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert {finding["backend"] for finding in findings} == set(BACKENDS)
    passed = [f["variant"] for f in findings if (f["backend"], f["status"]) == ("cpu", "passed")]
    assert passed == [variant.name for variant in BACKENDS["cpu"].variants(torch.device("cpu"))]
    assert all(variant in result.stdout for variant in passed)


@pytest.mark.slow
def test_a_fault_is_printed_and_fails_the_command(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(verify_command, "BACKENDS", {"faulty": Faulty("misplaces scales")})
    result = CliRunner().invoke(app, ["verify"])
    assert result.exit_code == 1
    assert "failed" in result.output


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_report_that_cannot_be_written_is_refused_before_any_work(command):
    result = CliRunner().invoke(app, [command, "--json", "absent/report.json"])
    assert result.exit_code == 2
    assert "no folder absent" in result.output
