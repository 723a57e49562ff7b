"""Times the quantizers on a large input, beside a plain copy of it."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from blockfp8.backends.base import Backend
from blockfp8.formats import fp8
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, TENSOR_BLOCK, Block
from blockfp8.measure.bench import Entry, Measurement, Problem, backends_to_time, race
from blockfp8.measure.peers import Ceiling, copies
from blockfp8.measure.timing import Call

QUANTIZERS = {"1x128": ACTIVATION_BLOCK, "tensor-wide": TENSOR_BLOCK}
SHAPES = {"cpu": (1024, 7168), "cuda": (8192, 7168)}


def bench_quantizer(name: str, device: torch.device, ceiling: Ceiling) -> Iterator[Measurement]:
    torch.manual_seed(0)
    block, (rows, columns) = QUANTIZERS[name], SHAPES[device.type]
    inputs = copies(torch.randn(rows, columns, device=device, dtype=torch.bfloat16))

    def calls(function: Callable[..., object], *arguments: object) -> list[Call]:
        return [partial(function, *arguments, x) for x in inputs]

    ours = {
        backend.name: Entry(
            module=calls(_quantize, backend, "", block),
            variants={v: calls(_quantize, backend, v, block) for v in backend.variants(device)},
        )
        for backend in backends_to_time(device)
    }
    peers = {
        "copy": lambda: calls(torch.empty_like(inputs[0]).copy_),
        "torch ops": lambda: calls(lambda x: fp8.quantize(x, block, pow2=False)),
    }
    reads = 2 if block == TENSOR_BLOCK else 1
    moved_bytes = rows * columns * (reads * inputs[0].itemsize + 1)
    problem = Problem(f"Quantizer, {name}, K={columns}", rows, 0, moved_bytes)
    yield from race(problem, ours, peers, device, ceiling)


def _quantize(backend: Backend, variant: str, block: Block, x: Tensor) -> object:
    if block == TENSOR_BLOCK:
        return backend.ops.quantize_rows(x.view(1, -1), False, variant)
    return backend.ops.quantize(x, 0, False, variant)
