"""Multiplies tensors of over 2^31 elements, where a 32-bit index would wrap. It needs 16 GB.

Each is a small matrix repeated, with a period that is no power of two. So the result must be that
matrix's own, repeated, and is compared in every element.
"""

import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from blockfp8 import Experts, FP8Tensor, Linear, Q3KTensor, quantize, quantize_q3k
from blockfp8.ops.selection import local_devices
from evals.command import print_table

PERIOD, LONG = 384, 8192
REPEATS = 2**31 // (PERIOD * LONG) + 2
TOLERANCE = 2e-2  # a GPU may choose another kernel for the small matrix

random = partial(torch.randn, dtype=torch.bfloat16, device=local_devices()[0])


def worst_error(got: Tensor, want: Tensor, axis: int) -> float:
    parts = got.split(want.shape[axis], axis)
    errors = [(part.float() - want.float()).norm() / want.float().norm() for part in parts]
    return float(torch.stack(errors).max())


def huge_weights() -> Iterator[tuple[str, float]]:
    small, x = random(PERIOD, LONG), random(3, LONG)
    want = Linear(quantize(small))(x)
    yield "FP8 weight", worst_error(Linear(quantize(small.repeat(REPEATS, 1)))(x), want, 1)

    blocks = quantize_q3k(small).blocks  # thrice as many, so that their bytes are over 2^31 too
    got = Linear(Q3KTensor(blocks.repeat(3 * REPEATS, 1)))(x)
    yield "Q3_K weight", worst_error(got, Linear(Q3KTensor(blocks))(x), 1)


def huge_activations() -> Iterator[tuple[str, float]]:
    small, weight = random(PERIOD, LONG), random(64, LONG)
    x = small.repeat(REPEATS, 1)
    for name, layer in ("FP8", Linear(quantize(weight))), ("Q3_K", Linear(quantize_q3k(weight))):
        yield f"{name} input", worst_error(layer(x), layer(small), 0)
    got, want = (quantize(each, (-1, -1)).values for each in (x, small))
    yield "tensor-wide quantizer", worst_error(got, want, 0)


def huge_output() -> Iterator[tuple[str, float]]:
    small, layer = random(PERIOD, 128), Linear(quantize(random(LONG, 128)))
    yield "output", worst_error(layer(small.repeat(REPEATS, 1)), layer(small), 0)


def huge_experts() -> Iterator[tuple[str, float]]:
    def repeated(stack: FP8Tensor) -> FP8Tensor:
        return FP8Tensor(stack.values.repeat(REPEATS, 1, 1), stack.scales.repeat(REPEATS, 1, 1))

    gate, down = quantize(random(3, 128, LONG) / 90), quantize(random(3, LONG, 128))
    x = random(1, LONG)

    def each_expert(layer: Experts) -> Tensor:
        ids = torch.arange(layer.num_experts, device=x.device)[:, None]
        return layer(x.expand(len(ids), -1), ids, torch.ones_like(ids, dtype=torch.float32))

    gates = repeated(gate)
    got = each_expert(Experts(gates, gates, repeated(down)))
    yield "experts", worst_error(got, each_expert(Experts(gate, gate, down)), 0)


def main() -> int:
    torch.manual_seed(0)
    errors = dict([*huge_weights(), *huge_activations(), *huge_output(), *huge_experts()])
    print_table([("over 2^31 elements", "worst error"), *errors.items()])
    return int(not all(error <= TOLERANCE for error in errors.values()))


if __name__ == "__main__":
    sys.exit(main())
