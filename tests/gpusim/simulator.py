"""Runs commands on the simulator, for the tests."""

import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.paths import ROOT

RUN = ROOT / "tests/gpusim/run"
PROGRAMS = ROOT / "build/native/tests/gpusim/kernels"


class Launch(NamedTuple):
    """A line of GPUSIM_TRACE."""

    kernel: str
    grid: str
    threads: str
    shared_bytes: str
    start: str
    read: int
    written: int
    read_of_largest: int
    multiplying_blocks: int


def long(*values):
    """Parameters that only `make test-long` takes."""
    return pytest.param(*values, marks=pytest.mark.long)


def launcher(sm, sms=4, seed=0, **variables):
    """Few SMs make persistent kernels come round again, and so keep the shapes small."""
    variables |= {"GPUSIM_SMS": sms, "GPUSIM_SEED": seed, "OMP_NUM_THREADS": 1}
    return ["env", *(f"{name}={value}" for name, value in variables.items()), str(RUN), str(sm)]


def simulate(sm, *command, **options):
    return subprocess.run(
        [*launcher(sm, **options), *map(str, command)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def assert_passes(sm, *command, **options):
    result = simulate(sm, *command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def assert_tests_pass(sm, *arguments, **options):
    """Selecting no test is a failure too."""
    assert_passes(sm, sys.executable, "-m", "pytest", "-q", "-x", *arguments, **options)


def read_trace(file):
    lines = map(str.split, file.read_text().splitlines())
    return [Launch(*words[:5], *map(int, words[5:])) for words in lines]
