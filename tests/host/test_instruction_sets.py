"""The kernels that this CPU would not choose. The choice is made once in a process."""

import os
import subprocess
import sys

import pytest

from tests.paths import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "kernels"), [("default", ["attention", "linear"]), ("avx2", ["linear"])]
)
def test_narrower_kernels_pass_the_same_tests(capability, kernels):
    files = [f"tests/host/test_{kernel}.py" for kernel in kernels]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *files]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
