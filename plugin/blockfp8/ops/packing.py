"""Turns a weight into plain tensors for a backend, and a recipe that runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Backend, Input, Packed
from blockfp8.backends.variants import Operands
from blockfp8.formats import Quantized
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import ceil_div, grid_shape
from blockfp8.formats.grid import cover, repeat_scales, stack_rows
from blockfp8.ops import opaque


@dataclass(frozen=True)
class Placement:
    """Where a layer's real inputs and outputs lie in its padded weight. Holds no tensor."""

    lead: int  # columns before the first input, which are multiplied by zeros
    outputs: tuple[tuple[int, int], ...]  # the runs of rows that are not padding

    def multiply(
        self,
        backend: Backend,
        operands: Operands,
        x: Input,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        """A real `x` is [..., K]. A quantized one has the `lead` in it already."""
        x_scales, dtype = None, operands.dtype
        if isinstance(x, Tensor):
            dtype = x.dtype
        else:
            x, x_scales, _ = x
        is_flat = x.dim() == 2
        rows = x if is_flat else x.reshape(-1, x.shape[-1])
        linear = opaque.linear_op if torch.compiler.is_compiling() else opaque.linear
        names = backend.name, opaque.formats_of([operands])
        y = linear(rows, x_scales, codes, scales, *names, dtype, self.lead)
        if self.outputs != ((0, codes.shape[0]),):
            runs = [y[:, start:end] for start, end in self.outputs]
            # Under autocast, `cat` refuses the 16-bit dtype that is not autocast's own.
            y = torch.cat(runs, dim=1) if runs[1:] else runs[0].contiguous()
        if bias is not None:
            y = y.add_(bias)
        return y if is_flat else y.view(*x.shape[:-1], y.shape[1])


class Shard(NamedTuple):
    """Some rows of a weight, which may start and end inside a block."""

    values: Tensor  # as a checkpoint stores them, in whole blocks of columns
    scales: Tensor  # of those columns, for all rows of the weight
    first_row: int


def join_shards(
    shards: Sequence[Shard], lead: int, encoding: Encoding
) -> tuple[Quantized, Placement]:
    """Stacks shards, each padded with zeros to its own blocks, so that no value is requantized."""
    format, (height, _) = encoding
    starts = stack_rows(((shard.first_row, len(shard.values)) for shard in shards), height)
    last = shards[-1].values
    joined = last.new_zeros((starts[-1] + len(last), last.shape[1]), dtype=torch.uint8)
    outputs: list[tuple[int, int]] = []
    for shard, start in zip(shards, starts, strict=True):
        end = start + len(shard.values)
        joined[start:end] = shard.values.view(torch.uint8)
        adjoins = outputs and outputs[-1][1] == start
        outputs.append((outputs.pop()[0] if adjoins else start, end))
    scales = [
        s.scales[cover(s.first_row, len(s.values), height).blocks].to(last.device) for s in shards
    ]
    weight = format.from_stored(joined.view(format.dtype), torch.cat(scales), encoding.block)
    return weight, Placement(lead, tuple(outputs))


def regrid(weight: Quantized) -> Quantized:
    """The same weight in a block size that backends pack. Scales are repeated, never changed."""
    format, (height, width) = weight.encoding
    values, scales = format.to_stored(weight)
    if scales is None:
        return weight
    size = format.blocks[0][1]
    if height not in (1, size, -1) or width not in (size, -1):
        raise ValueError(
            f"a weight in blocks of {(height, width)} cannot be multiplied: blocks must be "
            f"1, {size} or -1 rows high and {size} or -1 columns wide"
        )
    block = format.kernel_block([(height, width)])
    return format.from_stored(
        values, repeat_scales(scales, values.shape, (height, width), block), block
    )


def cut_out(rows: Packed, shape: tuple[int, ...], encoding: Encoding) -> Quantized:
    """A copy of the weight that `rows` begin with, in the blocks that it had before `regrid`."""
    format, block = encoding
    grid = grid_shape(shape, block)
    code_bytes = ceil_div(shape[-1] * format.code_bytes, format.columns)
    step = max(1, block[0] // rows.encoding.block[0])  # over the rows that repeat a scale
    codes = rows.codes[..., : shape[-2], :code_bytes]
    scales = rows.scales[..., : grid[-2] * step : step, : grid[-1]]
    layout = torch.contiguous_format
    return format.join(codes.clone(memory_format=layout), scales.clone(memory_format=layout), block)
