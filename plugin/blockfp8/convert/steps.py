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
from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.scales import (
    INPUT_SCALES,
    KV_CACHE_SCALE,
    ZERO_POINTS,
    companion,
    read_scales,
)
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.weights import REAL_NAMES, Weight
from blockfp8.convert.target import Target, spellings
from blockfp8.formats import FORMATS, Quantized, fp8, q3k
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import (
    GROUP,
    TENSOR_BLOCK,
    WEIGHT_BLOCK,
    FP8Tensor,
    grid_shape,
    keep_finite,
)
from blockfp8.formats.grid import repeat_scales

# Tensors are copied in pieces of 14 MB, which hold whole blocks of any format.
COPY_BYTES = math.lcm(*(format.stored_bytes for format in FORMATS.values())) << 11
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


class Planner:
    def __init__(self, source: Checkpoint, target: Target) -> None:
        self._source, self._target = source, target

    @property
    def _folder(self) -> Folder:
        assert isinstance(self._source.files, Folder)
        return self._source.files

    def groups(self) -> Iterator[Group]:
        """In the order in which the source is stored. They can run only if it is a folder."""
        headers, weights, scheme = self._source.headers, self._source.weights, self._target.scheme
        scaled = [weight for weight in weights.values() if weight.scale]
        taken = {weight.scale for weight in scaled}
        taken |= {companion(w.name, kind) for w in scaled for kind in (*INPUT_SCALES, *ZERO_POINTS)}
        for name in sorted(headers.keys() - taken, key=lambda name: (*headers[name][3:], name)):
            weight, encoding = weights.get(name), self._target.encodings.get(name)
            again = self._target.rounds_fp8_again and weight and weight.format is fp8.FORMAT
            if weight and encoding and scheme and (again or weight.format is not encoding.format):
                yield from self._quantize(weight, encoding, scheme)
            elif weight and encoding and scheme and weight.scale:
                yield self._relabel(weight, encoding, scheme)
            elif weight and weight.encoding and not scheme:
                yield self._widen(weight)
            elif self._source.scheme and KV_CACHE_SCALE.search(name):
                if scheme:
                    yield self._copy(name, _MODELOPT_KV_CACHE_SCALE.sub("", name))
            elif not scheme and headers[name].dtype in ("F16", "F32") and not _FLOAT32.search(name):
                yield self._cast(name)
            else:
                yield self._copy(name, name)

    def _copy(self, name: str, new_name: str) -> Group:
        header = self._source.headers[name]

        def run(piece: Header, write: Write) -> None:
            write(new_name, piece.start - header.start, self._read(name, piece))

        steps = [Step(partial(run, piece), piece.size) for piece in _pieces(header)]
        return Group({new_name: header}, steps)

    def _cast(self, name: str) -> Group:
        """Float16 or float32 to BF16."""
        header, limit = self._source.headers[name], torch.finfo(torch.bfloat16).max

        def run(write: Write) -> RoundingError:
            written, error, norm = 0, 0.0, 0.0
            for piece in _pieces(header):
                exact = self._read(name, piece).view(DTYPES[header.dtype]).float()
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

        return Group({name: _header(torch.bfloat16, header.shape)}, [Step(run, header.size)])

    def _read(self, name: str, part: Header) -> Tensor:
        """A part of the tensor `name`, which must hold no NaN."""
        data, dtype = self._folder.read(part), self._source.headers[name].dtype
        format = self._source.weights[name].format if name in self._source.weights else None
        if part.size and (format or dtype in REAL_NAMES):
            numbers = data.view(DTYPES[dtype])
            if format.holds_nan(numbers) if format else numbers.amax().isnan():
                raise CheckpointError(f"{name} holds NaN")
        return data

    def _relabel(self, weight: Weight, encoding: Encoding, scheme: Scheme) -> Group:
        """Within one format, so that only the scales' name and grid change."""
        assert weight.scale and weight.encoding
        headers, outputs = self._source.headers, self._outputs(weight, encoding, scheme)
        blocks = [weight.as_stored(each.block) for each in (weight.encoding, encoding)]

        def run(write: Write) -> None:
            scales = repeat_scales(self._stored_scales(weight), weight.shape, *blocks)
            write(list(outputs)[1], 0, scales)

        steps = [*self._copy(weight.name, weight.name).steps, Step(run, headers[weight.scale].size)]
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
        return Group({weight.name: _header(torch.bfloat16, weight.shape)}, steps)

    def _quantize(self, weight: Weight, encoding: Encoding, scheme: Scheme) -> Iterator[Group]:
        def run(index: int, parts: list[Weight], write: Write) -> RoundingError:
            """Rounds one of the source's matrices, which is divided evenly among `parts`."""
            reals, errors = self._reals(weight, index), []
            if weight.is_transposed and not parts[0].is_stack:
                reals = reals.T
            for part, rows in zip(parts, reals.chunk(len(parts)), strict=True):
                rounded, error = _round(weight.name, rows.contiguous(), encoding, scheme.pow2)
                names = self._outputs(part, encoding, scheme)
                for name, tensor in zip(names, encoding.format.to_stored(rounded), strict=False):
                    assert tensor is not None
                    write(name, index * tensor.nbytes if part.is_stack else 0, tensor)
                errors.append(RoundingError(error, part.name))
            return max(errors)

        matrices = list(enumerate(_matrices(weight.header)))
        if not (weight.is_stack and _is_better_unstacked(weight, scheme, self._source)):
            steps = [Step(partial(run, index, [weight]), each.size) for index, each in matrices]
            yield Group(self._outputs(weight, encoding, scheme), steps)
            return
        for expert, matrix in matrices:
            parts = _of_one_expert(weight, expert)
            outputs = {n: h for p in parts for n, h in self._outputs(p, encoding, scheme).items()}
            yield Group(outputs, [Step(partial(run, expert, parts), matrix.size)])

    def _reals(self, weight: Weight, index: int) -> Tensor:
        """One of its matrices, exactly."""
        if not weight.encoding:
            return self._folder.read(_matrices(weight.header)[index])
        stored = self._quantized(weight, index)
        assert isinstance(stored, FP8Tensor), "only FP8 is ever rounded again"
        return Cpu.dequantize_matrix(stored, torch.float32)

    def _quantized(self, weight: Weight, index: int) -> Quantized:
        assert weight.encoding
        (format, block), matrix = weight.encoding, _matrices(weight.header)[index]
        scales = (
            self._stored_scales(weight)[index if weight.is_stack else ...] if weight.scale else None
        )
        return format.from_stored(self._read(weight.name, matrix), scales, weight.as_stored(block))

    def _outputs(self, weight: Weight, encoding: Encoding, scheme: Scheme) -> dict[str, Header]:
        """The headers of the weight, and then of its scales if those are a tensor."""
        format, block = encoding
        outputs = {weight.name: _header(format.dtype, format.stored_shape(weight.shape))}
        if not format.has_scale_tensor:
            return outputs
        scale = companion(weight.name, spellings(self._source, scheme.dialect)[0])
        grid = grid_shape(weight.shape, weight.as_stored(block))
        if block == TENSOR_BLOCK and not weight.is_stack:
            grid = () if scheme.dialect == "fp8" else (1,)
        return outputs | {scale: _header(format.scale_dtype, grid)}

    def _stored_scales(self, weight: Weight) -> Tensor:
        assert weight.scale and weight.encoding
        scales = read_scales(weight.scale, self._folder.read(self._source.headers[weight.scale]))
        scales = weight.encoding.format.own_scales(weight.scale, scales)
        grid = grid_shape(weight.shape, weight.as_stored(weight.encoding.block))
        return scales.expand(grid) if weight.shares_scale else scales.view(grid)


