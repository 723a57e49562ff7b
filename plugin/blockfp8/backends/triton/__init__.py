"""Triton kernels, for any GPU that the CUTLASS ones do not cover."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockfp8.backends.base import (
    Activations,
    Backend,
    ExpertsCall,
    Input,
    Packed,
    Routes,
    scale_pitch,
)
from blockfp8.backends.triton import expert_kernels, gemm_kernels, quantize_kernels, rows
from blockfp8.backends.triton.variants import VARIANTS, tiling_of
from blockfp8.backends.variants import Launch, Variant
from blockfp8.formats import mxfp8
from blockfp8.formats.base import ActivationFormat
from blockfp8.formats.fp8 import GROUP, UNQUANTIZED, ceil_div

COMBINE_TILE = 512
MOST_COMBINED_TOKENS = 32  # by the GEMM itself, where one program adds up a tile of all tokens
_REALS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Triton(Backend):
    name = "triton"
    device_types = ("cuda",)

    def unsupported(self, device: torch.device) -> str | None:
        if torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs an Ampere (sm80) or later GPU"
        return None

    def variants(self, device: torch.device) -> list[Variant]:
        has_fp8 = not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
        return [variant for variant in VARIANTS if has_fp8 or not variant.uses_fp8_tensor_cores]

    def quantize(
        self, x: Tensor, format: ActivationFormat, lead: int = 0, variant: str = ""
    ) -> Activations:
        return _quantize(x, format, lead, _counters(x, 0))

    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        return rows.quantize_rows(x, pow2)

    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        tiling, format, codes = tiling_of(launch), launch.operands.activations, weight.codes
        tokens, features = len(x if isinstance(x, Tensor) else x.codes), len(codes)
        out = codes.new_empty((tokens, features), dtype=launch.operands.dtype)
        if not out.numel():
            return out
        tiles, partials = tiling.tiles(tokens, features), None
        arrivals = _counters(out, tiles if launch.splits > 1 else 0)
        if launch.splits > 1:
            partials = out.new_empty((launch.splits, tokens, features), dtype=torch.float32)
        if isinstance(x, Activations):
            arrivals.zero_()
        elif not (launch.quantizes and _is_whole(x, weight.depth)):
            x = _quantize(x, format, lead, arrivals)
        inputs, scales = (x, None) if isinstance(x, Tensor) else (x.codes, x.scales.contiguous())
        with torch.cuda.device_of(out):
            gemm_kernels.gemm_kernel[tiles, launch.splits](
                *(inputs, scales, codes, weight.scales, out, partials, arrivals),
                *(tokens, 0 if scales is None else scales.shape[1], features, weight.depth),
                scale_columns=weight.scales.shape[1],
                QUANTIZE_TO=format.name if scales is None else None,
                **tiling.constants(weight.encoding),
                **tiling.options(),
            )
        return out

    def route(self, call: ExpertsCall) -> ExpertsCall:
        x, routes, format = call.x, call.routes, call.launches[0].operands.activations
        count, experts = routes.ids.numel(), routes.experts
        first, second = map(tiling_of, call.launches)
        gated_tiles = first.grouped_token_tiles(count, experts) * (call.down.depth // GROUP)
        arrivals = _counters(call.out, max(gated_tiles, second.tiles(1, call.out.shape[1])))

        all_experts = experts if routes.expert_map is None else len(routes.expert_map)
        sorting: tuple[Tensor | None, ...] = 5 * (None,)
        if not routes.is_masked:
            ids, order, counts = (_counters(arrivals, n) for n in (count, count, 2 * experts))
            sorting = routes.ids, routes.expert_map, ids, order, counts
            routes = Routes(ids.view_as(routes.ids), experts, None, order, counts[:experts])
        programs, quantizing = 0, (None, None, None, *7 * (0,))
        if isinstance(x, Tensor):
            x, programs, quantizing = _plan_quantizer(x, format, 0)
        with torch.cuda.device_of(arrivals):
            expert_kernels.route_kernel[(1 + programs,)](
                *(arrivals, len(arrivals), *sorting, count, experts, all_experts, *quantizing),
                FORMAT=format.name,
                EXPERTS=triton.next_power_of_2(experts),
            )
        return call._replace(x=x, routes=routes._replace(arrivals=arrivals))

    def grouped_gemm(
        self, x: Input, weights: Packed, routes: Routes, launch: Launch, out: Tensor
    ) -> None:
        self._grouped(x, weights, routes, launch, out[None])

    def gated_gemm(self, call: ExpertsCall, scratch: Tensor) -> Input:
        (first, second), products = call.launches, scratch[None]
        if first.splits > 1:
            products = scratch.new_empty((first.splits, *scratch.shape), dtype=torch.float32)
        format = second.operands.activations
        gated = _empty(scratch[:, : call.down.depth], format, 0)
        self._grouped(
            *(call.x, call.gate_up, call.routes, first, products),
            gated_codes=gated.codes,
            gated_scales=gated.scales,
            gated_pitch=gated.scales.shape[1],
            ACTIVATION=call.activation,
            FORMAT=format.name,
            REAL=_REALS[scratch.dtype],
        )
        return gated

    def combined_gemm(self, call: ExpertsCall, gated: Input, scratch: Tensor) -> None:
        tokens, routes = len(call.out), call.routes
        self._grouped(
            *(gated, call.down, routes, call.launches[1], scratch[None]),
            ids=routes.ids,
            weights=call.weights,
            out=call.out,
            tokens_to_combine=tokens if tokens <= MOST_COMBINED_TOKENS else 0,
        )
        if tokens > MOST_COMBINED_TOKENS:
            self.combine(scratch, routes, call.weights, call.out)

    def combine(self, products: Tensor, routes: Routes, weights: Tensor, out: Tensor) -> None:
        (tokens, top_k), features = weights.shape, products.shape[1]
        with torch.cuda.device_of(out):
            expert_kernels.combine_kernel[tokens, ceil_div(features, COMBINE_TILE)](
                *(products, routes.ids, weights, out, routes.experts, top_k, features),
                TILE=COMBINE_TILE,
            )

    def _grouped(
        self,
        x: Input,
        weights: Packed,
        routes: Routes,
        launch: Launch,
        products: Tensor,
        /,
        **ending: Any,
    ) -> None:
        """`products` has a matrix for each split."""
        x, tiling = self.quantized(x, launch), tiling_of(launch)
        (splits, count, features), experts = products.shape, routes.experts
        tiles = tiling.grouped_token_tiles(count, experts) * tiling.tiles(1, features)
        scales = x.scales.contiguous()
        with torch.cuda.device_of(products):
            expert_kernels.grouped_gemm_kernel[tiles, splits](
                *(x.codes, scales, *weights[:2], products),
                *(routes.sorted_routes, routes.counts, routes.arrivals, count, experts),
                *(count // len(x.codes), scales.shape[1], features, weights.depth),
                *weights.scales.shape[1:],
                EXPERTS=triton.next_power_of_2(experts),
                **tiling.constants(weights.encoding),
                **tiling.options(),
                **ending,
            )


def _counters(beside: Tensor, count: int) -> Tensor:
    return beside.new_empty(count, dtype=torch.int32)


def _is_whole(x: Tensor, depth: int) -> bool:
    """Whether a GEMM can read it as it would read codes."""
    return x.shape[1] == depth and x.is_contiguous() and x.data_ptr() % 16 == 0


def _empty(x: Tensor, format: ActivationFormat, lead: int) -> Activations:
    tokens, depth = len(x), ceil_div(lead + x.shape[1], format.columns) * format.columns
    dtype = torch.uint8 if format.dtype else x.dtype
    if format is mxfp8.ACTIVATIONS:  # see `quantize_tile`
        format, dtype = UNQUANTIZED, torch.bfloat16
    scales = x.new_empty((depth // format.group, scale_pitch(tokens)), dtype=torch.float32)
    return Activations(x.new_empty((tokens, depth), dtype=dtype), scales, format)


def _plan_quantizer(x: Tensor, format: ActivationFormat, lead: int) -> tuple[Activations, int, Any]:
    """Its result, its number of programs, and its arguments."""
    codes, scales, _ = result = _empty(x, format, lead)
    (tokens, depth), pitch = codes.shape, scales.shape[1]
    programs = depth // GROUP * ceil_div(pitch, quantize_kernels.ROWS.value)
    return result, programs, (x, codes, scales, tokens, pitch, x.shape[1], depth, *x.stride(), lead)


def _quantize(x: Tensor, format: ActivationFormat, lead: int, arrivals: Tensor) -> Activations:
    """It also clears `arrivals`."""
    result, programs, arguments = _plan_quantizer(x, format, lead)
    if programs:
        with torch.cuda.device_of(x):
            quantize_kernels.quantize_kernel[(programs,)](
                arrivals, len(arrivals), *arguments, FORMAT=format.name
            )
    return result
