"""The SIMD kernels of csrc/cpu."""

import torch
from torch import Tensor

from blockfp8._native import load_library
from blockfp8.backends.base import Activations, Backend, ExpertsCall, Input, Packed, Routes
from blockfp8.backends.variants import Launch, Variant, Work
from blockfp8.formats import fp8, q3k
from blockfp8.formats.base import ActivationFormat
from blockfp8.formats.fp8 import FP8, Block, FP8Tensor, block_extent, grid_shape
from blockfp8.formats.q3k import Q3KTensor

# The packings are described in csrc/cpu/kernels.h and q3k.h.
PANEL = 64
STREAMS = 2

_OPS = torch.ops.blockfp8


class Cpu(Backend):
    name = "cpu"
    device_types = ("cpu",)
    packing = "panels"
    scratch_bytes_per_activation = 6  # it also decodes them, to float32 at most

    def load(self) -> str | None:
        return load_library("cpu")

    def variants(self, device: torch.device) -> list[Variant]:
        return [Variant(name=name, work=Work.LINEAR | Work.EXPERTS) for name in _OPS.cpu_variants()]

    def row_multiple(self, device: torch.device) -> int:
        return PANEL

    def arrange(self, rows: Packed) -> Packed:
        return _INTO_PANELS[rows.encoding.format](super().arrange(rows))

    def in_rows(self, packed: Packed) -> Packed:
        return _INTO_ROWS[packed.encoding.format](packed) if packed.codes.numel() else packed

    def quantize(
        self, x: Tensor, format: ActivationFormat, lead: int = 0, variant: str = ""
    ) -> Activations:
        codes, scales = _OPS.cpu_quantize(x, format.name, lead, variant)
        return Activations(codes, scales, format)

    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        return _OPS.cpu_quantize_rows(x, pow2, variant)

    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        (codes, scales, encoding), (variant, operands, *_) = weight, launch
        if isinstance(x, Activations):
            inputs = x.codes, x.pitched_scales()
            return _OPS.cpu_gemm.default(*inputs, codes, scales, operands.dtype, variant.name)
        formats = encoding.format.name, operands.activations.name
        return _OPS.cpu_linear.default(x, codes, scales, *formats, lead, variant.name)

    def grouped_gemm(
        self, x: Input, weights: Packed, routes: Routes, launch: Launch, out: Tensor
    ) -> None:
        ids, (codes, scales, encoding) = routes.ids.flatten(), weights
        per_row = len(ids) // len(x if isinstance(x, Tensor) else x.codes)
        for expert in set(ids.tolist()) & set(range(routes.experts)):
            [own] = (ids == expert).nonzero(as_tuple=True)
            rows = own // per_row
            taken: Input = (
                x[rows]
                if isinstance(x, Tensor)
                else Activations(x.codes[rows], x.scales[:, rows], x.format)
            )
            weight = Packed(codes[expert], scales[expert], encoding)
            out[own] = self.linear(taken, weight, launch).to(out.dtype)

    def fused_experts(self, call: ExpertsCall) -> None:
        (gate_up, down), (first, second) = (call.gate_up, call.down), call.launches
        _OPS.cpu_experts.default(
            *(call.x, call.routes.local_ids(), call.weights),
            *(*gate_up[:2], gate_up.encoding.format.name, first.operands.activations.name),
            *(*down[:2], down.encoding.format.name, second.operands.activations.name),
            *(call.activation, call.out, first.variant.name),
        )

    # Weights arrive in the host's memory, so only this backend has kernels for any block size.

    @staticmethod
    def quantize_matrix(x: Tensor, block: Block, pow2: bool) -> tuple[Tensor, Tensor]:
        scales = x.new_empty(grid_shape(x.shape, block), dtype=torch.float32)
        weight = FP8Tensor(x.new_empty(x.shape, dtype=FP8), scales, block)
        _OPS.cpu_encode_blocks(x.contiguous(), *_blocks(weight), pow2)
        return weight.values, scales

    @staticmethod
    def dequantize_matrix(weight: FP8Tensor, dtype: torch.dtype) -> Tensor:
        reals = weight.values.new_empty(weight.values.shape, dtype=dtype)
        _OPS.cpu_decode_blocks(reals, *_blocks(weight))
        return reals

    @staticmethod
    def rounding_error(x: Tensor, quantized: FP8Tensor) -> float:
        """‖quantized - x‖ / ‖x‖."""
        return _OPS.cpu_blocks_error(x.contiguous(), *_blocks(quantized))

    @staticmethod
    def quantize_q3k(x: Tensor) -> tuple[Q3KTensor, float]:
        """With the rounding error, which is NaN if the format cannot hold a value."""
        blocks, error = _OPS.cpu_encode_q3k(x.contiguous().view(-1, q3k.COLUMNS))
        row_bytes = x.shape[-1] // q3k.COLUMNS * q3k.BLOCK_BYTES
        return Q3KTensor(blocks.view(*x.shape[:-1], row_bytes)), error


def _fp8_panels(packed: Packed) -> Packed:
    codes = packed.codes
    *stack, rows, columns = codes.shape
    pairs = codes.flatten().view(torch.int16)
    panels = pairs.view(*stack, rows // PANEL, STREAMS, PANEL // STREAMS, columns // 2)
    ordered = panels.transpose(-4, -3).transpose(-2, -1).flatten()
    return packed._replace(codes=ordered.view(torch.uint8).view(codes.shape))


def _fp8_rows(packed: Packed) -> Packed:
    codes = packed.codes
    *stack, rows, columns = codes.shape
    pairs = codes.view(torch.int16).view(*stack, STREAMS, rows // PANEL, columns // 2, -1)
    ordered = pairs.transpose(-2, -1).transpose(-4, -3).flatten()
    return packed._replace(codes=ordered.view(torch.uint8).view(codes.shape))


def _q3k_panels(packed: Packed) -> Packed:
    def interleave(rows: Tensor, word: torch.dtype) -> Tensor:
        if not rows.numel():
            return rows
        words = rows.view(word).unflatten(-2, (-1, PANEL))
        return words.mT.flatten().view(rows.dtype).view(rows.shape)

    codes, scales, encoding = packed
    return Packed(interleave(codes, torch.int32), interleave(scales, torch.int16), encoding)


def _q3k_rows(packed: Packed) -> Packed:
    def separate(panels: Tensor, word: torch.dtype) -> Tensor:
        words = panels.view(word)
        words = words.view(*words.shape[:-2], -1, words.shape[-1], PANEL)
        return words.mT.flatten().view(panels.dtype).view(panels.shape)

    codes, scales, encoding = packed
    return Packed(separate(codes, torch.int32), separate(scales, torch.int16), encoding)


_INTO_PANELS = {fp8.FORMAT: _fp8_panels, q3k.FORMAT: _q3k_panels}
_INTO_ROWS = {fp8.FORMAT: _fp8_rows, q3k.FORMAT: _q3k_rows}


def _blocks(weight: FP8Tensor) -> tuple[Tensor | int, ...]:
    shape = weight.values.shape
    extent = map(min, block_extent(shape, weight.block), shape)
    return weight.values.view(torch.uint8).contiguous(), weight.scales.contiguous(), *extent
