"""Collects a linear layer's tensors from a checkpoint, whichever way vLLM fuses and shards them.

vLLM's own loader slices the weight. It cannot slice a grid of scales inside a block, so each grid
is kept whole, and a probe of row numbers shows which part of the weight the loader took.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ReplicatedLinear

from blockfp8.checkpoint.scales import read_scales
from blockfp8.checkpoint.weights import unquantized_with_scale
from blockfp8.formats.fp8 import FP8, REAL_DTYPES, grid_shape
from blockfp8.ops.arguments import check_values
from blockfp8.ops.packing import Shard
from blockfp8.serving import tensors
from blockfp8.serving.source import Source

# Which parts of a fused layer a tensor is: "q", 0, (0, 1), or None for all of them.
ShardId = str | int | tuple[int, ...] | None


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
    ) -> None:
        self._source, self._dtype = source, layer.params_dtype
        self._is_replicated = isinstance(layer, ReplicatedLinear)
        self._whole_shape = (layer.output_size, layer.input_size)
        self._name, self._parts, self._vllm_loader = name, parts, vllm_loader
        self._shard_ids: tuple[str | int, ...] = getattr(layer, "shard_ids", ())
        self._full_sizes: list[int] = getattr(layer, "output_sizes", [])
        self._padding_rows: int = getattr(layer, "padding_size", 0)
        # What vLLM's loader must find on a parameter to slice it.
        self.sliceable = {"output_dim": 0, "input_dim": 1}
        self._runs: dict[int, _Run] = {}
        self._grids: dict[ShardId, Tensor] = {}
        self._unquantized: nn.Parameter | None = None  # for the rows that arrive so

    # vLLM's reloading needs each loader's first argument to be named `param`.

    def load_as_stored(self, param: nn.Parameter, weight: Tensor, shard_id: ShardId = None) -> None:
        if weight.dtype not in REAL_DTYPES:
            tensors.require_stored(self._module(shard_id), weight, self._source.format)
        elif param.dtype == FP8:  # it is not, in a layer that vLLM dequantizes by itself
            if self._unquantized is None or self._unquantized.device != param.device:
                rows = torch.empty_like(param, dtype=self._dtype)
                self._unquantized = tensors.parameter(rows, **self.sliceable)
            param = self._unquantized
        self._place(param, weight, shard_id)

    def load_scales(self, param: nn.Parameter, scales: Tensor, shard_id: ShardId = None) -> None:
        module, source = self._module(shard_id), self._source
        scales = read_scales(f"{module}.{source.scale_name}", scales)
        self._grids[shard_id] = scales.clone()
        if self._is_replicated:  # for model code that reads it raw
            param.data.copy_(source.scale_grid(module, scales, self._whole_shape))

    def load_and_quantize(
        self, param: nn.Parameter, weight: Tensor, shard_id: ShardId = None
    ) -> None:
        if self._module(shard_id) in self._source.unquantized_parts:
            self.load_as_stored(param, weight, shard_id)
            return
        if self._source.unquantized_parts and self._module(shard_id) == self._name:
            raise ValueError(f"{self._name} loads as one tensor, so `ignore` must name all of it")
        quantized = tensors.quantize_whole(self._module(shard_id), weight, param.device)
        self._grids[shard_id] = quantized.scales
        self._place(param, quantized.values, shard_id)

    def take_runs(self, values: Tensor) -> tuple[list[Shard | Tensor], int]:
        """The layer's rows, FP8 or unquantized, and the column where they start."""
        runs, grids = [run for _, run in sorted(self._runs.items())], self._grids
        unquantized, source = self._unquantized, self._source
        self._runs, self._grids, self._unquantized = {}, {}, None
        self._check_complete(runs, len(values) - self._padding_rows)

        taken: list[Shard | Tensor] = []
        for run in runs:
            module, rows = self._module(run.shard_id), slice(run.start, run.start + run.size)
            scale_name, scales = f"{module}.{source.scale_name}", grids.get(run.shard_id)
            if unquantized is not None and run.tensor_dtype != FP8:
                if scales is not None:
                    raise unquantized_with_scale(f"{module}.weight", run.tensor_dtype, scale_name)
                taken.append(unquantized.data[rows])
                continue
            check_values(f"{module}.weight", values[rows])
            if scales is None:
                raise tensors.never_arrived(scale_name)
            grid = source.scale_grid(module, scales, run.tensor_shape).to(values.device)
            taken.append(Shard(values[rows], grid, run.first_row))
        if self._padding_rows:
            shape = grid_shape((self._padding_rows, runs[0].tensor_shape[1]), source.block)
            zeros = values.new_zeros(shape, dtype=torch.float32)
            taken.append(Shard(values[-self._padding_rows :], zeros, 0))
        return taken, runs[0].first_column

    def _place(self, param: nn.Parameter, values: Tensor, shard_id: ShardId) -> None:
        self._slice_into(param, values, shard_id)
        if param.is_meta:  # a reload's rehearsal, in which vLLM only counts what is copied
            return

        # Each element of the probe numbers a row, and one rank's share of that row's columns.
        rows, shares = len(values), values.shape[1] // param.shape[1]
        probe = tensors.parameter(torch.full((len(param), 1), -1, device="cpu"), **self.sliceable)
        self._slice_into(probe, torch.arange(rows * shares, device="cpu").view(rows, -1), shard_id)
        taken = probe.data[:, 0]
        places = (taken >= 0).nonzero()[:, 0]
        # Within a run, the distance between a row's two places stays the same.
        _, sizes = (taken[places] // shares - places).unique_consecutive(return_counts=True)
        for run in places.split(sizes.tolist()):
            start = int(run[0])
            first_row, share = divmod(int(taken[start]), shares)
            self._runs[start] = _Run(
                start,
                len(run),
                first_row,
                share * param.shape[1],
                values.shape,
                values.dtype,
                shard_id,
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
