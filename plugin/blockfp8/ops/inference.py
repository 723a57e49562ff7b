"""Makes a backward pass through a layer an error, where it would give a wrong gradient."""

from typing import Any

import torch
from torch import Tensor


def without_gradient(y: Tensor, *inputs: Tensor) -> Tensor:
    """`y`, which was computed from detached `inputs`, joined to their graph again."""
    for each in inputs:
        if each.requires_grad and torch.is_grad_enabled():
            y = y + _Tripwire.apply(each).to(y.dtype)
    return y


class _Tripwire(torch.autograd.Function):
    """A zero that depends on its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _refuse(gradient).expand(ctx.shape)


# An op, since torch.compile traces the backward pass even of a model that never runs it.
@torch.library.custom_op("blockfp8::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError("blockfp8's Linear and Experts are for inference, and have no gradient")


_refuse.register_fake(torch.empty_like)
