"""How many tokens a KV cache holds, counted as vLLM's start-up line counts them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from blockfp8.checkpoint.model import ModelConfig
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.fp8 import GROUP, ceil_div
from blockfp8.measure.sharding import Layout, Sharding, layer_of

CacheDtype = Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"]

BLOCK_TOKENS = 64
STATES_PER_REQUEST = 3  # the running one, the one before it, and the prefix cache's checkpoint
SPARSE_MLA_FP8_BYTES = 656  # DeepSeek-V3.2's own format, with scales and 16-bit positions

_KEYS = ("k_proj", "wk")
_FUSED_KEYS = ("qkv_proj", "query_key_value", "c_attn", "wqkv", "Wqkv", "W_pack")
_LATENT = ("kv_a_proj_with_mqa", "wkv_a_with_mqa")
_CONVOLUTION = re.compile(r"(?P<mixer>.*)\.(\w*conv1d|conv)\.weight")
_STATE_SIZES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")


class UnknownCache(Exception):
    """The model has a kind of layer whose cache is not known here."""


class LayerCache(NamedTuple):
    layer: int
    token_bytes: int = 0  # for attention
    window: int | None = None
    state_bytes: int = 0  # for a recurrent layer, whatever the length


class KVCache:
    """vLLM gives out blocks from one pool. Each holds a page of every layer of one group."""

    def __init__(self, sharding: Sharding, layout: Layout, dtype: CacheDtype) -> None:
        caches = list(_layer_caches(sharding, layout.tp, dtype.startswith("fp8")))
        widest = max((cache.token_bytes for cache in caches), default=0)
        largest_state = max((cache.state_bytes for cache in caches), default=0)
        if not widest:
            raise UnknownCache("it has no attention layer of a known kind")
        # Blocks grow until a page can hold a state.
        self._block = BLOCK_TOKENS * max(1, ceil_div(largest_state, BLOCK_TOKENS * widest))
        self._groups, self._in_flight = _groups(caches), layout.pp + 1
        is_hybrid = len(self._groups) > 1
        self._page = self._block * widest if is_hybrid else None
        stages = (sharding.stage(number, layout.pp) for number in range(layout.pp))
        self._block_bytes = [self._bytes_per_block(stage) for stage in stages]

    def tokens(self, free: Sequence[int], length: int, batch_tokens: int) -> int:
        """With `free` bytes on each stage, for requests of `length`. 0 if not even one fits."""
        sizes = zip(free, self._block_bytes, strict=True)
        blocks = min(memory // max(each, 1) for memory, each in sizes)
        needed = self._blocks_per_request(length, batch_tokens)
        return blocks * length // needed if blocks > needed else 0  # vLLM keeps one block back

    def request_bytes(self, length: int, batch_tokens: int) -> int:
        """On the stage that needs the most."""
        return self._blocks_per_request(length, batch_tokens) * max(self._block_bytes)

    def _bytes_per_block(self, stage: range) -> int:
        return max(
            sum(self._page or self._block * c.token_bytes for c in group if c.layer in stage)
            for group in self._groups
        )

    def _blocks_per_request(self, length: int, batch_tokens: int) -> int:
        def blocks(cache: LayerCache) -> int:
            if cache.state_bytes:
                return STATES_PER_REQUEST
            block = self._page // cache.token_bytes if self._page else self._block
            if not cache.window:
                return ceil_div(length, block)
            # What has left the window is freed only once its batch has run.
            held = min(length, cache.window - 1 + self._in_flight * batch_tokens)
            return ceil_div(held, block) + 1

        return sum(blocks(group[0]) for group in self._groups)


def _groups(caches: Sequence[LayerCache]) -> list[list[LayerCache]]:
    """Each has layers of one kind, and all have about as many."""
    kinds = defaultdict(list)
    for cache in caches:
        kinds[cache.window, bool(cache.state_bytes)].append(cache)
    fewest, most = (pick(map(len, kinds.values())) for pick in (min, max))
    size = most if most < 1.5 * fewest else fewest
    counts = ((kind, ceil_div(len(kind), size)) for kind in kinds.values())
    return [kind[index::count] for kind, count in counts for index in range(count)]


def _layer_caches(sharding: Sharding, tp: int, is_fp8: bool) -> Iterator[LayerCache]:
    """The tensors say what kind a layer is, since every family's config says it another way."""
    config, headers = sharding.checkpoint.config, sharding.checkpoint.headers
    if config.model_type.startswith(("zamba", "minimax_text", "minimax_m1")):
        raise UnknownCache(f"the cache of {config.model_type} is not known")
    convolutions: dict[str, int] = defaultdict(int)  # the inputs that each mixer remembers
    for name, header in headers.items():
        if (found := _CONVOLUTION.fullmatch(name)) and len(header.shape) == 3:
            convolutions[found["mixer"]] += header.shape[0] * (header.shape[2] - 1)
    with_own_keys = sharding.layers - (config.count("num_kv_shared_layers") or 0)
    for weight in sharding.weights:
        if (layer := layer_of(weight.name)) is None or layer >= with_own_keys:
            continue
        parent = weight.module.rpartition(".")[0]
        if parent not in convolutions:
            if size := _token_bytes(weight, sharding, tp, is_fp8):
                yield LayerCache(layer, size, _window(config, layer))
        elif weight.projection in ("out_proj", "o_proj"):
            has_memory = f"{parent}.A_log" in headers  # LFM2's mixers are a convolution alone
            state = weight.matrix_shape[1] * _state_bytes(config) if has_memory else 0
            yield LayerCache(layer, state_bytes=(2 * convolutions[parent] + state) // tp)


def _token_bytes(weight: Weight, sharding: Sharding, tp: int, is_fp8: bool) -> int:
    """0 unless the weight gives a layer's keys."""
    rows, itemsize = weight.matrix_shape[0], 1 if is_fp8 else 2
    heads, kv_heads = sharding.heads or tp, sharding.kv_heads or tp
    if weight.module.endswith(".indexer.wk"):  # its keys are always FP8, with their scales
        return rows + 4 * (rows // GROUP)
    if weight.projection in _LATENT:  # every rank keeps all of it
        is_sparse = sharding.checkpoint.config.count("index_topk")
        return SPARSE_MLA_FP8_BYTES if is_sparse and is_fp8 else rows * itemsize
    if weight.projection in _FUSED_KEYS:
        width = max(weight.matrix_shape) * 2 * kv_heads // (heads + 2 * kv_heads)
    elif weight.projection in _KEYS:
        values = re.sub(r"k(?=(_proj)?\.weight$)", "v", weight.name)
        width = rows + sharding.checkpoint.weights.get(values, weight).matrix_shape[0]
    else:
        return 0
    return width * itemsize // min(tp, kv_heads)


def _state_bytes(config: ModelConfig) -> int:
    """For each of a mixer's channels."""
    if isinstance(delta := config.text.get("linear_attn_config"), dict):  # Kimi's
        return 4 * (ModelConfig(delta).count("head_dim") or 0)
    if not (size := config.count(*_STATE_SIZES)):
        raise UnknownCache("its config does not give the size of its recurrent state")
    dtypes = {
        "nemotron_h": config.text.get("mamba_ssm_cache_dtype", "float32"),
        "qwen3_5": config.text.get("mamba_ssm_dtype"),
    }
    is_wide = any(config.model_type.startswith(k) and v == "float32" for k, v in dtypes.items())
    return size * (4 if is_wide else 2)


def _window(config: ModelConfig, layer: int) -> int | None:
    window = config.count("sliding_window")
    if isinstance(kinds := config.text.get("layer_types"), list):
        if kinds[layer : layer + 1] == ["chunked_attention"]:
            return config.count("attention_chunk_size")
        return window if kinds[layer : layer + 1] == ["sliding_attention"] else None
    if config.text.get("use_sliding_window") is False:
        return None
    usual = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6}.get(config.model_type, math.inf)
    return window if (layer + 1) % (config.count("sliding_window_pattern") or usual) else None
