"""What the trace shows of layers on an H100's 132 SMs. test_backends.py runs this on the simulator.

The weights are zeros, since only launches and bytes are counted.
"""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from blockfp8.backends.base import Packed
from blockfp8.backends.variants import Gemm, Work
from blockfp8.formats.fp8 import grid_shape
from blockfp8.ops.choice import chooser
from blockfp8.ops.experts import ExpertsRecipe
from blockfp8.ops.packing import Placement
from blockfp8.ops.selection import BACKENDS, USUAL_OPERANDS
from blockfp8.ops.tuning import promising
from blockfp8.selftest.isolation import Verdict
from blockfp8.selftest.startup import remember
from tests.gpusim.simulator import long, read_trace

CUTLASS, GPU, SMS = BACKENDS["cutlass"], torch.device("cuda", 0), 132


@pytest.fixture(scope="module", autouse=True)
def checked_before():
    assert not CUTLASS.load()
    remember(CUTLASS, GPU, [Verdict(variant.name) for variant in CUTLASS.variants(GPU)])


def traced(call):
    file = Path(os.environ["GPUSIM_TRACE"])
    file.write_text("")
    call()
    return read_trace(file)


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
    weight, x = zeros(features, depth), tokens_of(tokens, depth)
    placement = Placement(0, ((0, features),))
    quantizer, gemm = traced(lambda: placement.multiply(CUTLASS, USUAL_OPERANDS, x, *weight[:2]))
    assert quantizer.start == gemm.start == "early"
    assert gemm.tile_bytes == features * depth
    assert gemm.written == 2 * tokens * features
    if tokens == 1:
        assert gemm.read <= 1.04 * features * depth, "even with the token's bytes for each tile"
        assert gemm.multiplying_blocks >= 0.75 * SMS


def test_one_launch_is_a_candidate_up_to_eight_tokens():
    weight, x = zeros(1280, 4096), tokens_of(8, 4096)
    layer = chooser(CUTLASS, GPU, Work.LINEAR, (Gemm.of(USUAL_OPERANDS, weight.codes.shape),))
    [launch], *_ = (each for each in promising(layer.candidates(8)) if each[0].quantizes)
    [gemm] = traced(lambda: CUTLASS.linear(x, weight, launch))
    assert gemm.tile_bytes == weight.codes.numel()


def experts_of(experts, hidden, width, device=GPU):
    weights = (
        zeros(experts, 2 * width, hidden, device=device),
        zeros(experts, hidden, width, device=device),
    )
    recipe = ExpertsRecipe.of(CUTLASS, 2 * [USUAL_OPERANDS], weights, "silu")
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
    gate_up, down, combine = traced(lambda: recipe.run(*inputs, expert_map))
    assert {gate_up.start, down.start, combine.start} == {"early"}
    active_bytes = len(ids[ids < experts].unique()) * 3 * hidden * width
    assert gate_up.tile_bytes + down.tile_bytes == active_bytes
    if tokens == 1:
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
    assert all(name in each.kernel for name, each in zip(kernels, launches, strict=True))
    assert {each.start for each in launches} == {"early"}
