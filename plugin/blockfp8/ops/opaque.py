"""The two multiplications as torch ops. They choose their kernels inside, where no compiler looks.

An op takes no objects, so backends and formats go by name. Outside a compiler the functions are
called directly, which is quicker.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from blockfp8.backends.base import Activations, ExpertsCall, Packed, Routes
from blockfp8.backends.pipeline import run_experts
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats import ACTIVATIONS, ENCODINGS
from blockfp8.ops.choice import Chooser, chooser
from blockfp8.ops.selection import BACKENDS

_LIBRARY = torch.library.Library("blockfp8", "FRAGMENT")


def linear(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    backend: str,
    encoding: str,
    activations: str,
    dtype: torch.dtype,
    lead: int,
) -> Tensor:
    """With `x_scales`, they and `x` are `Activations`."""
    layer = _chooser(backend, x.device, dtype, ((encoding, activations, codes.shape),))
    [launch] = layer.choose(x.shape[0])
    operands = launch.operands
    given = x if x_scales is None else Activations(x, x_scales, operands.activations)
    return layer.backend.linear(given, Packed(codes, scales, operands.weight), launch, lead)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    packed: list[Tensor],
    backend: str,
    formats: str,
    activation: str,
    chunk_tokens: int,
) -> Tensor:
    """`packed` has the codes and scales of gate_up and then of down, and `formats` their names."""
    (first, _, second, _), names = packed, formats.split(";")
    count, top_k = len(first), ids.shape[1]
    gemms = (names[0], names[1], first.shape), (names[2], names[3], second.shape)
    share = 1 if expert_map is None else count / len(expert_map)
    layer = _chooser(backend, x.device, x.dtype, gemms, top_k * share)
    gate_up = Packed(first, packed[1], layer.gemms[0].operands.weight)
    down = Packed(second, packed[3], layer.gemms[1].operands.weight)
    out = x.new_empty((x.shape[0], second.shape[1]))
    batch = x, ids, weights, out
    is_one_chunk = 0 < x.shape[0] <= chunk_tokens
    chunks = [batch] if is_one_chunk else zip(*(t.split(chunk_tokens) for t in batch), strict=True)
    for rows, their_ids, their_weights, result in chunks if x.shape[0] else ():
        routes, launches = Routes(their_ids, count, expert_map), layer.choose(rows.shape[0])
        call = ExpertsCall(rows, routes, their_weights, gate_up, down, activation, launches, result)
        run_experts(layer.backend, call)
    return out


@cache
def _chooser(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    weights: tuple[tuple[str, str, torch.Size], ...],
    routes: float = 1.0,
) -> Chooser:
    gemms = tuple(
        Gemm.of(Operands(ENCODINGS[encoding], ACTIVATIONS[activations], dtype), shape, 0, routes)
        for encoding, activations, shape in weights
    )
    work = Work.EXPERTS if gemms[1:] else Work.LINEAR
    return chooser(BACKENDS[backend], device, work, gemms)


def _register(function: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    name = function.__name__
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"blockfp8::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.blockfp8, name).default


linear_op = _register(
    linear, lambda x, _, codes, *rest: x.new_empty((x.shape[0], codes.shape[0]), dtype=rest[-2])
)
experts_op = _register(experts, lambda x, *rest: x.new_empty((x.shape[0], rest[3][2].shape[1])))
