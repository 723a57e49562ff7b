"""VLLM_BATCH_INVARIANT=1. vLLM then replaces some of torch's kernels with Triton's; we use ours.

torch picks a product's order of summation by its shape, splits one long row's sum among threads,
and computes an activation's last few elements with other code than the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.config import CompilationMode, VllmConfig

from blockfp8.host.linear import DEPTH_MULTIPLE

aten = torch.ops.aten


def check_settings(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if config.compilation_config.mode != CompilationMode.NONE:
        raise ValueError("On the host platform, VLLM_BATCH_INVARIANT=1 takes no compilation")
    if parallel.tensor_parallel_size * parallel.data_parallel_size > 2:
        raise ValueError(
            "On the host platform, VLLM_BATCH_INVARIANT=1 takes at most two tensor-parallel or "
            "data-parallel ranks: Gloo adds more in an order that depends on the batch"
        )


def replace_kernels() -> torch.library.Library:
    """For as long as the result lives. Each replacement finds torch's kernel in the `out` form."""
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[Any, Callable[..., Tensor]] = {
        aten.mm.default: _mm,
        aten.addmm.default: _addmm,
        aten.bmm.default: _bmm,
        aten.bmm.out: lambda a, b, *, out: out.copy_(_bmm(a, b)),
        aten.logsumexp.default: _logsumexp,
    }
    for op in aten.silu, aten.gelu, aten.sigmoid, aten.tanh, aten.softplus:
        kernels[op.default] = partial(_row_by_row, op.out)
    for op, kernel in kernels.items():
        library.impl(op, kernel, "CPU")
    return library


def _mm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if a.dtype not in (torch.bfloat16, torch.float16, torch.float32) or not b.numel():
        product = torch.mm(a, b, out=a.new_empty(0))
        return product if bias is None else product + bias
    x, weight = a, b.T
    if extra := -len(b) % DEPTH_MULTIPLE:
        x, weight = pad(x, (0, extra)), pad(weight, (0, extra))
    return torch.ops.blockfp8_host.linear(x.contiguous(), weight.contiguous(), bias)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if bias.shape == b.shape[1:] and beta == alpha == 1:
        return _mm(a, b, bias.contiguous())  # rounded once, as `linear` does for a single token
    return torch.add(beta * bias if beta else torch.zeros_like(bias), _mm(a, b), alpha=alpha)


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty((*a.shape[:2], b.shape[2]))
    for left, right, product in zip(a, b, out, strict=True):
        product.copy_(_mm(left, right))
    return out


def _row_by_row(op: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A row then meets the same code and the same threads in any batch."""
    out = x.new_empty(x.shape, dtype=torch.result_type(x, 1.0))
    for row, result in zip(_rows(x), _rows(out), strict=True):
        op(row, *args, **kwargs, out=result)
    return out


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    def reduce(part: Tensor, dim: list[int]) -> Tensor:
        return torch.logsumexp(part, dim, keepdim, out=part.new_empty(0))

    if x.ndim != 2 or dim not in ([1], [-1]) or not len(x):
        return reduce(x, dim)
    return torch.stack([reduce(row, [0]) for row in x])


def _rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x).flatten(0, -2)
