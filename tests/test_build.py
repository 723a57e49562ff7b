"""What an install builds, and what it asks for to do so."""

import os
import subprocess
import sys
import zipfile

import blockfp8_build
import pytest
import torch
from gpu_families import gpu_families

from blockfp8._native import library_path
from tests.paths import ROOT


@pytest.fixture
def program(tmp_path, monkeypatch):
    """A machine with only the programs that a test gives it."""
    for name in "TORCH_CUDA_ARCH_LIST", "BLOCKFP8_CUTLASS", "CUDACXX":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.chdir(ROOT)

    def program(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    return program


@pytest.mark.parametrize(
    ("cards", "listed", "families"),
    [
        (None, "", []),
        ("9.0\n9.0", "", [90]),
        ("12.1\n8.9\n10.3", "native", [100, 120]),
        ("8.0", "", []),
        ("NVIDIA-SMI has failed because it could not communicate with the driver.", "", []),
        (None, "7.5 8.0 8.9 9.0a 10.0+PTX 11.0 12.0f", [90, 100, 120]),
        ("9.0", "Ampere;Blackwell", [100, 120]),
        ("9.0", "Blackwell+Tegra", []),
    ],
)
def test_the_cards_or_the_list_decide(program, monkeypatch, cards, listed, families):
    if cards:
        program("nvidia-smi", cards)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert gpu_families() == families
    monkeypatch.setenv("BLOCKFP8_CUTLASS", "0")
    assert gpu_families() == []


@pytest.mark.parametrize(
    ("name", "value"), [("TORCH_CUDA_ARCH_LIST", "90"), ("BLOCKFP8_CUTLASS", "off")]
)
def test_a_mistyped_setting_is_no_slower_install(program, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=f"{name} .* '{value}'"):
        gpu_families()


@pytest.mark.parametrize(
    ("card", "nvcc", "packages"),
    [
        ("8.9", None, []),
        ("9.0", None, ["nvidia-cutlass", "cuda-toolkit"]),
        ("9.0", "12.4", ["nvidia-cutlass", "cuda-toolkit"]),
        ("9.0", "13.0", ["nvidia-cutlass"]),
    ],
)
def test_cutlass_and_nvcc_are_asked_for_only_when_needed(program, card, nvcc, packages):
    program("nvidia-smi", card)
    if nvcc:
        program("nvcc", f"Cuda compilation tools, release {nvcc}, V{nvcc}.88")
    asked = " ".join(blockfp8_build.get_requires_for_build_wheel())
    assert "torch==" in asked
    assert [name for name in ("nvidia-cutlass", "cuda-toolkit") if name in asked] == packages


def run_hook(source, hook, folder, **environment):
    code = f"import blockfp8_build; blockfp8_build.{hook}({str(folder)!r})"
    environment = os.environ | {"PYTHONPATH": "build_backend"} | environment
    return subprocess.run(
        [sys.executable, "-c", code], cwd=source, env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_failed_cuda_build_says_how_to_go_without(tmp_path):
    result = run_hook(ROOT, "build_wheel", tmp_path, TORCH_CUDA_ARCH_LIST="9.0", CUDACXX="false")
    assert result.returncode == 1 and not any(tmp_path.iterdir())
    assert "BLOCKFP8_CUTLASS=0" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_an_sdist_builds_a_whole_wheel(tmp_path):
    run_hook(ROOT, "build_sdist", tmp_path).check_returncode()
    subprocess.run(["tar", "xf", *tmp_path.glob("*.tar.gz")], cwd=tmp_path, check=True)
    [source] = tmp_path.glob("blockfp8-*/")
    quickly = {"SKBUILD_CMAKE_DEFINE": "CMAKE_CXX_FLAGS_RELEASE=-O0", "BLOCKFP8_CUTLASS": "0"}
    result = run_hook(source, "build_wheel", tmp_path, **quickly)
    assert result.returncode == 0, result.stdout + result.stderr

    [wheel] = tmp_path.glob("blockfp8-*-py3-none-linux_*.whl")
    names = {name.partition("/")[2] for name in zipfile.ZipFile(wheel).namelist()}
    package = ROOT / "plugin/blockfp8"
    assert names >= {str(file.relative_to(package)) for file in package.rglob("*.py")}
    assert names >= {"py.typed", "licenses/LICENSE", "licenses/NOTICE"}
    assert {name for name in names if name.endswith(".so")} == {"_cpu.so", "_host.so"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "host", "cuda"])
def test_a_library_does_not_say_where_it_was_built(name):
    library = library_path(name).read_bytes()
    for path in f"{ROOT}/csrc", f"{ROOT}/build", torch.__path__[0], "site-packages":
        assert os.fsencode(path) not in library
