"""The vLLM attention backend over the paged attention kernel in csrc/host."""

from typing import ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

TILE = 16  # kTile in attention_kernel.h


class HostBackend(AttentionBackend):
    """Causal decoder attention. The platform refuses whatever a subclass does not claim."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # the order within a page is the kernel's own


class HostAttentionBackend(HostBackend):
    @staticmethod
    def get_name() -> str:
        return "HOST_ATTN"

    @staticmethod
    def get_impl_cls() -> type["HostAttention"]:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type["HostMetadataBuilder"]:
        return HostMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[MultipleOf]:
        return [MultipleOf(TILE)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return TILE  # the prefix cache shares only whole blocks, and vLLM's default here is 128

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % TILE == 0

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


class HostMetadataBuilder(AttentionMetadataBuilder):
    """The kernel plans its own work, so vLLM's common metadata is all that it needs."""

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # abstract in vLLM

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        if common_attn_metadata.causal is not True:
            raise NotImplementedError("The host platform has no non-causal attention")
        return common_attn_metadata


class HostAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap
        self.owns_cache = kv_sharing_target_layer_name is None
        self.sinks = sinks

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("The host platform does not quantize attention's output")
        if attn_metadata is None:  # a warm-up before the cache exists
            return output.zero_()
        if self.owns_cache:
            torch.ops.blockfp8_host.write_kv_cache(kv_cache, key, value, attn_metadata.slot_mapping)
        torch.ops.blockfp8_host.paged_attention(
            output,
            query,
            kv_cache,
            attn_metadata.query_start_loc,
            attn_metadata.seq_lens,
            attn_metadata.block_table_tensor,
            self.scale,
            self.sliding_window,
            self.logits_soft_cap,
            self.alibi_slopes,
            None if self.sinks is None else self.sinks.float(),
        )
        return output
