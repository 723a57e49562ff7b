"""What a checkpoint's config asks of the KV cache, in vLLM's real attention layer."""

import pytest

from tests.serving.models import compressed_tensors_config

pytestmark = pytest.mark.slow


def test_a_kv_cache_scheme_makes_a_gpus_cache_fp8(vllm_config, monkeypatch):
    from vllm.config import CacheConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.platforms import current_platform

    from blockfp8.host.attention import HostAttentionBackend
    from blockfp8.serving.config import BlockFp8Config

    def cache_dtype(prefix, **changes):
        config = BlockFp8Config.from_config(compressed_tensors_config() | changes)
        options = {"quant_config": config, "attn_backend": HostAttentionBackend, "prefix": prefix}
        return Attention(2, 64, 1.0, cache_config=CacheConfig(), **options).kv_cache_dtype

    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    assert cache_dtype("cpu", kv_cache_scheme=scheme) == "auto"
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda _: False)
    assert (cache_dtype("with", kv_cache_scheme=scheme), cache_dtype("without")) == ("fp8", "auto")
