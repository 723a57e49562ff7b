"""The two multiplications as torch ops. They choose their kernels inside, where no compiler looks.

An op takes no objects, so backends and formats go by name. Outside a compiler the functions are
called directly, which is quicker.
"""

from collections.abc import Callable, Iterable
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
    formats: str,
    dtype: torch.dtype,
    lead: int,
) -> Tensor:
    """With `x_scales`, they and `x` are `Activations`."""
    layer = _chooser(backend, x.device, dtype, formats, 1.0, codes.shape)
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
    """`packed` has the codes and scales of gate_up, and then of down."""
    first, first_scales, second, second_scales = packed
    (tokens, top_k), (count, features, _) = ids.shape, second.shape
    routes = top_k if expert_map is None else top_k * (count / expert_map.shape[0])
    layer = _chooser(backend, x.device, x.dtype, formats, routes, first.shape, second.shape)
    gate_up = Packed(first, first_scales, layer.gemms[0].operands.weight)
    down = Packed(second, second_scales, layer.gemms[1].operands.weight)
    out = x.new_empty((tokens, features))
    for start in range(0, tokens, chunk_tokens):
        chunk = [x, ids, weights, out]
        if tokens > chunk_tokens:
            chunk = [each[start : start + chunk_tokens] for each in chunk]
        launches = layer.choose(min(chunk_tokens, tokens - start))
        inputs = chunk[0], Routes(chunk[1], count, expert_map), chunk[2]
        run_experts(
            layer.backend, ExpertsCall(*inputs, gate_up, down, activation, launches, chunk[3])
        )
    return out


def formats_of(operands: Iterable[Operands]) -> str:
    """How the ops are told the formats of each GEMM."""
    return ";".join(
        [f"{each.weight.name};{each.activations.name};{each.is_pow2}" for each in operands]
    )


@cache
def _chooser(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    formats: str,
    routes: float,
    *shapes: torch.Size,
) -> Chooser:
    names = formats.split(";")
    operands = (
        Operands(ENCODINGS[encoding], ACTIVATIONS[activations], dtype, is_pow2 == "True")
        for encoding, activations, is_pow2 in zip(names[::3], names[1::3], names[2::3], strict=True)
    )
    gemms = tuple(
        Gemm.of(each, shape, 0, routes) for each, shape in zip(operands, shapes, strict=True)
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
