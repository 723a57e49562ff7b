"""The CUDA code, with no GPU: the launchers' arguments and the quantizer's threads, on the host."""

import ctypes
import subprocess
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_void_p

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockfp8._native import library_path
from blockfp8.backends.base import empty_activations
from blockfp8.backends.cutlass import Cutlass
from blockfp8.formats.fp8 import quantize
from tests import oracle
from tests.paths import NATIVE_TEST_BUILD
from tests.targets import same_bits

pytestmark = pytest.mark.slow  # they need `make cuda`


class QuantizeProblem(ctypes.Structure):
    _fields_ = (
        ("x", c_void_p),
        *(
            (n, c_int64)
            for n in ("tokens", "columns", "row_stride", "column_stride", "lead", "groups")
        ),
        ("pow2", c_bool),
        ("codes", c_void_p),
        ("scales", c_void_p),
    )


class GemmProblem(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("codes", "scales", "weight", "weight_scales", "out")),
        *((name, c_int) for name in ("tokens", "features", "depth")),
    )


@pytest.fixture(scope="module")
def dry_run():
    library = ctypes.CDLL(NATIVE_TEST_BUILD / "libdry_run.so")
    for function in library.dry_run_gemm, library.gemm_name, library.chosen_gemm:
        function.restype = c_char_p
    return library


@pytest.fixture(scope="module")
def variants():
    assert Cutlass().load() is None
    return Cutlass().variants(torch.device("cuda"))


def host_quantize(dry_run, x, lead, pow2):
    codes, scales = empty_activations(x, lead)
    codes.fill_(0xFF), scales.fill_(torch.nan)
    problem = QuantizeProblem(
        *(x.data_ptr(), *x.shape, *x.stride(), lead, len(scales), pow2),
        *(codes.data_ptr(), scales.data_ptr()),
    )
    dry_run.dry_run_quantize(byref(problem))
    return codes, scales


def host_gemm(dry_run, index, codes, scales, weight, weight_scales):
    """The result with a poisoned row on either side, and the evaluator's complaint."""
    out = torch.full((len(codes) + 2, len(weight)), torch.nan, dtype=torch.bfloat16)
    pointers = [tensor.data_ptr() for tensor in (codes, scales, weight, weight_scales, out[1:])]
    problem = GemmProblem(*pointers, len(codes), *weight.shape)
    scale_count = c_int64(scales.numel() + weight_scales.numel())
    return out, dry_run.dry_run_gemm(index, byref(problem), scale_count)


@pytest.mark.parametrize("pow2", [False, True])
def test_the_quantizer_rounds_every_bfloat16_as_the_oracle(dry_run, pow2):
    x = oracle.every_finite_bfloat16()
    got = host_quantize(dry_run, x, 0, pow2)
    assert all(map(same_bits, got, oracle.quantizer_output(x, 0, pow2)))


@given(
    tokens=st.integers(0, 9),
    columns=st.integers(1, 400),
    lead=st.sampled_from([0, 0, 8, 64, 127]),
    offset=st.sampled_from([0, 0, 1, 8]),
    step=st.sampled_from([1, 1, 2]),
)
def test_the_quantizer_on_any_layout(dry_run, tokens, columns, lead, offset, step):
    x = oracle.uneven(tokens, 512, torch.bfloat16)[:, offset : offset + columns : step]
    got = host_quantize(dry_run, x, lead, False)
    assert all(map(same_bits, got, oracle.quantizer_output(x, lead, False)))


def test_the_quantizer_keeps_nan_and_infinity(dry_run):
    x = torch.ones(4, 128, dtype=torch.bfloat16)
    x[1, 100], x[2, 17] = torch.nan, -torch.inf
    for pow2 in False, True:
        _, scales = host_quantize(dry_run, x, 0, pow2)
        assert scales.isfinite().tolist() == [[True, False, False, True]]


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 576, 300), (16, 129, 128), (33, 264, 520), (130, 136, 257)], ids=str
)
def test_every_launchers_arguments_compute_the_product(dry_run, variants, shape):
    tokens, features, depth = shape
    x = oracle.uneven(tokens, depth, torch.bfloat16)
    weight = quantize(oracle.uneven(features, depth), (128, 128), False)
    operands = (*host_quantize(dry_run, x, 0, False), *Cutlass().pack(weight))
    want = oracle.linear(x, weight)
    for index, name in enumerate(variants):
        assert dry_run.gemm_name(index).decode() == name
        out, complaint = host_gemm(dry_run, index, *operands)
        assert complaint is None, name
        assert oracle.error(out[1:-1, :features], want) <= 6e-3, name
        assert out[[0, -1]].isnan().all(), name


def test_the_evaluator_notices_what_a_gpu_would_refuse(dry_run):
    codes, scales = host_quantize(dry_run, torch.ones(4, 128, dtype=torch.bfloat16), 0, False)
    weight, one = torch.zeros(17 * 128, dtype=torch.uint8), torch.ones(1, 1)

    def complaint(first, rows, weight_scales=one):
        rows = weight[first : first + rows * 128].view(rows, 128)
        return host_gemm(dry_run, 0, codes, scales, rows, weight_scales)[1]

    assert complaint(0, 16) is None
    assert b"misaligned" in complaint(8, 16)
    assert b"cannot implement" in complaint(0, 12)
    assert b"scale layouts" in complaint(0, 16, torch.ones(2, 1))


@pytest.mark.parametrize(
    ("tokens", "features", "name"),
    [
        (1, 7168, b"narrow"),
        (16, 32768, b"narrow"),
        (64, 2112, b"narrow"),
        (64, 24576, b"medium"),
        (4096, 7168, b"wide"),
        (4097, 7168, b"wide"),
    ],
)
def test_the_choice_of_kernel_on_132_sms(dry_run, tokens, features, name):
    assert dry_run.chosen_gemm(tokens, features, 132) == name


def test_the_library_holds_no_dry_run_and_needs_no_driver_to_load():
    library = library_path("cuda")
    assert b"dry_run" not in library.read_bytes()
    needed = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    assert "libtorch_cuda" in needed and "libcuda.so" not in needed
