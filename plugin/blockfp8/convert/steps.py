"""Cuts a conversion into steps that each need one matrix, and may run in any order."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.cpu import Cpu
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import DTYPES, Folder, Header
from blockfp8.checkpoint.model import Checkpoint, load_scales
from blockfp8.checkpoint.scales import INPUT_SCALES, ZERO_POINTS, companion
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.weights import FP8_NAME, Q3K_NAME, REAL_NAMES, Weight
from blockfp8.convert.target import Target, spellings
from blockfp8.formats import FORMATS, Quantized, q3k
from blockfp8.formats.fp8 import (
    GROUP,
    TENSOR_BLOCK,
    WEIGHT_BLOCK,
    Block,
    FP8Tensor,
    grid_shape,
    keep_finite,
)
from blockfp8.formats.grid import repeat_scales
from blockfp8.formats.q3k import Q3KTensor

COPY_BYTES = q3k.BLOCK_BYTES << 17  # 14 MB of whole elements, whatever their type
_KV_CACHE_SCALE = re.compile(
    r"\.((q|k|v|kv|prob)_scale|([qkv]_proj\.|prob_)output_scale|\w+_fake_quantizer\.qscale_act)$"
)
_MODELOPT_KV_CACHE_SCALE = re.compile(r"\.[kv]_proj(?=\.[kv]_scale$)")
# BF16 models keep these small vectors in float32, as routing and recurrence need every bit of them.
_FLOAT32 = re.compile(r"\.(e_score_correction_bias|expert_bias|A_log|dt_bias|inv_freq)$")

Write = Callable[[str, int, Tensor], None]  # a tensor's name, a byte within it, and what goes there


class RoundingError(NamedTuple):
    relative_norm: float
    weight: str


class Step(NamedTuple):
    run: Callable[[Write], RoundingError | None]
    bytes_read: int


class Group(NamedTuple):
    """Tensors that belong in one shard."""

    outputs: dict[str, Header]
    steps: list[Step]


def plan_steps(source: Checkpoint, target: Target) -> list[Group]:
    """In the order in which the source is stored. They can run only if it is a folder."""
    return list(_Planner(source, target).groups())


class _Planner:
    def __init__(self, source: Checkpoint, target: Target) -> None:
        self._source, self._target = source, target

    @property
    def _folder(self) -> Folder:
        assert isinstance(self._source.files, Folder)
        return self._source.files

    def groups(self) -> Iterator[Group]:
        headers, weights, scheme = self._source.headers, self._source.weights, self._target.scheme
        fp8 = [weight for weight in weights.values() if weight.scale]
        taken = {weight.scale for weight in fp8}
        taken |= {companion(w.name, kind) for w in fp8 for kind in (*INPUT_SCALES, *ZERO_POINTS)}
        for name in sorted(headers.keys() - taken, key=lambda name: (*headers[name][3:], name)):
            weight, block = weights.get(name), self._target.blocks.get(name)
            if weight and block and scheme and not weight.is_q3k:
                if weight.scale and weight.block and block != q3k.BLOCK:
                    yield self._relabel(weight, weight.scale, weight.block, scheme)
                else:
                    yield from self._quantize(weight, block, scheme)
            elif weight and weight.block and not scheme:
                yield self._widen(weight)
            elif self._source.scheme and _KV_CACHE_SCALE.search(name):
                if scheme:
                    yield self._copy(name, _MODELOPT_KV_CACHE_SCALE.sub("", name))
            elif not scheme and headers[name].dtype in ("F16", "F32") and not _FLOAT32.search(name):
                yield self._cast(name)
            else:
                yield self._copy(name, name)

    def _copy(self, name: str, new_name: str) -> Group:
        header = self._source.headers[name]

        def run(piece: Header, write: Write) -> None:
            write(new_name, piece.start - header.start, self._read_piece(name, piece))

        steps = [Step(partial(run, piece), piece.size) for piece in _pieces(header)]
        return Group({new_name: header}, steps)

    def _cast(self, name: str) -> Group:
        """Float16 or float32 to BF16."""
        header, limit = self._source.headers[name], torch.finfo(torch.bfloat16).max

        def run(write: Write) -> RoundingError:
            written, error, norm = 0, 0.0, 0.0
            for piece in _pieces(header):
                exact = self._read_piece(name, piece).view(DTYPES[header.dtype]).float()
                # Masks hold float32's least value, which would round to infinity.
                reals = torch.where(exact.isinf(), exact, exact.clamp(-limit, limit)).bfloat16()
                write(name, written, reals)
                written += reals.nbytes
                lost, whole = (
                    float(each.nan_to_num(0, 0, 0).norm(dtype=torch.float64))
                    for each in (exact - reals, exact)
                )
                error, norm = math.hypot(error, lost), math.hypot(norm, whole)
            return RoundingError(error / (norm or 1), name)

        return Group({name: _header("BF16", header.shape)}, [Step(run, header.size)])

    def _read_piece(self, name: str, piece: Header) -> Tensor:
        data, dtype = self._folder.read(piece), self._source.headers[name].dtype
        is_numbers = dtype in REAL_NAMES or name in self._source.weights
        if is_numbers and _holds_nan(data.view(DTYPES[dtype])):
            raise CheckpointError(f"{name} holds NaN")
        return data

    def _relabel(self, weight: Weight, scale: str, block: Block, scheme: Scheme) -> Group:
        """FP8 to FP8."""
        headers, new_block = self._source.headers, self._target.blocks[weight.name]
        new_scale, outputs = self._outputs(weight, new_block, scheme)

        def run(write: Write) -> None:
            scales = self._stored_scales(weight, scale, block)
            blocks = (weight.as_stored(each) for each in (block, new_block))
            write(new_scale, 0, repeat_scales(scales, weight.header.shape, *blocks))

        steps = [*self._copy(weight.name, weight.name).steps, Step(run, headers[scale].size)]
        input_scale = companion(weight.name, spellings(self._source, scheme.dialect)[1])
        kinds = INPUT_SCALES if scheme.activations == "static" else ()
        for name in filter(headers.get, (companion(weight.name, kind) for kind in kinds)):
            copy = self._copy(name, input_scale)
            outputs, steps = outputs | copy.outputs, steps + copy.steps
        return Group(outputs, steps)

    def _widen(self, weight: Weight) -> Group:
        """To BF16."""

        def run(index: int, write: Write) -> RoundingError:
            stored = self._quantized(weight, index)
            if isinstance(stored, FP8Tensor):
                reals = Cpu.dequantize_matrix(stored, torch.bfloat16)
                error = Cpu.rounding_error(reals, stored)
            else:
                exact = stored.dequantize()
                reals, norm = exact.bfloat16(), float(exact.norm())
                error = float(exact.sub_(reals).norm()) / (norm or 1)
            write(weight.name, index * reals.nbytes, reals)
            return RoundingError(error, weight.name)

        matrices = enumerate(_matrices(weight.header))
        steps = [Step(partial(run, index), m.size) for index, m in matrices if m.size]
        return Group({weight.name: _header("BF16", weight.shape)}, steps)

    def _quantize(self, weight: Weight, block: Block, scheme: Scheme) -> Iterator[Group]:
        matrices = _matrices(weight.header)
        if weight.is_stack and _is_better_unstacked(weight, scheme, self._source):
            for expert, matrix in enumerate(matrices):
                yield self._quantize_expert(weight, expert, matrix.size, block, scheme)
            return
        scale, outputs = self._outputs(weight, block, scheme)

        def run(index: int, write: Write) -> RoundingError:
            place = _Place(weight.name, weight.name, scale, index)
            return _round(self._reals(weight, index), place, block, scheme.pow2, write)

        yield Group(outputs, [Step(partial(run, i), m.size) for i, m in enumerate(matrices)])

    def _quantize_expert(
        self, stack: Weight, expert: int, size: int, block: Block, scheme: Scheme
    ) -> Group:
        projections = (
            ["gate_proj", "up_proj"] if stack.projection == "gate_up_proj" else ["down_proj"]
        )
        rows, columns = stack.matrix_shape
        if rows % len(projections):
            raise CheckpointError(f"{stack.name} has {rows} rows, which are not a gate's and up's")
        header = _header(stack.header.dtype, (rows // len(projections), columns))
        places = []
        outputs: dict[str, Header] = {}
        for projection in projections:
            name = f"{stack.module}.{expert}.{projection}.weight"
            weight = Weight(name, header, stack.module, projection, is_expert=True)
            scale, more = self._outputs(weight, block, scheme)
            places.append(_Place(stack.name, name, scale, 0))
            outputs |= more

        def run(write: Write) -> RoundingError:
            reals = self._reals(stack, expert)
            parts = (reals.T if stack.is_transposed else reals).chunk(len(places))
            return max(
                _round(part.contiguous(), place, block, scheme.pow2, write)
                for part, place in zip(parts, places, strict=True)
            )

        return Group(outputs, [Step(run, size)])

    def _reals(self, weight: Weight, index: int) -> Tensor:
        """One of its matrices, exactly."""
        if not weight.block:
            return self._folder.read(_matrices(weight.header)[index])
        stored = self._quantized(weight, index)
        assert isinstance(stored, FP8Tensor), "Q3_K is never rounded again"
        return Cpu.dequantize_matrix(stored, torch.float32)

    def _quantized(self, weight: Weight, index: int) -> Quantized:
        stored = self._folder.read(_matrices(weight.header)[index])
        if _holds_nan(stored):
            raise CheckpointError(f"{weight.name} holds NaN")
        if not (weight.scale and weight.block):
            return Q3KTensor(stored)
        scales = self._stored_scales(weight, weight.scale, weight.block)
        scales = scales[index] if weight.is_stack else scales
        return FP8Tensor(stored, scales, weight.as_stored(weight.block))

    def _outputs(
        self, weight: Weight, block: Block, scheme: Scheme
    ) -> tuple[str, dict[str, Header]]:
        """The name for a separate scale, and the headers of what is written."""
        shape = weight.shape
        scale = companion(weight.name, spellings(self._source, scheme.dialect)[0])
        grid = grid_shape(shape, weight.as_stored(block))
        if block == q3k.BLOCK:
            return scale, {weight.name: _header(Q3K_NAME, (*grid[:-1], grid[-1] * q3k.BLOCK_BYTES))}
        if block == TENSOR_BLOCK and not weight.is_stack:
            grid = () if scheme.dialect == "fp8" else (1,)
        return scale, {weight.name: _header(FP8_NAME, shape), scale: _header("F32", grid)}

    def _stored_scales(self, weight: Weight, scale: str, block: Block) -> Tensor:
        scales = load_scales(self._folder, scale, self._source.headers)
        grid = grid_shape(weight.header.shape, weight.as_stored(block))
        return scales.expand(grid) if weight.shares_scale else scales.view(grid)


def _is_better_unstacked(stack: Weight, scheme: Scheme, source: Checkpoint) -> bool:
    """Published FP8 checkpoints have a tensor for each expert, where transformers can read that."""
    if stack.block:  # its other projection may stay FP8, and so stacked
        return stack.is_transposed
    hidden_last = stack.projection == "gate_up_proj"
    width = stack.matrix_shape[0] // 2 if hidden_last else stack.matrix_shape[1]
    splits_a_block = WEIGHT_BLOCK in scheme.blocks and width % GROUP > 0
    is_usual = ".mlp.experts." in stack.name and not stack.is_transposed
    is_usual |= source.config.model_type == "granitemoehybrid"  # vLLM takes no block stacks there
    needs_rows = scheme.has_q3k and stack.is_transposed
    is_for_others = scheme.dialect in ("fp8", "compressed-tensors")
    return is_usual or splits_a_block or needs_rows or is_for_others


class _Place(NamedTuple):
    """The names of a matrix's tensors, and which of their matrices it is."""

    source: str
    weight: str
    scale: str
    matrix: int


