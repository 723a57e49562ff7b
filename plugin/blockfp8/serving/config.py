"""Tells vLLM which method each layer gets. Kernels are imported only once a layer needs them."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.transformers_utils.config import get_safetensors_params_metadata

from blockfp8.checkpoint.plan import Plan
from blockfp8.checkpoint.scheme import CheckpointError, Scheme, read_scheme
from blockfp8.serving import NAME


class BlockFp8Config(QuantizationConfig):
    """vLLM builds this with no scheme for an unquantized checkpoint, which is quantized at load."""

    def __init__(self, scheme: Scheme | None = None) -> None:
        super().__init__()
        self.scheme = scheme
        self.plan = Plan({}, scheme.skipped if scheme else ())

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BlockFp8Config":
        return cls(read_scheme(config))

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        if self.scheme:
            headers = get_safetensors_params_metadata(model_name, revision=revision)
            self.plan = Plan(headers, self.scheme.skipped)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.plan.add_aliases(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from blockfp8.serving.linear import BlockFp8LinearMethod

        if isinstance(layer, RoutedExperts):
            raise CheckpointError(f"{prefix}: blockfp8 does not run mixture-of-experts layers")
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        parts = [parent + dot + part for part in self.packed_modules_mapping.get(leaf, [leaf])]
        if self.scheme and not self.plan.is_fp8(prefix, parts):
            return UnquantizedLinearMethod()
        return BlockFp8LinearMethod(self.scheme, prefix, parts)
