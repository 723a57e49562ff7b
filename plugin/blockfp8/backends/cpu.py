"""The SIMD kernels of csrc/cpu."""

import math

import torch
from torch import Tensor

from blockfp8._native import load_library
from blockfp8.backends.base import Activations, Backend, ExpertsCall, Input, Packed, Routes
from blockfp8.backends.variants import Launch, Variant, Work
from blockfp8.formats import q3k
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

    def needs_startup_check(self, device: torch.device) -> bool:
        """AMX has been tested only on stand-ins for its instructions."""
        return self.is_for(device) and not self.load() and "amx" in _OPS.cpu_variants()

    def variants(self, device: torch.device) -> list[Variant]:
        work = Work.LINEAR | Work.EXPERTS
        return [Variant(name=name, work=work) for name in _OPS.cpu_variants()]

    def row_multiple(self, device: torch.device) -> int:
        return PANEL

    def arrange(self, rows: Packed) -> Packed:
        return _reordered(super().arrange(rows), into_panels=True)

    def in_rows(self, packed: Packed) -> Packed:
        return _reordered(super().in_rows(packed), into_panels=False)

    def quantize(
        self, x: Tensor, format: ActivationFormat, lead: int = 0, variant: str = ""
    ) -> Activations:
        codes, scales = _OPS.cpu_quantize(x, format.name, lead, variant)
        return Activations(codes, scales, format)

    def quantize_rows(self, x: Tensor, pow2: bool, variant: str = "") -> tuple[Tensor, Tensor]:
        return _OPS.cpu_quantize_rows(x, pow2, variant)

    def linear(self, x: Input, weight: Packed, launch: Launch, lead: int = 0) -> Tensor:
        (codes, scales, encoding), variant, operands = weight, launch.variant, launch.operands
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

    @staticmethod
    def quantize_q3k_with_feedback(
        x: Tensor, columns: Tensor, factor: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Rounds a block of each row, and returns the bytes and the values that they stand for.

        `x` and the triangular `factor` are in the order of rounding, which `columns` gives. If the
        format cannot hold a value, all values are NaN.
        """
        x = x.clone(memory_format=torch.contiguous_format)
        blocks, error = _OPS.cpu_encode_q3k_with_feedback(x, columns, factor.contiguous())
        return blocks, x.fill_(error) if math.isnan(error) else x


def _reordered(packed: Packed, into_panels: bool) -> Packed:
    """A panel's rows take turns, a word at a time. Streams lie apart, each with part of them."""

    def reorder(matrices: Tensor, word: torch.dtype, streams: int = 1) -> Tensor:
        if not matrices.numel():
            return matrices
        words = matrices.view(word)
        panels, length, rows = words.shape[-2] // PANEL, words.shape[-1], PANEL // streams
        axes = (panels, streams, rows, length) if into_panels else (streams, panels, length, rows)
        ordered = words.view(-1, *axes).permute(0, 2, 1, 4, 3).flatten()
        return ordered.view(matrices.dtype).view(matrices.shape)

    codes, scales, encoding = packed
    if encoding.format is q3k.FORMAT:
        return Packed(reorder(codes, torch.int32), reorder(scales, torch.int16), encoding)
    return Packed(reorder(codes, torch.int16, STREAMS), scales, encoding)


def _blocks(weight: FP8Tensor) -> tuple[Tensor | int, ...]:
    shape = weight.values.shape
    extent = map(min, block_extent(shape, weight.block), shape)
    return weight.values.view(torch.uint8).contiguous(), weight.scales.contiguous(), *extent
