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
from blockfp8.checkpoint.files import DTYPES, Header
from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.scales import (
    INPUT_SCALES,
    KV_CACHE_SCALE,
    ZERO_POINTS,
    companion,
)
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.weights import Weight
from blockfp8.convert.reader import Matrix, Reader, matrices_of
from blockfp8.convert.target import Target, spellings
from blockfp8.formats import FORMATS, Quantized, q3k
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
    rounds: Matrix | None = None


class Group(NamedTuple):
    """Tensors that belong in one shard."""

    outputs: dict[str, Header]
    steps: list[Step]


class Planner:
    def __init__(self, source: Checkpoint, target: Target) -> None:
        self._source, self._target, self._reader = source, target, Reader(source)

    def groups(self) -> Iterator[Group]:
        """In the order in which the source is stored. They can run only if it is a folder."""
        headers, weights = self._source.headers, self._source.weights
        scaled = [weight for weight in weights.values() if weight.scale]
        taken = {weight.scale for weight in scaled}
        taken |= {companion(w.name, kind) for w in scaled for kind in (*INPUT_SCALES, *ZERO_POINTS)}
        for name in sorted(headers.keys() - taken, key=lambda name: (*headers[name][3:], name)):
            yield from self.groups_of(name)

    def groups_of(self, name: str) -> Iterator[Group]:
        """What becomes of one tensor, with its scales."""
        weight, encoding = self._source.weights.get(name), self._target.encodings.get(name)
        dtype, scheme = self._source.headers[name].dtype, self._target.scheme
        if weight and self._target.rounds(weight):
            yield from self._quantize(weight)
        elif weight and encoding and scheme and weight.scale:
            yield self._relabel(weight, encoding)
        elif weight and weight.encoding and not scheme:
            yield self._widen(weight)
        elif self._source.scheme and KV_CACHE_SCALE.search(name):
            if scheme:
                yield self._copy(name, _MODELOPT_KV_CACHE_SCALE.sub("", name))
        elif not scheme and dtype in ("F16", "F32") and not _FLOAT32.search(name):
            yield self._cast(name)
        else:
            yield self._copy(name, name)

    def write_q3k(self, matrix: Matrix, rounded: q3k.Q3KTensor, write: Write) -> None:
        """Takes the place of the step that would round `matrix`."""
        parts = self._parts(matrix)
        for part, blocks in zip(parts, rounded.blocks.chunk(len(parts)), strict=True):
            write(part.name, matrix.place * blocks.nbytes if part.is_stack else 0, blocks)

    @property
    def _scheme(self) -> Scheme:
        assert self._target.scheme
        return self._target.scheme

    def _copy(self, name: str, new_name: str) -> Group:
        header = self._source.headers[name]

        def run(piece: Header, write: Write) -> None:
            write(new_name, piece.start - header.start, self._reader.read(name, piece))

        steps = [Step(partial(run, piece), piece.size) for piece in _pieces(header)]
        return Group({new_name: header}, steps)

    def _cast(self, name: str) -> Group:
        """Float16 or float32 to BF16."""
        header, limit = self._source.headers[name], torch.finfo(torch.bfloat16).max

        def run(write: Write) -> RoundingError:
            written, error, norm = 0, 0.0, 0.0
            for piece in _pieces(header):
                exact = self._reader.read(name, piece).view(DTYPES[header.dtype]).float()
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

    def _relabel(self, weight: Weight, encoding: Encoding) -> Group:
        """Within one format, so that only the scales' name and grid change."""
        assert weight.scale and weight.encoding
        headers, outputs = self._source.headers, self._outputs(weight, encoding)
        blocks = [weight.as_stored(each.block) for each in (weight.encoding, encoding)]

        def run(write: Write) -> None:
            scales = repeat_scales(self._reader.scales(weight), weight.shape, *blocks)
            write(list(outputs)[1], 0, scales)

        steps = [*self._copy(weight.name, weight.name).steps, Step(run, headers[weight.scale].size)]
        input_scale = companion(weight.name, spellings(self._source, self._scheme.dialect)[1])
        kinds = INPUT_SCALES if self._scheme.activations == "static" else ()
        for name in filter(headers.get, (companion(weight.name, kind) for kind in kinds)):
            copy = self._copy(name, input_scale)
            outputs, steps = outputs | copy.outputs, steps + copy.steps
        return Group(outputs, steps)

    def _widen(self, weight: Weight) -> Group:
        """To BF16."""

        def run(matrix: Matrix, write: Write) -> RoundingError:
            stored = self._reader.quantized(matrix)
            if isinstance(stored, FP8Tensor):
                reals = Cpu.dequantize_matrix(stored, torch.bfloat16)
                error = Cpu.rounding_error(reals, stored)
            else:
                exact = stored.dequantize()
                reals, norm = exact.bfloat16(), float(exact.norm())
                error = float(exact.sub_(reals).norm()) / (norm or 1)
            write(weight.name, matrix.place * reals.nbytes, reals)
            return RoundingError(error, weight.name)

        steps = [Step(partial(run, m), m.header.size) for m in matrices_of(weight) if m.header.size]
        return Group({weight.name: _header(torch.bfloat16, weight.shape)}, steps)

    def _quantize(self, weight: Weight) -> Iterator[Group]:
        encoding, pow2 = self._target.encodings[weight.name], self._scheme.pow2

        def run(matrix: Matrix, write: Write) -> RoundingError:
            reals, parts, errors = self._reader.reals(matrix), self._parts(matrix), []
            if weight.is_transposed and not parts[0].is_stack:
                reals = reals.T
            for part, rows in zip(parts, reals.chunk(len(parts)), strict=True):
                rounded, error = round_matrix(weight.name, rows.contiguous(), encoding, pow2)
                names = self._outputs(part, encoding)
                for name, tensor in zip(names, encoding.format.to_stored(rounded), strict=False):
                    assert tensor is not None
                    write(name, matrix.place * tensor.nbytes if part.is_stack else 0, tensor)
                errors.append(RoundingError(error, part.name))
            return max(errors)

        steps = {m: Step(partial(run, m), m.header.size, m) for m in matrices_of(weight)}
        if not self._is_unstacked(weight):
            yield Group(self._outputs(weight, encoding), list(steps.values()))
            return
        for matrix, step in steps.items():
            parts = self._parts(matrix)
            outputs = {n: h for part in parts for n, h in self._outputs(part, encoding).items()}
            yield Group(outputs, [step])

    def _is_unstacked(self, weight: Weight) -> bool:
        return weight.is_stack and _is_better_unstacked(weight, self._scheme, self._source)

    def _parts(self, matrix: Matrix) -> list[Weight]:
        """The weights among which its rows are divided evenly."""
        return _of_one_expert(*matrix) if self._is_unstacked(matrix.weight) else [matrix.weight]

    def _outputs(self, weight: Weight, encoding: Encoding) -> dict[str, Header]:
        """The headers of the weight, and then of its scales if those are a tensor."""
        format, block = encoding
        outputs = {weight.name: _header(format.dtype, format.stored_shape(weight.shape))}
        if not format.has_scale_tensor:
            return outputs
        scale = companion(weight.name, spellings(self._source, self._scheme.dialect)[0])
        grid = grid_shape(weight.shape, weight.as_stored(block))
        if block == TENSOR_BLOCK and not weight.is_stack:
            grid = () if self._scheme.dialect == "fp8" else (1,)
        return outputs | {scale: _header(format.scale_dtype, grid)}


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


def round_matrix(
    name: str, reals: Tensor, encoding: Encoding, pow2: bool
) -> tuple[Quantized, float]:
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


def _header(dtype: torch.dtype, shape: tuple[int, ...]) -> Header:
    [name] = [name for name, each in DTYPES.items() if each == dtype]
    return Header(name, shape, math.prod(shape) * dtype.itemsize)
