"""Chooses a backend for a layer, and keeps the reasons why better ones were passed over."""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.cpu import Cpu
from blockfp8.backends.cutlass import Cutlass
from blockfp8.backends.reference import Reference
from blockfp8.backends.triton import Triton
from blockfp8.formats.fp8 import REAL_DTYPES, Block
from blockfp8.selftest.startup import has_failed_before, startup_fault

logger = logging.getLogger(__name__)

BACKENDS = {backend.name: backend for backend in (Cutlass(), Triton(), Cpu(), Reference())}


class NoBackend(ValueError):
    """None of those that may be chosen can run on a GPU."""


class Choice(NamedTuple):
    backend: Backend
    passed_over: dict[str, str]  # the better backends for this kind of device, with the reason


def choose(
    device: torch.device,
    block: Block,
    dtype: torch.dtype,
    name: str | None,
    weight_only: bool = False,
) -> Choice:
    """The best backend that works, or the one named, which is never swapped for another."""

    def objection(backend: Backend) -> str | None:
        return _declines(backend, block, dtype, weight_only) or _unusable(backend, device)

    if name is not None:
        backend = backend_named(name)
        if not backend.is_for(device):
            raise ValueError(f"the {name} backend does not run on {device}")
        if reason := objection(backend):
            raise ValueError(f"the {name} backend cannot be used: {reason}")
        return Choice(backend, {})

    return _best(device, objection)


def foresee(
    device: torch.device, block: Block, dtype: torch.dtype, weight_only: bool = False
) -> Backend:
    """What `choose` will give, without waiting for a start-up check that has not yet run."""

    def objection(backend: Backend) -> str | None:
        declined = _declines(backend, block, dtype, weight_only)
        if reason := declined or backend.unsupported(device) or backend.load():
            return reason
        has_failed = backend.needs_startup_check(device) and has_failed_before(backend, device)
        return "it failed its start-up check" if has_failed else None

    return _best(device, objection).backend


def _best(device: torch.device, objection: Callable[[Backend], str | None]) -> Choice:
    passed_over: dict[str, str] = {}
    for backend in BACKENDS.values():
        # On a GPU, the reference backend would only hide that the others have failed.
        if backend.is_for(device) and not (device.type == "cuda" and backend.name == "reference"):
            if not (reason := objection(backend)):
                return Choice(backend, passed_over)
            passed_over[backend.name] = reason
    reasons = "; ".join(f"not {name}: {reason}" for name, reason in passed_over.items())
    raise NoBackend(
        f"no backend can run this layer on {device} ({reasons}). The reference backend would, very "
        "slowly, if you name it."
    )


def choose_for_dtypes(
    device: torch.device, block: Block, dtype: torch.dtype | None, name: str | None
) -> tuple[Backend, dict[torch.dtype, Backend]]:
    """The backend for `dtype`, or else for bfloat16, and who runs its packing for each dtype."""
    if dtype is not None and dtype not in REAL_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    best = choose(device, block, dtype or torch.bfloat16, name).backend
    backends = {}
    for candidate in (dtype,) if dtype else REAL_DTYPES:
        if not best.declines(block, candidate):
            backends[candidate] = best
        elif name is None:
            backends[candidate] = choose(device, block, candidate, name).backend
            assert backends[candidate].packing == best.packing
    return best, backends


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"there is no backend named {name!r}; choose from {', '.join(BACKENDS)}")
    return BACKENDS[name]


def local_devices() -> list[torch.device]:
    """The current GPU, if there is one, and the CPU."""
    gpus = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_available() else []
    return [*gpus, torch.device("cpu")]


def available_backends() -> list[str]:
    """The backends that work on this machine, best first."""
    return [
        backend.name
        for backend in BACKENDS.values()
        if any(backend.is_for(d) and not _unusable(backend, d) for d in local_devices())
    ]


def _declines(backend: Backend, block: Block, dtype: torch.dtype, weight_only: bool) -> str | None:
    if weight_only and not backend.has_weight_only_ops:
        return "it takes FP8 activations, and this checkpoint's are unquantized"
    return backend.declines(block, dtype)


@cache  # so that each warning is given once
def _unusable(backend: Backend, device: torch.device) -> str | None:
    if reason := backend.unsupported(device):
        return reason
    reason = backend.load()
    if not reason and backend.needs_startup_check(device):
        reason = startup_fault(backend, device)
    if reason:
        logger.warning("Not using blockfp8's %s backend: %s", backend.name, reason)
    return reason
