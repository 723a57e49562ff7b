"""Collects a linear layer's tensors from a checkpoint, whichever way vLLM fuses and shards them.

vLLM's own loader slices the weight. It cannot slice a grid of scales inside a block, so each grid
is kept whole, and a probe of row numbers shows which part of the weight the loader took.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blockfp8.formats.fp8 import FP8, WEIGHT_BLOCK, grid_shape
from blockfp8.ops.arguments import check_values
from blockfp8.ops.packing import Shard
from blockfp8.serving import tensors

# What vLLM's loader must find on a parameter to slice it.
SLICEABLE = {"output_dim": 0, "input_dim": 1}

# Which parts of a fused layer a tensor is: "q", 0, (0, 1), or None for all of them.
ShardId = str | int | tuple[int, ...] | None


class _Run(NamedTuple):
    """Neighbouring rows of the layer that are neighbours in one checkpoint tensor too."""

    start: int
    size: int
    first_row: int  # in that tensor
    first_column: int
    tensor_shape: tuple[int, ...]
    shard_id: ShardId


class LinearLoader:
    def __init__(
        self, layer: nn.Module, name: str, parts: Sequence[str], vllm_loader: Callable[..., None]
    ) -> None:
        self._name, self._parts, self._vllm_loader = name, parts, vllm_loader
        self._shard_ids: tuple[str | int, ...] = getattr(layer, "shard_ids", ())
        self._full_sizes: list[int] = getattr(layer, "output_sizes", [])
        self._padding_rows: int = getattr(layer, "padding_size", 0)
        self._runs: dict[int, _Run] = {}
        self._grids: dict[ShardId, Tensor] = {}

    # vLLM's reloading needs each loader's first argument to be named `param`.

    def load_fp8(self, param: nn.Parameter, weight: Tensor, shard_id: ShardId = None) -> None:
        if param.dtype == FP8:  # a layer that vLLM dequantizes takes unquantized weights too
            tensors.require_fp8(self._module(shard_id), weight)
        self._place(param, weight, shard_id)

    def load_scales(self, param: nn.Parameter, scales: Tensor, shard_id: ShardId = None) -> None:
        self._grids[shard_id] = grid = tensors.read_scales(self._module(shard_id), scales).clone()
        if shard_id is None and grid.shape == param.shape:  # for model code that reads it raw
            param.data.copy_(grid)

    def load_and_quantize(
        self, param: nn.Parameter, weight: Tensor, shard_id: ShardId = None
    ) -> None:
        quantized = tensors.quantize_whole(self._module(shard_id), weight, param.device)
        self._grids[shard_id] = quantized.scales
        self._place(param, quantized.values, shard_id)

    def take_shards(self, values: Tensor) -> tuple[list[Shard], int]:
        """The rows of the loaded `values` with their scales, and the column where they start."""
        runs, grids = [run for _, run in sorted(self._runs.items())], self._grids
        self._runs, self._grids = {}, {}
        self._check_complete(runs, len(values) - self._padding_rows)

        shards = []
        for run in runs:
            module, rows = self._module(run.shard_id), values[run.start : run.start + run.size]
            check_values(f"{module}.weight", rows)
            if (scales := grids.get(run.shard_id)) is None:
                raise tensors.never_arrived(f"{module}.{tensors.SCALE_NAME}")
            tensors.require_grid(module, scales, run.tensor_shape)
            shards.append(Shard(rows, scales, run.first_row))
        if self._padding_rows:
            grid = grid_shape((self._padding_rows, runs[0].tensor_shape[1]), WEIGHT_BLOCK)
            shards.append(Shard(values[-self._padding_rows :], shards[0].scales.new_zeros(grid), 0))
        return shards, runs[0].first_column

    def _place(self, param: nn.Parameter, values: Tensor, shard_id: ShardId) -> None:
        self._slice_into(param, values, shard_id)
        if param.is_meta:  # a reload's rehearsal, in which vLLM only counts what is copied
            return

        # Each element of the probe numbers a row, and one rank's share of that row's columns.
        rows, shares = len(values), values.shape[1] // param.shape[1]
        probe = tensors.parameter(torch.full((len(param), 1), -1, device="cpu"), **SLICEABLE)
        self._slice_into(probe, torch.arange(rows * shares, device="cpu").view(rows, -1), shard_id)
        taken = probe.data[:, 0]
        places = (taken >= 0).nonzero()[:, 0]
        # Within a run, the distance between a row's two places stays the same.
        _, sizes = (taken[places] // shares - places).unique_consecutive(return_counts=True)
        for run in places.split(sizes.tolist()):
            start = int(run[0])
            first_row, share = divmod(int(taken[start]), shares)
            self._runs[start] = _Run(
                start, len(run), first_row, share * param.shape[1], values.shape, shard_id
            )

    def _slice_into(self, param: nn.Parameter, tensor: Tensor, shard_id: ShardId) -> None:
        if shard_id is None:
            self._vllm_loader(param, tensor)
        elif isinstance(shard_id, tuple):
            # Given a tuple, vLLM fills the layer's first parts, whichever the tuple names.
            pieces = tensor.split([self._full_sizes[part] for part in shard_id])
            for part, piece in zip(shard_id, pieces, strict=True):
                self._vllm_loader(param, piece, part)
        else:
            self._vllm_loader(param, tensor, shard_id)

    def _check_complete(self, runs: list[_Run], rows: int) -> None:
        if sum(run.size for run in runs) != rows:
            arrived = {run.shard_id for run in runs}
            absent = next((part for part in self._shard_ids if part not in arrived), None)
            raise tensors.never_arrived(f"{self._module(absent)}.weight")

    def _module(self, shard_id: ShardId) -> str:
        """The checkpoint's name for a part of this layer."""
        if shard_id in self._shard_ids and len(self._shard_ids) == len(self._parts):
            return self._parts[self._shard_ids.index(shard_id)]
        return self._name
