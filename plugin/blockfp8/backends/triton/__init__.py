"""Triton kernels, for any GPU that the CUTLASS ones do not cover."""

import torch
import triton
from torch import Tensor

from blockfp8.backends.base import Activations, Backend, Input, Packed, Routes
from blockfp8.backends.triton import expert_kernels, kernels, rows
from blockfp8.backends.triton.variants import VARIANTS, Tiling, quantizer_constants
from blockfp8.backends.variants import Launch, Variant
from blockfp8.formats.base import ActivationFormat
from blockfp8.formats.fp8 import GROUP, ceil_div

SUM_TILE, SORT_TILE, COMBINE_TILE = 256, 1024, 512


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
        codes, scales, _ = result = Activations.empty(x, format, lead)
        (groups, pitch), constants = scales.shape, quantizer_constants(format)
        if scales.numel():
            with torch.cuda.device_of(x):
                kernels.quantize_kernel[(groups * ceil_div(pitch, constants["TILE_TOKENS"]),)](
                    *(x, codes, scales, x.shape[0], pitch, x.shape[1], groups, *x.stride(), lead),
                    **constants,
                )
        return result

    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        return rows.quantize_rows(x, pow2)

    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        x, tiling = self.quantized(x, launch, lead), launch.variant
        assert isinstance(tiling, Tiling)
        (tokens, depth), features, scales = x.codes.shape, len(weight.codes), x.scales.contiguous()
        out = x.codes.new_empty((tokens, features), dtype=launch.operands.dtype)
        if not out.numel():
            return out
        groups_per_split = ceil_div(depth // GROUP, launch.splits)
        splits = ceil_div(depth // GROUP, groups_per_split)
        partials = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
        with torch.cuda.device_of(out):
            kernels.gemm_kernel[tiling.tiles(tokens, features), splits](
                *(x.codes, scales, weight.codes, weight.scales, partials),
                *(tokens, scales.shape[1], features, depth, groups_per_split),
                scale_columns=weight.scales.shape[1],
                **tiling.constants(weight.encoding),
                **tiling.options(),
            )
            if splits > 1:
                kernels.sum_splits_kernel[(ceil_div(out.numel(), SUM_TILE),)](
                    partials, out, out.numel(), splits, TILE=SUM_TILE
                )
        return out

    def route(self, routes: Routes) -> Routes:
        given, experts = routes.local_ids() if routes.is_masked else routes.ids, routes.experts
        ids = given if routes.expert_map is None else torch.empty_like(given)
        sorted_routes, first_slots = ids.new_empty(ids.numel()), ids.new_empty(experts + 1)
        with torch.cuda.device_of(ids):
            expert_kernels.sort_routes_kernel[(experts + 1,)](
                given,
                routes.expert_map,
                ids,
                sorted_routes,
                first_slots,
                ids.numel(),
                TILE=SORT_TILE,
            )
        return Routes(ids, experts, None, sorted_routes, first_slots)

    def grouped_gemm(
        self, x: Input, weights: Packed, routes: Routes, launch: Launch, out: Tensor
    ) -> None:
        x, tiling = self.quantized(x, launch), launch.variant
        assert isinstance(tiling, Tiling)
        (count, features), experts, scales = out.shape, routes.experts, x.scales.contiguous()
        token_tiles = count // tiling.tile_tokens + min(experts, count)
        grid = (token_tiles * ceil_div(features, tiling.tile_features),)
        with torch.cuda.device_of(out):
            expert_kernels.grouped_gemm_kernel[grid](
                *(x.codes, scales, *weights[:2], out, routes.sorted_routes, routes.first_slots),
                *(experts, count // len(x.codes), scales.shape[1], features, weights.depth),
                *weights.scales.shape[1:],
                EXPERTS=triton.next_power_of_2(experts),
                **tiling.constants(weights.encoding),
                **tiling.options(),
            )

    def activate(self, products: Tensor, routes: Routes, activation: str, down: Launch) -> Input:
        count, width, format = len(products), products.shape[1] // 2, down.operands.activations
        codes, scales, _ = result = Activations.empty(products[:, :width], format)
        (groups, pitch), constants = scales.shape, quantizer_constants(format)
        with torch.cuda.device_of(products):
            expert_kernels.activate_kernel[ceil_div(count, constants["TILE_TOKENS"]), groups](
                *(products, routes.ids, codes, scales, count, routes.experts, pitch, width),
                ACTIVATION=activation,
                **constants,
            )
        return result

    def combine(self, products: Tensor, routes: Routes, weights: Tensor, out: Tensor) -> None:
        (tokens, top_k), features = weights.shape, products.shape[1]
        with torch.cuda.device_of(out):
            expert_kernels.combine_kernel[tokens, ceil_div(features, COMBINE_TILE)](
                *(products, routes.ids, weights, out, routes.experts, top_k, features),
                TILE=COMBINE_TILE,
            )
