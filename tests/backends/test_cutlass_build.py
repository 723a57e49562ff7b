"""The built library's machine code."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

from blockfp8._native import library_path
from tests.paths import ROOT

pytestmark = pytest.mark.slow  # they need `make cuda`

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
FP8_INSTRUCTIONS = {"90": r"QGMMA\S*E4M3\.E4M3", "100": r"UTCQMMA", "120": r"\bQMMA\S*E4M3\.E4M3"}
ROWS = re.findall(r"^ +\{kSm(\d+), +k(\w+)", (ROOT / "csrc/cuda/gemm_table.h").read_text(), re.M)


def dump(*options):
    command = [TOOLS / "cuobjdump", *options, library_path("cuda")]
    return subprocess.check_output(command, text=True, env={"PATH": str(TOOLS)})


def kernels(listing):
    """The architecture, name and text of each."""
    for arch, section in re.findall(r"arch = sm_(\d+)(.*?)(?=Fatbin|\Z)", listing, re.S):
        for name, text in re.findall(r"Function :? ?(\w+)(.*?)(?=Function |\Z)", section, re.S):
            yield arch, name, text


def test_each_row_is_one_kernel_on_its_architectures_fp8_tensor_cores():
    found = []
    for arch, name, code in kernels(dump("--dump-sass")):
        if name.startswith("_ZN7cutlass13device_kernel"):
            assert re.search(FP8_INSTRUCTIONS[arch], code), (arch, name)
            assert not re.search(r"\b(STL|LDL)\b", code), (arch, name)
            found.append((arch, "Grouped" if "GroupProblemShape" in name else "Dense"))
    assert sorted(found) == sorted(ROWS)


def test_nothing_spills_and_each_architecture_has_the_quantizers():
    usage = list(kernels(dump("--dump-resource-usage")))
    for arch, name, resources in usage:
        assert "STACK:0 " in resources and "LOCAL:0 " in resources, (arch, name, resources)
    for kernel in "QuantizeJob", "ScatterJob", "ActivateJob", "convert_rows", "combine_routes":
        assert {arch for arch, name, _ in usage if kernel in name} == FP8_INSTRUCTIONS.keys()


def test_the_library_knows_no_simulator_and_needs_no_driver_to_load():
    library = library_path("cuda")
    assert b"gpusim" not in library.read_bytes()
    needed = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    assert "libtorch_cuda" in needed and "libcuda.so" not in needed
