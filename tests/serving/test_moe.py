"""vLLM's real experts layer, rank by rank in one process."""

import pytest
import torch

import blockfp8
from tests import oracle
from tests.experts import batch, want
from tests.serving.models import compressed_tensors_config
from tests.serving.ranks import (
    build_experts,
    checkpoint_weight,
    load_experts,
    per_expert,
    run_experts,
)

pytestmark = pytest.mark.slow

EXPERTS, HIDDEN = 4, 200


def random_stacks(width):
    return [checkpoint_weight(EXPERTS, *s) for s in [(width, HIDDEN)] * 2 + [(HIDDEN, width)]]


def stacked(gate, up, down):
    return {
        "gate_up_proj": torch.cat([gate.values, up.values], dim=1),
        "gate_up_proj_scale_inv": torch.cat([gate.scales, up.scales], dim=1),
        "down_proj": down.values,
        "down_proj_scale_inv": down.scales,
    }


@pytest.fixture
def over_ranks(as_rank):
    """The sum of every rank's result, as vLLM's all-reduce would give it."""

    def over_ranks(ranks, tensors, width, inputs, source="fp8", **options):
        layers = (
            build_experts(as_rank(rank, ranks, source), EXPERTS, HIDDEN, width, **options)
            for rank in range(ranks)
        )
        return sum(run_experts(load_experts(layer, tensors), *inputs) for layer in layers)

    return over_ranks


@pytest.mark.parametrize(("width", "ranks"), [(192, 1), (320, 2), (640, 8), (1536, 8)])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_per_expert_tensors(over_ranks, width, ranks, activation):
    stacks, inputs = random_stacks(width), batch(9, HIDDEN, 2, EXPERTS)
    got = over_ranks(ranks, per_expert(stacks), width, inputs, activation=activation)
    oracle.assert_experts_close(got, want(stacks, *inputs, activation=activation))


def test_compressed_tensors_names_at_eight_ranks(over_ranks):
    from blockfp8.serving.config import BlockFp8Config

    stacks, inputs = random_stacks(1536), batch(9, HIDDEN, 2, EXPERTS)
    on_disk = [(name.removesuffix("_inv"), t) for name, t in per_expert(stacks).items()]
    mapper = BlockFp8Config.from_config(compressed_tensors_config()).get_checkpoint_weight_mapper()
    got = over_ranks(8, dict(mapper.apply(on_disk)), 1536, inputs)
    oracle.assert_experts_close(got, want(stacks, *inputs))


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_tensors(over_ranks, transposed):
    stacks, inputs = random_stacks(384), batch(9, HIDDEN, 2, EXPERTS)
    tensors = {name: t.mT if transposed else t for name, t in stacked(*stacks).items()}
    got = over_ranks(2, tensors, 384, inputs, is_fused_checkpoint_transposed=transposed)
    oracle.assert_experts_close(got, want(stacks, *inputs))


@pytest.mark.parametrize("ranks", [1, 4])
def test_quantizing_at_load(over_ranks, ranks):
    gate, up, down = (stack.dequantize().bfloat16() for stack in random_stacks(320))
    tensors = {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down}
    inputs = batch(9, HIDDEN, 2, EXPERTS)
    rounded = ([oracle.rounded(m, (128, 128)) for m in stack] for stack in (gate, up, down))
    got = over_ranks(ranks, tensors, 320, inputs, source="bf16")
    oracle.assert_experts_close(got, oracle.experts(*inputs, *rounded))


def test_expert_parallel_ranks_skip_padding_tokens(over_ranks, vllm_config, monkeypatch):
    monkeypatch.setattr(vllm_config.parallel_config, "enable_expert_parallel", True)
    stacks, inputs = random_stacks(128), batch(20, HIDDEN, 2, EXPERTS)
    assert (inputs[1] == -1).any()
    oracle.assert_experts_close(
        over_ranks(2, per_expert(stacks), 128, inputs), want(stacks, *inputs)
    )


def test_the_routers_weight_on_the_input(over_ranks):
    stacks, (x, ids, weights) = random_stacks(128), batch(9, HIDDEN, 1, EXPERTS)
    options = {"top_k": 1, "apply_router_weight_on_input": True}
    got = over_ranks(1, per_expert(stacks), 128, (x, ids, weights), **options)
    oracle.assert_experts_close(got, want(stacks, x * weights, ids, torch.ones_like(weights)))


