"""The layers that can be given a finer format one by one, and what that would cost."""

import math
from collections import defaultdict
from typing import NamedTuple

from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.roles import fused_with, is_cut_by_column
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats import q3k
from blockfp8.formats.base import Encoding
from blockfp8.measure.served import served_weights


class Layer(NamedTuple):
    """What vLLM runs as one: a linear layer with all its fused parts, or a layer's experts."""

    modules: tuple[str, ...]  # as the checkpoint names them
    encodings: tuple[Encoding, ...]  # experts have a second for their down projections
    pow2: bool
    extra_bytes: int  # that the next finer format takes: FP8 for Q3_K, and 16 bits for FP8

    @property
    def is_q3k(self) -> bool:
        return q3k.ENCODING in self.encodings

    @property
    def name(self) -> str:
        """Such as `model.layers.0.mlp.gate_proj+up_proj`."""
        return "+".join([self.modules[0], *(each.rpartition(".")[2] for each in self.modules[1:])])


def quantized_layers(checkpoint: Checkpoint) -> list[Layer]:
    """Those that are served quantized, unless `ignore` names them."""
    groups = defaultdict(list)
    for weight in served_weights(checkpoint):
        if weight.encoding:
            groups[weight.layer].append(weight)
    pow2 = bool(checkpoint.scheme and checkpoint.scheme.pow2)
    return [_layer(group, pow2) for group in groups.values()]


def _layer(weights: list[Weight], pow2: bool) -> Layer:
    weights.sort(key=lambda weight: fused_with(weight.projection).index(weight.projection))
    encodings = {
        weight.is_expert and is_cut_by_column(weight.projection): weight.encoding
        for weight in weights
        if weight.encoding
    }
    # Of experts that are only partly Q3_K, the rest is FP8 already.
    coarsest = [weight for weight in weights if weight.format is q3k.FORMAT] or weights
    return Layer(
        modules=tuple(dict.fromkeys(weight.module for weight in weights)),
        encodings=tuple(encodings[is_down] for is_down in sorted(encodings)),
        pow2=pow2,
        extra_bytes=sum(map(_extra_bytes, coarsest)),
    )


def _extra_bytes(weight: Weight) -> int:
    count = math.prod(weight.shape)
    return count - weight.header.size if weight.format is q3k.FORMAT else count
