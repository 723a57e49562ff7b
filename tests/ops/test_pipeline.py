"""What a caller of the experts' pipeline can bring: codes, a map, memory and its own steps."""

import pytest
import torch

import blockfp8
from blockfp8.backends.base import ExpertsCall, Routes
from blockfp8.backends.pipeline import Middle, run_experts, workspace_size
from blockfp8.backends.variants import Gemm, Work
from blockfp8.formats.fp8 import E4M3
from blockfp8.ops.choice import chooser
from blockfp8.ops.selection import USUAL_OPERANDS
from tests import oracle
from tests.experts import batch, stacks, want
from tests.targets import each_backend, takes

EXPERTS, HIDDEN, WIDTH, TOKENS, TOP_K = 4, 256, 128, 9, 2


def layer_and_call(backend, device, work=Work.GROUPED):
    if not takes(backend, device, work):
        pytest.skip("it has only a fused kernel")
    weights = stacks(EXPERTS, HIDDEN, WIDTH, device)
    x, ids, routing = batch(TOKENS, HIDDEN, TOP_K, EXPERTS, torch.bfloat16, device)
    layer = blockfp8.Experts(*weights, backend.name)
    packed = layer.gate_up, layer.down
    gemms = tuple(Gemm.of(USUAL_OPERANDS, each.codes.shape, routes=TOP_K) for each in packed)
    launches = chooser(backend, device, work, gemms).choose(TOKENS)
    routes, out = Routes(ids.int(), EXPERTS), torch.full_like(x, torch.nan)
    return weights, ExpertsCall(x, routes, routing, *packed, "silu", launches, out)


@each_backend
def test_tokens_that_come_quantized_and_a_callers_workspace(backend, device):
    weights, call = layer_and_call(backend, device)
    given = backend.quantize(call.x, E4M3)
    given = given._replace(scales=given.scales[:, :TOKENS].T.contiguous().T)  # as vLLM's are
    workspace = call.x.new_full((workspace_size(TOKENS * TOP_K, 2 * WIDTH, HIDDEN),), torch.nan)
    run_experts(backend, call._replace(x=given), workspace)
    oracle.assert_experts_close(call.out, want(weights, call.x, call.routes.ids, call.weights))
    assert workspace.isfinite().any()


@each_backend
def test_a_caller_can_have_the_middle(backend, device):
    """It swaps gate and up, and adds a row to the result of each route."""
    (gate, up, down), call = layer_and_call(backend, device)
    ids, added = call.routes.ids, torch.randn(TOKENS, TOP_K, HIDDEN, device=device).bfloat16()

    def activate(products):
        first, second = products.float().chunk(2, dim=1)
        return (first * torch.nn.functional.silu(second)).bfloat16()

    run_experts(backend, call, middle=Middle(activate, lambda y: y.add_(added.flatten(0, 1))))
    extra = (added * (call.weights * (ids >= 0))[..., None]).sum(dim=1).cpu()
    assert oracle.error(call.out, want([up, gate, down], call.x, ids, call.weights) + extra) < 0.03


@each_backend
def test_an_expert_map_leaves_other_ranks_routes_out(backend, device):
    weights, call = layer_and_call(backend, device, Work.EXPERTS)
    owners = [-1, 2, -1, 0, 3, -1, 1, -1]
    ids = torch.randint(-1, len(owners), (TOKENS, TOP_K))
    expert_map, local = torch.tensor(owners).int(), torch.tensor([*owners, -1])[ids]
    routes = Routes(ids.int().to(device), EXPERTS, expert_map.to(device))
    run_experts(backend, call._replace(routes=routes))
    oracle.assert_experts_close(call.out, want(weights, call.x, local, call.weights))


@each_backend
@pytest.mark.parametrize("comes_quantized", [False, True])
def test_masked_rows_with_their_counts_on_the_device(backend, device, comes_quantized):
    weights, call = layer_and_call(backend, device)
    counts, capacity = torch.tensor([11, 0, 1, 20]), 20
    is_used = (torch.arange(capacity) < counts[:, None]).flatten()
    x = oracle.uneven(EXPERTS * capacity, HIDDEN, torch.bfloat16)
    x[~is_used] = torch.nan
    given = backend.quantize(x.to(device), E4M3) if comes_quantized else x.to(device)
    routes, out = (
        Routes.masked(counts.int().to(device), capacity),
        torch.empty_like(x, device=device),
    )
    run_experts(backend, call._replace(x=given, routes=routes, out=out))
    ids = torch.arange(EXPERTS).repeat_interleave(counts)[:, None]
    oracle.assert_experts_close(
        out.cpu()[is_used], want(weights, x[is_used], ids, torch.ones(ids.shape))
    )
