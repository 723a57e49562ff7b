"""A layer of experts, over any backend's stages: route, gate and up, activate, down, combine."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from blockfp8.backends.base import Backend, ExpertsCall, Input
from blockfp8.backends.variants import Work


class Middle(NamedTuple):
    """A caller's own steps, such as LoRA's or a bias. Each gets products with a row a route."""

    activate: Callable[[Tensor], Tensor]  # gives the real input of down, in a new tensor
    after_down: Callable[[Tensor], object]  # may change them in place


def workspace_size(routes: int, gate_up_rows: int, down_rows: int) -> int:
    """In elements of the result's dtype. The two products take turns in it."""
    return routes * max(gate_up_rows, down_rows)


def run_experts(
    backend: Backend,
    call: ExpertsCall,
    workspace: Tensor | None = None,
    middle: Middle | None = None,
) -> None:
    """Writes `call.out`, on the longest fusion that the backend has and the caller allows."""
    first, second = call.launches
    is_masked = call.routes.is_masked
    is_plain = isinstance(call.x, Tensor) and not (middle or is_masked)
    if is_plain and Work.FUSED_EXPERTS in first.variant.work:
        backend.fused_experts(call)
        return

    count, rows = call.routes.ids.numel(), (call.gate_up.codes.shape[1], call.down.codes.shape[1])
    if workspace is None:
        workspace = call.out.new_empty(workspace_size(count, *rows))
    gate_and_up, products = (workspace[: count * n].view(count, n) for n in rows)

    call = backend.route(call)
    gated: Input
    if middle:
        backend.grouped_gemm(call.x, call.gate_up, call.routes, first, gate_and_up)
        gated = middle.activate(gate_and_up)
    else:
        gated = backend.gated_gemm(call, gate_and_up)
    routes = call.routes._replace(is_settled=True)
    if not (middle or is_masked):
        backend.combined_gemm(call._replace(routes=routes), gated, products)
        return
    # Masked rows go back to their tokens' ranks, and are combined there.
    products = call.out if is_masked else products
    backend.grouped_gemm(gated, call.down, routes, second, products)
    if middle:
        middle.after_down(products)
    if not is_masked:
        backend.combine(products, routes, call.weights, call.out)
