"""Unquantized linear layers, made safe for updates that bring only part of one."""

from typing import Any

from vllm.model_executor.layers.linear import (
    StackedColumnParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from blockfp8.serving.guard import GUARD


def unquantized_method(layer: Any) -> UnquantizedLinearMethod:
    """vLLM's own where it will do, since some models keep their fast kernels for that very type."""
    if not direct_reload_enabled():
        return SparedLinearMethod()
    if isinstance(layer, StackedColumnParallelLinear):
        GUARD.abandon_update()
        GUARD.fused_layers.add(layer)
    return UnquantizedLinearMethod()


@register_weight_loader_v2_supported_method  # as its base is, which vLLM knows only by name
class SparedLinearMethod(UnquantizedLinearMethod):
    """A layerwise update loads into zeros. The rows that it did not bring keep their values."""

    def process_weights_after_loading(self, layer: Any) -> None:
        update = get_layerwise_info(layer)
        arrived = getattr(layer, "loaded_shard_ids", {}).pop("weight", None)
        if update.kernel_tensors and update.loaded_weights:
            old, new = update.kernel_tensors[0]["weight"].data, layer.weight.data
            if all(name != "weight" for name, _ in update.loaded_weights):  # only the bias came
                new.copy_(old)
            elif arrived:
                start = 0
                for part, size in zip(layer.shard_ids, layer.output_partition_sizes, strict=False):
                    if part not in arrived:
                        new[start : start + size] = old[start : start + size]
                    start += size
        super().process_weights_after_loading(layer)
