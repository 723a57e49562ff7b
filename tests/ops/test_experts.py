import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import blockfp8
from blockfp8.backends.variants import Work
from blockfp8.formats.fp8 import BLOCKWISE
from blockfp8.ops import experts as experts_module
from blockfp8.ops import opaque
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import dtypes_of, each_backend, takes


def finest_dtype(backend):
    return dtypes_of(backend)[-1]


@each_backend
@settings(max_examples=10)
@given(
    experts=st.integers(1, 6),
    hidden=st.integers(8, 300),
    width=st.integers(8, 300),
    tokens=st.integers(3, 40),
    top_k=st.integers(1, 3),
    activation=st.sampled_from(list(oracle.ACTIVATIONS)),
    pow2=st.booleans(),
)
def test_any_shape(backend, device, experts, hidden, width, tokens, top_k, activation, pow2):
    weights, options = (
        stacks(experts, hidden, width, device),
        {"activation": activation, "pow2": pow2},
    )
    inputs = batch(tokens, hidden, top_k, experts, finest_dtype(backend), device)
    inputs[0] *= 300 / hidden  # else a narrow layer's results would be subnormal in float16
    y = blockfp8.Experts(*weights, backend.name, **options)(*inputs)
    assert y.is_contiguous()
    oracle.assert_experts_close(y, want(weights, *inputs, **options))


@each_backend
@pytest.mark.parametrize("block", [(-1, -1), (1, -1), (1, 128)], ids=str)
def test_other_weight_scales_are_served_exactly_or_declined(backend, device, block):
    weights = stacks(3, 140, 150, device, block)
    if block[0] == 1 and not takes(backend, device, Work.EXPERTS, weights[0].encoding):
        with pytest.raises(ValueError, match=r"no experts kernel for FP8 in blocks of \(1, "):
            blockfp8.Experts(*weights, backend.name)
        return
    inputs = batch(9, 140, 2, 3, finest_dtype(backend), device)
    oracle.assert_experts_close(
        blockfp8.Experts(*weights, backend.name)(*inputs), want(weights, *inputs)
    )


@each_backend
def test_batch_axes_strides_and_nothing_to_do(backend, device):
    layer = blockfp8.Experts(*stacks(3, 130, 64, device), backend.name)
    x, ids, weights = batch(6, 260, 4, 3, torch.bfloat16, device)
    x, ids, weights = x[:, ::2], ids[:, :2], weights.bfloat16()[:, 2:]
    y = layer(x.contiguous(), ids.int().contiguous(), weights.float())
    assert y.any()
    assert torch.equal(layer(x, ids, weights), y)
    assert torch.equal(
        layer(*(t.unflatten(0, (2, 3)) for t in (x, ids, weights))), y.view(2, 3, -1)
    )
    assert layer(x[0], ids[0], weights[0]).shape == (130,)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 130)
    assert torch.equal(layer(x, ids[:, :0], weights[:, :0]), torch.zeros_like(x))
    assert torch.equal(layer(x * torch.nan, torch.full_like(ids, -1), weights), torch.zeros_like(x))


@each_backend
def test_a_bad_id_or_input_spoils_its_own_token_only(backend, device):
    layer = blockfp8.Experts(*stacks(3, 128, 128, device), backend.name)
    x, ids, weights = batch(6, 128, 2, 3, torch.bfloat16, device)
    ids[4] = 0
    clean = layer(x, ids, weights)
    ids[1, 0], ids[2, 1], ids[3, 0], x[4, 7] = 3, -2, 2**32, torch.inf
    y = layer(x, ids, weights)
    assert not y[1:5].isfinite().any()
    assert torch.equal(y[[0, 5]], clean[[0, 5]])


@each_backend
def test_long_batches_run_in_chunks_that_fit_the_bound(backend, device, monkeypatch):
    weights = stacks(3, 128, 128, device)
    monkeypatch.setattr(experts_module, "SCRATCH_BYTES", 5 * 2 * (128 * 2 + 384 * 2))
    monkeypatch.setattr(experts_module, "LEAST_GPU_CHUNK_TOKENS", 4)
    layer = blockfp8.Experts(*weights, backend.name)
    inputs = batch(21, 128, 2, 3, finest_dtype(backend), device)
    sizes, run = [], opaque.run_experts
    monkeypatch.setattr(opaque, "run_experts", lambda b, c: (sizes.append(len(c.x)), run(b, c)))
    y = layer(*inputs)
    assert sum(sizes) == 21 and max(sizes) <= 5
    oracle.assert_experts_close(y, want(weights, *inputs))


@each_backend
def test_opcheck_and_one_graph_for_every_token_count(backend, device):
    layer = blockfp8.Experts(*stacks(3, 130, 100, device), backend.name)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for step, tokens in enumerate([5, 9]):
        x, ids, weights = inputs = batch(tokens, 130, 2, 3, torch.bfloat16, device)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(compiled(*inputs), layer(*inputs))
    packed, formats = (
        [*layer.gate_up[:2], *layer.down[:2]],
        ";".join(2 * [BLOCKWISE.name, "e4m3", "False"]),
    )
    rest = None, packed, backend.name, formats, "silu", 4
    torch.library.opcheck(opaque.experts_op, (x, ids.int(), weights, *rest))


def test_the_cpus_op_refuses_bad_arguments():
    layer = blockfp8.Experts(*stacks(3, 256, 256), "cpu")
    x, ids, weights = batch(4, 256, 2, 3, torch.bfloat16)
    projections = [*layer.gate_up[:2], "FP8", "e4m3", *layer.down[:2], "FP8", "e4m3"]
    good = [x, ids.int(), weights, *projections, "silu", x.clone(), ""]
    bad = [
        (11, "relu", "no activation named relu"),
        (5, "Q3_K", "no kernel multiplies Q3_K by e4m3"),
        (0, x[:, :128], "do not fit each other"),
        (12, x[:2], "do not fit each other"),
        (1, ids, "ids must be Int"),
        (8, good[8][:, :1].contiguous(), "scales of 1 x 2"),
        *((index, good[index][:2], "a row for each token") for index in range(3)),
        *((index, good[index][:2], "is not packed") for index in (3, 4, 7, 8)),
    ]
    for index, value, message in bad:
        with pytest.raises(RuntimeError, match=message):
            torch.ops.blockfp8.cpu_experts(*good[:index], value, *good[index + 1 :])


def test_bad_arguments_are_clear_errors():
    gate, up, down = stacks(2, 128, 64)
    with pytest.raises(ValueError, match=r"down \[2, 64, 128\]"):
        blockfp8.Experts(gate, up, gate)
    with pytest.raises(ValueError, match="up is FP8 in blocks of"):
        blockfp8.Experts(gate, stacks(2, 128, 64, block=(1, -1))[1], down)
    with pytest.raises(ValueError, match="silu, gelu, gelu_tanh, not 'relu'"):
        blockfp8.Experts(gate, up, down, activation="relu")
    with pytest.raises(TypeError, match="up must be an FP8Tensor"):
        blockfp8.Experts(gate, up.values, down)

    layer, (x, ids, weights) = blockfp8.Experts(gate, up, down), batch(4, 128, 2, 2)
    with pytest.raises(ValueError, match=r"x must be \[\.\.\., 128\]"):
        layer(x[:, :64], ids, weights)
    with pytest.raises(TypeError, match="topk_ids must be"):
        layer(x, weights, ids)
    with pytest.raises(ValueError, match="topk_weights must be"):
        layer(x, ids, weights[:3])
