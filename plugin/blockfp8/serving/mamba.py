"""Keeps our loaders on Mamba-2's `in_proj`, where the ranks do not divide the mixer's groups.

The mixer then replaces them with a function of its own, which repeats a group on each rank. It does
so before it builds `out_proj`. So as the next layer is built, ours are put back, around that one.
"""

from typing import Any
from weakref import WeakKeyDictionary

# The `in_proj` that was built last, with our loader for each of its parameters.
_watched: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def watch_loaders(layer: Any, name: str) -> None:
    if name.endswith("in_proj"):
        _watched[layer] = {key: each.weight_loader for key, each in layer.named_parameters()}


def restore_loaders() -> None:
    while _watched:
        layer, ours = _watched.popitem()
        if (theirs := layer.weight.weight_loader).__qualname__.startswith("mamba_v2_sharded"):
            layer.quant_method.loader.slice_with(theirs)
            for key, loader in ours.items():
                getattr(layer, key).weight_loader = loader
