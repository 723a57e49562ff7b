"""The benchmark problems of one model's own layers, and their sum over a step."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from blockfp8._units import in_units
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.roles import is_embedding_or_head, tower_of
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.measure.bench import Formats, Measurement, Problem
from blockfp8.measure.bench_experts import ExpertsWorkload
from blockfp8.measure.bench_linear import UNQUANTIZED, LinearWorkload, UnquantizedWorkload
from blockfp8.measure.peers import EXPERTS_PEERS, LINEAR_PEERS
from blockfp8.measure.schedule import Result, Workload
from blockfp8.measure.sharding import (
    ExpertsShard,
    Layout,
    Matrix,
    Shard,
    Sharding,
    experts_per_token,
    is_head,
)
from blockfp8.measure.timing import Effort

# A decode step has a token for each request. The last count is that of one prompt's prefill.
TOKENS = {"cpu": (1, 4, 16, 64, 512), "cuda": (1, 16, 64, 256, 4096)}
# How many bytes the peers and we hold for each weight of the layer that is being timed.
BYTES_PER_WEIGHT = {"cpu": 9, "cuda": 6}


class ModelLayer(NamedTuple):
    """A workload, and how often a step runs it. Only the kernels that serving would choose run."""

    label: str
    workload: Workload
    calls: dict[int, tuple[int, int]]  # for a step of so many tokens: its calls, and their rows

    @property
    def name(self) -> str:
        return f"{self.label}: {self.workload.name}"

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]:
        for problem in self.workload.problems(device, effort):
            ours = {name: each._replace(variants={}) for name, each in problem.ours.items()}
            yield problem._replace(layer=self.name, ours=ours)


class Step(NamedTuple):
    """The time in a model's linear layers and experts."""

    kind: str
    tokens: int
    backend: str
    seconds: float
    peer_seconds: dict[str, float]  # of each peer that ran every layer
    roofline_seconds: float


def model_layers(sharding: Sharding, tp: int, device: torch.device) -> list[ModelLayer]:
    """Of each layer the largest shard, since the ranks wait for each other."""
    on_each_rank = zip(*map(sharding.shards, Layout(tp).ranks()), strict=True)
    shards = [max(each, key=_weights) for each in on_each_rank]
    shards = [shard for shard in shards if _weights(shard) and not tower_of(shard.modules[0])]
    ends = [shard for shard in shards if is_embedding_or_head(shard.modules[0])]
    heads = [shard for shard in ends if is_head(shard.modules[0])] or ends
    kinds = Counter(_without_numbers(shard) for shard in shards if shard not in ends)
    layers = [_layer(shard, count, sharding, device) for shard, count in kinds.items()]
    if heads:
        head = max(heads, key=_weights)._replace(modules=("lm_head",))
        layers.append(_layer(head, 1, sharding, device))
    return layers


def sum_steps(layers: Sequence[ModelLayer], results: Sequence[Result]) -> list[Step]:
    """A step for each backend that ran every layer."""
    timed: dict[tuple[str, int], dict[str, Measurement]] = defaultdict(dict)
    for row in (row for result in results for row in result.measurements if row.seconds):
        timed[row.layer, row.tokens][row.backend] = row
    backends = dict.fromkeys(
        name for each in timed.values() for name in each if name != UNQUANTIZED
    )
    token_counts, steps = sorted({tokens for layer in layers for tokens in layer.calls}), []
    for backend in backends:
        for tokens in token_counts:
            calls = [
                (layer.name, *layer.calls[tokens]) for layer in layers if tokens in layer.calls
            ]
            found = [
                (count, own)
                for name, count, rows in calls
                if (own := timed[name, rows].get(backend) or timed[name, rows].get(UNQUANTIZED))
            ]
            if len(found) == len(calls):
                kind = "prefill" if tokens == token_counts[-1] else "decode"
                steps.append(Step(kind, tokens, backend, *_sums(found)))
    return steps


