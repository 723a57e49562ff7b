"""Which kernels Triton would compile on an H100, told by its own keys. None is compiled or run."""

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from blockfp8.backends.base import Packed
from blockfp8.backends.triton import Triton, launch
from blockfp8.backends.triton.warmup import ExpertsWarmup, LinearWarmup, shapes_of

CPU = torch.device("cpu")
H100 = launch.Gpu(has_fp8_tensor_cores=True, sm_count=132)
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
    monkeypatch.setattr(launch, "describe", lambda device: H100)
    return seen


def packed(*shape):
    grid = (*shape[:-2], -(-shape[-2] // 128), shape[-1] // 128)
    return Packed(torch.empty(shape, dtype=torch.uint8), torch.empty(grid))


@pytest.mark.parametrize(
    ("features", "columns", "lead"), [(2112, 7168, 0), (24576, 512, 0), (72, 1100, 52)]
)
def test_no_batch_needs_a_kernel_that_the_warm_up_missed(kernels, features, columns, lead):
    weight = packed(features, lead + columns)
    LinearWarmup(CPU, torch.bfloat16, True, shapes_of(weight), columns, lead).run()
    warmed = set(kernels)
    kernels.clear()
    for tokens in TOKEN_COUNTS:
        Triton.ops.linear(torch.empty(tokens, columns, dtype=torch.bfloat16), *weight, lead, True)
    assert kernels == warmed and 3 <= len(warmed) <= 6


def test_nor_with_q3k(kernels):
    weight = Packed(torch.empty(72, 4 * 108, dtype=torch.uint8), torch.empty(72, 4).half())
    LinearWarmup(CPU, torch.bfloat16, False, shapes_of(weight), 700, 200).run()
    warmed = set(kernels)
    kernels.clear()
    for tokens in TOKEN_COUNTS:
        Triton.ops.linear(torch.empty(tokens, 700, dtype=torch.bfloat16), *weight, 200, False)
    assert kernels == warmed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_nor_with_unquantized_activations(kernels, dtype):
    weight = packed(2112, 1024)
    LinearWarmup(CPU, dtype, False, shapes_of(weight), 1024, 0, weight_only=True).run()
    warmed = set(kernels)
    kernels.clear()
    for tokens in TOKEN_COUNTS:
        Triton.ops.weight_only_linear(torch.empty(tokens, 1024, dtype=dtype), *weight, 0)
    assert kernels == warmed


def test_nor_does_any_routing_or_chunk(kernels):
    gate_up, down = packed(8, 256, 384), packed(8, 384, 128)
    shapes = shapes_of(gate_up), shapes_of(down)
    ExpertsWarmup(CPU, torch.bfloat16, False, *shapes, 384, "silu").run()
    warmed = set(kernels)
    kernels.clear()
    for tokens in TOKEN_COUNTS:
        batch = (
            torch.empty(tokens, 384).bfloat16(),
            torch.empty(tokens, 3).int(),
            torch.ones(tokens, 3),
        )
        Triton.ops.experts(*batch, *gate_up, *down, "silu", False, 1001)
    assert kernels == warmed


def test_batch_invariance_leaves_one_gemm_that_never_splits(kernels, monkeypatch):
    monkeypatch.setattr(launch, "describe", lambda device: H100._replace(is_batch_invariant=True))
    weight = packed(2112, 7168)
    for tokens in TOKEN_COUNTS:
        Triton.ops.linear(torch.empty(tokens, 7168, dtype=torch.bfloat16), *weight, 0, False)
    assert sorted(name for name, *_ in kernels) == ["gemm_kernel", "quantize_kernel"]
