"""Fails every step of a model whose last update is unfinished. vLLM would run it as it lies.

A CUDA graph replays with no code of ours, so the guard is a hook on all modules, which sees the
logits computed after the graph. It is there only from an update to the first sound step.
"""

from collections.abc import Iterable
from typing import Protocol
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle
from vllm.forward_context import is_forward_context_available
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader.reload import weight_update_active


class Guarded(Protocol):
    def unfinished(self) -> str | None: ...


class _Guard:
    def __init__(self) -> None:
        self.layers: WeakSet[Guarded] = WeakSet()
        self._hook: RemovableHandle | None = None

    def arm(self) -> None:
        if self.layers and not self._hook:
            self._hook = register_module_forward_pre_hook(self._check)

    def watch(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        """For the stream of all tensors, since an update can fail before it reaches our layers."""
        if weight_update_active():
            self.arm()
        return weights

    def abandon_update(self) -> None:
        """A new model is being built in this process, and must not pay for an older one."""
        if self._hook:
            self.layers.clear()
            self._disarm()

    def _check(self, module: nn.Module, _inputs: object) -> None:
        # A trainer in this process runs modules too.
        if not (is_forward_context_available() or isinstance(module, LogitsProcessor)):
            return
        problem = min(filter(None, (layer.unfinished() for layer in self.layers)), default=None)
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


GUARD = _Guard()