def _of_one_expert(stack: Weight, expert: int) -> list[Weight]:
    """The weights that one matrix of a stack becomes when each expert has tensors of its own."""
    names = ["gate_proj", "up_proj"] if stack.projection == "gate_up_proj" else ["down_proj"]
    rows, columns = stack.matrix_shape
    if rows % len(names):
        raise CheckpointError(f"{stack.name} has {rows} rows, which are not a gate's and up's")
    header = _header(DTYPES[stack.header.dtype], (rows // len(names), columns))
    return [Weight(f"{stack.module}.{expert}.{n}.weight", header, stack.module, n) for n in names]


def _is_better_unstacked(stack: Weight, scheme: Scheme, source: Checkpoint) -> bool:
    """Published FP8 checkpoints have a tensor for each expert, where transformers can read that."""
    if stack.projection in ("gate_proj", "up_proj") or ".moe.down_proj" in stack.name:
        return False  # Step-3.5's stacks hold a projection each
    if stack.encoding:  # its other projection may stay FP8, and so stacked
        return stack.is_transposed
    hidden_last = stack.projection == "gate_up_proj"
    width = stack.matrix_shape[0] // 2 if hidden_last else stack.matrix_shape[1]
    splits_a_block = WEIGHT_BLOCK in scheme.blocks and width % GROUP > 0
    is_usual = ".mlp.experts." in stack.name and not stack.is_transposed
    is_usual |= source.config.model_type == "granitemoehybrid"  # vLLM takes no block stacks there
    lies_in_rows = bool(scheme.other_encodings) or any(height == 1 for height, _ in scheme.blocks)
    needs_rows = lies_in_rows and stack.is_transposed
    is_for_others = scheme.dialect in ("fp8", "compressed-tensors")
    return is_usual or splits_a_block or needs_rows or is_for_others


def _round(name: str, reals: Tensor, encoding: Encoding, pow2: bool) -> tuple[Quantized, float]:
    """With the relative error."""
    if encoding == q3k.ENCODING:
        blocks, error = Cpu.quantize_q3k(reals)
        if math.isnan(error):
            raise CheckpointError(f"{name} holds {q3k.UNFIT_VALUES}")
        return blocks, error
    format, block = encoding
    pow2 |= format.needs_pow2
    rounded = FP8Tensor(*Cpu.quantize_matrix(reals, block, pow2), block)
    if not rounded.scales.isfinite().all():
        raise CheckpointError(f"{name} holds NaN or infinity")
    if pow2:
        keep_finite(rounded, reals.dtype)
    stored = format.from_stored(rounded.values, format.own_scales(name, rounded.scales), block)
    return stored, Cpu.rounding_error(reals, rounded)


def _pieces(header: Header) -> Iterator[Header]:
    for offset in range(0, header.size, COPY_BYTES):
        size = min(COPY_BYTES, header.size - offset)
        yield Header("U8", (size,), size, header.file, header.start + offset)


def _matrices(header: Header) -> list[Header]:
    count, shape = math.prod(header.shape[:-2]), header.shape[-2:]
    size = header.size // max(count, 1)
    return [
        Header(header.dtype, shape, size, header.file, header.start + i * size)
        for i in range(count)
    ]


def _header(dtype: torch.dtype, shape: tuple[int, ...]) -> Header:
    [name] = [name for name, each in DTYPES.items() if each == dtype]
    return Header(name, shape, math.prod(shape) * dtype.itemsize)
