"""Tells vLLM's compile cache what our layers put into a graph, which it replays with no guards."""

from hashlib import sha256
from importlib.metadata import version

from vllm.config import get_current_vllm_config

# Inductor's table of a cache key for each op that it cannot see into.
_KEYS, _OURS = "unsafe_marked_cacheable_functions", "torch.ops.blockfp8"


class CacheKey:
    """It lies in the compilation config, which every copy of a VllmConfig shares.

    The language model of Qwen3-VL and its like has such a copy, made before any layer is built.
    """

    def __init__(self) -> None:
        self._options = get_current_vllm_config().compilation_config.inductor_compile_config

    def add(self, *factors: object) -> None:
        """Layers call this as they are first packed, which is before anything is compiled."""
        keys = self._options.setdefault(_KEYS, {})
        so_far = keys.get(_OURS) or version("blockfp8")
        keys[_OURS] = sha256(f"{so_far}{factors}".encode()).hexdigest()
