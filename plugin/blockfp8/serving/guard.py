"""Fails every step of a model whose last update is unfinished. vLLM would run it as it lies.

A CUDA graph replays with no code of ours, so the guard is a hook on all modules, which sees the
logits computed after the graph. It is there only from an update to the first sound step.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle
from vllm.forward_context import is_forward_context_available
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader.reload import weight_update_active


def is_new_update(parameter: Tensor) -> bool:
    """Whether a direct update has begun since this was last asked of the parameter.

    vLLM does not announce one, but begins it by deleting some attributes from each parameter. So we
    set one of those, which nothing reads on our parameters, and see whether it has gone.
    """
    is_new = "_marlin_tile_size" not in vars(parameter)
    vars(parameter).setdefault("_marlin_tile_size")
    return is_new


class _Guard:
    def __init__(self) -> None:
        self.layers: WeakSet[Any] = WeakSet()  # the `LayerWeights` of quantized layers
        # Unquantized ones, which a direct update takes for loaded once any part has come.
        self.fused_layers: WeakSet[Any] = WeakSet()
        self._hook: RemovableHandle | None = None

    def arm(self) -> None:
        if self.layers and not self._hook:
            self._hook = register_module_forward_pre_hook(self._check)

    def watch(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        """For the stream of all tensors, since an update can fail before it reaches our layers."""
        if weight_update_active():
            self.arm()
            for layer in self.fused_layers:
                if hasattr(layer, "loaded_shard_ids") and is_new_update(layer.weight):
                    layer.pop_missing_shards()
        return weights

    def abandon_update(self) -> None:
        """A new model is being built, which an older model's unfinished update must not fail."""
        if self._hook:
            self.layers.clear()
            self.fused_layers.clear()
            self._disarm()

    def _check(self, module: nn.Module, _inputs: object) -> None:
        # A trainer in this process runs modules too.
        if not (is_forward_context_available() or isinstance(module, LogitsProcessor)):
            return
        problems = [layer.unfinished() for layer in self.layers]
        problem = min(filter(None, [*problems, *map(_absent_part, self.fused_layers)]), default="")
        if problem or weight_update_active():
            raise RuntimeError(
                f"The weights are half updated: {problem or 'the update has not ended'}. "
                "Send a complete update before the next request."
            )
        self._disarm()

    def _disarm(self) -> None:
        assert self._hook
        self._hook.remove()
        self._hook = None


def _absent_part(layer: Any) -> str | None:
    if not (arrived := getattr(layer, "loaded_shard_ids", None)):
        return None
    absent = layer.pop_missing_shards()
    layer.loaded_shard_ids = arrived  # for the next step to fail too
    return f"{layer.prefix}.{absent[0]} has not arrived" if absent else None


GUARD = _Guard()
