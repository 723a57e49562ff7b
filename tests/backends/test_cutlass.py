"""The CUDA code, with no GPU: the launchers' arguments and the quantizer's threads, on the host."""

import ctypes
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_void_p

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockfp8
from blockfp8.backends.base import empty_activations
from blockfp8.backends.cutlass import Cutlass
from blockfp8.backends.reference import Reference
from blockfp8.formats.fp8 import quantize
from tests import oracle
from tests.experts import batch, stacks, want
from tests.paths import NATIVE_TEST_BUILD
from tests.targets import same_bits

pytestmark = pytest.mark.slow  # they need the libraries that `make test` builds

GPU = torch.device("cuda")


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


class Projection(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weight", "scales")),
        *((name, c_int64) for name in ("features", "groups", "scale_rows", "scale_columns")),
    )


class ExpertsProblem(ctypes.Structure):
    _fields_ = (
        ("x", c_void_p),
        *((name, c_int64) for name in ("tokens", "columns", "row_stride", "column_stride")),
        *((name, c_void_p) for name in ("ids", "weights")),
        *((name, c_int64) for name in ("top_k", "experts")),
        *((name, Projection) for name in ("gate_up", "down")),
        ("activation", c_int),
        ("pow2", c_bool),
        ("out", c_void_p),
    )


@pytest.fixture(scope="module")
def dry_run():
    library = ctypes.CDLL(NATIVE_TEST_BUILD / "libdry_run.so")
    for name in "dry_run_gemm", "dry_run_experts", "gemm_name":
        getattr(library, name).restype = c_char_p
    return library


@pytest.fixture
def each_kernel(dry_run, monkeypatch):
    """Yields the dense or grouped rows of the table, and meanwhile pretends to have their GPU."""
    assert Cutlass().load() is None

    def rows(grouped):
        for index in range(dry_run.gemm_count()):
            if dry_run.gemm_is_grouped(index) == grouped:
                capability, name = (dry_run.gemm_major(index), 0), dry_run.gemm_name(index).decode()
                monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
                assert name in Cutlass().variants(GPU)
                assert Cutlass().has_experts_variant(name, GPU) or not grouped
                yield index, (capability, name)

    return rows


def row_named(dry_run, major, name, grouped=False):
    def describe(index):
        return dry_run.gemm_major(index), dry_run.gemm_name(index), dry_run.gemm_is_grouped(index)

    return list(map(describe, range(dry_run.gemm_count()))).index((major, name.encode(), grouped))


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
def test_every_launchers_arguments_compute_the_product(dry_run, each_kernel, shape):
    tokens, features, depth = shape
    x = oracle.uneven(tokens, depth, torch.bfloat16)
    weight = quantize(oracle.uneven(features, depth), (128, 128), False)
    want = oracle.linear(x, weight)
    for index, name in each_kernel(grouped=False):
        operands = (*host_quantize(dry_run, x, 0, False), *Cutlass().pack(weight))
        out, complaint = host_gemm(dry_run, index, *operands)
        assert complaint is None, name
        assert oracle.error(out[1:-1, :features], want) <= 6e-3, name
        assert out[[0, -1]].isnan().all(), name


def host_experts(dry_run, index, layer, x, ids, weights, activation, pow2, routing_threads):
    projections = [
        Projection(
            codes.data_ptr(), scales.data_ptr(), codes.shape[1], scales.shape[2], *scales.shape[1:]
        )
        for codes, scales in (layer.gate_up, layer.down)
    ]
    out = torch.full((len(x) + 2, projections[1].features), torch.nan, dtype=torch.bfloat16)
    problem = ExpertsProblem(
        *(x.data_ptr(), *x.shape, *x.stride(), ids.data_ptr(), weights.data_ptr()),
        *(ids.shape[1], layer.num_experts, *projections),
        *(list(oracle.ACTIVATIONS).index(activation), pow2, out[1:].data_ptr()),
    )
    assert dry_run.dry_run_experts(index, byref(problem), routing_threads) is None
    assert out[[0, -1]].isnan().all()
    return out[1:-1, : x.shape[1]]


