"""Multi-head latent attention in plain torch.

Every token takes the path that vLLM calls decode: vLLM folds `kv_b_proj` into the query and the
output, and all heads attend to the cached latents themselves.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import envs
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import AttentionLayer, CommonAttentionMetadata, MLAAttentionImpl

from blockfp8.host.attention import HostBackend, HostMetadataBuilder


class HostMLABackend(HostBackend):
    @staticmethod
    def get_name() -> str:
        return "HOST_MLA"

    @staticmethod
    def get_impl_cls() -> type["HostMLA"]:
        return HostMLA

    @staticmethod
    def get_builder_cls() -> type["HostMLAMetadataBuilder"]:
        return HostMLAMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


@dataclass
class HostMLAMetadata:
    """What vLLM's MLA layer reads to split a batch into decodes and prefills."""

    decode: CommonAttentionMetadata
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0


class HostMLAMetadataBuilder(HostMetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> HostMLAMetadata:
        batch = super().build(common_prefix_len, common_attn_metadata, fast_build)
        tokens = batch.num_actual_tokens
        return HostMLAMetadata(batch, tokens, tokens, batch.num_reqs)


class HostMLA(MLAAttentionImpl):
    """The cache is [pages, page_tokens, latent + rotary key]."""

    supports_pcp = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, *, kv_lora_rank: int, **_: Any
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_lora_rank = kv_lora_rank

    def do_kv_cache_update(
        self, latents: Tensor, rotary_keys: Tensor, cache: Tensor, slots: Tensor, *_: object
    ) -> None:
        if cache.numel() == 0:  # a warm-up before the cache exists
            return
        [tokens] = torch.where(slots >= 0)  # the rest is padding
        rows = torch.cat([latents, rotary_keys.flatten(1)], dim=1)
        page_tokens = cache.shape[1]
        cache[slots[tokens] // page_tokens, slots[tokens] % page_tokens] = rows[tokens]

    def forward_mqa(
        self,
        query_parts: tuple[Tensor, Tensor],
        cache: Tensor,
        attn_metadata: HostMLAMetadata,
        layer: AttentionLayer,
    ) -> tuple[Tensor, None]:
        batch = attn_metadata.decode
        queries = torch.cat(query_parts, dim=-1).split(batch.query_start_loc.diff().tolist())
        outputs = []
        for query, length, pages in zip(
            queries, batch.seq_lens.tolist(), batch.block_table_tensor, strict=True
        ):
            context = cache[pages[: cdiv(length, cache.shape[1])]].flatten(0, 1)[:length]
            context, end = context.float(), length - len(query)
            # One at a time, a token gets the same result in a prefill as when it is decoded.
            for part in query.split(1) if envs.VLLM_BATCH_INVARIANT else [query]:
                end += len(part)
                outputs.append(self._attend(part.float(), context[:end]))
        return torch.cat(outputs).to(cache.dtype), None

    def _attend(self, query: Tensor, context: Tensor) -> Tensor:
        """`query` is [tokens, heads, head_size], for the last tokens of `context`."""
        tokens, length = len(query), len(context)
        visible = torch.ones(tokens, length, dtype=torch.bool).tril(length - tokens)
        # torch's fused kernel wants values as wide as the keys, so the rotary part is cut after.
        keys = context.expand(1, self.num_heads, -1, -1)
        output = functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, keys, visible, scale=self.scale
        )
        return output[0, :, :, : self.kv_lora_rank].transpose(0, 1)
