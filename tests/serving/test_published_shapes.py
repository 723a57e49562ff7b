"""The layers of published models at every tensor-parallel size, through vLLM's real classes.

The axis that is not sharded is cut down, to a size that is off the grid.
"""

import json

import pytest
import torch

import blockfp8
from tests import oracle
from tests.experts import batch
from tests.paths import DATA
from tests.serving import ranks as rank_tools
from tests.serving.ranks import bits, checkpoint_weight, packed_bits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="reads the cpu backend's packing"),
]

MODELS = json.loads((DATA / "model_shapes.json").read_text())
SIZES = [1, 2, 4, 8, 16]
SMALL = 136


def layers_of(model):
    heads, head = model["heads"], model["head_dim"]
    if mla := model.get("mla"):
        yield "column", heads * head
        yield "column", heads * (mla["qk_nope_head_dim"] + mla["v_head_dim"])
        yield "row", heads * mla["v_head_dim"]
        latent = mla["kv_lora_rank"] + mla["qk_rope_head_dim"]
        yield "unsharded", tuple(filter(None, [mla["q_lora_rank"], latent]))
    else:
        yield "qkv", (head, heads, model["kv_heads"])
        yield "row", heads * head
    if linear := model.get("linear_attention"):
        keys, values = (linear[f"{k}_heads"] * linear[f"{k}_head_dim"] for k in ("key", "value"))
        yield "merged", (keys, keys, values, values)
        yield "row", values
    dense = model["has_dense_mlp"] and model["intermediate"]
    for width in filter(None, [dense, model.get("shared_expert_intermediate")]):
        yield "merged", (width, width)
        yield "row", width
    if "moe_intermediate" in model:
        yield "experts", model["moe_intermediate"]


def published(*kinds):
    layers = {layer for model in MODELS for layer in layers_of(model)}
    return sorted((layer for layer in layers if layer[0] in kinds), key=str)


def load(layer, weight, *shard_id):
    layer.weight.weight_loader(layer.weight, weight.values, *shard_id)
    layer.weight_scale_inv.weight_loader(layer.weight_scale_inv, weight.scales, *shard_id)


def held_bits(layer):
    layer.quant_method.process_weights_after_loading(layer)
    placement = layer.quant_method.placement
    columns = slice(placement.lead, placement.lead + layer.input_size_per_partition)
    held = packed_bits(layer.weight, layer.weight_scale_inv)
    return torch.cat([held[start:end, columns] for start, end in placement.outputs])


def column_layer(kind, sizes, **options):
    """The layer, with each part's shard id and how many distinct shards it can have."""
    from vllm.model_executor.layers import linear

    options |= {"bias": False, "prefix": "layer"}
    if kind == "column":
        return linear.ColumnParallelLinear(SMALL, sizes, **options), [((), sizes)]
    if kind == "qkv":
        parts = [(("q",), sizes[1]), (("k",), sizes[2]), (("v",), sizes[2])]
        return linear.QKVParallelLinear(SMALL, *sizes, **options), parts
    whole = kind == "unsharded"
    layer = linear.MergedColumnParallelLinear(SMALL, list(sizes), disable_tp=whole, **options)
    return layer, [((part,), 1 if whole else size) for part, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [*published("column", "qkv", "merged", "unsharded"), ("merged", (192, 192))],
    ids=str,
)
def test_column_parallel(as_rank, kind, sizes):
    rows = {"column": lambda: [sizes], "qkv": lambda: [sizes[0] * sizes[i] for i in (1, 2, 2)]}
    weights = [checkpoint_weight(size, SMALL) for size in rows.get(kind, lambda: sizes)()]
    x = oracle.uneven(3, SMALL)
    wholes = [(bits(weight), blockfp8.Linear(weight)(x).T) for weight in weights]
    for ranks in SIZES:
        for rank in range(ranks):
            layer, parts = column_layer(kind, sizes, quant_config=as_rank(rank, ranks))
            shares = []
            for weight, whole, (shard_id, most) in zip(weights, wholes, parts, strict=True):
                load(layer, weight, *shard_id)
                shards = min(ranks, most)
                shares.append([each.chunk(shards)[rank * shards // ranks] for each in whole])
            want_bits, want_y = map(torch.cat, zip(*shares, strict=True))
            assert torch.equal(held_bits(layer), want_bits)
            assert torch.equal(layer.quant_method.apply(layer, x).T, want_y)


@pytest.mark.parametrize(
    ("depth", "sizes"),
    [*((depth, SIZES) for _, depth in published("row")), (512, [8]), (18432, [32])],
    ids=str,
)
def test_row_parallel(as_rank, depth, sizes):
    from vllm.model_executor.layers.linear import RowParallelLinear

    weight, x = checkpoint_weight(SMALL, depth), oracle.uneven(3, depth)
    whole_bits, whole_y = bits(weight), blockfp8.Linear(weight)(x).double()
    for ranks in sizes:
        shards, y = [], 0
        for rank, columns in enumerate(x.chunk(ranks, dim=1)):
            layer = RowParallelLinear(depth, SMALL, bias=False, quant_config=as_rank(rank, ranks))
            load(layer, weight)
            shards.append(held_bits(layer))
            y += layer.quant_method.apply(layer, columns)
        assert torch.equal(torch.cat(shards, dim=1), whole_bits)
        # A group that two ranks share gets a scale from each, and so is rounded otherwise.
        assert oracle.error(y, whole_y) < (5e-2 if depth // ranks % 128 else 1e-5)


@pytest.mark.parametrize("width", [*(width for _, width in published("experts")), 640])
def test_experts(as_rank, width):
    stacks = [checkpoint_weight(2, *shape) for shape in [(width, SMALL)] * 2 + [(SMALL, width)]]
    inputs = batch(5, SMALL, 2, experts=2)
    whole_y = blockfp8.Experts(*stacks)(*inputs).double()
    for ranks in SIZES:
        shards, y = [], 0
        for rank in range(ranks):
            layer = rank_tools.build_experts(as_rank(rank, ranks), 2, SMALL, width)
            rank_tools.load_experts(layer, rank_tools.per_expert(stacks))
            gate_up = packed_bits(layer.w13_weight, layer.w13_weight_scale_inv)[..., :SMALL]
            down = packed_bits(layer.w2_weight, layer.w2_weight_scale_inv)[:, :SMALL]
            shards.append([*gate_up.tensor_split(2, dim=1), down.mT])
            y += rank_tools.run_experts(layer, *inputs)
        gate, up, down = (torch.cat(parts, dim=1) for parts in zip(*shards, strict=True))
        assert all(map(torch.equal, (gate, up, down.mT), map(bits, stacks)))
        assert oracle.error(y, whole_y) < 1e-5
