"""vLLM's two RMS norms, on the kernel in csrc/host."""

import torch
from torch import Tensor
from vllm import ir

PROVIDER = "blockfp8_host"


def _fits(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    """Strides must not count: a slice of one token is contiguous, where that of a batch is not."""
    return variance_size is None and weight is not None and weight.dtype == x.dtype


def _fits_with_residual(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    is_alike = (x_residual.dtype, x_residual.shape) == (x.dtype, x.shape)
    return is_alike and _fits(x, weight, epsilon, variance_size)


@ir.ops.rms_norm.register_impl(PROVIDER, supports_args=_fits)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return torch.ops.blockfp8_host.rms_norm(x.contiguous(), weight, epsilon)


@ir.ops.fused_add_rms_norm.register_impl(PROVIDER, supports_args=_fits_with_residual)
def fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return torch.ops.blockfp8_host.add_rms_norm(
        x.contiguous(), x_residual.contiguous(), weight, epsilon
    )
