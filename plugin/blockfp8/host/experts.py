"""Unquantized experts in plain torch.

This replaces vLLM's method and not just its CPU ops, because those are told neither which experts
a rank holds nor the activation's parameters.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from blockfp8.host.linear import linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@UnquantizedFusedMoEMethod.register_oot
class HostExpertsMethod(UnquantizedFusedMoEMethod):
    is_monolithic = False  # vLLM's router chooses the experts

    def __init__(self, moe: FusedMoEConfig) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # skips the search among vLLM's own kernels
        self.unquantized_backend = UnquantizedMoeBackend.OOT
        features = {
            f"the activation {moe.activation.value}": moe.activation.value not in ACTIVATIONS,
            "a bias": moe.has_bias,
            "LoRA": moe.is_lora_enabled,
        }
        for setting in "swiglu_limit", "swiglu_alpha", "swiglu_beta":
            features[setting] = getattr(moe, setting) is not None
        if unsupported := ", ".join(name for name, is_used in features.items() if is_used):
            raise NotImplementedError(
                f"The host platform cannot run unquantized experts with {unsupported}"
            )

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,  # vLLM runs these itself
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        return experts(
            x,
            topk_ids if layer.expert_map is None else layer.expert_map[topk_ids],
            topk_weights,
            layer.w13_weight,
            layer.w2_weight,
            layer.activation.value,
            layer.apply_router_weight_on_input,
        )


# An op, since torch.compile cannot trace a loop that depends on the routing.
@torch.library.custom_op("blockfp8_host::experts", mutates_args=())
def experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    weights_on_input: bool,
) -> Tensor:
    """An id of -1 is an expert that another rank holds."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        weights = topk_weights[tokens, choices, None].float()
        rows = (x[tokens] * weights).to(x.dtype) if weights_on_input else x[tokens]
        gate, up = linear(rows, gate_up[expert]).chunk(2, dim=1)
        y = linear(ACTIVATIONS[activation](gate) * up, down[expert]).float()
        total.index_add_(0, tokens, y if weights_on_input else y * weights)
    return total.to(x.dtype)


@experts.register_fake
def _(x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)