@pytest.mark.parametrize(
    ("experts", "hidden", "width", "tokens", "top_k", "activation", "pow2", "routing_threads"),
    [
        (5, 200, 130, 19, 3, "silu", False, 1024),
        (9, 131, 64, 7, 2, "gelu", True, 4),  # fewer threads than experts
        (1, 128, 256, 5, 1, "gelu_tanh", False, 1),
    ],
)
def test_every_grouped_launchers_arguments_compute_the_experts(
    dry_run,
    each_kernel,
    monkeypatch,
    experts,
    hidden,
    width,
    tokens,
    top_k,
    activation,
    pow2,
    routing_threads,
):
    weights = stacks(experts, hidden, width)
    x, ids, routing_weights = batch(tokens, 2 * hidden, top_k, experts, torch.bfloat16)
    inputs = x[:, ::2], ids.int(), routing_weights
    expected = want(weights, *inputs, activation=activation, pow2=pow2)
    for index, _ in each_kernel(grouped=True):
        monkeypatch.setattr(Reference, "row_multiple", lambda _, gpu: Cutlass().row_multiple(gpu))
        layer = blockfp8.Experts(*weights, backend="reference")  # which now packs as cutlass does
        got = host_experts(dry_run, index, layer, *inputs, activation, pow2, routing_threads)
        oracle.assert_experts_close(got, expected)


@pytest.mark.parametrize("major", [9, 10, 12])
def test_routes_with_no_expert(dry_run, major):
    index = row_named(dry_run, major, "wide", grouped=True)
    layer = blockfp8.Experts(*stacks(3, 128, 128), backend="reference")
    x, ids, weights = batch(3, 128, 2, 3, torch.bfloat16)
    ids = torch.full_like(ids, -1, dtype=torch.int32)
    assert not host_experts(dry_run, index, layer, x, ids, weights, "silu", False, 32).any()
    ids[1, 1] = 3
    got = host_experts(dry_run, index, layer, x, ids, weights, "silu", False, 32)
    assert got.isnan().all(dim=1).tolist() == [False, True, False]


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
    sixteen_rows = codes, scales, weight[: 16 * 128].view(16, 128), one
    assert (
        b"cannot implement" in host_gemm(dry_run, row_named(dry_run, 12, "wide"), *sixteen_rows)[1]
    )


@pytest.mark.parametrize("shape", [(1, 2112, 7168), (128, 2112, 7168), (64, 7168, 16384)], ids=str)
def test_stream_k_really_splits_where_it_is_chosen(dry_run, shape):
    def workspace(name):
        problem = GemmProblem(*[None] * 5, *shape)
        return dry_run.dense_workspace_bytes(row_named(dry_run, 9, name), byref(problem))

    assert workspace("stream-k") >= 17 * (32 * 128 * 4) and workspace("narrow") == 0


@pytest.mark.parametrize("capability", [(8, 9), (11, 0), (13, 0)])
def test_other_gpus_are_declined(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert "for Hopper and Blackwell" in Cutlass().unsupported(GPU)


@pytest.mark.parametrize("sm_count", [1, 132])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 333), (1, 70001), (1, 1_200_000)])
def test_the_tensor_wide_quantizers_threads(dry_run, rows, columns, sm_count):
    x, pow2 = oracle.uneven(rows, columns, torch.bfloat16), rows > 1
    x[-1, -1] = -77
    codes, scales = torch.full((x.numel() + 16,), 0xAB, dtype=torch.uint8), torch.empty(rows, 1)
    x_at, *results_at = (c_void_p(tensor.data_ptr()) for tensor in (x, codes, scales))
    sizes = c_int64(rows), c_int64(columns)
    dry_run.dry_run_quantize_rows(x_at, *sizes, c_bool(pow2), sm_count, *results_at)
    got = codes[:-16].view(x.shape), scales
    assert all(map(same_bits, got, oracle.quantize(x, (1, -1), pow2)))
    assert (codes[-16:] == 0xAB).all()