def _sums(calls: list[tuple[int, Measurement]]) -> tuple[float, dict[str, float], float]:
    peers = {}
    for peer in dict.fromkeys(name for _, row in calls for name in row.peer_seconds):
        times = [count * seconds for count, row in calls if (seconds := _peers_seconds(row, peer))]
        if len(times) == len(calls):
            peers[peer] = sum(times)
    ours = [(count * (row.seconds or 0), row.of_ceiling or 0) for count, row in calls]
    return sum(seconds for seconds, _ in ours), peers, sum(s * share for s, share in ours)


def _peers_seconds(row: Measurement, peer: str) -> float | None:
    """For the whole layer. A peer that is only a GEMM is given our quantizer's time."""
    if row.backend == UNQUANTIZED:
        return row.seconds
    if peer in row.peer_seconds:
        is_alone = peer in LINEAR_PEERS["cuda"] and LINEAR_PEERS["cuda"][peer].is_gemm_alone
        whole, gemm = row.seconds or 0, row.gemm_seconds or row.seconds or 0
        return row.peer_seconds[peer] + is_alone * max(0, whole - gemm)
    # Beside any of its FP8 kernels for linear layers, vLLM would run these experts.
    is_fp8 = peer in LINEAR_PEERS["cuda"] and peer != "bf16"
    return row.peer_seconds.get("vllm moe") if is_fp8 else None


def _layer(shard: Shard, count: int, sharding: Sharding, device: torch.device) -> ModelLayer:
    *decode, prefill = TOKENS[device.type]
    calls = {tokens: (count, tokens) for tokens in (*decode, prefill)}
    if is_head(shard.modules[0]):
        calls[prefill] = count, 1  # only a prompt's last token is sampled from
    if shard.modules[0].endswith("kv_b_proj"):  # in decoding, MLA folds it into the attention
        calls = {prefill: calls[prefill]}
    rows = sorted({rows for _, rows in calls.values()})
    label = "+".join([shard.modules[0], *(name.rpartition(".")[2] for name in shard.modules[1:])])
    if (size := _weights(shard) * BYTES_PER_WEIGHT[device.type]) > _memory(device):
        raise CheckpointError(
            f"timing {label} beside its peers would take {in_units(size)}, and there are "
            f"{in_units(_memory(device))}. Pass the --tp that you would serve it with."
        )
    return ModelLayer(f"{count} x {label}", _workload(shard, rows, sharding, device), calls)


def _workload(shard: Shard, rows: list[int], sharding: Sharding, device: torch.device) -> Workload:
    scheme, config = sharding.checkpoint.scheme or Scheme(), sharding.checkpoint.config

    def formats_of(matrix: Matrix) -> Formats:
        if not (encoding := matrix.encoding):
            raise CheckpointError(
                f"{shard.modules[0]} are unquantized, and bench cannot time those"
            )
        return Formats(encoding.name, scheme.operands(encoding, torch.bfloat16).activations.name)

    if isinstance(shard, ExpertsShard):
        if not (top_k := experts_per_token(config)):
            raise CheckpointError("the config has no num_experts_per_tok")
        sizes = shard.experts, *shard.down.padded, top_k
        formats = formats_of(shard.gate_up), formats_of(shard.down)
        model = "E={}, K={}, width {}, top {}".format(*sizes)
        return ExpertsWorkload(model, *sizes, rows, EXPERTS_PEERS[device.type], formats)
    if not shard.matrix.encoding:
        return UnquantizedWorkload(*shard.matrix.shape, rows)
    peers = {name: peer for name, peer in LINEAR_PEERS[device.type].items() if name != "torch.sum"}
    matrix = shard.matrix
    return LinearWorkload(*matrix.shape, rows, peers, formats_of(matrix), matrix.padded)


def _without_numbers(shard: Shard) -> Shard:
    modules = tuple(re.sub(r"^.*?\.\d+\.", "", module) for module in shard.modules)
    return shard._replace(modules=modules)


def _weights(shard: Shard) -> int:
    if isinstance(shard, ExpertsShard):
        return 3 * shard.experts * shard.down.padded[0] * shard.down.padded[1]
    return shard.matrix.padded[0] * shard.matrix.padded[1]


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
