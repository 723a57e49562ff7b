"""Spends a number of bytes on the layers that gain most from a finer format."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.weights import Weight
from blockfp8.convert.output import Output
from blockfp8.convert.steps import Planner


def modules_to_keep_fp8(
    source: Checkpoint, output: Output, divergences: Mapping[str, float], size: int
) -> list[str]:
    """So that `output` grows to at most `size`. `divergences` are those of its weights in Q3_K."""
    target = output.target
    assert target.scheme
    as_fp8 = dict.fromkeys(output.new_q3k, target.scheme.fp8_encodings[0])
    coarse, fine = Planner(source, target), Planner(source, replace(target, encodings=as_fp8))
    by_layer = defaultdict(list)
    for weight in output.new_q3k.values():
        by_layer[weight.layer].append(weight)
    layers = list(by_layer.values())
    offers = [
        (_size(fine, layer) - _size(coarse, layer), sum(divergences.get(w.name, 0) for w in layer))
        for layer in layers
    ]
    chosen = best_within(offers, size - output.size)
    return list(dict.fromkeys(weight.module for index in chosen for weight in layers[index]))


def best_within(offers: Sequence[tuple[int, float]], budget: int) -> list[int]:
    """Of these pairs of bytes and gain, those with most gain in `budget`: a knapsack, exactly."""
    # Each choice here gains more than any smaller one. Layers come in few sizes, so there are few
    # such choices. The last field has a bit for each offer.
    frontier = [(0, 0.0, 0)]
    for index, (cost, gain) in enumerate(offers):
        grown = [
            (size + cost, gained + gain, chosen | 1 << index)
            for size, gained, chosen in frontier
            if size + cost <= budget
        ]
        choices, frontier = sorted(frontier + grown, key=lambda each: (each[0], -each[1])), []
        for choice in choices:
            if not frontier or choice[1] > frontier[-1][1]:
                frontier.append(choice)
    return [index for index in range(len(offers)) if frontier[-1][2] >> index & 1]


def _size(planner: Planner, weights: Iterable[Weight]) -> int:
    groups = (group for weight in weights for group in planner.groups_of(weight.name))
    return sum(header.size for group in groups for header in group.outputs.values())
