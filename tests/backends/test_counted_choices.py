"""What the cost models pick for published models' layers. No kernel runs."""

import json
import math
from statistics import geometric_mean
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockfp8.backends.cutlass import Cutlass
from blockfp8.backends.cutlass.variants import Builder, Narrow, Own, builder_variants, own_variants
from blockfp8.backends.triton.variants import VARIANTS, tiling_of
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats import mxfp8
from blockfp8.formats.fp8 import E4M3_POW2
from blockfp8.ops import choice
from blockfp8.ops.selection import USUAL_OPERANDS
from blockfp8.ops.tuning import promising, token_buckets
from tests.paths import ROOT

pytestmark = pytest.mark.slow  # they need `make cuda`


class Card(NamedTuple):
    major: int
    sms: int
    operands: Operands = USUAL_OPERANDS


POW2 = USUAL_OPERANDS._replace(activations=E4M3_POW2, is_pow2=True)
MX = Operands(mxfp8.ENCODING, mxfp8.ACTIVATIONS, torch.bfloat16)
CARDS = {
    "H100": Card(9, 132),
    "B200": Card(10, 148),
    "B200-pow2": Card(10, 148, POW2),
    "B200-mx": Card(10, 148, MX),
    "RTX5090": Card(12, 170),
    "RTX5090-pow2": Card(12, 170, POW2),
}
TRITON_CARDS = {"A100": Card(8, 108), "L40S": Card(8, 142), "RTX4090": Card(8, 128)}
each_card = pytest.mark.parametrize("card", CARDS | TRITON_CARDS, indirect=True)
MODELS = {
    each["model"]: each for each in json.loads((ROOT / "tests/data/model_shapes.json").read_text())
}
# Each at the tensor-parallel sizes that it is served at.
SERVED = {
    "DeepSeek-V3": (1, 8),
    "Qwen3-8B": (1,),
    "Qwen3-32B": (1, 2),
    "Qwen3-30B-A3B": (1, 2),
    "Qwen3-235B-A22B": (4, 8),
}
PREFILL_TOKENS = 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192


@pytest.fixture(scope="module", params=CARDS)
def card(request):
    assert not Cutlass().load()
    card = (CARDS | TRITON_CARDS)[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "sm_count", lambda device: card.sms)
        yield card


def chooser(card, *shapes):
    variants = (
        [*own_variants(card.major), *builder_variants(card.major)] if card.major > 8 else VARIANTS
    )
    work = Work.EXPERTS if shapes[1:] else Work.LINEAR
    gemms = tuple(Gemm(card.operands, 0, *shape) for shape in shapes)
    return choice.Chooser(Cutlass(), None, gemms, [each for each in variants if each.work & work])


def dense(card, features, depth):
    return chooser(card, (features, depth))


