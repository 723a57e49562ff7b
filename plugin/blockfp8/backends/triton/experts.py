"""Launches a layer of experts: six Triton kernels, and nothing that the host waits for."""

import torch
import triton
from torch import Tensor

from blockfp8.backends.base import ExpertsChunk, Packed, empty_activations
from blockfp8.backends.triton import expert_kernels, launch
from blockfp8.formats.fp8 import ceil_div

SORT_TILE = 1024
COMBINE_TILE = 512


def run(chunk: ExpertsChunk) -> None:
    x, ids = chunk.x, chunk.ids
    (tokens, top_k), routes = ids.shape, ids.numel()
    (experts, features, _), width = chunk.down.codes.shape, chunk.down.depth
    gpu = launch.describe(x.device)
    choose = launch.weight_only_variant if chunk.weight_only else launch.choose_variant
    name = chunk.variant or choose(gpu, ceil_div(routes, experts), x.dtype)
    variant = launch.VARIANTS[name]
    sorted_routes, first_slots = ids.new_empty(routes), ids.new_empty(experts + 1)

    def multiply(codes: Tensor, scales: Tensor, weight: Packed) -> Tensor:
        rows, routes_per_row = weight.codes.shape[1], routes // len(codes)
        out = x.new_empty((routes, rows))
        token_tiles = routes // variant.tile_tokens + min(experts, routes)
        expert_kernels.grouped_gemm_kernel[(token_tiles * ceil_div(rows, variant.tile_features),)](
            *(codes, scales, *weight, out, sorted_routes, first_slots),
            *(experts, routes_per_row, scales.shape[1], rows, weight.depth),
            *weight.scales.shape[1:],
            EXPERTS=triton.next_power_of_2(experts),
            **launch.weight_constants(weight),
            **variant.constants(),
            **variant.options(),
        )
        return out

    with torch.cuda.device_of(x):
        expert_kernels.sort_routes_kernel[(experts + 1,)](
            ids, sorted_routes, first_slots, routes, TILE=SORT_TILE
        )
        inputs = launch.quantize(x, 0, chunk.pow2, format=chunk.format_of(chunk.gate_up))
        products = multiply(*inputs, chunk.gate_up)
        codes, scales = empty_activations(products[:, :width], 0, chunk.format_of(chunk.down))
        groups, pitch = scales.shape
        expert_kernels.activate_kernel[ceil_div(routes, launch.QUANTIZE_TILE_TOKENS), groups](
            *(products, ids, codes, scales, routes, experts, pitch, width),
            ACTIVATION=chunk.activation,
            **launch.quantizer_constants(chunk.down.format, chunk.pow2),
        )
        expert_kernels.combine_kernel[tokens, ceil_div(features, COMBINE_TILE)](
            *(multiply(codes, scales, chunk.down), ids, chunk.weights, chunk.out),
            *(experts, top_k, features),
            TILE=COMBINE_TILE,
        )
