"""Experts with more than a plain gate, and behind vLLM's dispatchers, in its real layer class.

They run on the device that vLLM finds, so the simulator's tests run them on the GPU backends too.
"""

from dataclasses import replace

import pytest
import torch

from blockfp8.backends.variants import Work
from blockfp8.checkpoint.files import DTYPES, Header
from blockfp8.checkpoint.plan import Plan
from blockfp8.checkpoint.weights import find_weights
from tests import oracle
from tests.experts import batch, want
from tests.serving.ranks import (
    PROJECTIONS,
    build_experts,
    checkpoint_weight,
    load_experts,
    per_expert,
    run_experts,
)

pytestmark = pytest.mark.slow

EXPERTS, TOKENS, LIMIT = 4, 9, 0.4
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
silu = oracle.ACTIVATIONS["silu"]


def halves(function):
    return lambda x: function(*x.chunk(2, dim=-1))


def limited(gate, up, limit, alpha=1, beta=0):
    gate = gate.clamp(max=limit)
    return gate / (1 + torch.exp(-alpha * gate)) * (up.clamp(-limit, limit) + beta)


swiglu = halves(lambda gate, up: silu(gate) * up)
# What a layer is built with, and what it should then compute from its first product.
ACTIVATIONS = {
    "limit": ({"swiglu_limit": LIMIT}, halves(lambda g, u: limited(g, u, LIMIT))),
    "swigluoai": ({}, lambda x: limited(x[..., ::2], x[..., 1::2], 7, 1.702, 1)),
    "swigluoai_uninterleave": (
        {"swiglu_limit": LIMIT, "swiglu_alpha": 1.5, "swiglu_beta": 0.7},
        halves(lambda g, u: limited(g, u, LIMIT, 1.5, 0.7)),
    ),
    "swiglustep": (
        {"swiglu_limit": LIMIT},
        halves(lambda g, u: silu(g).clamp(max=LIMIT) * u.clamp(-LIMIT, LIMIT)),
    ),
    "situ": (
        {"activation_situ_beta": 0.5, "activation_situ_linear_beta": 0.8},
        halves(lambda g, u: 0.5 * (g / 0.5).tanh() * g.sigmoid() * 0.8 * (u / 0.8).tanh()),
    ),
    "relu2_no_mul": ({}, lambda x: x.clamp(min=0) ** 2),
    "gelu_no_mul": ({}, oracle.ACTIVATIONS["gelu"]),
}


def random_stacks(hidden, width):
    return [checkpoint_weight(EXPERTS, *s) for s in [(width, hidden)] * 2 + [(hidden, width)]]


def named_biases(biases):
    return {
        f"{expert}.{projection}.bias": bias[expert]
        for projection, bias in zip(PROJECTIONS, biases, strict=True)
        for expert in range(EXPERTS)
    }


def expected(x, ids, weights, stacks, activation=swiglu, biases=None, exact=(), updates=None):
    """One route at a time. The matrices in `exact`, and LoRA's `updates`, take unrounded inputs."""

    def product(row, expert, number):
        rounded = row if (expert, number) in exact else oracle.rounded_input(row, False, False)
        y = (rounded.double() @ stacks[number][expert].double().T).to(x.dtype)
        if updates:
            y += row @ updates[number][expert].T
        return (y + biases[number][expert] if biases else y).double()

    total = torch.zeros(x.shape, dtype=torch.float64)
    for token, choice in (ids >= 0).nonzero().tolist():
        expert, row = int(ids[token, choice]), x[token, None]
        first = torch.cat([product(row, expert, n) for n in range(len(stacks) - 1)], dim=1)
        gated = activation(first).to(x.dtype)
        total[token] += weights[token, choice] * product(gated, expert, len(stacks) - 1)[0]
    return total


def plan_of(tensors, layer_number, scheme):
    dtypes = {dtype: name for name, dtype in DTYPES.items()}
    headers = {
        f"model.layers.{layer_number}.mlp.experts.{name}": Header(
            dtypes[t.dtype], t.shape, t.nbytes
        )
        for name, t in tensors.items()
    }
    return Plan(find_weights(headers, scheme).values(), scheme)


def assert_close(got, wanted):
    if torch.float32 == DTYPE:
        oracle.assert_experts_close(got, wanted)
    else:  # vLLM's activation kernels round between their steps, which moves some codes
        assert oracle.error(got, wanted) < 0.03


@pytest.fixture
def build(as_rank):
    def build(tensors, hidden, width, rank=0, ranks=1, **options):
        config = as_rank(rank, ranks)
        config.plan = plan_of(tensors, options.get("layer_number", 0), config.scheme)
        with torch.device(DEVICE):
            layer = build_experts(config, EXPERTS, hidden, width, params_dtype=DTYPE, **options)
        return load_experts(layer, tensors)

    return build


