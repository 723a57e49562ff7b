"""Unquantized experts, beyond what the models in test_engine.py use."""

import pytest
import torch

from tests import oracle

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM runs on the GPU"),
]

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-6}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("weights_on_input", [False, True])
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_experts(activation, weights_on_input, dtype):
    from blockfp8.host.experts import experts

    shapes = [(30, 20), (5, 24, 20), (5, 20, 12)]
    x, gate_up, down = (torch.randn(shape).div(2).to(dtype) for shape in shapes)
    ids, weights = torch.randint(-1, 5, (30, 2), dtype=torch.int32), torch.rand(30, 2)
    want = torch.zeros(30, 20, dtype=torch.float64)
    for token, choice in (ids >= 0).nonzero():
        expert, weight = ids[token, choice], weights[token, choice]
        before, after = (weight, 1) if weights_on_input else (1, weight)
        gate, up = (gate_up[expert].double() @ x[token].double() * before).chunk(2)
        want[token] += down[expert].double() @ (oracle.ACTIVATIONS[activation](gate) * up) * after

    got = experts(x, ids, weights, gate_up, down, activation, weights_on_input)

    assert got.dtype == dtype
    assert (got - want).norm() / want.norm() < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"has_bias": True}, "a bias"),
        ({"activation": "swigluoai"}, "the activation swigluoai"),
        ({"swiglu_limit": 7.0}, "swiglu_limit"),
        ({"swiglu_alpha": 1.7}, "swiglu_alpha"),
        ({"swiglu_beta": 1.0}, "swiglu_beta"),
    ],
)
def test_refuses_by_name(feature, message):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    import blockfp8.host.experts  # noqa: F401

    sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 32, "intermediate_size": 32}
    one_rank = {"tp_size": 1, "dp_size": 1, "pcp_size": 1}
    with set_current_vllm_config(VllmConfig()), pytest.raises(NotImplementedError, match=message):
        FusedMoEFactory(**sizes, **one_rank, **feature)
