"""vLLM's linear layers on our kernels. Each layer has a method object of its own."""

import logging
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from blockfp8.backends.base import Packed
from blockfp8.backends.selection import choose
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.formats.fp8 import FP8, MAX_VALUE, WEIGHT_BLOCK, grid_shape
from blockfp8.ops.packing import Shard, join_shards
from blockfp8.serving import summary
from blockfp8.serving.loading import SCALE_NAME, LinearLoader, sliceable_parameter
from blockfp8.serving.options import read_options


class BlockFp8LinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme | None, name: str, parts: Sequence[str]) -> None:
        """With no `scheme`, the layer's weights are quantized as they load."""
        self.scheme, self.name, self.parts = scheme, name, parts
        self.pow2 = bool(scheme and scheme.pow2)

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **extra_weight_attrs: Any,
    ) -> None:
        config = get_current_vllm_config()
        options = read_options(config.additional_config)
        device = torch.empty(0, device=config.device_config.device).device
        self.choice = choose(device, WEIGHT_BLOCK, params_dtype, options.backend)
        self.backend = self.choice.backend
        self.dtype = params_dtype
        self.part_sizes = output_partition_sizes
        self.is_dummy = config.load_config.load_format == "dummy"
        # This dict is part of the key of vLLM's compile cache, and our own attributes are not.
        config.additional_config["blockfp8_build"] = [
            version("blockfp8"),
            self.backend.name,
            self.pow2,
        ]

        self.loader = loader = LinearLoader(layer, self.name, self.parts, weight_loader)
        shape = (sum(output_partition_sizes), input_size_per_partition)
        layer.weight = sliceable_parameter(torch.empty(shape, dtype=FP8))
        load = loader.load_fp8 if self.scheme else loader.load_and_quantize
        set_weight_attrs(layer.weight, {"weight_loader": load, **extra_weight_attrs})
        if self.scheme:
            # Only a name for the checkpoint's scales to be sent to; the loader keeps them.
            _set_parameter(
                layer, SCALE_NAME, torch.empty(1, dtype=torch.float32), loader.load_scales
            )
        else:
            logging.getLogger("vllm.model_executor.models.utils").addFilter(
                _is_not_about_quantizing
            )
        summary.expect(self)

    def process_weights_after_loading(self, layer: Any) -> None:
        values = layer.weight.data
        if values.dtype != FP8:  # already packed
            return
        shards, first_column = (
            (self._dummy_shards(values), 0) if self.is_dummy else self.loader.take_shards(values)
        )
        weight, self.placement = join_shards(shards, first_column)
        packed = self.backend.pack(weight)
        _set_parameter(layer, "weight", packed.codes, _refuse_unpacked)
        _set_parameter(layer, SCALE_NAME, packed.scales, _refuse_unpacked)
        summary.record(self, self.choice, values.numel(), self.dtype, packed)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        packed = Packed(layer.weight, layer.weight_scale_inv)
        return self.placement.multiply(self.backend, x, packed, bias, self.pow2)

    def _dummy_shards(self, values: Tensor) -> list[Shard]:
        scales = torch.full(
            grid_shape(values.shape, WEIGHT_BLOCK), 1e-3 / MAX_VALUE, dtype=torch.float32
        )
        return [Shard(part, scales, 0) for part in values.split(self.part_sizes)]


def _set_parameter(layer: nn.Module, name: str, data: Tensor, loader: Callable[..., None]) -> None:
    parameter = nn.Parameter(data, requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": loader})
    setattr(layer, name, parameter)


def _refuse_unpacked(param: nn.Parameter, *_: object) -> None:
    raise RuntimeError("this layer's weights are packed; replace them with vLLM's reload_weights")


def _is_not_about_quantizing(record: logging.LogRecord) -> bool:
    """vLLM warns of each weight that is sent to an FP8 parameter, though our loader expects it."""
    is_dtype_warning = str(record.msg).startswith("Attempted to load weight")
    return not (is_dtype_warning and FP8 in (record.args or ()))
