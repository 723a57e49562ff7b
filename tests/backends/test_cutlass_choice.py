"""What the cost model picks for published models' layers. No kernel runs."""

import json
import math
from statistics import geometric_mean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockfp8.backends.cutlass import Cutlass
from blockfp8.backends.cutlass.variants import Builder, Narrow, builder_variants, hopper_variants
from blockfp8.backends.variants import Gemm, Work
from blockfp8.ops import choice
from blockfp8.ops.selection import USUAL_OPERANDS
from blockfp8.ops.tuning import promising, token_buckets
from tests.paths import ROOT

pytestmark = pytest.mark.slow  # they need `make cuda`

SMS = 132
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


@pytest.fixture(scope="module", autouse=True)
def on_an_h100():
    assert not Cutlass().load()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "sm_count", lambda device: SMS)
        yield


def chooser(*gemms, major=9):
    variants = [*(hopper_variants() if major == 9 else ()), *builder_variants(major)]
    work = Work.EXPERTS if gemms[1:] else Work.LINEAR
    return choice.Chooser(Cutlass(), None, gemms, [each for each in variants if each.work & work])


def dense(features, depth, **options):
    return chooser(Gemm(USUAL_OPERANDS, 0, features, depth), **options)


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


def layers_of_experts(major=9):
    """Split by width over eight ranks, split by expert, and whole."""
    for name in "DeepSeek-V3", "Qwen3-30B-A3B", "Qwen3-235B-A22B":
        model = MODELS[name]
        for tp, ep in (8, 1), (1, 8), (1, 1):
            hidden, width = model["hidden"], math.ceil(model["moe_intermediate"] / tp / 128) * 128
            rest = model["experts"] // ep, model["top_k"] / ep
            gemms = (
                Gemm(USUAL_OPERANDS, 0, *shape, *rest)
                for shape in [(2 * width, hidden), (hidden, width)]
            )
            yield chooser(*gemms, major=major)


def tile_of(launch):
    variant = launch.variant
    if isinstance(variant, Builder):
        return variant.tile_tokens, variant.tile_features
    return variant.tiling(launch)[:2]


def blocks_of(launch, tokens, features):
    rows, columns = tile_of(launch)
    return math.ceil(tokens / rows) * math.ceil(features / columns) * launch.splits


def wave_efficiency(tokens, features, depth):
    """The share of all the waves' products that the result needs."""
    [launch] = dense(features, depth).choose(tokens)
    waves = math.ceil(blocks_of(launch, tokens, features) / SMS)
    block_depth = math.ceil(depth / 128 / launch.splits) * 128
    return tokens * features * depth / (waves * SMS * math.prod(tile_of(launch)) * block_depth)


def test_waves_are_full_from_256_tokens_on():
    mean = geometric_mean(
        wave_efficiency(m, *shape) for shape in dense_shapes() for m in PREFILL_TOKENS
    )
    print(f"wave efficiency {mean:.3f} over {len(dense_shapes())} shapes")
    assert mean >= 0.9


@given(
    features=st.integers(16, 4096).map(lambda n: 16 * n),
    depth=st.integers(1, 256).map(lambda n: 128 * n),
)
def test_one_token_keeps_three_quarters_of_the_sms_at_work(features, depth):
    for n, k in [(features, depth), *dense_shapes()[features % 7 :: 7]]:
        if n * k > 4e6:
            assert blocks_of(*dense(n, k).choose(1), 1, n) >= 0.75 * SMS, (n, k)


def test_so_does_one_token_in_a_layer_of_experts():
    for layer in layers_of_experts():
        for gemm, launch in zip(layer.gemms, layer.choose(1), strict=True):
            active, columns = round(gemm.routes_per_token), gemm.features >> gemm.is_gated
            if active * gemm.features * gemm.depth > 4e6:
                assert active * blocks_of(launch, 1, columns) >= 0.75 * SMS, gemm


@pytest.mark.parametrize("tokens", [1, 8, 9, 17, 32, 33, 64])
def test_decode_reads_each_weight_once(tokens):
    layers = [dense(*shape) for shape in dense_shapes()]
    for layer in *layers, *layers_of_experts():
        assert all(tile_of(launch)[0] >= tokens for launch in layer.choose(tokens)), layer.gemms


def test_experts_take_three_launches_in_decode_and_five_in_prefill():
    for layer in layers_of_experts():
        for tokens in token_buckets(16384):
            gate_up, _ = layer.choose(tokens)
            assert gate_up.variant.work is Work.GROUPED and gate_up.quantizes == (tokens <= 32)


@pytest.mark.parametrize("major", [9, 10, 12])
def test_every_variant_is_a_candidate_somewhere(major):
    layers = [*(dense(*shape, major=major) for shape in dense_shapes()), *layers_of_experts(major)]
    timed = {
        launch.variant.name
        for layer in layers
        for tokens in token_buckets(8192)
        for candidate in promising(layer.candidates(tokens))
        for launch in candidate
    }
    assert timed == {variant.name for layer in layers for variant in layer.variants}


@pytest.mark.parametrize("major", [9, 10, 12])
def test_a_builder_kernel_is_swizzled_where_the_weight_exceeds_l2(major):
    def swizzle(features, depth):
        ranked = dense(features, depth, major=major).candidates(4096)
        return next(launch.setting for [launch] in ranked if isinstance(launch.variant, Builder))

    assert (swizzle(4096, 4096), swizzle(8192, 16384) > 1) == (1, True)


def test_expert_parallelism_counts_only_this_ranks_routes():
    sliced, spread, _ = list(layers_of_experts())[:3]
    for layer in sliced, spread:  # 256 tokens give an expert 8 in either
        assert layer.gemms[0]._replace(tokens=256).rows_per_expert == 8
        assert all(isinstance(launch.variant, Narrow) for launch in layer.choose(256))


def test_batch_invariance_takes_one_launch_that_never_splits(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    for layer in dense(136, 7168), dense(2112, 7168), *layers_of_experts():
        [launches] = {layer.choose(tokens) for tokens in (1, 17, 100, 5000)}
        assert all(launch.splits == 1 for launch in launches)


@pytest.mark.parametrize("capability", [(8, 9), (11, 0), (13, 0)])
def test_other_gpus_are_declined(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert "for Hopper and Blackwell" in Cutlass().unsupported(torch.device("cuda"))
