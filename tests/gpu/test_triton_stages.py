"""The work that Triton's GEMMs leave to their last program, and every source of their rows."""

import pytest
import torch

import blockfp8
from blockfp8.backends.base import ExpertsCall, Routes
from blockfp8.backends.pipeline import Middle, run_experts
from blockfp8.formats.fp8 import E4M3, quantize
from blockfp8.ops.selection import BACKENDS
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import launches, pack_on, tolerance

TRITON, GPU, BF16 = BACKENDS["triton"], torch.device("cuda", 0), torch.bfloat16
each_size = pytest.mark.parametrize("size", ["narrow", "wide"], ids="triton-{}".format)


@each_size
def test_a_split_depth_is_added_up_by_the_gemm(size):
    x, weight = oracle.uneven(70, 900, BF16), quantize(oracle.uneven(136, 900), (128, 128), False)
    packed = pack_on(TRITON, GPU, weight)
    launch = launches(TRITON.variant(GPU, f"fp16-{size}"), x.to(GPU), packed)[0]._replace(splits=5)
    got = TRITON.linear(x.to(GPU), packed, launch)
    assert oracle.error(got, oracle.linear(x, weight)) <= tolerance(BF16, GPU)
    assert torch.equal(got, TRITON.linear(TRITON.quantize(x.to(GPU), E4M3), packed, launch))


def test_triton_quantizes_in_the_gemm_to_the_same_bits():
    x, weight = oracle.uneven(7, 384, BF16), quantize(oracle.uneven(72, 384), (128, 128), False)
    packed = pack_on(TRITON, GPU, weight)
    every = launches(TRITON.variant(GPU, "fp16-narrow"), x.to(GPU), packed)
    apart, fused = (TRITON.linear(x.to(GPU), packed, one) for one in every if one.splits == 1)
    assert every[-1].quantizes and torch.equal(apart, fused)


def call_of(size, weights, x, routes, routing, splits=1):
    layer, variant = (
        blockfp8.Experts(*weights, "reference"),
        TRITON.variant(GPU, f"fp16-{size}-grouped"),
    )
    packed = layer.gate_up, layer.down
    first, second = (launches(variant, x, each)[0] for each in packed)
    pair = first._replace(splits=splits, setting=1), second._replace(setting=1 + (splits > 1))
    return ExpertsCall(x, routes, routing, *packed, "silu", pair, torch.full_like(x, torch.nan))


def run(call, **options):
    run_experts(TRITON, call, **options)
    return call.out


@each_size
@pytest.mark.parametrize(("tokens", "splits"), [(32, 3), (33, 1)])
def test_experts_of_one_rank_among_several(size, tokens, splits):
    """The most tokens that the GEMM combines, and then one more. Some have no route here."""
    weights, (x, ids, routing) = stacks(3, 392, 256, GPU), batch(tokens, 392, 5, 8, BF16, GPU)
    owners = torch.tensor([-1, 2, 0, -1, -1, 1, -1, -1, -1])  # the last is for an id of -1
    routes = Routes(ids.int(), 3, owners[:-1].int().to(GPU))
    got = run(call_of(size, weights, x, routes, routing, splits))
    oracle.assert_experts_close(got, want(weights, x, owners[ids.cpu()], routing))


def test_triton_gives_nan_for_an_id_beyond_the_expert_map():
    x, ids, routing = batch(3, 128, 2, 3, BF16, GPU)
    ids[1, 0] = 4
    routes = Routes(ids.int(), 3, torch.tensor([2, 1, 0, -1]).int().to(GPU))
    got = run(call_of("narrow", stacks(3, 128, 128, GPU), x, routes, routing))
    assert got.isnan().all(dim=1).tolist() == [False, True, False]


@each_size
def test_masked_rows(size):
    counts, weights = torch.tensor([21, 0, 3]), stacks(3, 128, 128, GPU)
    x, is_used = oracle.uneven(63, 128, BF16), (torch.arange(21) < counts[:, None]).flatten()
    got = run(
        call_of(size, weights, x.to(GPU), Routes.masked(counts.int().to(GPU), 21), None)
    ).cpu()
    ids = torch.arange(3).repeat_interleave(counts)[:, None]
    oracle.assert_experts_close(got[is_used], want(weights, x[is_used], ids, torch.ones(ids.shape)))
    assert got[~is_used].isnan().all(), "rows that are not in use are not written"


def test_triton_takes_quantized_tokens_and_a_callers_steps():
    weights, (x, ids, routing) = stacks(3, 128, 128, GPU), batch(9, 128, 2, 3, BF16, GPU)
    call = call_of("narrow", weights, x, Routes(ids.int(), 3), routing)

    def activate(products):
        gate, up = products.cpu().float().nan_to_num().chunk(2, dim=1)
        return (torch.nn.functional.silu(gate) * up).to(GPU)

    got = run(call._replace(x=TRITON.quantize(x, E4M3)), middle=Middle(activate, len))
    oracle.assert_experts_close(got, want(weights, x, ids, routing))


def test_triton_sorts_many_routes():
    ids = torch.randint(-2, 302, (5000, 1), dtype=torch.int32)
    call = call_of(
        "wide", stacks(1, 128, 128, GPU), oracle.uneven(1, 128, BF16).to(GPU), None, None
    )
    got = TRITON.route(call._replace(routes=Routes(ids.to(GPU), 300))).routes
    [routed] = ((ids[:, 0] >= 0) & (ids[:, 0] < 300)).nonzero().T
    order = got.sorted_routes.cpu()[: len(routed)].long()
    assert torch.equal(got.counts.cpu().long(), ids[routed, 0].bincount(minlength=300))
    assert torch.equal(order.sort().values, routed) and (ids[order, 0].diff() >= 0).all()
