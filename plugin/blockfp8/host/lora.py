"""LoRA on experts in plain torch. vLLM's CPU code has it only for linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

Stacks = Sequence[Tensor]  # each [adapters, experts, outputs, inputs]


class HostPunicaWrapper(PunicaWrapperCPU):
    def add_lora_w13(
        self,
        y: Tensor,
        x: Tensor,
        lora_a: Stacks,
        lora_b: Stacks,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None,
        *_: Any,
        **__: Any,
    ) -> tuple[None, Tensor, None, Tensor]:
        """vLLM hands the result on to `add_lora_w2`: here, each route's expert and adapter."""
        experts = topk_ids
        if expert_map is not None:
            experts = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        top_k = topk_ids.shape[1]
        adapters = self.token_lora_indices[: len(x)].repeat_interleave(top_k)
        rows, columns = x.repeat_interleave(top_k, dim=0), y.view(len(adapters), len(lora_b), -1)
        for a, b, part in zip(lora_a, lora_b, columns.unbind(1), strict=True):
            part += _update(rows, a, b, experts.flatten(), adapters)
        return None, experts.flatten(), None, adapters

    def add_lora_w2(
        self,
        y: Tensor,
        x: Tensor,
        lora_a: Stacks,
        lora_b: Stacks,
        topk_weights: Tensor,
        _routes: None,
        experts: Tensor,
        _count: None,
        adapters: Tensor,
        *_: Any,
        **__: Any,
    ) -> None:
        update = _update(x, lora_a[0], lora_b[0], experts, adapters)
        y += update.view(y.shape) * topk_weights[..., None]


def _update(x: Tensor, a: Tensor, b: Tensor, experts: Tensor, adapters: Tensor) -> Tensor:
    if a.shape[2] != b.shape[3]:
        raise NotImplementedError("The host platform has no fully sharded LoRA on experts")
    update = x.new_zeros((len(x), b.shape[2]))
    for adapter, expert in set(zip(adapters.tolist(), experts.tolist(), strict=True)):
        if adapter >= 0 and expert >= 0:
            own = (adapters == adapter) & (experts == expert)
            update[own] = x[own] @ a[adapter, expert].T @ b[adapter, expert].T
    return update