def dense_shapes():
    shapes = set()
    for model, tp in ((MODELS[name], tp) for name, sizes in SERVED.items() for tp in sizes):
        hidden, heads = model["hidden"], model["heads"] // tp
        if mla := model.get("mla"):
            shapes |= {
                (mla["q_lora_rank"] + mla["kv_lora_rank"] + mla["qk_rope_head_dim"], hidden),
                (heads * model["head_dim"], mla["q_lora_rank"]),
                (heads * (mla["qk_nope_head_dim"] + mla["v_head_dim"]), mla["kv_lora_rank"]),
                (hidden, heads * mla["v_head_dim"]),
            }
        else:
            kv_heads, size = max(1, model["kv_heads"] // tp), model["head_dim"]
            shapes |= {((heads + 2 * kv_heads) * size, hidden), (hidden, heads * size)}
        widths = (
            model["has_dense_mlp"] * model["intermediate"],
            model.get("shared_expert_intermediate"),
        )
        for width in filter(None, widths):
            shapes |= {(2 * width // tp, hidden), (hidden, width // tp)}
    return sorted(shapes)


def layers_of_experts(card):
    """Split by width over eight ranks, split by expert, and whole."""
    for name in "DeepSeek-V3", "Qwen3-30B-A3B", "Qwen3-235B-A22B":
        model = MODELS[name]
        for tp, ep in (8, 1), (1, 8), (1, 1):
            hidden, width = model["hidden"], math.ceil(model["moe_intermediate"] / tp / 128) * 128
            rest = model["experts"] // ep, model["top_k"] / ep
            yield chooser(card, (2 * width, hidden, *rest), (hidden, width, *rest))


def tile_of(launch):
    variant = launch.variant
    if isinstance(variant, Own):
        return variant.tiling(launch)[:2]
    variant = variant if isinstance(variant, Builder) else tiling_of(launch)
    return variant.tile_tokens, variant.tile_features


def blocks_of(launch, tokens, features):
    rows, columns = tile_of(launch)
    return math.ceil(tokens / rows) * math.ceil(features / columns) * launch.splits


def wave_efficiency(card, tokens, features, depth):
    """The share of all the waves' products that the result needs."""
    [launch] = dense(card, features, depth).choose(tokens)
    waves = math.ceil(blocks_of(launch, tokens, features) / card.sms)
    block_depth = math.ceil(depth / 128 / launch.splits) * 128
    return tokens * features * depth / (waves * card.sms * math.prod(tile_of(launch)) * block_depth)


@each_card
def test_waves_are_full_from_256_tokens_on(card):
    mean = geometric_mean(
        wave_efficiency(card, m, *shape) for shape in dense_shapes() for m in PREFILL_TOKENS
    )
    print(f"wave efficiency {mean:.3f} over {len(dense_shapes())} shapes")
    assert mean >= 0.9


@each_card
@given(
    features=st.integers(16, 4096).map(lambda n: 16 * n),
    depth=st.integers(1, 256).map(lambda n: 128 * n),
)
def test_one_token_keeps_three_quarters_of_the_sms_at_work(card, features, depth):
    for n, k in [(features, depth), *dense_shapes()[features % 7 :: 7]]:
        if n * k > 4e6:
            assert blocks_of(*dense(card, n, k).choose(1), 1, n) >= 0.75 * card.sms, (n, k)


@each_card
def test_so_does_one_token_in_a_layer_of_experts(card):
    """But for two of Qwen3's on sm120, where only eight blocks can share a gated tile."""
    short_of_it = {}
    for layer in layers_of_experts(card):
        for gemm, launch in zip(layer.gemms, layer.choose(1), strict=True):
            active, columns = (
                round(gemm.routes_per_token),
                gemm.features >> (gemm.is_gated and card.major > 8),
            )
            busy = active * blocks_of(launch, 1, columns)
            if active * gemm.features * gemm.depth > 4e6 and busy < 0.75 * card.sms:
                short_of_it[gemm.features, gemm.depth] = busy
    assert short_of_it == ({(256, 2048): 64, (3072, 4096): 96} if card.major == 12 else {})


@each_card
@pytest.mark.parametrize("tokens", [1, 8, 9, 17, 32, 33, 64])
def test_decode_reads_each_weight_once(card, tokens):
    """An expert is read twice if over 32 tokens choose it on sm120, or over 16 on Triton."""
    for shape in dense_shapes():
        assert tile_of(*dense(card, *shape).choose(tokens))[0] >= tokens, shape
    for layer in layers_of_experts(card):
        gemm, height = layer.gemms[0], min(tile_of(each)[0] for each in layer.choose(tokens))
        assert height >= min(tokens, {8: 16, 12: 32}.get(card.major, 64)), gemm
        popularity = torch.rand(round(8 * gemm.experts / gemm.routes_per_token)) ** 2
        ids = popularity.expand(100 * tokens, -1).multinomial(8).view(100, -1)
        rows = torch.stack([each.bincount(minlength=len(popularity)) for each in ids])
        assert (rows / height).ceil().sum() <= 1.02 * rows.count_nonzero(), gemm


def test_experts_take_three_launches_in_decode_and_five_in_prefill(card):
    for layer in layers_of_experts(card):
        for tokens in token_buckets(16384):
            gate_up, _ = layer.choose(tokens)
            assert gate_up.variant.work is Work.GROUPED and gate_up.quantizes == (tokens <= 32)


def test_every_variant_is_a_candidate_somewhere(card):
    layers = [*(dense(card, *shape) for shape in dense_shapes()), *layers_of_experts(card)]
    timed = {
        launch.variant.name
        for layer in layers
        for tokens in token_buckets(8192)
        for candidate in promising(layer.candidates(tokens))
        for launch in candidate
    }
    # Beside native kernels, the others are there for scales that are no powers of two.
    variants = {variant for layer in layers for variant in layer.variants}
    fitting = (each for each in variants if each.needs_pow2 == card.operands.is_pow2)
    assert not {each.name for each in fitting if each.takes(card.operands)} - timed


def test_a_builder_kernel_is_swizzled_where_the_weight_exceeds_l2(card):
    card = card._replace(operands=USUAL_OPERANDS)

    def swizzle(features, depth):
        ranked = dense(card, features, depth).candidates(4096)
        return next(launch.setting for [launch] in ranked if isinstance(launch.variant, Builder))

    assert (swizzle(4096, 4096), swizzle(8192, 16384) > 1) == (1, True)


def test_expert_parallelism_counts_only_this_ranks_routes(card):
    sliced, spread, _ = list(layers_of_experts(card))[:3]
    for layer in sliced, spread:  # 256 tokens give an expert 8 in either
        assert layer.gemms[0]._replace(tokens=256).rows_per_expert == 8
        assert all(isinstance(launch.variant, Narrow) for launch in layer.choose(256))


def test_batch_invariance_takes_one_launch_that_never_splits(card, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    for layer in dense(card, 136, 7168), dense(card, 2112, 7168), *layers_of_experts(card):
        [launches] = {layer.choose(tokens) for tokens in (1, 17, 100, 5000)}
        assert all(launch.splits == 1 for launch in launches)


@pytest.mark.parametrize("capability", [(8, 9), (11, 0), (13, 0)])
def test_other_gpus_are_declined(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert "for Hopper and Blackwell" in Cutlass().unsupported(torch.device("cuda"))
