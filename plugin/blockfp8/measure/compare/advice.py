"""Chooses the layers whose finer format buys the most accuracy for the bytes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from blockfp8.checkpoint.model import Checkpoint
from blockfp8.convert.budget import best_within
from blockfp8.measure.compare.layers import Layer

DEFAULT_SHARE = 0.1  # of what a finer format for every layer would take


class LayerError(NamedTuple):
    layer: Layer
    kl: float  # the mean divergence that it adds by itself, in nats


class Advice(NamedTuple):
    option: Literal["ignore", "--ignore", "--keep-fp8"]  # serving's, or one of convert's
    errors: list[LayerError]  # of the layers to name in it
    share: float  # theirs, of all layers' errors
    budget: int

    @property
    def modules(self) -> list[str]:
        return [module for error in self.errors for module in error.layer.modules]

    @property
    def extra_bytes(self) -> int:
        return sum(error.layer.extra_bytes for error in self.errors)


def advise(
    errors: Sequence[LayerError], served: Checkpoint, source: Checkpoint, budget: int | None
) -> Advice | None:
    """None if `source` has no finer weights to offer."""
    option: Literal["ignore", "--ignore", "--keep-fp8"]
    if q3k := [error for error in errors if error.layer.is_q3k]:
        option, candidates = "--keep-fp8", q3k
    elif errors and not source.scheme:
        option, candidates = "--ignore" if served.scheme else "ignore", list(errors)
    else:
        return None
    if budget is None:
        budget = round(DEFAULT_SHARE * sum(error.layer.extra_bytes for error in candidates))
    chosen = best_layers(candidates, budget)
    share = sum(error.kl for error in chosen) / (sum(error.kl for error in errors) or 1)
    return Advice(option, chosen, share, budget)


def best_layers(errors: Sequence[LayerError], budget: int) -> list[LayerError]:
    """The greatest sum of errors whose extra bytes fit `budget`."""
    offers = [(layer.extra_bytes, kl) for layer, kl in errors]
    return [errors[index] for index in best_within(offers, budget)]
