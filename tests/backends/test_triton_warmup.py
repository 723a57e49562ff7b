"""Which kernels Triton would compile on an H100, told by its own keys. None is compiled or run."""

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from blockfp8.backends.base import ExpertsCall, Packed, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.triton import Triton
from blockfp8.backends.triton.variants import VARIANTS
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats import fp8, q3k
from blockfp8.ops import choice
from blockfp8.ops.warmup import Warmup

CPU, TRITON = torch.device("cpu"), Triton()
TOKEN_COUNTS = [*range(1, 70), *range(70, 9000, 331), 4096, 4097]


@pytest.fixture
def kernels(monkeypatch):
    """The set of specialised kernels that have been asked for."""
    backend, seen, binders = make_backend(GPUTarget("cuda", 90, 32)), set(), {}

    def run(kernel, *arguments, grid, warmup, **keywords):
        if (name := kernel.__name__) not in binders:
            binders[name] = create_function_from_signature(kernel.signature, kernel.params, backend)
        _, specialization, options = binders[name](*arguments, **keywords)
        seen.add((name, str(specialization), str(options)))

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(choice, "sm_count", lambda device: 132)
    return seen


def packed(*shape, encoding=fp8.BLOCKWISE):
    format, block = encoding
    scales = torch.empty(fp8.grid_shape(shape, block), dtype=format.scale_dtype)
    row_bytes = shape[-1] // format.columns * format.code_bytes
    return Packed(torch.empty(*shape[:-1], row_bytes, dtype=torch.uint8), scales, encoding)


def chooser(work, activations, dtype, *weights, routes=1):
    gemms = [
        Gemm.of(Operands(w.encoding, activations, dtype), w.codes.shape, 0, routes) for w in weights
    ]
    return choice.Chooser(TRITON, CPU, tuple(gemms), [v for v in VARIANTS if v.work & work])


@pytest.mark.parametrize(
    ("weight", "columns", "lead", "activations", "dtype"),
    [
        (packed(2112, 7168), 7168, 0, fp8.E4M3_POW2, torch.bfloat16),
        (packed(24576, 512), 512, 0, fp8.E4M3, torch.bfloat16),
        (packed(72, 1152), 1100, 52, fp8.E4M3, torch.bfloat16),
        (packed(72, 1024, encoding=q3k.ENCODING), 700, 200, q3k.INT8, torch.bfloat16),
        (packed(2112, 1024), 1024, 0, fp8.UNQUANTIZED, torch.bfloat16),
        (packed(2112, 1024), 1024, 0, fp8.UNQUANTIZED, torch.float32),
    ],
)
def test_no_batch_needs_a_kernel_that_the_warm_up_missed(
    kernels, weight, columns, lead, activations, dtype
):
    layer = chooser(Work.LINEAR, activations, dtype, weight)
    Warmup(layer, columns, lead).run()
    warmed = set(kernels)
    kernels.clear()
    for tokens in TOKEN_COUNTS:
        TRITON.linear(
            torch.empty(tokens, columns, dtype=dtype), weight, *layer.choose(tokens), lead
        )
    assert kernels == warmed and 2 <= len(warmed) <= 5


def test_nor_does_any_routing_or_chunk(kernels):
    stacks = packed(8, 256, 384), packed(8, 384, 128)
    layer = chooser(Work.EXPERTS, fp8.E4M3, torch.bfloat16, *stacks, routes=3)
    Warmup(layer, 384, activation="silu").run()
    warmed = set(kernels)
    kernels.clear()
    for tokens in TOKEN_COUNTS:
        x = torch.empty(tokens, 384).bfloat16()
        # As a later chunk's are, these are misaligned.
        ids, weights = torch.empty(tokens + 1, 3).int()[1:], torch.ones(tokens + 1, 3)[1:]
        for routes in Routes(ids, 8), Routes(ids, 8, torch.arange(8).int()):
            run_experts(
                TRITON, ExpertsCall(x, routes, weights, *stacks, "silu", layer.choose(tokens), x)
            )
    assert kernels == warmed


def test_batch_invariance_leaves_one_gemm_that_never_splits(kernels, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    weight = packed(72, 7168)
    layer = chooser(Work.LINEAR, fp8.E4M3, torch.bfloat16, weight)
    for tokens in TOKEN_COUNTS:
        TRITON.linear(torch.empty(tokens, 7168).bfloat16(), weight, *layer.choose(tokens))
    assert sorted(name for name, *_ in kernels) == ["gemm_kernel", "quantize_kernel"]
