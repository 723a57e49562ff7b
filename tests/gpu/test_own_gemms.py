"""Every way in which a kernel of csrc/cuda/gemm can be launched, and every source of its rows."""

import itertools

import pytest
import torch

import blockfp8
from blockfp8.backends.base import ExpertsCall, Routes
from blockfp8.backends.cutlass.variants import MOST_EXPERTS, Scaling, own_variants
from blockfp8.backends.pipeline import Middle, run_experts
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats.fp8 import FORMAT, quantize
from blockfp8.ops.choice import Chooser
from blockfp8.ops.selection import BACKENDS
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import launches, pack_on, tolerance

CUTLASS, GPU = BACKENDS["cutlass"], torch.device("cuda", 0)
BF16, F16 = torch.bfloat16, torch.float16
MAJOR = torch.cuda.get_device_capability()[0]
pytestmark = pytest.mark.skipif(MAJOR < 9, reason="they need Hopper or Blackwell")
NARROWEST = "narrow-16x128" if MAJOR == 10 else "narrow-8x128"
WIDEST = "wide-128x128" if MAJOR == 12 else "wide-128x256"


def each_variant(work):
    variants = [variant for variant in own_variants(max(MAJOR, 9)) if variant.work is work]
    variants = [each for each in variants if each.scaling is not Scaling.MX]  # see test_mxfp8.py
    return pytest.mark.parametrize("variant", variants, ids=lambda each: f"cutlass-{each.name}")


@each_variant(Work.LINEAR)
@pytest.mark.parametrize(("dtype", "block"), [(BF16, (128, 128)), (F16, (1, -1))], ids=str)
def test_every_launch_of_a_linear_layer(variant, dtype, block):
    """Splits are uneven, and tiles straddle blocks of scales and overhang both edges."""
    is_wide = variant.tile_tokens == 128
    shape = (390, 680, 300) if is_wide else (variant.tile_tokens + 3, 136, 2100)
    tokens, features, depth = (7, *shape[1:]) if variant.tile_tokens == 8 else shape
    x = oracle.uneven(tokens, depth, dtype)
    weight = quantize(oracle.uneven(features, depth + 5) / 16, block, variant.needs_pow2)
    packed, wanted = (
        pack_on(CUTLASS, GPU, weight),
        oracle.linear(x, weight, lead=5, pow2=variant.needs_pow2),
    )
    every = sorted(launches(variant, x.to(GPU), packed), key=lambda launch: launch[3:])
    by_splits = {}
    for launch in every[:: 1 if is_wide else 7 if dtype == BF16 else 23]:
        got = CUTLASS.linear(x.to(GPU), packed, launch, 5)[:, :features].cpu()
        assert oracle.error(got, wanted) <= tolerance(dtype, GPU), launch[3:]
        assert torch.equal(got, by_splits.setdefault(launch.splits, got)), (
            "only a split reorders sums"
        )


@pytest.mark.parametrize("name", [NARROWEST, "wide-128x64"], ids="cutlass-{}".format)
def test_more_rows_of_tiles_than_one_band(name):
    variant = CUTLASS.variant(GPU, name)
    x = oracle.uneven(19 * variant.tile_tokens + 1, 128, BF16)
    weight = quantize(oracle.uneven(136, 128), (128, 128), False)
    packed = pack_on(CUTLASS, GPU, weight)
    got = CUTLASS.linear(
        x.to(GPU), packed, launches(variant, x.to(GPU), packed)[0]._replace(setting=1)
    )
    assert oracle.error(got[:, :136], oracle.linear(x, weight)) <= tolerance(BF16, GPU)


def call_of(variant, weights, x, routes, routing, splits=1):
    layer = blockfp8.Experts(*weights, "reference")
    packed = [CUTLASS.arrange(each) for each in (layer.gate_up, layer.down)]
    pair = [launches(variant, x, each, None, 2, each is packed[0])[0] for each in packed]
    if variant.tile_tokens < 128:
        pair = [launch._replace(splits=splits) for launch in pair]
    out = x.new_full((len(x), packed[1].codes.shape[1]), torch.nan)
    return ExpertsCall(x, routes, routing, *packed, "silu", tuple(pair), out)


