"""What the trace shows of layers on all of a card's SMs. test_backends.py runs this.

The weights are zeros, since only launches and bytes are counted.
"""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from blockfp8.backends.base import Packed
from blockfp8.backends.variants import Gemm, Work, sm_count
from blockfp8.formats.fp8 import grid_shape
from blockfp8.ops.choice import chooser
from blockfp8.ops.experts import ExpertsRecipe
from blockfp8.ops.packing import Placement
from blockfp8.ops.selection import BACKENDS, USUAL_OPERANDS
from blockfp8.ops.tuning import promising
from blockfp8.selftest.isolation import Verdict
from blockfp8.selftest.startup import remember
from tests.gpusim.simulator import long, read_trace

GPU = torch.device("cuda", 0)
MAJOR, SMS = torch.cuda.get_device_capability()[0], sm_count(GPU)
IS_CUTLASS = MAJOR >= 9
BACKEND = BACKENDS["cutlass" if IS_CUTLASS else "triton"]


@pytest.fixture(scope="module", autouse=True)
def checked_before():
    assert not BACKEND.load()
    remember(BACKEND, GPU, [Verdict(variant.name) for variant in BACKEND.variants(GPU)])


def traced(call):
    file = Path(os.environ["GPUSIM_TRACE"])
    file.write_text("")
    call()
    return read_trace(file)


def assert_read_once(gemms, weight_bytes):
    assert sum(gemm.read_of_largest for gemm in gemms) == weight_bytes
    assert {gemm.start for gemm in gemms} == {"early" if IS_CUTLASS else "-"}


def zeros(*shape, device=GPU):
    codes = torch.zeros(shape, dtype=torch.uint8, device=device)
    return Packed(codes, torch.ones(grid_shape(shape, (128, 128)), device=device))


def tokens_of(count, columns):
    return torch.zeros(count, columns, dtype=torch.bfloat16, device=GPU)


@pytest.mark.parametrize(
    ("tokens", "features", "depth"),
    [
        (1, 2112, 7168),  # DeepSeek-V3's q_a and kv_a
        (1, 576, 7168),  # its kv_a alone
        (64, 3072, 1536),  # its q_b at TP8
        (1, 1280, 4096),  # Qwen3-235B's qkv at TP8
        long(64, 2112, 7168),
        long(1, 7168, 16384),
        long(17, 5120, 2048),
    ],
)
def test_a_dense_layer_in_decode(tokens, features, depth):
    weight, x = BACKEND.arrange(zeros(features, depth)), tokens_of(tokens, depth)
    features = len(weight.codes)
    placement = Placement(0, ((0, features),))
    quantizer, gemm = traced(lambda: placement.multiply(BACKEND, USUAL_OPERANDS, x, *weight[:2]))
    assert_read_once([gemm], features * depth)
    if IS_CUTLASS:
        assert quantizer.start == "early" and gemm.written == 2 * tokens * features
        assert tokens > 1 or gemm.read <= 1.04 * features * depth, "with the token's for each tile"
    if tokens == 1:
        assert gemm.multiplying_blocks >= 0.75 * SMS


def test_one_launch_is_a_candidate_up_to_eight_tokens():
    weight, x = zeros(1280, 4096), tokens_of(8, 4096)
    layer = chooser(BACKEND, GPU, Work.LINEAR, (Gemm.of(USUAL_OPERANDS, weight.codes.shape),))
    [launch], *_ = (each for each in promising(layer.candidates(8)) if each[0].quantizes)
    [gemm] = traced(lambda: BACKEND.linear(x, weight, launch))
    assert gemm.written == 2 * 8 * 1280


def experts_of(experts, hidden, width, device=GPU):
    weights = (
        zeros(experts, 2 * width, hidden, device=device),
        zeros(experts, hidden, width, device=device),
    )
    recipe = ExpertsRecipe.of(BACKEND, 2 * [USUAL_OPERANDS], weights, "silu")
    return recipe, [*weights[0][:2], *weights[1][:2]]


@pytest.mark.parametrize(
    ("tokens", "experts", "ranks", "hidden", "width"),
    [
        (1, 8, 1, 7168, 256),  # DeepSeek-V3 at TP8, of which one token reads eight experts
        (1, 8, 1, 2048, 128),  # Qwen3-30B-A3B at TP8, which needs clusters of over eight
        (32, 8, 4, 1024, 256),
        (32, 16, 1, 512, 128),
        long(1, 128, 1, 2048, 768),  # Qwen3-30B-A3B
        long(32, 16, 8, 2048, 768),
    ],
)
def test_experts_in_decode(tokens, experts, ranks, hidden, width):
    recipe, packed = experts_of(experts, hidden, width)
    routing, ids = torch.rand(tokens, experts * ranks).topk(8)
    owners = torch.arange(experts * ranks, dtype=torch.int32).where(
        torch.arange(experts * ranks) < experts, -1
    )
    inputs = tokens_of(tokens, hidden), ids.int().to(GPU), routing.to(GPU), packed
    expert_map = owners.to(GPU) if ranks > 1 else None
    launches = traced(lambda: recipe.run(*inputs, expert_map))
    gate_up, down = (each for each in launches if "_gemm" in each.kernel)
    assert len(launches) == 3
    assert_read_once([gate_up, down], len(ids[ids < experts].unique()) * 3 * hidden * width)
    if tokens == 1 and (MAJOR, width) != (12, 128):  # see test_counted_choices.py
        assert min(gate_up.multiplying_blocks, down.multiplying_blocks) >= 0.75 * SMS


def test_experts_in_prefill_take_one_chunk():
    """The layer is small, but has the chunks of DeepSeek-V3 under expert parallelism."""
    deepseek, _ = experts_of(32, 7168, 2048, device="meta")
    recipe, packed = experts_of(2, 256, 128)
    recipe = replace(recipe, chunk_routes=deepseek.chunk_routes)
    routing, ids = torch.rand(16384, 64).topk(8)
    expert_map = torch.tensor([0, 1] + 62 * [-1], dtype=torch.int32, device=GPU)
    inputs = tokens_of(16384, 256), ids.int().to(GPU), routing.to(GPU), packed, expert_map
    launches = traced(lambda: recipe.run(*inputs))
    kernels = "sort_routes", "quantize_groups", "_gemm", "_gemm", "combine_routes"
    if not IS_CUTLASS:
        kernels = "route_kernel", "_gemm", "_gemm", "combine_kernel"
    assert all(name in each.kernel for name, each in zip(kernels, launches, strict=True))
    assert {each.start for each in launches} == {"early" if IS_CUTLASS else "-"}
