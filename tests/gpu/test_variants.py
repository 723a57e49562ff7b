"""Each GPU kernel against the oracle, on few enough shapes that the simulator is quick."""

import pytest
import torch

import blockfp8
from blockfp8.backends.base import ExpertsCall, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.variants import Work
from blockfp8.formats.fp8 import FORMAT, quantize
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import each_variant_for, launches, multiply, pack_on, tolerance

BF16 = torch.bfloat16
each_linear_variant = each_variant_for(Work.LINEAR, on_gpus_only=True)
each_experts_variant = each_variant_for(Work.EXPERTS, on_gpus_only=True)


def linear_of(backend, device, variant, weight):
    packed = pack_on(backend, device, weight)
    return lambda x: multiply(backend, variant, x, packed)[:, : len(weight.values)]


def experts_of(backend, device, variant, weights, activation="silu", pow2=False):
    layer = blockfp8.Experts(*weights, "reference")
    packed = [backend.arrange(each.to(device)) for each in (layer.gate_up, layer.down)]

    def run(x, ids, routing):
        rounding, top_k = FORMAT.activations(pow2 or variant.needs_pow2), ids.shape[1]
        best = tuple(
            launches(variant, x, each, rounding, top_k, each is packed[0])[0] for each in packed
        )
        routes, out = (
            Routes(ids.int(), layer.num_experts),
            x.new_empty(len(x), packed[1].codes.shape[1]),
        )
        run_experts(backend, ExpertsCall(x, routes, routing, *packed, activation, best, out))
        return out[:, : x.shape[1]]

    return run


@each_linear_variant
def test_awkward_shapes(backend, device, variant):
    # The last two have more tiles than a few SMs, and more groups than a kernel has stages.
    shapes = (
        (1, 1, 1),
        (3, 576, 300),
        (16, 129, 128),
        (33, 264, 520),
        (261, 392, 257),
        (5, 72, 2200),
    )
    for tokens, features, depth in shapes:
        x = oracle.uneven(tokens, depth, BF16)
        weight = quantize(oracle.uneven(features, depth), (128, 128), variant.needs_pow2)
        got = linear_of(backend, device, variant, weight)(x.to(device))
        assert oracle.error(got, oracle.linear(x, weight, pow2=variant.needs_pow2)) <= tolerance(
            BF16, device
        ), got.shape


@each_experts_variant
@pytest.mark.parametrize(
    ("experts", "hidden", "width", "tokens", "top_k", "activation", "pow2"),
    [
        (5, 200, 130, 70, 3, "silu", False),
        (7, 131, 64, 3, 2, "gelu", True),
        (8, 128, 256, 5, 1, "gelu_tanh", False),
    ],
)
def test_experts_some_of_them_empty(
    backend, device, variant, experts, hidden, width, tokens, top_k, activation, pow2
):
    weights = stacks(experts, hidden, width, device, pow2=variant.needs_pow2)
    x, ids, routing = batch(tokens, 2 * hidden, top_k, experts, BF16, device)
    ids[(ids == 0) | (ids == 2)] = experts - 1
    inputs = x[:, ::2], ids, routing
    got = experts_of(backend, device, variant, weights, activation, pow2)(*inputs)
    oracle.assert_experts_close(
        got, want(weights, *inputs, activation=activation, pow2=pow2 or variant.needs_pow2)
    )


@each_experts_variant
def test_routes_with_no_expert(backend, device, variant):
    run = experts_of(backend, device, variant, stacks(5, 128, 128, device, pow2=variant.needs_pow2))
    x, ids, routing = batch(3, 128, 2, 5, BF16, device)
    assert not run(x, ids.fill_(-1), routing).any()
    ids[1, 1] = 5
    assert run(x, ids, routing).isnan().all(dim=1).tolist() == [False, True, False]


def replayed(function, *inputs):
    """Captures `function` on other inputs, in which every id is -1."""
    torch.cuda.caching_allocator_enable(True)  # a graph keeps a pool
    placeholders = [torch.full_like(each, -1) for each in inputs]
    function(*placeholders)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*placeholders)
    graph.replay()
    for placeholder, each in zip(placeholders, inputs, strict=True):
        placeholder.copy_(each)
    graph.replay()
    return result


@each_linear_variant
def test_a_graph_of_two_layers_replays_on_new_inputs(backend, device, variant):
    """The second's quantizer starts early, and reads what the first's GEMM writes."""
    weight = quantize(oracle.uneven(200, 200), (128, 128), variant.needs_pow2)
    layer, x = linear_of(backend, device, variant, weight), oracle.uneven(5, 200, BF16)
    middle, got = replayed(lambda x: (middle := layer(x), layer(middle)), x.to(device))
    assert oracle.error(middle, oracle.linear(x, weight, pow2=variant.needs_pow2)) <= tolerance(
        BF16, device
    )
    assert oracle.error(got, oracle.linear(middle, weight, pow2=variant.needs_pow2)) <= tolerance(
        BF16, device
    )


@each_experts_variant
def test_a_graph_of_experts_replays_on_new_routes(backend, device, variant):
    weights, inputs = (
        stacks(5, 128, 128, device, pow2=variant.needs_pow2),
        batch(9, 128, 2, 5, BF16, device),
    )
    got = replayed(experts_of(backend, device, variant, weights), *inputs)
    oracle.assert_experts_close(got, want(weights, *inputs, pow2=variant.needs_pow2))
