"""Reads a source's tensors from its folder, a matrix at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.cpu import Cpu
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import DTYPES, Folder, Header
from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.scales import read_scales
from blockfp8.checkpoint.weights import REAL_NAMES, Weight
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import FP8Tensor, grid_shape


class Matrix(NamedTuple):
    """A weight, or one expert of a stack."""

    weight: Weight
    place: int = 0

    @property
    def header(self) -> Header:
        whole = self.weight.header
        size = whole.size // math.prod(whole.shape[:-2])
        start = whole.start + self.place * size
        return whole._replace(shape=whole.shape[-2:], size=size, start=start)


def matrices_of(weight: Weight) -> list[Matrix]:
    return [Matrix(weight, place) for place in range(math.prod(weight.header.shape[:-2]))]


class Reader:
    def __init__(self, source: Checkpoint) -> None:
        self._source = source

    @property
    def _folder(self) -> Folder:
        assert isinstance(self._source.files, Folder)
        return self._source.files

    def read(self, name: str, part: Header) -> Tensor:
        """A part of the tensor `name`, which must hold no NaN."""
        data, dtype = self._folder.read(part), self._source.headers[name].dtype
        format = self._source.weights[name].format if name in self._source.weights else None
        if part.size and (format or dtype in REAL_NAMES):
            numbers = data.view(DTYPES[dtype])
            if format.holds_nan(numbers) if format else numbers.amax().isnan():
                raise CheckpointError(f"{name} holds NaN")
        return data

    def reals(self, matrix: Matrix) -> Tensor:
        """Exactly, and as it is stored, which may be transposed."""
        if not matrix.weight.encoding:
            return self._folder.read(matrix.header)
        return dequantize(self.quantized(matrix))

    def quantized(self, matrix: Matrix) -> Quantized:
        weight = matrix.weight
        assert weight.encoding
        (format, block), place = weight.encoding, matrix.place if weight.is_stack else ...
        scales = self.scales(weight)[place] if weight.scale else None
        codes = self.read(weight.name, matrix.header)
        return format.from_stored(codes, scales, weight.as_stored(block))

    def scales(self, weight: Weight) -> Tensor:
        assert weight.scale and weight.encoding
        scales = read_scales(weight.scale, self._folder.read(self._source.headers[weight.scale]))
        scales = weight.encoding.format.own_scales(weight.scale, scales)
        grid = grid_shape(weight.shape, weight.as_stored(weight.encoding.block))
        return scales.expand(grid) if weight.shares_scale else scales.view(grid)


def dequantize(matrix: Quantized) -> Tensor:
    """To float32."""
    if isinstance(matrix, FP8Tensor):
        return Cpu.dequantize_matrix(matrix, torch.float32)
    return matrix.dequantize()
