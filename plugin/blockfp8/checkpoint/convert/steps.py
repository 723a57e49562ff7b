"""Cuts a conversion into steps that each need one matrix, and may run in any order."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.cpu import Cpu
from blockfp8.checkpoint.convert.target import Target, spellings
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import DTYPES, Folder, Header
from blockfp8.checkpoint.model import Checkpoint, load_scales
from blockfp8.checkpoint.scales import INPUT_SCALES, ZERO_POINTS, companion
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.weights import FP8_NAME, REAL_NAMES, Weight
from blockfp8.formats.fp8 import GROUP, TENSOR_BLOCK, WEIGHT_BLOCK, Block, FP8Tensor, grid_shape
from blockfp8.formats.grid import repeat_scales
from blockfp8.ops.arguments import holds_nan

COPY_BYTES = 16 << 20
_KV_CACHE_SCALE = re.compile(
    r"\.((q|k|v|kv|prob)_scale|([qkv]_proj\.|prob_)output_scale|\w+_fake_quantizer\.qscale_act)$"
)
_MODELOPT_KV_CACHE_SCALE = re.compile(r"\.[kv]_proj(?=\.[kv]_scale$)")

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


def plan_steps(source: Checkpoint, folder: Folder, target: Target) -> tuple[list[Group], list[str]]:
    """The groups, in the order in which the source is stored, and warnings."""
    planner = _Planner(source, folder, target)
    return list(planner.groups()), planner.warnings()


class _Planner:
    def __init__(self, source: Checkpoint, folder: Folder, target: Target) -> None:
        self._source, self._folder, self._target = source, folder, target
        self._off_grid: list[str] = []
        self._stacks: list[str] = []
        self._foreign_experts: list[str] = []

    def groups(self) -> Iterator[Group]:
        headers, weights, scheme = self._source.headers, self._source.weights, self._target.scheme
        fp8 = [weight for weight in weights.values() if weight.scale]
        taken = {weight.scale for weight in fp8}
        taken |= {companion(w.name, kind) for w in fp8 for kind in (*INPUT_SCALES, *ZERO_POINTS)}
        for name in sorted(headers.keys() - taken, key=lambda name: (*headers[name][3:], name)):
            weight = weights.get(name)
            if weight and weight.scale and weight.block:
                scales = weight.scale, weight.block
                yield (
                    self._relabel(weight, *scales, scheme)
                    if scheme
                    else self._widen(weight, *scales)
                )
            elif weight and scheme and name in self._target.to_quantize:
                yield from self._quantize(weight, scheme)
            elif not (fp8 and _KV_CACHE_SCALE.search(name)):
                yield self._copy(name, name)
            elif scheme:
                yield self._copy(name, _MODELOPT_KV_CACHE_SCALE.sub("", name))

    def warnings(self) -> list[str]:
        causes = [
            (
                self._off_grid,
                "are off the 128 grid. blockfp8 serves them; transformers misreads them",
            ),
            (
                self._stacks,
                "are stacks of experts. blockfp8 serves them; transformers, when it dequantizes, "
                "and compressed-tensors misread them",
            ),
            (
                self._foreign_experts,
                "are experts in blocks, which transformers reads only from --format fp8",
            ),
        ]
        return [
            f"{len(names)} weights, such as {names[0]}, {what}" for names, what in causes if names
        ]

    def _copy(self, name: str, new_name: str) -> Group:
        header = self._source.headers[name]

        def run(offset: int, size: int, write: Write) -> None:
            data = self._folder.read(
                Header("U8", (size,), size, header.file, header.start + offset)
            )
            if header.dtype in (FP8_NAME, *REAL_NAMES) and holds_nan(
                data.view(DTYPES[header.dtype])
            ):
                raise CheckpointError(f"{name} holds NaN")
            write(new_name, offset, data)

        sizes = {at: min(COPY_BYTES, header.size - at) for at in range(0, header.size, COPY_BYTES)}
        steps = [Step(partial(run, offset, size), size) for offset, size in sizes.items()]
        return Group({new_name: header}, steps)

    def _relabel(self, weight: Weight, scale: str, block: Block, scheme: Scheme) -> Group:
        """FP8 to FP8."""
        headers, (_, input_kind) = self._source.headers, spellings(self._source, scheme)
        new_scale, outputs = self._fp8_outputs(weight, scheme)

        def run(write: Write) -> None:
            scales = self._stored_scales(weight, scale, block)
            blocks = (weight.as_stored(each) for each in (block, scheme.blocks[0]))
            write(new_scale, 0, repeat_scales(scales, weight.header.shape, *blocks))

        steps = [*self._copy(weight.name, weight.name).steps, Step(run, headers[scale].size)]
        for name in filter(headers.get, (companion(weight.name, kind) for kind in INPUT_SCALES)):
            copy = self._copy(name, companion(weight.name, input_kind))
            outputs, steps = outputs | copy.outputs, steps + copy.steps
        return Group(outputs, steps)

    def _widen(self, weight: Weight, scale: str, block: Block) -> Group:
        """FP8 to BF16."""
        header = weight.header

        def run(index: int, matrix: Header, write: Write) -> RoundingError:
            scales = self._stored_scales(weight, scale, block)[index if weight.is_stack else ...]
            fp8 = FP8Tensor(self._folder.read(matrix), scales, weight.as_stored(block))
            if holds_nan(fp8.values):
                raise CheckpointError(f"{weight.name} holds NaN")
            reals = Cpu.dequantize_matrix(fp8, torch.bfloat16)
            write(weight.name, index * reals.nbytes, reals)
            return RoundingError(Cpu.rounding_error(reals, fp8), weight.name)

        steps = [
            Step(partial(run, i, m), m.size) for i, m in enumerate(_matrices(header)) if m.size
        ]
        return Group({weight.name: _header("BF16", header.shape)}, steps)

    def _quantize(self, weight: Weight, scheme: Scheme) -> Iterator[Group]:
        matrices = _matrices(weight.header)
        if not (weight.is_stack and _is_better_unstacked(weight, scheme, self._source)):
            scale, outputs = self._fp8_outputs(weight, scheme)

            def run(index: int, write: Write) -> RoundingError:
                reals = self._folder.read(matrices[index])
                return _round(reals, weight.name, (weight.name, scale, index), scheme, write)

            yield Group(outputs, [Step(partial(run, i), m.size) for i, m in enumerate(matrices)])
            return
        for expert, matrix in enumerate(matrices):
            yield self._quantize_expert(weight, expert, matrix, scheme)

    def _quantize_expert(self, stack: Weight, expert: int, matrix: Header, scheme: Scheme) -> Group:
        projections = (
            ["gate_proj", "up_proj"] if stack.projection == "gate_up_proj" else ["down_proj"]
        )
        rows, columns = stack.matrix_shape
        if rows % len(projections):
            raise CheckpointError(f"{stack.name} has {rows} rows, which are not a gate's and up's")
        header = _header(matrix.dtype, (rows // len(projections), columns))
        names = []
        outputs: dict[str, Header] = {}
        for projection in projections:
            name = f"{stack.module}.{expert}.{projection}.weight"
            scale, more = self._fp8_outputs(
                Weight(name, header, stack.module, projection, is_expert=True), scheme
            )
            names.append((name, scale, 0))
            outputs |= more

        def run(write: Write) -> RoundingError:
            reals = self._folder.read(matrix)
            parts = (reals.T if stack.is_transposed else reals).chunk(len(names))
            return max(
                _round(part.contiguous(), stack.name, place, scheme, write)
                for part, place in zip(parts, names, strict=True)
            )

        return Group(outputs, [Step(run, matrix.size)])

    def _fp8_outputs(self, weight: Weight, scheme: Scheme) -> tuple[str, dict[str, Header]]:
        """The scale's name, and the headers of both."""
        shape, block = weight.header.shape, scheme.blocks[0]
        grid = grid_shape(shape, weight.as_stored(block))
        if block == TENSOR_BLOCK and not weight.is_stack:
            grid = () if scheme.dialect == "fp8" else (1,)
        if block == WEIGHT_BLOCK and any(size > GROUP and size % GROUP for size in shape[-2:]):
            self._off_grid.append(weight.name)
        if weight.is_stack:
            self._stacks.append(weight.name)
        elif weight.is_expert and scheme.dialect == "compressed-tensors" and block[1] == GROUP:
            self._foreign_experts.append(weight.name)
        scale = companion(weight.name, spellings(self._source, scheme)[0])
        return scale, {weight.name: _header(FP8_NAME, shape), scale: _header("F32", grid)}

    def _stored_scales(self, weight: Weight, scale: str, block: Block) -> Tensor:
        scales = load_scales(self._folder, scale, self._source.headers)
        grid = grid_shape(weight.header.shape, weight.as_stored(block))
        return scales.expand(grid) if weight.shares_scale else scales.view(grid)


