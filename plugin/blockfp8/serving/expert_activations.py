"""The activations that vLLM's experts can have, for a layer that our kernels do not fuse one in."""

import torch
from torch import Tensor
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
    apply_moe_activation,
)

from blockfp8.formats.fp8 import GATE_ACTIVATIONS

_DEFAULT_LIMIT, _GPT_OSS_ALPHA = 7.0, 1.702
_UNGATED = GATE_ACTIVATIONS | {"relu2": lambda x: x.relu().square()}


def is_fused(activation: MoEActivation, limit: float | None) -> bool:
    """Whether our kernels compute it. vLLM applies a limit to no other of those than SiLU."""
    is_limited = activation is MoEActivation.SILU and limit is not None
    return activation.value in GATE_ACTIVATIONS and not is_limited


def activate(
    activation: MoEActivation, config: ApplyMoEActivationConfig, products: Tensor
) -> Tensor:
    """The input of the down projection. vLLM has a kernel for each on a GPU, and none on a CPU."""
    if not products.is_cuda:
        return _in_torch(activation, config, products.float()).to(products.dtype)
    width = products.shape[1] // (2 if activation.is_gated else 1)
    out = products.new_empty((len(products), width))
    return apply_moe_activation(activation, out, products, activation_config=config)


def _in_torch(activation: MoEActivation, config: ApplyMoEActivationConfig, x: Tensor) -> Tensor:
    if not activation.is_gated:
        return _UNGATED[activation.value.removesuffix("_no_mul")](x)
    (gate, up), limit = x.chunk(2, dim=1), config.clamp_limit
    match activation:
        case MoEActivation.SILU if limit is not None:
            return _limited_swiglu(gate, up, limit, 1, 0)
        case MoEActivation.SWIGLUOAI:
            return _limited_swiglu(x[:, ::2], x[:, 1::2], _DEFAULT_LIMIT, _GPT_OSS_ALPHA, 1)
        case MoEActivation.SWIGLUOAI_UNINTERLEAVE:
            return _limited_swiglu(gate, up, limit, config.alpha, config.beta)
        case MoEActivation.SWIGLUSTEP:
            limit = _DEFAULT_LIMIT if limit is None else limit
            return silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        case MoEActivation.SITU:
            gated = _soft_cap(gate, config.activation_situ_beta) * gate.sigmoid()
            return gated * _soft_cap(up, config.activation_situ_linear_beta)
    return GATE_ACTIVATIONS[activation.value](gate) * up


def _limited_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None or cap <= 0 else cap * torch.tanh(x / cap)