def run(call, **options):
    run_experts(CUTLASS, call, **options)
    return call.out[:, : call.x.shape[1]]


@each_variant(Work.GROUPED)
@pytest.mark.parametrize(
    ("tokens", "splits", "dtype", "block"),
    [
        (20, 3, BF16, (128, 128)),
        (20, 1, F16, (1, -1)),
        (256, 1, BF16, (128, 128)),
        (257, 2, BF16, (128, 128)),
    ],
    ids=str,
)
def test_experts_of_one_rank_among_several(variant, tokens, splits, dtype, block):
    """The most routes that a GEMM sorts for itself, and then two more."""
    weights = stacks(3, *2 * [384 if tokens == 20 else 256], GPU, block, variant.needs_pow2)
    owners = torch.tensor([-1, 2, 0, -1, -1, 1, -1, -1, -1])  # the last is for an id of -1
    x, ids, routing = batch(tokens, weights[0].shape[-1], 2, 8, dtype, GPU)
    routes = Routes(ids.int(), 3, owners[:-1].int().to(GPU))
    call = call_of(variant, weights, x / 16, routes, routing, splits)
    oracle.assert_experts_close(
        run(call), want(weights, call.x, owners[ids.cpu()], routing, pow2=variant.needs_pow2)
    )


def test_cutlass_splits_gate_and_up_over_the_largest_cluster():
    weights, (x, ids, routing) = stacks(2, 2200, 128, GPU), batch(4, 2200, 2, 2, BF16, GPU)
    call = call_of(
        CUTLASS.variant(GPU, f"{NARROWEST}-grouped"), weights, x, Routes(ids.int(), 2), routing
    )
    for splits in (9, 16) if MAJOR < 12 else (8,):
        got = run(
            call._replace(launches=(call.launches[0]._replace(splits=splits), call.launches[1]))
        )
        oracle.assert_experts_close(got, want(weights, x, ids, routing))


@each_variant(Work.GROUPED)
def test_the_fused_activation_gives_the_bits_of_separate_steps(variant):
    weights, (x, ids, routing) = (
        stacks(2, 128, 256, GPU, pow2=variant.needs_pow2),
        batch(9, 128, 2, 2, BF16, GPU),
    )
    call = call_of(variant, weights, x, Routes(ids.abs().int(), 2), routing)
    stored = []
    middle = Middle(lambda products: stored.append(products.clone()) or products[:, :256] * 0, len)
    run(call, middle=middle)
    fused = CUTLASS.gated_gemm(call, stored[0])
    gate, up = stored[0].cpu().float().chunk(2, dim=1)
    codes, scales = oracle.quantize(
        torch.nn.functional.silu(gate) * up, (1, 128), variant.needs_pow2
    )
    # The GPU's exponential differs in its last bits, which now and then tips a code.
    assert torch.allclose(fused.scales.T.cpu(), scales, rtol=1e-5)
    assert (fused.codes.cpu() != codes.view(torch.uint8)).float().mean() < 2e-3


@each_variant(Work.GROUPED)
def test_masked_rows(variant):
    capacity = variant.tile_tokens + 5
    counts = torch.tensor([capacity, 0, 3])
    weights, x = (
        stacks(3, 128, 128, GPU, pow2=variant.needs_pow2),
        oracle.uneven(3 * capacity, 128, BF16),
    )
    routes = Routes.masked(counts.int().to(GPU), capacity)
    got = run(call_of(variant, weights, x.to(GPU), routes, None)).cpu()
    is_used = (torch.arange(capacity) < counts[:, None]).flatten()
    ids = torch.arange(3).repeat_interleave(counts)[:, None]
    oracle.assert_experts_close(
        got[is_used], want(weights, x[is_used], ids, torch.ones(ids.shape), pow2=variant.needs_pow2)
    )
    assert got[~is_used].isnan().all(), "rows that are not in use are not written"


