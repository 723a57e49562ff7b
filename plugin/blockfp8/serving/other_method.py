"""Leaves the layers of a mixed checkpoint that are not ours to vLLM's own quantization method."""

from copy import deepcopy
from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config


class OtherMethod:
    def __init__(self, name: str, quantization_config: dict[str, Any]) -> None:
        self.name = name
        self.config = get_quantization_config(name).from_config(deepcopy(quantization_config))

    def for_layer(self, layer: Any, prefix: str, fused: dict[str, list[str]]) -> Any:
        from blockfp8.serving import summary

        self.config.packed_modules_mapping = fused
        failure = f"{prefix} is left to vLLM's {self.name} method, which"
        try:
            method = self.config.get_quant_method(layer, prefix)
        except (ValueError, RuntimeError, AssertionError, KeyError) as error:
            raise ValueError(f"{failure} cannot run it on this device: {error!r}") from error
        if method is None or "Unquantized" in type(method).__name__:
            raise ValueError(f"{failure} would take it for unquantized")
        summary.record_other(self.name)
        return method
