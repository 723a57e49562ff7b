"""vLLM's linear layers on our kernels. Each layer has a method object of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, linear_batch_invariant
from vllm.platforms import current_platform

from blockfp8.backends.triton.warmup import LinearWarmup, shapes_of
from blockfp8.formats import Quantized, q3k
from blockfp8.formats.fp8 import FP8Tensor, block_extent, grid_shape
from blockfp8.ops.packing import Placement, Shard, join_shards
from blockfp8.serving import summary, tensors
from blockfp8.serving.backend import choose_backend
from blockfp8.serving.linear_loader import LinearLoader
from blockfp8.serving.q3k_loader import Q3KLinearLoader
from blockfp8.serving.source import Source
from blockfp8.serving.warmup import register_warmup


class BlockFp8LinearMethod(LinearMethodBase):
    def __init__(self, source: Source, name: str, parts: Sequence[str]) -> None:
        self.source, self.name, self.parts = source, name, parts
        self.pow2, self.scale_name = source.pow2, source.scale_name
        self.placement = Placement(lead=0, outputs=())  # until the weights are packed
        # If some parts are unquantized: whether each run of outputs is, and its size.
        self.mixed_runs: tuple[tuple[bool, int], ...] = ()
        self._unquantized_linear = torch.nn.functional.linear
        if envs.VLLM_BATCH_INVARIANT and current_platform.is_cuda_alike():
            self._unquantized_linear = linear_batch_invariant

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **extra_weight_attrs: Any,
    ) -> None:
        source = self.source
        self.choice = choose_backend(params_dtype, source)
        self.backend = self.choice.backend
        self.part_sizes = output_partition_sizes
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"

        self.shape = shape = (sum(output_partition_sizes), input_size_per_partition)
        stored, grid = shape, grid_shape(shape, source.block)
        arguments = layer, source, self.name, self.parts, weight_loader
        if source.format is q3k.FORMAT:
            self.loader: LinearLoader = Q3KLinearLoader(*arguments, columns=shape[1])
            # Its scales come inside the weight.
            stored, grid = (shape[0], self.loader.row_bytes), (0,)
        else:
            self.loader = LinearLoader(*arguments)
        loader = self.loader
        layer.weight = tensors.parameter(
            torch.empty(stored, dtype=source.format.dtype),
            weight_loader=loader.load_as_stored if source.scheme else loader.load_and_quantize,
            **loader.sliceable | extra_weight_attrs,
        )
        if source.scheme:
            scales = tensors.scale_parameter(grid, loader.load_scales)
            layer.register_parameter(self.scale_name, scales)
        # DeepSeek-V3.2's indexer replaces this method with one of vLLM's, which reads these.
        layer.weight_block_size = block_extent(shape, source.block)
        layer.quantizes_on_load = not source.scheme
        summary.expect(layer, self)

    def process_weights_after_loading(self, layer: Any) -> None:
        if tensors.is_packed(layer.weight):
            return
        stored, unquantized_rows = layer.weight.data, 0
        weight: Quantized
        if isinstance(self.loader, Q3KLinearLoader):
            weight, placement = self.loader.take_weight(stored, self.is_dummy)
            self._settle(placement, ())
        else:
            weight, unquantized = self._take_fp8(stored)
            if unquantized:
                layer.unquantized_weight = tensors.packed_parameter(torch.cat(unquantized))
                unquantized_rows = len(layer.unquantized_weight)

        packed = self.backend.pack(weight)
        for name, data in zip(("weight", self.scale_name), packed, strict=True):
            setattr(layer, name, tensors.packed_parameter(data))
        rows, columns = self.shape[0] - unquantized_rows, self.shape[1]
        summary.record(layer, "linear", self.choice, [(packed, rows * columns)])
        if rows:
            sizes = shapes_of(packed), columns, self.placement.lead
            job = LinearWarmup(stored.device, layer.params_dtype, self.pow2, *sizes)
            register_warmup(self.backend, job)

    def _take_fp8(self, values: Tensor) -> tuple[FP8Tensor, list[Tensor]]:
        """The FP8 rows, padded to the checkpoint's blocks, and any runs of unquantized ones."""
        runs, first_column = (
            (self._dummy_shards(values), 0) if self.is_dummy else self.loader.take_runs(values)
        )
        shards = [run for run in runs if isinstance(run, Shard)]
        unquantized = [run for run in runs if isinstance(run, Tensor)]
        mixed_runs = tuple(
            (True, len(run)) if isinstance(run, Tensor) else (False, len(run.values))
            for run in runs
        )
        if not shards:
            shards, first_column = [self._dummy_shards(values)[0]._replace(values=values[:0])], 0
        weight, placement = join_shards(shards, first_column, self.source.block)
        self._settle(placement, mixed_runs if unquantized else ())
        return weight, unquantized

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        parameters = layer._parameters  # reading them as attributes takes a slow path in Module
        packed = parameters["weight"], parameters[self.scale_name]
        if not self.mixed_runs:
            return self.placement.multiply(self.backend, x, packed, bias, self.pow2)

        rest = {True: self._unquantized_linear(x, layer.unquantized_weight)}
        if packed[0].shape[0]:
            rest[False] = self.placement.multiply(self.backend, x, packed, None, self.pow2)
        pieces = []
        for is_unquantized, size in self.mixed_runs:
            pieces.append(rest[is_unquantized][..., :size])
            rest[is_unquantized] = rest[is_unquantized][..., size:]
        y = torch.cat(pieces, dim=-1)
        return y if bias is None else y.add_(bias)

    def _settle(self, placement: Placement, mixed_runs: tuple[tuple[bool, int], ...]) -> None:
        """Compiled and captured graphs hold both, so a reload cannot change them."""
        if self.placement.outputs and self.mixed_runs != mixed_runs:
            raise ValueError(f"a reload cannot change which parts of {self.name} are FP8")
        if self.placement.outputs and self.placement != placement:
            raise ValueError(  # dummy weights are never placed inside a block
                f"{self.name} is sharded inside a block, so it cannot start on dummy weights"
            )
        self.placement, self.mixed_runs = placement, mixed_runs
        self.is_dummy = False  # a reload brings real weights

    def _dummy_shards(self, values: Tensor) -> list[Shard]:
        grid = grid_shape(values.shape, self.source.block)
        scales = torch.full(grid, tensors.DUMMY_SCALE, dtype=torch.float32)
        return [Shard(part, scales, 0) for part in values.split(self.part_sizes)]