@pytest.mark.parametrize("routes", [513, 5000, 40_000], ids="cutlass-{}".format)
def test_sorting_in_a_cluster(routes):
    ids = torch.randint(-2, MOST_EXPERTS + 2, (routes, 1), dtype=torch.int32)
    got = CUTLASS.route(ExpertsCall(None, Routes(ids.to(GPU), MOST_EXPERTS), *6 * [None])).routes
    [routed] = ((ids[:, 0] >= 0) & (ids[:, 0] < MOST_EXPERTS)).nonzero().T
    order = got.sorted_routes.cpu()[: len(routed)].long()
    assert torch.equal(got.counts.cpu().long(), ids[routed, 0].bincount(minlength=MOST_EXPERTS))
    assert torch.equal(order.sort().values, routed) and (ids[order, 0].diff() >= 0).all()


@pytest.mark.parametrize(
    "name", ["narrow-32x128-grouped", f"{WIDEST}-grouped"], ids="cutlass-{}".format
)
def test_the_most_experts_fit_beside_the_largest_tiles(name):
    few = stacks(2, 128, 128, GPU)
    many = [
        blockfp8.FP8Tensor(*(t.repeat(MOST_EXPERTS // 2, 1, 1) for t in (w.values, w.scales)))
        for w in few
    ]
    x, ids, routing = batch(64, 128, 8, 2, BF16, GPU)
    ids[:-9] = -1
    routes = Routes(ids.where(ids < 0, ids + MOST_EXPERTS - 2).int(), MOST_EXPERTS)
    got = run(call_of(CUTLASS.variant(GPU, name), many, x, routes, routing))
    oracle.assert_experts_close(got[-9:], want(few, x[-9:], ids[-9:], routing[-9:]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: call._replace(out=call.out[:, :120].contiguous()), "do not fit each other"),
        (lambda call: call._replace(weights=call.weights[:2]), "do not fit each other"),
        (lambda call: call._replace(x=call.x[:3]), "do not fit each other"),
        (lambda call: call._replace(x=call.x.half()), "x must be BFloat16"),
        (lambda call: call._replace(activation="relu"), "no activation named relu"),
        (lambda call: call._replace(routes=Routes(call.routes.ids.long(), 2)), "ids must be Int"),
        (
            lambda call: call._replace(launches=2 * (call.launches[0]._replace(splits=2),)),
            "cannot be split",
        ),
    ],
)
def test_cutlass_refuses_bad_arguments(change, message):
    x, ids, routing = batch(4, 128, 2, 2, BF16, GPU)
    variant = CUTLASS.variant(GPU, f"{NARROWEST}-grouped")
    call = call_of(variant, stacks(2, 128, 128, GPU), x, Routes(ids.int(), 2), routing)
    with pytest.raises(RuntimeError, match=message):
        run(change(call))


@pytest.mark.skipif(MAJOR < 10, reason="only Blackwell scales natively")
def test_cutlass_scales_natively_only_where_every_scale_is_a_power_of_two():
    reals, x = oracle.uneven(136, 256), oracle.uneven(3, 256, BF16).to(GPU)
    for weights_pow2, pow2 in itertools.product([False, True], repeat=2):
        packed = pack_on(CUTLASS, GPU, quantize(reals, (128, 128), weights_pow2))
        operands = Operands(packed.encoding, FORMAT.activations(pow2), BF16).with_scales(
            packed.scales
        )
        gemms = (Gemm.of(operands, packed.codes.shape),)
        variants = [each for each in CUTLASS.variants(GPU) if each.work is Work.LINEAR]
        [launch] = Chooser(CUTLASS, GPU, gemms, variants).choose(4096)
        assert launch.variant.needs_pow2 == (weights_pow2 and pow2)
    # Such a kernel may live on in a CUDA graph after other weights were loaded.
    packed.scales[1, 0] *= 1.5
    got = CUTLASS.linear(x, packed, launch)
    assert got[:, :128].isfinite().all() and got[:, 128:136].isnan().all()


def test_cutlass_takes_any_scales_with_a_quantized_input():
    weight, x = quantize(oracle.uneven(136, 256), (128, 128), True), oracle.uneven(3, 256, BF16)
    on_gpu = blockfp8.FP8Tensor(weight.values.to(GPU), weight.scales.to(GPU))
    layer = blockfp8.Linear(on_gpu, backend="cutlass", pow2=True, dtype=BF16)
    got = layer(blockfp8.quantize(x.to(GPU), (1, 128)))
    assert oracle.error(got, oracle.linear(x, weight)) <= tolerance(BF16, GPU)
