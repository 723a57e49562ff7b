"""Collects a linear layer's tensors from a checkpoint, whichever way vLLM fuses and shards them.

vLLM's own loader cannot cut scales, or a format's bytes, inside a block. So it is first given a
probe, a tensor of row or column numbers, to learn which part this rank takes. It then copies this
rank's rows of the whole blocks of columns around that part, and each grid of scales is cut here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakMethod

import torch
from torch import Tensor, nn

from blockfp8.checkpoint.weights import unquantized_with_scale
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import REAL_DTYPES
from blockfp8.formats.grid import cover
from blockfp8.ops.packing import Placement, Shard, join_shards
from blockfp8.serving.source import Source, parameter

# Which parts of a fused layer a tensor is: "q", 0, (0, 1), or None for all of them.
ShardId = str | int | tuple[int, ...] | None
# If some parts are unquantized: whether each run of outputs is, and its size.
MixedRuns = tuple[tuple[bool, int], ...]


class Loaded(NamedTuple):
    weight: Quantized  # padded to the checkpoint's blocks
    placement: Placement
    unquantized: Sequence[Tensor]  # runs of rows
    mixed_runs: MixedRuns


class _Run(NamedTuple):
    """Consecutive rows of the layer that come from consecutive rows of one checkpoint tensor."""

    start: int
    size: int
    first_row: int  # in that tensor
    tensor_rows: int
    tensor_dtype: torch.dtype
    shard_id: ShardId


class LinearLoader:
    def __init__(
        self,
        layer: Any,
        source: Source,
        name: str,
        parts: Sequence[str],
        vllm_loader: Callable[..., None],
        shape: tuple[int, int],
    ) -> None:
        """`shape` is that of this rank's share."""
        self._source, self._format, self._dtype = source, source.encoding.format, layer.params_dtype
        self._name, self._parts = name, parts
        # vLLM keeps our loaders for as long as the layer lives, so they must not hold it.
        self._vllm_loader: Callable[[], Callable[..., None] | None] = WeakMethod(vllm_loader)
        self._whole_columns: int = layer.input_size
        self._shard_ids: tuple[str | int, ...] = getattr(layer, "shard_ids", ())
        self.part_count = len(self._shard_ids) or 1
        self._full_sizes: list[int] = getattr(layer, "output_sizes", [layer.output_size])
        self._kv_replicas: int = getattr(layer, "num_kv_head_replicas", 1)
        self._padding_rows: int = getattr(layer, "padding_size", 0)
        if hasattr(layer, "org_vocab_size"):  # an output head, whose `padding_size` is an alignment
            self._full_sizes = [layer.org_vocab_size]
            self._padding_rows = shape[0] - layer.num_org_embeddings_per_partition
        self.start_over()

        # A block that two ranks share goes to both, and each multiplies the other's part by zeros.
        (self._rows, self._columns), size = shape, self._format.stored_bytes
        self._blocks, self._lead = cover(self._first_column(), shape[1], self._format.columns)
        self._bytes = slice(self._blocks.start * size, self._blocks.stop * size)
        end = min(self._blocks.stop * self._format.columns, self._whole_columns)
        self.padded_shape = self._rows, end - self._blocks.start * self._format.columns

    # vLLM's reloading needs each loader's first argument to be named `param`. It first calls the
    # loader with one on the meta device, only to count what is copied.

    def load_weight(self, param: nn.Parameter, weight: Tensor, shard_id: ShardId = None) -> None:
        source, module, scales = self._source, self._module(shard_id), None
        if not source.scheme and source.unquantized_parts and module == self._name:
            raise ValueError(f"{self._name} loads as one tensor, so `ignore` must name all of it")
        # A part of a fused layer may be unquantized, if its rows are as long as the others.
        may_stay = module in source.unquantized_parts or source.scheme
        if not (may_stay and self._format.has_scale_tensor and weight.dtype in REAL_DTYPES):
            shape = len(weight), self._whole_columns
            weight, scales = source.read(module, weight, shape, param.device)
        self._place(param, weight, scales, shard_id)

    def load_scales(self, param: nn.Parameter, scales: Tensor, shard_id: ShardId = None) -> None:
        scales = self._source.read_scales(self._module(shard_id), scales)
        if param.is_meta:  # vLLM must count one element for each part
            named = shard_id if isinstance(shard_id, tuple) else [shard_id]
            count = self.part_count if shard_id is None else len(named)
            param.new_empty(count).copy_(param.new_empty(count))
        else:
            self._grids[shard_id] = scales.clone()

    def load_dummy(self, layer: Any) -> None:
        """Places dummy weights as the checkpoint's will be, so that an update can bring those."""
        param = layer.weight
        for shard_id, rows in self._stored_rows().items():
            shape = (rows, self._whole_columns)
            if self._module(shard_id) in self._source.unquantized_parts:
                self._place(param, param.new_zeros(shape, dtype=self._dtype), None, shard_id)
            else:
                self._place(param, *self._source.dummy(shape, param.device), shard_id)

    def slice_with(self, vllm_loader: Callable[..., None]) -> None:
        """In place of the layer's own loader. This one must not hold the layer."""
        self._vllm_loader = lambda: vllm_loader

    def missing(self) -> str | None:
        """The name of a tensor that has not arrived."""
        runs = self._runs.values()
        if sum(run.size for run in runs) != self._rows - self._padding_rows:
            arrived = {run.shard_id for run in runs}
            absent = next((part for part in self._shard_ids if part not in arrived), None)
            return f"{self._module(absent)}.weight"
        for run in runs:
            if run.tensor_dtype not in REAL_DTYPES and run.shard_id not in self._grids:
                return f"{self._module(run.shard_id)}.{self._source.scale_name}"
        return None

    def start_over(self) -> None:
        self._runs: dict[int, _Run] = {}
        self._grids: dict[ShardId, Tensor] = {}
        self._unquantized: nn.Parameter | None = None  # for the rows that arrive unquantized

    def take(self, values: Tensor) -> Loaded:
        """Once nothing is missing. The loader is then ready for an update."""
        runs, grids = [run for _, run in sorted(self._runs.items())], self._grids
        unquantized_rows, source = self._unquantized, self._source
        self.start_over()

        shards, unquantized = [], []
        for run in runs:
            module, rows = self._module(run.shard_id), slice(run.start, run.start + run.size)
            if run.tensor_dtype not in REAL_DTYPES:
                self._format.check(f"{module}.weight", values[rows])
                shape = run.tensor_rows, self._whole_columns
                grid = source.scale_grid(module, grids[run.shard_id], shape)
                shards.append(Shard(values[rows], self._own_columns(grid), run.first_row))
            elif run.shard_id in grids:
                scale_name = f"{module}.{source.scale_name}"
                raise unquantized_with_scale(f"{module}.weight", run.tensor_dtype, scale_name)
            else:
                assert unquantized_rows is not None
                unquantized.append(unquantized_rows.data[rows].narrow(1, self._lead, self._columns))
        sizes = [(run.tensor_dtype in REAL_DTYPES, run.size) for run in runs]
        if self._padding_rows or not shards:
            zeros = values.new_zeros((self._padding_rows, values.shape[1]), dtype=torch.uint8)
            scale_shape = source.scale_shape((len(zeros), self._whole_columns))
            grid = torch.zeros(scale_shape, dtype=self._format.scale_dtype)
            shards.append(Shard(zeros, self._own_columns(grid), 0))
            sizes.append((False, self._padding_rows))
        weight, placement = join_shards(shards, self._lead, source.encoding)
        mixed_runs = tuple(run for run in sizes if unquantized and run[1])
        return Loaded(weight, placement, unquantized, mixed_runs)

    def _own_columns(self, grid: Tensor) -> Tensor:
        width = self._source.encoding.block[1]
        if width == -1:
            return grid
        per_block = self._format.columns // width
        return grid[:, self._blocks.start * per_block : self._blocks.stop * per_block]

    def _place(
        self, param: nn.Parameter, weight: Tensor, scales: Tensor | None, shard_id: ShardId
    ) -> None:
        # Where vLLM runs a layer in BF16, it has given the parameter that dtype by itself.
        if weight.dtype in REAL_DTYPES and param.dtype not in REAL_DTYPES and not param.is_meta:
            if self._unquantized is None:
                rows = torch.empty_like(param, dtype=self._dtype)
                self._unquantized = parameter(rows, output_dim=0)
            param = self._unquantized
        self._slice_into(param, weight[:, self._bytes], shard_id)
        if param.is_meta:
            return
        if scales is not None:
            self._grids[shard_id] = scales
        # Rows are numbered from 1, since the output head's loader pads with zeros.
        probe = parameter(torch.zeros(self._rows, 1, dtype=torch.long, device="cpu"), output_dim=0)
        self._slice_into(probe, torch.arange(1, len(weight) + 1, device="cpu")[:, None], shard_id)
        taken = probe.data[:, 0]
        places = taken.nonzero()[:, 0]
        # Within a run, a row's number and its place in the layer differ by a constant.
        _, sizes = (taken[places] - places).unique_consecutive(return_counts=True)
        for run in places.split(sizes.tolist()):
            start = int(run[0])
            first_row = int(taken[start]) - 1
            self._runs[start] = _Run(
                start, len(run), first_row, len(weight), weight.dtype, shard_id
            )

    def _first_column(self) -> int:
        if self._columns == self._whole_columns:
            return 0
        probe = parameter(torch.zeros(self._rows, 1, dtype=torch.long, device="cpu"), input_dim=1)
        starts = torch.arange(0, self._whole_columns, self._columns, device="cpu")
        self._slice_into(probe, starts.expand(self._rows, -1), None)
        return int(probe[0])

    def _slice_into(self, param: nn.Parameter, tensor: Tensor, shard_id: ShardId) -> None:
        load = self._vllm_loader()
        assert load
        if shard_id is None:
            load(param, tensor)
        elif isinstance(shard_id, tuple):
            # Given a tuple, vLLM fills the layer's first parts, whichever the tuple names.
            pieces = tensor.split([self._full_sizes[part] for part in shard_id])
            for part, piece in zip(shard_id, pieces, strict=True):
                load(param, piece, part)
        else:
            load(param, tensor, shard_id)

    def _stored_rows(self) -> dict[ShardId, int]:
        """Of each tensor in a checkpoint, where keys and values are not repeated for each rank."""
        parts: dict[ShardId, int] = {
            shard_id: size // (self._kv_replicas if shard_id in ("k", "v") else 1)
            for shard_id, size in zip(self._shard_ids, self._full_sizes, strict=False)
        }
        if parts and len(self._parts) > 1:
            return parts
        return {None: sum(parts.values() or self._full_sizes)}

    def _module(self, shard_id: ShardId) -> str:
        """The checkpoint's name for a part of this layer."""
        if shard_id in self._shard_ids and len(self._shard_ids) == len(self._parts):
            return self._parts[self._shard_ids.index(shard_id)]
        return self._name