def _round(reals: Tensor, place: _Place, block: Block, pow2: bool, write: Write) -> RoundingError:
    if block == q3k.BLOCK:
        quantized, error = Cpu.quantize_q3k(reals)
        if math.isnan(error):
            raise CheckpointError(f"{place.source} holds {q3k.UNFIT_VALUES}")
        tensors = {place.weight: quantized.blocks}
    else:
        values, scales = Cpu.quantize_matrix(reals, block, pow2)
        if not scales.isfinite().all():
            raise CheckpointError(f"{place.source} holds NaN or infinity")
        rounded = FP8Tensor(values, scales, block)
        if pow2:
            keep_finite(rounded, reals.dtype)
        error = Cpu.rounding_error(reals, rounded)
        tensors = {place.weight: values, place.scale: scales}
    for name, tensor in tensors.items():
        write(name, place.matrix * tensor.nbytes, tensor)
    return RoundingError(error, place.weight)


def _pieces(header: Header) -> Iterator[Header]:
    for offset in range(0, header.size, COPY_BYTES):
        size = min(COPY_BYTES, header.size - offset)
        yield Header("U8", (size,), size, header.file, header.start + offset)


def _holds_nan(tensor: Tensor) -> bool:
    formats = [format for format in FORMATS.values() if format.dtype == tensor.dtype]
    if not tensor.numel():
        return False
    return formats[0].holds_nan(tensor) if formats else bool(tensor.amax().isnan())


def _matrices(header: Header) -> list[Header]:
    count, shape = math.prod(header.shape[:-2]), header.shape[-2:]
    size = header.size // max(count, 1)
    return [
        Header(header.dtype, shape, size, header.file, header.start + i * size)
        for i in range(count)
    ]


def _header(dtype: str, shape: tuple[int, ...]) -> Header:
    return Header(dtype, shape, math.prod(shape) * DTYPES[dtype].itemsize)
