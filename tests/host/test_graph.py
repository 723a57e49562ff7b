"""Recording a call's ops, and replaying them on other values."""

import pytest
import torch
from torch.nn import functional

from blockfp8.host.graph import record

WEIGHT = torch.linspace(-1, 1, 64).view(8, 8)


@torch.library.custom_op("vllm::test_doubled", mutates_args=["out"])
def doubled(x: torch.Tensor, out: torch.Tensor) -> None:
    doubled.calls += 1
    torch.mul(x, 2, out=out)


@torch.library.custom_op("vllm::test_by_largest", mutates_args=())
def by_largest(x: torch.Tensor) -> torch.Tensor:
    return (x + 1) * max(x.flatten().tolist())


def through_views(x):
    first, second = functional.linear(x, WEIGHT, WEIGHT[0]).split(4, dim=1)
    second.mul_(first)
    return torch.cat([second.T.reshape(-1, 4), first])[1:]


def into_scratch(x):
    total, out = torch.zeros_like(x), torch.empty_like(x)
    doubled(x, out)
    total += out
    total[:, 1] += x[:, 0]
    return total


def routed(x):
    values, ids = x.topk(3)
    return (WEIGHT[ids] * values.softmax(-1)[..., None]).to(torch.bfloat16)


def compiled(x):
    return torch.compile(lambda x: x + 1, fullgraph=True, backend="eager")(x)


def with_python_inside_an_op(x):
    return by_largest(x.sin())[1:].exp()


@pytest.mark.parametrize(
    "function", [through_views, into_scratch, routed, compiled, with_python_inside_an_op]
)
@torch.inference_mode()
def test_a_replay_follows_its_inputs(function):
    x = torch.randn(3, 8)
    doubled.calls = 0
    result, graph = record(lambda: function(x))
    assert graph.obstacle is None and result.equal(function(x))
    for _ in range(2):
        want = function(x.normal_())
        doubled.calls = 0
        assert graph.replay().equal(want)
        assert doubled.calls == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x + x.equal(x.abs()),
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0)[0],
        lambda x: x.unique(),
        lambda x: x.tensor_split(x.argmax()[None])[1],
        lambda x: torch.complex(x, x).conj() + 1,
        lambda x: torch.tensor([1.0] * 8).add_(x),
        lambda x: (x + 1).unsqueeze_(0),
        lambda x: (x + 1).view(torch.int32) + 1,
    ],
)
@torch.inference_mode()
def test_what_a_replay_would_get_wrong_is_an_obstacle(function):
    x = torch.randn(8)
    result, graph = record(lambda: function(x))
    assert graph.replay is None and graph.obstacle.startswith("aten.")
    assert result.equal(function(x))
