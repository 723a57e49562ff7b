import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from typer.testing import CliRunner

import blockfp8
from blockfp8.cli import app


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_help_is_whole_and_loads_nothing_heavy():
    printed = python(
        "import sys, blockfp8.cli; blockfp8.cli.app(['--help'], standalone_mode=False)\n"
        "print({'torch', 'rich'} & sys.modules.keys())"
    ).stdout
    assert printed.endswith("set()\n")
    assert "convert" in printed and "...\n" not in printed.partition("Commands:")[2]


def test_backends_are_listed_best_first():
    names = blockfp8.available_backends()
    assert names == [name for name in ("cutlass", "triton", "cpu", "reference") if name in names]
    assert names[-2:] == ["cpu", "reference"]
    assert ("triton" in names) == torch.cuda.is_available()


@pytest.mark.slow
def test_a_missing_library_is_said_once_with_its_command():
    result = python(
        "import sys, torch, blockfp8; sys.modules['blockfp8._cpu'] = None\n"
        "for _ in range(2): print(blockfp8.Linear(blockfp8.quantize(torch.ones(4, 4))).backend)\n"
        "print('vllm' in sys.modules)"
    )
    assert result.stdout.split() == ["reference", "reference", "False"]
    assert result.stderr.count("`make install` builds it") == 1


def test_the_command_gives_its_version():
    assert CliRunner().invoke(app, "--version").stdout == f"blockfp8 {version('blockfp8')}\n"