def _is_better_unstacked(stack: Weight, scheme: Scheme, source: Checkpoint) -> bool:
    """Published FP8 checkpoints have a tensor for each expert, where transformers can read that."""
    hidden_last = stack.projection == "gate_up_proj"
    width = stack.matrix_shape[0] // 2 if hidden_last else stack.matrix_shape[1]
    splits_a_block = scheme.blocks[0] == WEIGHT_BLOCK and width % GROUP > 0
    is_usual = ".mlp.experts." in stack.name and not stack.is_transposed
    is_usual |= source.config.model_type == "granitemoehybrid"  # vLLM takes no block stacks there
    return is_usual or splits_a_block or scheme.dialect == "compressed-tensors"


def _round(
    reals: Tensor, source: str, place: tuple[str, str, int], scheme: Scheme, write: Write
) -> RoundingError:
    """`place` has the names of the weight and its scale, and which matrix of them this is."""
    name, scale, index = place
    values, scales = Cpu.quantize_matrix(reals, scheme.blocks[0], scheme.pow2)
    if not scales.isfinite().all():
        raise CheckpointError(f"{source} holds NaN or infinity")
    error = Cpu.rounding_error(reals, FP8Tensor(values, scales, scheme.blocks[0]))
    write(name, index * values.nbytes, values)
    write(scale, index * scales.nbytes, scales)
    return RoundingError(error, name)


def _matrices(header: Header) -> list[Header]:
    count, shape = math.prod(header.shape[:-2]), header.shape[-2:]
    size = header.size // max(count, 1)
    return [
        Header(header.dtype, shape, size, header.file, header.start + i * size)
        for i in range(count)
    ]


def _header(dtype: str, shape: tuple[int, ...]) -> Header:
    return Header(dtype, shape, math.prod(shape) * DTYPES[dtype].itemsize)
