"""Tells vLLM which method each layer gets. Kernels are imported only once a layer needs them."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.transformers_utils.config import get_safetensors_params_metadata

from blockfp8.checkpoint.plan import Plan, is_worth_quantizing
from blockfp8.checkpoint.scheme import Scheme, read_scheme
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

    def get_checkpoint_weight_mapper(self) -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        renames = {f".{self.scheme.scale_name}": ".weight_scale_inv"} if self.scheme else {}
        return super().get_checkpoint_weight_mapper() | WeightsMapper(orig_to_new_suffix=renames)

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        return Fp8Config.get_cache_scale_mapper()

    def get_quant_method(self, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        from blockfp8.serving.linear import BlockFp8LinearMethod
        from blockfp8.serving.moe import BlockFp8MoEMethod
        from blockfp8.serving.tensors import silence_dtype_warnings

        if not self.scheme:
            silence_dtype_warnings()
        if isinstance(layer, LinearBase):
            parent, dot, leaf = prefix.rpartition(".")
            parts = [parent + dot + part for part in self.packed_modules_mapping.get(leaf, [leaf])]
            if self._is_fp8(prefix, parts):
                return BlockFp8LinearMethod(self.scheme, prefix, parts)
            return UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts) and self._is_fp8(prefix, [prefix]):
            self.plan.check_experts(prefix, layer.moe_config.intermediate_size)
            return BlockFp8MoEMethod(self.scheme, layer)
        if isinstance(layer, Attention | MLAAttention) and self.scheme:
            return BaseKVCacheMethod(self)  # loads the checkpoint's KV-cache scales, if it has any
        self.plan.require_unquantized(prefix)
        return None

    def _is_fp8(self, module: str, parts: list[str]) -> bool:
        return self.plan.is_fp8(module, parts) if self.scheme else is_worth_quantizing(module)