@pytest.fixture
def over_ranks(build):
    def over_ranks(ranks, inputs, *arguments, **options):
        layers = (build(*arguments, rank, ranks, **options) for rank in range(ranks))
        return sum(run_experts(layer, *(t.to(DEVICE) for t in inputs)) for layer in layers)

    return over_ranks


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_on_two_ranks(over_ranks, name):
    (options, function), hidden = ACTIVATIONS[name], 200
    width = 384 if name == "swigluoai" else 320
    stacks, inputs = random_stacks(hidden, width), batch(TOKENS, hidden, 2, EXPERTS, DTYPE)
    tensors, options = per_expert(stacks), options | {"activation": name.replace("limit", "silu")}
    if name.endswith("no_mul"):  # as Nemotron-H builds them
        options |= {"ckpt_names": ("up_proj", "down_proj", None)}
        tensors, stacks = {n: t for n, t in tensors.items() if "gate" not in n}, stacks[1:]
    reals = [stack.dequantize() for stack in stacks]
    got = over_ranks(2, inputs, tensors, hidden, width, **options)
    assert_close(got, expected(*inputs, reals, function))
    if len(reals) == 3:
        assert oracle.error(got, expected(*inputs, reals)) > 0.1


@pytest.mark.parametrize(("ranks", "layer_number"), [(1, 0), (4, 1)])
def test_biases_are_added_once(over_ranks, ranks, layer_number):
    """Of four ranks, the first holds no block of the second layer."""
    stacks, inputs = random_stacks(200, 200), batch(TOKENS, 200, 2, EXPERTS, DTYPE)
    biases = [torch.randn(EXPERTS, 200).to(DTYPE) for _ in PROJECTIONS]
    tensors = per_expert(stacks) | named_biases(biases)
    got = over_ranks(ranks, inputs, tensors, 200, 200, has_bias=True, layer_number=layer_number)
    assert_close(got, expected(*inputs, [s.dequantize() for s in stacks], biases=biases))

    del tensors["2.up_proj.bias"]
    with pytest.raises(ValueError, match=r"experts\.2\.up_proj\.bias is missing"):
        over_ranks(1, inputs, tensors, 200, 200, has_bias=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_some_matrices_are_unquantized(over_ranks, ranks):
    stacks, inputs = random_stacks(200, 320), batch(20, 200, 2, EXPERTS, DTYPE)
    tensors, reals = per_expert(stacks), [stack.dequantize() for stack in stacks]
    exact = {(1, 0), (1, 1), (1, 2), (2, 1), (3, 2)}
    names = [f"{expert}.{PROJECTIONS[number]}" for expert, number in exact]
    for (expert, number), name in zip(exact, names, strict=True):
        weight = (torch.randn_like(reals[number][expert]) / 16).to(DTYPE)
        tensors[f"{name}.weight"] = reals[number][expert] = weight
        del tensors[f"{name}.weight_scale_inv"]
    got = over_ranks(ranks, inputs, tensors, 200, 320)
    assert_close(got, expected(*inputs, reals, exact=exact))


def test_lora_on_vllms_kernels_for_this_device(build, vllm_config, monkeypatch):
    from vllm.config import LoRAConfig
    from vllm.lora.layers import FusedMoEWithLoRA, LoRAMapping
    from vllm.lora.punica_wrapper import get_punica_wrapper

    # With so many slots vLLM does not sort the routes, by a kernel that the simulator lacks.
    slots, shapes = 12, [(192, 256), (192, 256), (256, 192)]
    config = LoRAConfig(max_lora_rank=16, max_loras=slots, lora_dtype=DTYPE)
    monkeypatch.setattr(vllm_config, "lora_config", config)
    stacks, (x, ids, weights) = random_stacks(256, 192), distinct_routes(3, 256)
    layer = build(per_expert(stacks), 256, 192)
    a = [(torch.randn(EXPERTS, 16, columns) / 16).to(DTYPE) for _, columns in shapes]
    b = [(torch.randn(EXPERTS, rows, 16) / 8).to(DTYPE) for rows, _ in shapes]

    adapted = FusedMoEWithLoRA(
        vllm_config.compilation_config.static_forward_context[layer.layer_name]
    )
    adapted.create_lora_weights(slots, config)
    punica = get_punica_wrapper(8, 8, DEVICE, lora_config=config)
    adapted.set_mapping(punica)
    adapted.set_lora(1, *([each[n].to(DEVICE) for n in (0, 2, 1)] for each in (a, b)))
    punica.update_metadata(LoRAMapping([7, 0, 7], [7, 0, 7]), [None, 7], slots, 256)
    got = run_experts(layer, *(t.to(DEVICE) for t in (x, ids, weights)))

    reals, updates = [s.dequantize() for s in stacks], list(map(torch.matmul, b, a))
    plain, wanted = (expected(x, ids, weights, reals, updates=each) for each in (None, updates))
    assert oracle.error(plain, wanted) > 0.3
    assert_close(got, torch.stack([wanted[0], plain[1], wanted[2]]))


def test_a_long_batch_runs_in_chunks(build, monkeypatch):
    monkeypatch.setattr("blockfp8.ops.experts.SCRATCH_BYTES", 40_000)
    monkeypatch.setattr("blockfp8.serving.modular_kernel.LEAST_GPU_CHUNK_TOKENS", 1)
    stacks, inputs = random_stacks(256, 128), batch(21, 256, 2, EXPERTS, DTYPE)
    layer = build(per_expert(stacks), 256, 128, activation="swiglustep")
    assert 0 < layer.quant_method.moe_quant_config.chunk_routes < inputs[1].numel()
    got = run_experts(layer, *(t.to(DEVICE) for t in inputs))
    step = halves(lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7))
    assert_close(got, expected(*inputs, [s.dequantize() for s in stacks], step))


