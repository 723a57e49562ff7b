"""The SIMD kernels of csrc/cpu."""

import torch
from torch import Tensor

from blockfp8._native import load_library
from blockfp8.backends.base import Backend, Ops, Packed
from blockfp8.formats import Quantized, format_of, fp8, q3k
from blockfp8.formats.fp8 import FP8, Block, FP8Tensor, block_extent, grid_shape
from blockfp8.formats.q3k import Q3KTensor

# The packings are described in csrc/cpu/kernels.h and q3k.h.
PANEL = 64
STREAMS = 2


class Cpu(Backend):
    name = "cpu"
    ops = Ops(name)
    device_types = ("cpu",)
    packing = "panels"
    scratch_bytes_per_activation = 6  # it also decodes them, to float32 at most

    def load(self) -> str | None:
        return load_library("cpu")

    def variants(self, device: torch.device) -> list[str]:
        return torch.ops.blockfp8.cpu_variants()

    def row_multiple(self, device: torch.device) -> int:
        return PANEL

    def pack(self, weight: Quantized) -> Packed:
        return _INTO_PANELS[format_of(weight.block)](super().pack(weight))

    def in_rows(self, packed: Packed) -> Packed:
        return _INTO_ROWS[packed.format](packed) if packed.codes.numel() else packed

    # Weights arrive in the host's memory, so only this backend has kernels for any block size.

    @staticmethod
    def quantize_matrix(x: Tensor, block: Block, pow2: bool) -> tuple[Tensor, Tensor]:
        scales = x.new_empty(grid_shape(x.shape, block), dtype=torch.float32)
        weight = FP8Tensor(x.new_empty(x.shape, dtype=FP8), scales, block)
        torch.ops.blockfp8.cpu_encode_blocks(x.contiguous(), *_blocks(weight), pow2)
        return weight.values, scales

    @staticmethod
    def dequantize_matrix(weight: FP8Tensor, dtype: torch.dtype) -> Tensor:
        reals = weight.values.new_empty(weight.values.shape, dtype=dtype)
        torch.ops.blockfp8.cpu_decode_blocks(reals, *_blocks(weight))
        return reals

    @staticmethod
    def rounding_error(x: Tensor, quantized: FP8Tensor) -> float:
        """‖quantized - x‖ / ‖x‖."""
        return torch.ops.blockfp8.cpu_blocks_error(x.contiguous(), *_blocks(quantized))

    @staticmethod
    def quantize_q3k(x: Tensor) -> tuple[Q3KTensor, float]:
        """With the rounding error, which is NaN if the format cannot hold a value."""
        blocks, error = torch.ops.blockfp8.cpu_encode_q3k(x.contiguous().view(-1, q3k.COLUMNS))
        row_bytes = x.shape[-1] // q3k.COLUMNS * q3k.BLOCK_BYTES
        return Q3KTensor(blocks.view(*x.shape[:-1], row_bytes)), error


def _fp8_panels(packed: Packed) -> Packed:
    codes, scales = packed
    *stack, rows, columns = codes.shape
    pairs = codes.flatten().view(torch.int16)
    panels = pairs.view(*stack, rows // PANEL, STREAMS, PANEL // STREAMS, columns // 2)
    ordered = panels.transpose(-4, -3).transpose(-2, -1).flatten()
    return Packed(ordered.view(torch.uint8).view(codes.shape), scales)


def _fp8_rows(packed: Packed) -> Packed:
    codes, scales = packed
    *stack, rows, columns = codes.shape
    pairs = codes.view(torch.int16).view(*stack, STREAMS, rows // PANEL, columns // 2, -1)
    ordered = pairs.transpose(-2, -1).transpose(-4, -3).flatten()
    return Packed(ordered.view(torch.uint8).view(codes.shape), scales)


def _q3k_panels(packed: Packed) -> Packed:
    def interleave(rows: Tensor, word: torch.dtype) -> Tensor:
        if not rows.numel():
            return rows
        words = rows.view(word).unflatten(-2, (-1, PANEL))
        return words.mT.flatten().view(rows.dtype).view(rows.shape)

    return Packed(interleave(packed.codes, torch.int32), interleave(packed.scales, torch.int16))


def _q3k_rows(packed: Packed) -> Packed:
    def separate(panels: Tensor, word: torch.dtype) -> Tensor:
        words = panels.view(word)
        words = words.view(*words.shape[:-2], -1, words.shape[-1], PANEL)
        return words.mT.flatten().view(panels.dtype).view(panels.shape)

    return Packed(separate(packed.codes, torch.int32), separate(packed.scales, torch.int16))


_INTO_PANELS = {fp8.FORMAT: _fp8_panels, q3k.FORMAT: _q3k_panels}
_INTO_ROWS = {fp8.FORMAT: _fp8_rows, q3k.FORMAT: _q3k_rows}


def _blocks(weight: FP8Tensor) -> tuple[Tensor | int, ...]:
    shape = weight.values.shape
    extent = map(min, block_extent(shape, weight.block), shape)
    return weight.values.view(torch.uint8).contiguous(), weight.scales.contiguous(), *extent