def test_ranks_take_turns_at_the_extra_blocks(as_rank):
    widths = [
        [
            build_experts(as_rank(rank, 2), EXPERTS, HIDDEN, 384, number).w2_weight.shape[2]
            for number in range(2)
        ]
        for rank in range(2)
    ]
    assert widths == [[256, 128], [128, 256]]


def test_a_loaded_layer_holds_one_copy(as_rank):
    stacks = [checkpoint_weight(EXPERTS, 256, 256)] * 3
    layer = load_experts(build_experts(as_rank(0, 1), EXPERTS, 256, 256), per_expert(stacks))
    held = sum(parameter.untyped_storage().nbytes() for parameter in layer.parameters())
    assert 1 <= held / (3 * EXPERTS * 256 * 256) < 1.001


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("2.up_proj.weight_scale_inv", None, "is missing"),
        ("3.down_proj.weight", None, "is missing"),
        ("1.gate_proj.weight_scale_inv", torch.ones(1, 2), "has shape"),
        ("1.gate_proj.weight_scale_inv", -torch.ones(2, 2), "holds a negative"),
        ("0.up_proj.weight", torch.ones(192, HIDDEN), "is torch.float32"),
        ("0.up_proj.weight", blockfp8.quantize(torch.ones(192, HIDDEN) / 0).values, "holds NaN"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(as_rank, name, tensor, message):
    tensors = per_expert(random_stacks(192)) | {name: tensor}
    layer = build_experts(as_rank(0, 1), EXPERTS, HIDDEN, 192)
    with pytest.raises(ValueError, match=f"mlp.experts.{name} {message}"):
        load_experts(layer, {name: t for name, t in tensors.items() if t is not None})


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"activation": "relu2"}, "the activation relu2"),
        ({"apply_router_weight_on_input": True}, "the router's weight on the input"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(as_rank, options, feature):
    with pytest.raises(ValueError, match=f"do not support {feature}"):
        build_experts(as_rank(0, 1), EXPERTS, HIDDEN, 128, **options)


def test_lora_is_refused_where_the_ranks_cut_a_block(as_rank, vllm_config, monkeypatch):
    from vllm.config import LoRAConfig

    monkeypatch.setattr(vllm_config, "lora_config", LoRAConfig())
    build_experts(as_rank(0, 2), EXPERTS, HIDDEN, 256)
    with pytest.raises(ValueError, match="cuts a block of 128"):
        build_experts(as_rank(0, 2), EXPERTS, HIDDEN, 384)


def test_a_stack_of_only_this_ranks_experts_as_llama_4_sends_it(as_rank, vllm_config, monkeypatch):
    monkeypatch.setattr(vllm_config.parallel_config, "enable_expert_parallel", True)
    stacks, inputs, got = random_stacks(128), batch(9, HIDDEN, 2, EXPERTS), 0
    for rank in range(2):
        layer, own = (
            build_experts(as_rank(rank, 2), EXPERTS, HIDDEN, 128),
            slice(2 * rank, 2 * rank + 2),
        )
        for stack, shard, name in zip(
            stacks, ["w1", "w3", "w2"], ["w13", "w13", "w2"], strict=True
        ):
            for kind, tensor in ("weight", stack.values), ("weight_scale_inv", stack.scales):
                parameter = getattr(layer, f"{name}_{kind}")
                parameter.weight_loader(parameter, tensor[own], kind, shard, own.start)
        got += run_experts(load_experts(layer, {}), *inputs)
    oracle.assert_experts_close(got, want(stacks, *inputs))


def test_redundant_experts_are_copies_of_their_originals(as_rank, vllm_config, monkeypatch):
    for setting in "enable_expert_parallel", "enable_eplb":
        monkeypatch.setattr(vllm_config.parallel_config, setting, True)
    stacks, (x, ids, weights) = random_stacks(128), batch(30, HIDDEN, 2, EXPERTS + 2)
    originals = torch.where(ids < EXPERTS, ids, ids - EXPERTS)
    for tensors in per_expert(stacks), stacked(*stacks):
        got, options = 0, {"enable_eplb": True, "num_redundant_experts": 2}
        for rank in range(2):
            layer = build_experts(as_rank(rank, 2), EXPERTS, HIDDEN, 128, **options)
            got += run_experts(load_experts(layer, tensors), x, ids, weights)
        oracle.assert_experts_close(got, want(stacks, x, originals, weights))
