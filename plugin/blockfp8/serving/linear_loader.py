"""Collects a linear layer's tensors from a checkpoint, whichever way vLLM fuses and shards them.

vLLM's own loader slices the weight. It cannot slice a grid of scales inside a block, so each grid
is kept whole, and a probe of row numbers shows which part of the weight the loader took.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakMethod

import torch
from torch import Tensor, nn

from blockfp8.checkpoint.scales import read_scales
from blockfp8.checkpoint.weights import unquantized_with_scale
from blockfp8.formats import Quantized
from blockfp8.formats.fp8 import FP8, REAL_DTYPES, grid_shape
from blockfp8.ops.packing import Placement, Shard, join_shards
from blockfp8.serving import tensors
from blockfp8.serving.source import Source

# Which parts of a fused layer a tensor is: "q", 0, (0, 1), or None for all of them.
ShardId = str | int | tuple[int, ...] | None
# If some parts are unquantized: whether each run of outputs is, and its size.
MixedRuns = tuple[tuple[bool, int], ...]


class Loaded(NamedTuple):
    weight: Quantized  # padded to the checkpoint's blocks
    placement: Placement
    unquantized: Sequence[Tensor] = ()  # runs of rows
    mixed_runs: MixedRuns = ()


class _Run(NamedTuple):
    """Neighbouring rows of the layer that are neighbours in one checkpoint tensor too."""

    start: int
    size: int
    first_row: int  # in that tensor
    first_column: int
    tensor_shape: tuple[int, ...]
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
        self._source, self._dtype, self.stored_shape = source, layer.params_dtype, shape
        self._name, self._parts = name, parts
        # vLLM keeps our loaders for as long as the layer lives, so they must not hold it.
        self._vllm_loader = WeakMethod(vllm_loader)
        self._whole_columns: int = layer.input_size
        self._shard_ids: tuple[str | int, ...] = getattr(layer, "shard_ids", ())
        self.part_count = len(self._shard_ids) or 1
        self._full_sizes: list[int] = getattr(layer, "output_sizes", [layer.output_size])
        self._kv_replicas: int = getattr(layer, "num_kv_head_replicas", 1)
        self._padding_rows: int = getattr(layer, "padding_size", 0)
        # What vLLM's loader must find on a parameter to slice it.
        self.sliceable = {"output_dim": 0, "input_dim": 1}
        self._runs: dict[int, _Run] = {}
        self._grids: dict[ShardId, Tensor] = {}
        self._unquantized: nn.Parameter | None = None  # for the rows that arrive so

    # vLLM's reloading needs each loader's first argument to be named `param`. It rehearses on one
    # that is on the meta device, only to count what is copied.

    def load_as_stored(self, param: nn.Parameter, weight: Tensor, shard_id: ShardId = None) -> None:
        if weight.dtype not in REAL_DTYPES:
            tensors.require_stored(self._module(shard_id), weight, self._source.format)
        elif param.dtype == FP8:  # it is not, in a layer that vLLM dequantizes by itself
            param = param if param.is_meta else self._unquantized_rows(param)
        self._place(param, weight, shard_id)

    def load_scales(self, param: nn.Parameter, scales: Tensor, shard_id: ShardId = None) -> None:
        scales = read_scales(f"{self._module(shard_id)}.{self._source.scale_name}", scales)
        if param.is_meta:  # it must find one element copied for each part
            named = shard_id if isinstance(shard_id, tuple) else [shard_id]
            count = self.part_count if shard_id is None else len(named)
            param.new_empty(count).copy_(param.new_empty(count))
        else:
            self._grids[shard_id] = scales.clone()

    def load_and_quantize(
        self, param: nn.Parameter, weight: Tensor, shard_id: ShardId = None
    ) -> None:
        if self._module(shard_id) in self._source.unquantized_parts:
            self.load_as_stored(param, weight, shard_id)
            return
        if self._source.unquantized_parts and self._module(shard_id) == self._name:
            raise ValueError(f"{self._name} loads as one tensor, so `ignore` must name all of it")
        quantized = tensors.quantize_whole(self._module(shard_id), weight, param.device)
        if not param.is_meta:
            self._grids[shard_id] = quantized.scales
        self._place(param, quantized.values, shard_id)

    def load_dummy(self, param: nn.Parameter) -> None:
        """Places dummy weights as the checkpoint's will be, so that an update can bring those."""
        for shard_id, rows in self._stored_rows().items():
            shape = (rows, self._whole_columns)
            if self._module(shard_id) in self._source.unquantized_parts:
                self._unquantized_rows(param).data.zero_()
                self._locate(shape, self._dtype, shard_id)
            else:
                grid = grid_shape(shape, self._source.stored_blocks[0])
                self._grids[shard_id] = torch.full(grid, tensors.DUMMY_SCALE, dtype=torch.float32)
                self._locate(shape, FP8, shard_id)

    def missing(self) -> str | None:
        """The name of a tensor that has not arrived."""
        runs = self._runs.values()
        if sum(run.size for run in runs) != self.stored_shape[0] - self._padding_rows:
            arrived = {run.shard_id for run in runs}
            absent = next((part for part in self._shard_ids if part not in arrived), None)
            return f"{self._module(absent)}.weight"
        for run in runs:
            if run.tensor_dtype == FP8 and run.shard_id not in self._grids:
                return f"{self._module(run.shard_id)}.{self._source.scale_name}"
        return None

    def start_over(self) -> None:
        self._runs, self._grids, self._unquantized = {}, {}, None

    def take(self, values: Tensor) -> Loaded:
        """Once nothing is missing. The loader is then ready for an update."""
        runs, grids = [run for _, run in sorted(self._runs.items())], self._grids
        unquantized_rows, source = self._unquantized, self._source
        self.start_over()

        shards, unquantized = [], []
        for run in runs:
            module, rows = self._module(run.shard_id), slice(run.start, run.start + run.size)
            if run.tensor_dtype == FP8:
                source.format.check(f"{module}.weight", values[rows])
                grid = source.scale_grid(module, grids[run.shard_id], run.tensor_shape)
                shards.append(Shard(values[rows], grid.to(values.device), run.first_row))
            elif run.shard_id in grids:
                scale_name = f"{module}.{source.scale_name}"
                raise unquantized_with_scale(f"{module}.weight", run.tensor_dtype, scale_name)
            else:
                assert unquantized_rows is not None
                unquantized.append(unquantized_rows.data[rows])
        sizes = [(run.tensor_dtype != FP8, run.size) for run in runs]
        if self._padding_rows or not shards:
            grid_size = grid_shape((self._padding_rows, self._whole_columns), source.block)
            zeros = values.new_zeros(grid_size, dtype=torch.float32)
            shards.append(Shard(values[len(values) - self._padding_rows :], zeros, 0))
            sizes.append((False, self._padding_rows))
        weight, placement = join_shards(shards, runs[0].first_column, source.block)
        mixed_runs = tuple(run for run in sizes if unquantized and run[1])
        return Loaded(weight, placement, unquantized, mixed_runs)

    def _unquantized_rows(self, param: nn.Parameter) -> nn.Parameter:
        if self._unquantized is None:
            rows = torch.empty_like(param, dtype=self._dtype)
            self._unquantized = tensors.parameter(rows, **self.sliceable)
        return self._unquantized

    def _place(self, param: nn.Parameter, values: Tensor, shard_id: ShardId) -> None:
        self._slice_into(param, values, shard_id)
        if not param.is_meta:
            self._locate(values.shape, values.dtype, shard_id)

    def _locate(self, shape: tuple[int, ...], dtype: torch.dtype, shard_id: ShardId) -> None:
        # Each element of the probe numbers a row, and one rank's share of that row's columns.
        (own_rows, own_columns), rows = self.stored_shape, shape[0]
        shares = shape[1] // own_columns
        probe = tensors.parameter(torch.full((own_rows, 1), -1, device="cpu"), **self.sliceable)
        self._slice_into(probe, torch.arange(rows * shares, device="cpu").view(rows, -1), shard_id)
        taken = probe.data[:, 0]
        places = (taken >= 0).nonzero()[:, 0]
        # Within a run, the distance between a row's two places stays the same.
        _, sizes = (taken[places] // shares - places).unique_consecutive(return_counts=True)
        for run in places.split(sizes.tolist()):
            start = int(run[0])
            first_row, share = divmod(int(taken[start]), shares)
            self._runs[start] = _Run(
                start, len(run), first_row, share * own_columns, shape, dtype, shard_id
            )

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
