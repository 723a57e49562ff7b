"""What each rank holds of a checkpoint's layers, by vLLM's usual rules."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import Checkpoint, ModelConfig
from blockfp8.checkpoint.roles import (
    TIED_HEAD,
    fused_with,
    is_cut_by_column,
    is_embedding_or_head,
    is_router,
    tower_of,
)
from blockfp8.checkpoint.weights import Weight, joint_encoding
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import ceil_div
from blockfp8.formats.grid import cover, expert_share, stack_rows
from blockfp8.measure.served import served_weights

_BY_KV_HEAD = {"k_proj", "v_proj", "wk", "wv"}
_REPLICATED = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv_a_with_mqa|indexer\.\w+)$")
_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)$|^output$")
# vLLM builds their embeddings and head on every pipeline stage.
_ENDS_ON_EVERY_STAGE = {
    *("bloom", "chatglm", "cohere", "cohere2", "cohere2_moe", "falcon", "gemma2", "gemma4"),
    *("gemma4_text", "gpt2", "granitemoe", "granitemoeshared", "internlm2", "lfm2", "lfm2_moe"),
    *("minicpm", "mixtral", "opt", "phimoe"),
}

Shape = tuple[int, int]


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: bool = False  # ranks hold whole experts, and not a part of each

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def options(self) -> list[str]:
        """For `vllm serve`."""
        sizes = {"tensor": self.tp, "pipeline": self.pp, "data": self.dp}
        words = [[f"--{kind}-parallel-size", str(n)] for kind, n in sizes.items() if n > 1]
        return [word for pair in words for word in pair] + ["--enable-expert-parallel"] * self.ep

    def ranks(self) -> list["Rank"]:
        """In vLLM's order."""
        places = product(range(self.dp), range(self.pp), range(self.tp))
        return [Rank(self, *place) for place in places]


class Rank(NamedTuple):
    layout: Layout
    dp: int
    pp: int
    tp: int


class Matrix(NamedTuple):
    """A rank's part of a weight, or of each of its experts'."""

    shape: Shape  # [outputs, inputs]
    padded: Shape  # out to the checkpoint's blocks
    encoding: Encoding | None  # None if it stays unquantized


class LinearShard(NamedTuple):
    """Of a linear layer with all its fused parts, or of embeddings."""

    modules: tuple[str, ...]
    matrix: Matrix


class ExpertsShard(NamedTuple):
    modules: tuple[str, ...]
    experts: int  # on this rank
    gate_up: Matrix
    down: Matrix


Shard = LinearShard | ExpertsShard


class _Experts(NamedTuple):
    module: str
    experts: int
    hidden: int
    width: int
    has_gate: bool
    encodings: tuple[Encoding | None, Encoding | None]


def layer_of(name: str) -> int | None:
    """The number of the language model's layer that a tensor is in."""
    found = _LAYER.search(name)
    return int(found[1]) if found and not tower_of(name) else None


def experts_per_token(config: ModelConfig) -> int | None:
    return config.count("num_experts_per_tok", "moe_topk", "top_k_experts", "moe_k")


def is_head(module: str) -> bool:
    return bool(_HEAD.search(module))


