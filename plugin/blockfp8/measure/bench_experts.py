"""Times `Experts` beside a plain read of as many bytes as its active experts have."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from blockfp8.backends.base import Backend
from blockfp8.measure.bench import Entry, Measurement, Problem, backends_to_time, race
from blockfp8.measure.peers import Ceiling
from blockfp8.measure.timing import Call
from blockfp8.ops import Experts, FP8Tensor, quantize


class Layer(NamedTuple):
    name: str
    experts: int
    hidden: int
    width: int
    top_k: int


# Each is larger than any cache, so the experts that one call reads are gone by their next turn.
QWEN3 = Layer("Qwen3-30B-A3B", experts=128, hidden=2048, width=768, top_k=8)
DEEPSEEK = Layer("DeepSeek-V3 at TP8", experts=256, hidden=7168, width=256, top_k=8)
LAYERS = {"cpu": [QWEN3], "cuda": [QWEN3, DEEPSEEK]}
TOKEN_COUNTS = {"cpu": [1, 16, 256], "cuda": [1, 16, 128, 1024, 4096]}


def bench_experts(layer: Layer, device: torch.device, ceiling: Ceiling) -> Iterator[Measurement]:
    torch.manual_seed(0)
    name, experts, hidden, width, top_k = layer
    gate = _random_stack(experts, width, hidden, device)
    down = _random_stack(experts, hidden, width, device)
    modules = {
        backend: Experts(gate, gate, down, backend.name, dtype=torch.bfloat16)
        for backend in backends_to_time(device)
    }
    expert_bytes = 3 * hidden * width
    plain = torch.randn(experts, expert_bytes // 4, device=device)

    for tokens in TOKEN_COUNTS[device.type]:
        x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
        # One uniform routing, renumbered so that each call can move it on to other experts.
        choices = torch.rand(tokens, experts, device=device).topk(top_k).indices
        used, ids = choices.unique(return_inverse=True)
        active = len(used)
        routings = [(ids + first).int() for first in range(0, experts - active + 1, active)]
        problem = Problem(
            f"Experts of {name}",
            tokens,
            operations=2 * tokens * top_k * expert_bytes,
            moved_bytes=active * expert_bytes,
        )
        ours = {b.name: _entry(b, module, x, routings) for b, module in modules.items()}
        yield from race(
            problem, ours, {"torch.sum": partial(_reads, plain, active)}, device, ceiling
        )


def _reads(plain: Tensor, active: int) -> list[Call]:
    return [partial(torch.sum, part) for part in plain.split(active) if len(part) == active]


def _entry(backend: Backend, module: Experts, x: Tensor, routings: list[Tensor]) -> Entry:
    weights = torch.rand(routings[0].shape, device=x.device)
    rest = (weights, *module.gate_up, *module.down, "silu", False, len(x))
    return Entry(
        module=[partial(module, x, ids, weights) for ids in routings],
        variants={
            variant: [partial(backend.ops.experts, x, ids, *rest, variant) for ids in routings]
            for variant in backend.variants(x.device)
        },
    )


def _random_stack(experts: int, rows: int, columns: int, device: torch.device) -> FP8Tensor:
    """Copies of one matrix: a whole stack in float32 would not fit a small machine."""
    one = quantize(torch.randn(rows, columns, device=device) / columns**0.5)
    return FP8Tensor(one.values.expand(experts, -1, -1), one.scales.expand(experts, -1, -1))
