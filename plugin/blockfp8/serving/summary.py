"""The one line that says what a model runs on, logged when its last layer has been packed."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakSet

import torch

from blockfp8.backends.base import Packed
from blockfp8.backends.selection import Choice

logger = logging.getLogger(__name__)


@dataclass
class _Tally:
    layers: Counter[str] = field(default_factory=Counter)
    passed_over: dict[str, str] = field(default_factory=dict)
    padding: int = 0
    packed_bytes: int = 0
    unquantized_bytes: int = 0


_waiting: WeakSet[object] = WeakSet()
_tally = _Tally()


def expect(method: object) -> None:
    global _tally
    if not _waiting:  # the first layer of another model
        _tally = _Tally()
    _waiting.add(method)


def record(
    method: object, choice: Choice, weights: int, dtype: torch.dtype, packed: Packed
) -> None:
    if method not in _waiting:  # a reload
        return
    _waiting.remove(method)
    _tally.layers[choice.backend.name] += 1
    _tally.passed_over |= choice.passed_over
    _tally.padding += packed.codes.numel() - weights
    _tally.packed_bytes += packed.codes.nbytes + packed.scales.nbytes
    _tally.unquantized_bytes += weights * dtype.itemsize
    if not _waiting:
        logger.info("blockfp8: %s", _describe(_tally))


def _describe(tally: _Tally) -> str:
    layers = ", ".join(f"{count} linear layers on {name}" for name, count in tally.layers.items())
    reasons = "".join(f" (not {name}: {reason})" for name, reason in tally.passed_over.items())
    padding = f", {_size(tally.padding)} of it padding," if tally.padding else ""
    return (
        f"{layers}{reasons}. They take {_size(tally.packed_bytes)}{padding} and save "
        f"{_size(tally.unquantized_bytes - tally.packed_bytes)} against unquantized weights."
    )


def _size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