class Sharding:
    """Draft layers, which vLLM loads only on demand, are left out."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, config = checkpoint, checkpoint.config
        numbers = (layer_of(name) or 0 for name in checkpoint.headers)
        self.layers = config.count("num_hidden_layers", "n_layers") or 1 + max(numbers, default=0)
        self.heads = config.count("num_attention_heads", "n_heads", "n_head")
        shared = 1 if config.text.get("multi_query") else None
        self.kv_heads = config.count("num_key_value_heads", "n_kv_heads") or shared or self.heads

        self.weights = [w for w in served_weights(checkpoint) if not self.is_draft(w.name)]
        is_tied = config.text.get("tie_word_embeddings", config.fields.get("tie_word_embeddings"))
        self.is_tied = bool(is_tied) or not any(is_head(w.module) for w in self.weights)
        linear, experts = defaultdict(list), defaultdict(list)
        for weight in self.weights:
            if weight.is_expert:
                experts[weight.module].append(weight)
            elif not (self.is_tied and weight.module == TIED_HEAD):
                linear[weight.kernel, bool(weight.encoding)].append(weight)
        for parts in linear.values():
            parts.sort(key=lambda weight: fused_with(weight.projection).index(weight.projection))
        self._linear = list(linear.values())
        self._experts = [self._summarize(weights) for weights in experts.values()]

    def is_draft(self, name: str) -> bool:
        return name.startswith("mtp.") or (layer_of(name) or 0) >= self.layers

    def objection(self, layout: Layout) -> str | None:
        """Why vLLM would refuse it, or None."""
        tp, heads = layout.tp, self.heads or layout.tp
        kv_heads = self.kv_heads or tp
        if heads % tp or max(kv_heads, tp) % min(kv_heads, tp):
            return (
                f"{heads} attention heads, with {kv_heads} for keys, do not divide among {tp} ranks"
            )
        if layout.pp > self.layers:
            return f"{self.layers} layers are too few for {layout.pp} pipeline stages"
        if layout.ep and not self._experts:
            return "expert parallelism needs a model with experts"
        return None

    def stage(self, number: int, stages: int) -> range:
        """Its layers. Those left over go to the stages before the last, from the back."""
        each, extra = divmod(self.layers, stages)
        sizes = [each + (stages - 1 - extra <= index < stages - 1) for index in range(stages)]
        return range(sum(sizes[:number]), sum(sizes[: number + 1]))

    def holds(self, rank: Rank, name: str) -> bool:
        """Whether a tensor or module belongs to the rank's pipeline stage."""
        if (stages := rank.layout.pp) == 1:
            return True
        if (layer := layer_of(f"{name}.")) is not None:
            return layer in self.stage(rank.pp, stages)
        is_on_all = self.checkpoint.config.model_type in _ENDS_ON_EVERY_STAGE
        if is_on_all or tower_of(name) or not is_embedding_or_head(name):
            return True
        is_last = rank.pp == stages - 1
        return is_last if is_head(name) else rank.pp == 0 or (is_last and self.is_tied)

    def shards(self, rank: Rank) -> Iterator[Shard]:
        if objection := self.objection(rank.layout):
            raise CheckpointError(objection)
        for parts in self._linear:
            if self.holds(rank, parts[0].module):
                yield self._linear_shard(parts, rank)
        for experts in self._experts:
            if self.holds(rank, experts.module):
                yield _experts_shard(experts, rank)

    def _summarize(self, weights: list[Weight]) -> _Experts:
        downs = [weight for weight in weights if is_cut_by_column(weight.projection)] or weights
        gates = [weight for weight in weights if not is_cut_by_column(weight.projection)] or weights
        count = sum(weight.shape[0] if weight.is_stack else 1 for weight in downs)
        has_gate = {weight.projection for weight in gates} != {"up_proj"}
        encodings = _encoding(gates), _encoding(downs)
        return _Experts(downs[0].module, count, *downs[0].matrix_shape, has_gate, encodings)

    def _linear_shard(self, parts: list[Weight], rank: Rank) -> LinearShard:
        first, layout = parts[0], rank.layout
        # With all three, the ranks share out a shared expert's tokens and not its weights.
        is_by_token = layout.ep and layout.dp > 1 and _SHARED_EXPERT.search(first.module)
        if is_by_token or _REPLICATED.search(first.module) or is_router(first.module):
            rank = Rank(Layout(), 0, 0, 0)
        if is_cut_by_column(first.projection):
            runs = [(0, first.matrix_shape[0])]
            first_column, columns = _share(rank, first.matrix_shape[1], rank.layout.tp)
        else:
            runs = [run for weight in parts for run in self._rows(weight, rank)]
            first_column, columns = 0, first.matrix_shape[1]
        shape = padded = sum(size for _, size in runs), columns
        if encoding := _encoding(parts):
            height = stack_rows(runs, encoding.block[0])[-1] + runs[-1][1]
            padded = height, cover(first_column, columns, encoding.format.columns).lead + columns
        return LinearShard(tuple(w.module for w in parts), Matrix(shape, padded, encoding))

    def _rows(self, weight: Weight, rank: Rank) -> list[tuple[int, int]]:
        """The first row and the size of its share of each part of `weight`."""
        rows, name, tp = weight.matrix_shape[0], weight.projection, rank.layout.tp
        heads, kv_heads = self.heads or tp, self.kv_heads or tp
        kv_ways = min(tp, kv_heads)
        parts = [(rows, kv_ways if name in _BY_KV_HEAD else tp)]
        if name in ("gate_up_proj", "input_linear"):
            parts = [(rows // 2, tp)] * 2
        if name == "qkv_proj":
            keys = rows * kv_heads // (heads + 2 * kv_heads)
            parts = [(rows - 2 * keys, tp), (keys, kv_ways), (keys, kv_ways)]
        if name == "in_proj" and (mixer := self._mamba_sizes(weight)):
            inner, heads = mixer  # its gate and input, two projections of its state, and its steps
            state = (rows - 2 * inner - heads) // 2
            parts = [(size, tp) for size in (inner, inner, state, state, heads)]
        starts = (sum(size for size, _ in parts[:index]) for index in range(len(parts)))
        shares = (_share(rank, size, ways) for size, ways in parts)
        return [(start + first, size) for start, (first, size) in zip(starts, shares, strict=True)]

    def _mamba_sizes(self, in_proj: Weight) -> tuple[int, int] | None:
        """The channels and heads of a Mamba-2 mixer."""
        mixer = in_proj.module.removesuffix(".in_proj")
        decay = self.checkpoint.headers.get(f"{mixer}.A_log")
        out = self.checkpoint.weights.get(f"{mixer}.out_proj.weight")
        return (out.shape[1], decay.shape[0]) if out and decay and len(decay.shape) == 1 else None


def _encoding(weights: list[Weight]) -> Encoding | None:
    return joint_encoding(weights) if any(weight.encoding for weight in weights) else None


def _share(rank: Rank, size: int, ways: int) -> tuple[int, int]:
    each = ceil_div(size, ways)
    return each * (rank.tp * ways // rank.layout.tp), each


def _experts_shard(experts: _Experts, rank: Rank) -> ExpertsShard:
    """They are divided among all the ranks of a stage, also the data-parallel ones."""
    module, count, hidden, width, has_gate, (first, second) = experts
    place, ways = rank.dp * rank.layout.tp + rank.tp, rank.layout.dp * rank.layout.tp
    if rank.layout.ep:
        count, place, ways = count // ways + (place < count % ways), 0, 1
    own = padded = ceil_div(width, ways)
    if second:
        unit = second.format.columns
        own = len(expert_share(module, width, place, ways, unit))
        padded = ceil_div(own, unit) * unit
    gate_up = Matrix(((1 + has_gate) * own, hidden), ((1 + has_gate) * padded, hidden), first)
    return ExpertsShard((module,), count, gate_up, Matrix((hidden, own), (hidden, padded), second))
