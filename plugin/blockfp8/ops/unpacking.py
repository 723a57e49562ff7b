"""Takes a weight back out of a backend's packing, which is no storage format."""

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, Packed
from blockfp8.backends.cpu import PANEL, STREAMS, Cpu
from blockfp8.formats import Quantized, format_of, q3k
from blockfp8.formats.fp8 import Block, ceil_div, grid_shape


def in_rows(backend: Backend, packed: Packed) -> Packed:
    """Row by row, with the padding still there."""
    codes, scales = packed
    if backend.packing != Cpu.packing or not codes.numel():
        return packed
    if packed.format is q3k.FORMAT:
        return Packed(_from_words(codes, torch.int32), _from_words(scales, torch.int16))
    *stack, rows, columns = codes.shape
    pairs = codes.view(torch.int16).view(*stack, STREAMS, rows // PANEL, columns // 2, -1)
    ordered = pairs.transpose(-2, -1).transpose(-4, -3).flatten()
    return Packed(ordered.view(torch.uint8).view(codes.shape), scales)


def cut_out(rows: Packed, shape: tuple[int, ...], block: Block) -> Quantized:
    """A copy of the weight that `rows` begin with, in the blocks that it had before `regrid`."""
    format, grid = format_of(block), grid_shape(shape, block)
    code_bytes = ceil_div(shape[-1] * format.code_bytes, format.columns)
    codes, scales = (
        rows.codes[..., : shape[-2], :code_bytes],
        rows.scales[..., : grid[-2], : grid[-1]],
    )
    layout = torch.contiguous_format
    return format.join(codes.clone(memory_format=layout), scales.clone(memory_format=layout), block)


def _from_words(panels: Tensor, word: torch.dtype) -> Tensor:
    words = panels.view(word)
    words = words.view(*words.shape[:-2], -1, words.shape[-1], PANEL)
    return words.mT.flatten().view(panels.dtype).view(panels.shape)
