"""The built library's machine code."""

import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
import triton

from blockfp8._native import library_path
from blockfp8.backends.cutlass.variants import own_variants
from blockfp8.backends.variants import Work
from tests.paths import NATIVE_TEST_BUILD, ROOT

pytestmark = pytest.mark.slow  # they need `make cuda`

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
FP8_INSTRUCTIONS = {"90": r"QGMMA\S*E4M3\.E4M3", "100": r"UTCQMMA", "120": r"\bQMMA\S*E4M3\.E4M3"}
ROWS = re.findall(r"^ +\{kSm(\d+), +k(\w+)", (ROOT / "csrc/cuda/builder/table.h").read_text(), re.M)


@cache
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


@pytest.mark.parametrize("sm", FP8_INSTRUCTIONS)
def test_our_own_kernels_start_early_and_use_the_tensor_cores_as_they_should(sm):
    own = {
        name: code
        for arch, name, code in kernels(dump("--dump-sass"))
        if arch == sm and re.search("(narrow|wide)_gemm", name)
    }
    assert len(own) == sum(variant.work is Work.LINEAR for variant in own_variants(int(sm) // 10))
    for name, code in own.items():
        products = re.findall(FP8_INSTRUCTIONS[sm] + ".*", code)
        assert products and "ACQBULK" in code and "UTMALDG" in code, name
        assert ("USETMAXREG" in code) == ("wide" in name), name
        if sm == "90":  # where ptxas serialises them, each ends a batch, and not each fourth
            assert ["gsb0" in each for each in products] == [0, 0, 0, 1] * (len(products) // 4)
        elif sm == "100":  # only the native kernels copy scales to tensor memory
            assert ("UTCCP" in code) == ("ScalingE0" not in name), name
        else:
            assert all(".SF." in each for each in products), name


def test_they_rewrite_no_tensor_map():
    ptx = re.findall(r"\.entry (\w+)(.*?)(?=\.entry |\Z)", dump("--dump-ptx"), re.S)
    rewriting = {name for name, code in ptx if "tensormap.replace" in code}
    assert any("narrow_gemm" in name for name, _ in ptx)
    assert rewriting and all("GroupProblemShape" in name for name in rewriting), "the builder's"


def test_a_quantizer_divides_once_for_a_group():
    quantizers = "quantize_groups|scatter_tokens|activate_slots|convert_rows|wide_gemmILi256"
    found = [
        # An MXFP8 tile's thread holds part of each of a group's four spans.
        code.count("FCHK") / (4 if "ScalingE2" in name else 1)
        for _, name, code in kernels(dump("--dump-sass"))
        if re.search(quantizers, name)
    ]
    assert found and max(found) == 1


def test_its_other_divisions_are_exact():
    output = subprocess.check_output([NATIVE_TEST_BUILD / "division"], text=True)
    corrected, uncorrected = map(int, output.split())
    assert corrected == 0 < uncorrected


def test_nothing_spills_and_each_architecture_has_the_quantizers():
    usage = list(kernels(dump("--dump-resource-usage")))
    for arch, name, resources in usage:
        assert "STACK:0 " in resources and "LOCAL:0 " in resources, (arch, name, resources)
        registers = int(re.search(r"REG:(\d+)", resources)[1])
        if "wide_gemm" in name:  # with fewer, its warp groups could not trade them as they do
            assert registers == 168
        elif re.search("narrow_gemmILi(8|16|32)E", name) and arch != "120":
            assert registers <= 80, "so that two share an SM"
    for kernel in (
        "quantize_groups",
        "scatter_tokens",
        "activate_slots",
        "convert_rows",
        "combine_routes",
    ):
        assert {arch for arch, name, _ in usage if kernel in name} == FP8_INSTRUCTIONS.keys()


def test_the_library_knows_no_simulator_and_needs_no_driver_to_load():
    library = library_path("cuda")
    assert library.stat().st_size < 40e6
    assert b"gpusim" not in library.read_bytes()
    needed = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    assert "libtorch_cuda" in needed and "libcuda.so" not in needed
