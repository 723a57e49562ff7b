"""Estimates how far rounding each weight to Q3_K would move a model's predictions.

To second order, a change d of a layer's outputs adds a KL divergence of (g·d)² / 2. Here g is the
gradient of the log-probability of tokens that are drawn from the model itself. So one backward pass
serves all layers, where trying each would take a forward pass apiece.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from blockfp8.convert.calibration.model import StreamedModel, Tokens
from blockfp8.convert.reader import Matrix
from blockfp8.convert.steps import round_matrix
from blockfp8.formats import q3k

# Short pieces from all over the text.
PIECES, PIECE_TOKENS = 8, 128


def divergences(
    model: StreamedModel, windows: Tensor, names: Container[str], advance: Callable[[int], None]
) -> dict[str, float]:
    """For each of those weights that a token reaches, in nats a token."""
    pieces = windows[:: max(1, len(windows) // PIECES)][:PIECES, :PIECE_TOKENS]
    totals: dict[str, float] = defaultdict(float)
    tracked = torch.zeros((), requires_grad=True)

    class Product(torch.autograd.Function):
        """It reads the matrix again in the backward pass, so that none is kept."""

        @staticmethod
        def forward(context: Any, x: Tensor, matrix: Matrix, _: Tensor) -> Tensor:
            context.save_for_backward(x)
            context.matrix = matrix
            return x @ model.matrix(matrix).T

        @staticmethod
        def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
            [x], matrix = context.saved_tensors, context.matrix
            name, weight = matrix.weight.name, model.matrix(matrix)
            if name in names:
                error = round_matrix(name, weight, q3k.ENCODING, False)[0].dequantize().sub_(weight)
                # Errors of different outputs are independent, so their products average out.
                totals[name] += float((x @ error.T).mul_(gradient).square_().sum()) / 2
                advance(matrix.header.size)
            return gradient @ weight, None, None

    def multiply(matrix: Matrix, tokens: Tokens) -> Tensor:
        return Product.apply(tokens.inputs, matrix, tracked)

    with torch.enable_grad():
        logprobs = model.logprobs(pieces, multiply).flatten(0, 1)
        drawn = logprobs.detach().exp().multinomial(1, generator=torch.Generator().manual_seed(0))
        logprobs.gather(1, drawn).sum().backward()
    return {name: total / pieces.numel() for name, total in totals.items()}
