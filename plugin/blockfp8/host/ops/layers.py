"""The ops that a dense model's layers look up."""

import torch
from torch import Tensor
from torch.nn import functional


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    positions = positions.flatten()
    rows = [heads if heads is None else heads.reshape(len(positions), -1) for heads in (query, key)]
    torch.ops.blockfp8_host.rotate(*rows, positions, head_size, cos_sin_cache, is_neox)
    for heads, rotated in zip((query, key), rows, strict=True):
        # MLA passes a slice of each head, which has been copied.
        if heads is not None and rotated is not None and rotated.data_ptr() != heads.data_ptr():
            heads.copy_(rotated.view_as(heads))


def gelu_new(output: Tensor, x: Tensor) -> None:
    output.copy_(functional.gelu(x, approximate="tanh"))


def gelu_quick(output: Tensor, x: Tensor) -> None:
    output.copy_(x * torch.sigmoid(1.702 * x))


# vLLM sends small unquantized layers through these two wherever the CPU reports AMX.


def convert_weight_packed(weight: Tensor) -> Tensor:
    return weight.clone()  # torch's matmul, which uses AMX itself, takes the plain layout


def weight_packed_linear(
    output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, is_packed: bool
) -> None:
    output.copy_(functional.linear(x, weight, None if bias is None else bias.to(x.dtype)))
