"""`Linear` and `Experts` do what any `nn.Module` does."""

import copy
import gzip
import io
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import blockfp8
from blockfp8.ops.selection import local_devices
from tests import oracle
from tests.experts import batch
from tests.paths import DATA
from tests.targets import same_bits

QUANTIZERS = {
    str(block): partial(blockfp8.quantize, block=block)
    for block in [(128, 128), (1, 128), (1, -1), (-1, -1), (-1, 128)]
} | {"q3k": blockfp8.quantize_q3k}

each_kind = pytest.mark.parametrize("kind", ["linear", "experts"])
each_packing = pytest.mark.parametrize("backend", ["cpu", "reference"])


def build(kind, form="(128, 128)", backend=None):
    """A layer off the grid, what a checkpoint would hold of it, and inputs for it."""
    depth, rows = (256, 256 if kind == "experts" else 130) if form == "q3k" else (200, 130)
    if kind == "linear":
        weights, state = {"weight": (rows, depth)}, {"bias": torch.randn(rows)}
    else:
        shapes = (2, rows, depth), (2, rows, depth), (2, depth, rows)
        weights, state = dict(zip(["gate_proj", "up_proj", "down_proj"], shapes, strict=True)), {}
    weights = {name: QUANTIZERS[form](torch.randn(shape) / 8) for name, shape in weights.items()}
    layer_class = blockfp8.Linear if kind == "linear" else blockfp8.Experts
    layer = layer_class(*weights.values(), *state.values(), backend)
    for name, w in weights.items():
        state |= (
            {name: w.blocks} if form == "q3k" else {name: w.values, f"{name}_scale_inv": w.scales}
        )
    return layer, state, batch(3, depth, 2, 2)[: 1 if kind == "linear" else 3]


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    assert all(got[key].dtype == want[key].dtype and same_bits(got[key], want[key]) for key in want)


@each_kind
@each_packing
@pytest.mark.parametrize("form", QUANTIZERS)
def test_the_state_is_a_checkpoints_and_loads_into_another_backend(kind, backend, form):
    layer, state, inputs = build(kind, form, backend)
    assert_same_state(layer.state_dict(), state)

    saved = safetensors.torch.save(nn.Sequential(layer).state_dict())
    other = build(kind, form, "cpu")[0]
    addresses = [tensor.data_ptr() for packed in other._packed for tensor in packed[:2]]
    nn.Sequential(other).load_state_dict(safetensors.torch.load(saved))
    assert_same_state(other.state_dict(), state)
    assert oracle.error(other(*inputs), layer(*inputs).double()) < 1e-2
    assert addresses == [tensor.data_ptr() for packed in other._packed for tensor in packed[:2]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "0.weight cannot be loaded without weight_scale_inv"),
        ({"weight": torch.ones(130, 200)}, "0.weight must be a tensor of torch.float8_e4m3fn"),
        ({"weight_scale_inv": torch.ones(1, 2)}, r"must be \[2, 2\], not \[1, 2\]"),
        ({"weight_scale_inv": -torch.ones(2, 2)}, "0.weight holds a negative"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(changes, message):
    layer, before, _ = build("linear")
    state = {f"0.{key}": t for key, t in (build("linear")[1] | changes).items() if t is not None}
    with pytest.raises(RuntimeError, match=message):
        nn.Sequential(layer).load_state_dict(state, strict=False)
    assert_same_state(layer.state_dict(), before)


def test_missing_and_unexpected_keys_are_reported():
    report = build("linear")[0].load_state_dict({"other": torch.ones(1)}, strict=False)
    assert report == (["weight", "weight_scale_inv", "bias"], ["other"])


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_kind
@pytest.mark.parametrize("form", ["(128, 128)", "q3k"])
def test_copies_and_pickles_are_whole_and_independent(kind, form):
    layer, _, inputs = build(kind, form)
    want = layer(*inputs)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), through_torch_save(layer)]
    layer.load_state_dict(build(kind, form)[1])
    assert not torch.equal(layer(*inputs), want)
    assert all(torch.equal(each(*inputs), want) for each in copies)


def test_layers_that_the_first_release_pickled_still_load():
    """It saved tiny random layers in each kind of block, each with inputs and its own answer."""
    with gzip.open(DATA / "layers-0.1.0.pt.gz") as file:
        cases = torch.load(io.BytesIO(file.read()), weights_only=False)
    assert {type(layer) for layer, _, _ in cases} == {blockfp8.Linear, blockfp8.Experts}
    for layer, inputs, answer in cases:
        for each in layer, copy.deepcopy(layer):
            torch.testing.assert_close(each(*inputs), answer)
    assert list(cases[0][0].state_dict()) == ["weight", "weight_scale_inv", "bias"]


@each_kind
@pytest.mark.parametrize("form", ["(128, 128)", "q3k"])
def test_it_moves_between_devices(kind, form):
    layer, state, inputs = build(kind, form)
    want = layer(*inputs)
    for device in local_devices():
        nn.Sequential(layer).to(device)
        assert oracle.error(layer(*(each.to(device) for each in inputs)), want.double()) < 1e-2

    layer.to("meta", torch.float16)
    assert (layer.device.type, layer.backend) == ("meta", "reference")
    assert all(tensor.is_meta for tensor in layer.state_dict().values())
    assigned = copy.deepcopy(layer)
    assigned.load_state_dict(state, assign=True)
    layer.float().to_empty(device="cpu").load_state_dict(state)
    for each in layer, assigned:
        assert each.backend == "cpu" and torch.equal(each(*inputs), want)


def test_a_named_backend_is_not_swapped_in_a_move():
    layer, state, _ = build("linear", backend="cpu")
    with pytest.raises(ValueError, match="does not run on meta"):
        layer.to("meta")
    assert_same_state(layer.state_dict(), state)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_an_empty_layer_has_a_state(shape):
    layer = blockfp8.Linear(blockfp8.quantize(torch.ones(shape)))
    assert copy.deepcopy(layer).state_dict()["weight"].shape == shape


@each_packing
def test_a_later_change_of_the_weight_does_not_reach_the_layer(backend):
    weight, bias, x = blockfp8.quantize(torch.randn(128, 128)), torch.ones(128), torch.randn(128)
    layer = blockfp8.Linear(weight, bias, backend)
    want = layer(x)
    for tensor in weight.values, weight.scales, bias:
        tensor.zero_()
    assert torch.equal(layer(x), want)


@each_kind
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_pass_raises(kind, is_compiled):
    layer, _, inputs = build(kind)
    want = layer(*inputs)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    inputs[-1].requires_grad_()  # of experts, the router's weights
    y = run(*inputs)
    assert torch.equal(y, want)
    with pytest.raises(RuntimeError, match="for inference"):
        (y.relu_().sum() + inputs[-1].sum()).backward()


@each_kind
@each_packing
@pytest.mark.parametrize("form", ["(128, 128)", "q3k"])
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_changes_nothing(kind, backend, form, autocast):
    def results():
        torch.manual_seed(0)
        layer, _, (x, *routing) = build(kind, form, backend)
        return [copy.deepcopy(layer)(x.to(dtype), *routing) for dtype in oracle.TOLERANCE]

    with torch.autocast("cpu", autocast):
        got = results()
    assert all(map(same_bits, got, results()))
