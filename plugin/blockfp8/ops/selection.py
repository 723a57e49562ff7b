"""Chooses a backend for a layer, and keeps the reasons why better ones were passed over."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.cpu import Cpu
from blockfp8.backends.cutlass import Cutlass
from blockfp8.backends.reference import Reference
from blockfp8.backends.triton import Triton
from blockfp8.backends.variants import Operands, Variant, Work
from blockfp8.formats import fp8
from blockfp8.selftest.startup import known_faults, startup_faults

logger = logging.getLogger(__name__)

BACKENDS = {backend.name: backend for backend in (Cutlass(), Triton(), Cpu(), Reference())}
USUAL_OPERANDS = Operands(fp8.BLOCKWISE, fp8.E4M3, torch.bfloat16)

# Gives the fault of each of these variants that has one.
Check = Callable[[Backend, torch.device, tuple[Variant, ...]], dict[str, str]]


class NoBackend(ValueError):
    """None of those that may be chosen can run on a GPU."""


class Choice(NamedTuple):
    backend: Backend
    passed_over: dict[str, str]  # the better backends for this kind of device, with the reason


def choose(
    device: torch.device, work: Work, operands: Sequence[Operands], name: str | None = None
) -> Choice:
    """The best backend for a layer's GEMMs, or the one named, which is never swapped."""
    if name is None:
        return _best(device, work, operands, _faults)
    if name not in BACKENDS:
        raise ValueError(f"there is no backend named {name!r}; choose from {', '.join(BACKENDS)}")
    if not BACKENDS[name].is_for(device):
        raise ValueError(f"the {name} backend does not run on {device}")
    if reason := _objection(BACKENDS[name], device, work, operands, _faults):
        raise ValueError(f"the {name} backend cannot be used: {reason}")
    return Choice(BACKENDS[name], {})


def foresee(device: torch.device, work: Work, operands: Sequence[Operands]) -> Backend:
    """What `choose` will give, without waiting for a start-up check that has not yet run."""
    return _best(device, work, operands, known_faults).backend


def usable_variants(
    backend: Backend, device: torch.device, work: Work, operands: Operands
) -> list[Variant]:
    variants = _taking(backend, device, work, operands)
    return [each for each in variants if each.name not in _faults(backend, device, variants)]


def local_devices() -> list[torch.device]:
    """The current GPU, if there is one, and the CPU."""
    gpus = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_available() else []
    return [*gpus, torch.device("cpu")]


def available_backends() -> list[str]:
    """The backends that work on this machine, best first."""
    layer = Work.LINEAR, [USUAL_OPERANDS], _faults
    return [
        backend.name
        for backend in BACKENDS.values()
        if any(backend.is_for(d) and not _objection(backend, d, *layer) for d in local_devices())
    ]


def _best(device: torch.device, work: Work, operands: Sequence[Operands], check: Check) -> Choice:
    passed_over: dict[str, str] = {}
    for backend in BACKENDS.values():
        # On a GPU, the reference backend would only hide that the others have failed.
        if backend.is_for(device) and not (device.type == "cuda" and backend.name == "reference"):
            if not (reason := _objection(backend, device, work, operands, check)):
                return Choice(backend, passed_over)
            passed_over[backend.name] = reason
    reasons = "; ".join(f"not {name}: {reason}" for name, reason in passed_over.items())
    raise NoBackend(
        f"no backend can run this layer on {device} ({reasons}). The reference backend would, very "
        "slowly, if you name it."
    )


def _objection(
    backend: Backend, device: torch.device, work: Work, operands: Sequence[Operands], check: Check
) -> str | None:
    if reason := _absence(backend, device):
        return reason
    for each in operands:
        if not (variants := _taking(backend, device, work, each)):
            return f"it has no {(work.name or '').lower()} kernel for {each}"
        if len(faults := check(backend, device, variants)) == len(variants):
            return next(iter(faults.values()))
    return None


@cache
def _taking(
    backend: Backend, device: torch.device, work: Work, operands: Operands
) -> tuple[Variant, ...]:
    return tuple(v for v in backend.variants(device) if v.work & work and v.takes(operands))


@cache  # here and below, so that each warning is given once
def _absence(backend: Backend, device: torch.device) -> str | None:
    if reason := backend.unsupported(device):
        return reason
    if reason := backend.load():
        logger.warning("Not using blockfp8's %s backend: %s", backend.name, reason)
    return reason


@cache
def _faults(
    backend: Backend, device: torch.device, variants: tuple[Variant, ...]
) -> dict[str, str]:
    faults = startup_faults(backend, device, variants)
    for fault in faults.values():
        logger.warning("Not using a kernel of blockfp8's %s backend: %s", backend.name, fault)
    return faults
