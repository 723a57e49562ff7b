"""The one line that says what a model runs on, logged when its last layer has been packed."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from blockfp8._units import in_units
from blockfp8.backends.base import Packed
from blockfp8.formats import fp8
from blockfp8.ops.selection import Choice

logger = logging.getLogger(__name__)


@dataclass
class _Tally:
    layers: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)  # layers on vLLM's own methods
    passed_over: dict[str, str] = field(default_factory=dict)
    padding: int = 0
    packed_bytes: int = 0
    unquantized_bytes: int = 0


# Layers that are not yet packed, with the method that each was given.
_waiting: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_tally = _Tally()


def expect(layer: Any, method: object) -> None:
    _notice_new_model()
    _waiting[layer] = id(method)


def record_other(method: str) -> None:
    _notice_new_model()
    _tally.others[method] += 1


def _notice_new_model() -> None:
    """A layer is being built, and all of one model's are built before any is packed."""
    global _tally
    if _tally.layers:
        _tally = _Tally()
        _waiting.clear()


def record(layer: Any, kind: str, choice: Choice, parts: Sequence[tuple[Packed, int]]) -> None:
    """Each part comes with the number of its weights that are not padding."""
    _waiting.pop(layer, None)
    formats = {packed.encoding.format for packed, _ in parts} - {fp8.FORMAT}  # FP8 goes unsaid
    kind = " ".join([*sorted(format.name for format in formats), kind])
    _tally.layers[f"{kind} layers on {choice.backend.name}"] += 1
    _tally.passed_over |= choice.passed_over
    for packed, weights in parts:
        format = packed.encoding.format
        _tally.padding += packed.codes.nbytes - weights * format.code_bytes // format.columns
        _tally.packed_bytes += packed.codes.nbytes + packed.scales.nbytes
        _tally.unquantized_bytes += weights * layer.params_dtype.itemsize
    # A model may have replaced a layer's method with another.
    if not any(id(other.quant_method) == method for other, method in _waiting.items()):
        logger.info("blockfp8: %s", _describe(_tally))


def _describe(tally: _Tally) -> str:
    layers = ", ".join(f"{count} {what}" for what, count in tally.layers.items())
    reasons = "".join(f" (not {name}: {reason})" for name, reason in tally.passed_over.items())
    padding = f", {in_units(tally.padding)} of it padding," if tally.padding else ""
    others = "".join(f" {n} other layers run on vLLM's {m}." for m, n in tally.others.items())
    return (
        f"{layers}{reasons}. They take {in_units(tally.packed_bytes)}{padding} and save "
        f"{in_units(tally.unquantized_bytes - tally.packed_bytes)} against unquantized weights."
        f"{others}"
    )
