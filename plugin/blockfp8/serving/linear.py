"""vLLM's linear layers on our kernels. Each layer has a method object of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase

from blockfp8.backends.base import Packed
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.formats.fp8 import FP8, WEIGHT_BLOCK, grid_shape
from blockfp8.ops.packing import Placement, Shard, join_shards
from blockfp8.serving import summary, tensors
from blockfp8.serving.backend import choose_backend
from blockfp8.serving.linear_loader import SLICEABLE, LinearLoader


class BlockFp8LinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme | None, name: str, parts: Sequence[str]) -> None:
        """With no `scheme`, the layer's weights are quantized as they load."""
        self.scheme, self.name, self.parts = scheme, name, parts
        self.pow2 = bool(scheme and scheme.pow2)
        self.placement = Placement(lead=0, outputs=())  # until the weights are packed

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
        self.choice = choose_backend(params_dtype, self.pow2)
        self.backend = self.choice.backend
        self.part_sizes = output_partition_sizes
        self.is_dummy = get_current_vllm_config().load_config.load_format == "dummy"

        self.loader = loader = LinearLoader(layer, self.name, self.parts, weight_loader)
        shape = (sum(output_partition_sizes), input_size_per_partition)
        layer.weight = tensors.parameter(
            torch.empty(shape, dtype=FP8),
            weight_loader=loader.load_fp8 if self.scheme else loader.load_and_quantize,
            **SLICEABLE | extra_weight_attrs,
        )
        if self.scheme:
            grid = grid_shape(shape, WEIGHT_BLOCK)
            layer.weight_scale_inv = tensors.scale_parameter(grid, loader.load_scales)
        # DeepSeek-V3.2's indexer replaces this method with one of vLLM's, which reads these.
        layer.weight_block_size, layer.quantizes_on_load = WEIGHT_BLOCK, not self.scheme
        summary.expect(layer, self)

    def process_weights_after_loading(self, layer: Any) -> None:
        values = layer.weight.data
        if values.dtype != FP8:  # already packed
            return
        shards, first_column = (
            (self._dummy_shards(values), 0) if self.is_dummy else self.loader.take_shards(values)
        )
        weight, placement = join_shards(shards, first_column)
        # Compiled and captured graphs hold the placement. Dummy weights are never placed mid-block.
        if self.placement.outputs and self.placement != placement:
            raise ValueError(
                f"{self.name} is sharded inside a block, so it cannot start on dummy weights"
            )
        self.placement, self.is_dummy = placement, False  # a reload brings real weights
        packed = self.backend.pack(weight)
        layer.weight, layer.weight_scale_inv = map(tensors.packed_parameter, packed)
        summary.record(layer, "linear", self.choice, values.numel(), [packed])

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed = Packed(layer.weight, layer.weight_scale_inv)
        return self.placement.multiply(self.backend, x, packed, bias, self.pow2)

    def _dummy_shards(self, values: Tensor) -> list[Shard]:
        grid = grid_shape(values.shape, WEIGHT_BLOCK)
        scales = torch.full(grid, tensors.DUMMY_SCALE, dtype=torch.float32)
        return [Shard(part, scales, 0) for part in values.split(self.part_sizes)]