@pytest.fixture
def behind(build, monkeypatch):
    """Puts a layer's experts behind a dispatcher, as elastic expert parallelism does."""
    from vllm.model_executor.layers.fused_moe import modular_kernel, utils
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
    from vllm.model_executor.layers.fused_moe.eep_reconfigure import _make_eep_experts

    from blockfp8.serving.modular_kernel import BlockFp8BatchedExperts, BlockFp8Experts

    def quantize(x, group, **_):
        codes, scales = oracle.quantize(x, (1, group))
        return codes.view(torch.float8_e4m3fn), scales

    if DEVICE == "cpu":  # where vLLM has no quantizer
        monkeypatch.setattr(utils, "per_token_group_quant_fp8", quantize)

    def behind(dispatcher, layer, sends_fp8):
        method = layer.quant_method
        method.work, method.is_modular = method.work & Work.GROUPED, True
        config = method.get_fused_moe_quant_config(layer)
        if sends_fp8:
            fp8 = FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
            config = replace(config, **vars(fp8))
        method.moe_quant_config = config
        is_batched = dispatcher.activation_format.is_batched
        kind = BlockFp8BatchedExperts if is_batched else BlockFp8Experts
        experts = _make_eep_experts(method, object.__new__(kind), dispatcher, layer.moe_config)
        method.moe_kernel = modular_kernel.FusedMoEKernel(dispatcher, experts)
        return layer

    return behind


def distinct_routes(tokens, hidden):
    """vLLM's batched dispatcher sends a token to an expert only once."""
    x, ids, weights = batch(tokens, hidden, 2, EXPERTS, DTYPE)
    return x, torch.stack([ids[:, 0], (ids[:, 0] + 2) % (EXPERTS - 1)], dim=1), weights


@pytest.mark.parametrize("sends_fp8", [False, True])
@pytest.mark.parametrize("is_batched", [False, True])
def test_tokens_from_vllms_dispatchers(
    build, behind, vllm_config, monkeypatch, is_batched, sends_fp8
):
    from vllm.model_executor.layers.fused_moe.prepare_finalize import batched, no_dp_ep

    monkeypatch.setattr(vllm_config.parallel_config, "enable_expert_parallel", True)
    stacks, inputs, got = random_stacks(256, 200), distinct_routes(TOKENS, 256), 0
    for rank in range(2):
        dispatcher = no_dp_ep.MoEPrepareAndFinalizeNoDPEPModular()
        if is_batched:
            dispatcher = batched.BatchedPrepareAndFinalize(16, EXPERTS // 2, 1, rank)
        layer = behind(dispatcher, build(per_expert(stacks), 256, 200, rank, 2), sends_fp8)
        got += run_experts(layer, *(t.to(DEVICE) for t in inputs))
    assert_close(got, want(stacks, *inputs))


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_bias_where_the_dispatcher_pads_the_hidden_size(build, behind, monkeypatch, is_batched):
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import batched, no_dp_ep

    monkeypatch.setattr(all2all_utils, "maybe_roundup_layer_hidden_size", lambda *_: 384)
    stacks, (x, ids, weights) = random_stacks(128, 128), distinct_routes(TOKENS, 128)
    biases = [torch.randn(EXPERTS, 128).to(DTYPE) for _ in PROJECTIONS]
    tensors = per_expert(stacks) | named_biases(biases)
    dispatcher = no_dp_ep.MoEPrepareAndFinalizeNoDPEPModular()
    if is_batched:
        dispatcher = batched.BatchedPrepareAndFinalize(16, EXPERTS, 1, 0)
    layer = behind(dispatcher, build(tensors, 128, 128, has_bias=True), sends_fp8=True)
    padded = torch.nn.functional.pad(x, (0, 256))
    got = run_experts(layer, *(t.to(DEVICE) for t in (padded, ids, weights)))
    reals = [stack.dequantize() for stack in stacks]
    assert_close(got[:, :128], expected(x, ids, weights, reals, biases=biases))
