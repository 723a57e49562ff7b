"""Runs every kernel variant that this machine has against the definition."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch

from blockfp8.backends.base import Backend
from blockfp8.ops.selection import local_devices
from blockfp8.selftest.isolation import CheckDidNotRun, check_isolated
from blockfp8.selftest.startup import remember


@dataclass(frozen=True)
class Finding:
    backend: str
    device: str
    status: Literal["passed", "failed", "absent"]
    variant: str = ""
    reason: str = ""
    errors: dict[str, float] = field(default_factory=dict)  # of each case that passed


def verify(backends: Iterable[Backend]) -> Iterator[Finding]:
    for backend in backends:
        device = next((device for device in local_devices() if backend.is_for(device)), None)
        if device is None:
            yield Finding(backend.name, "", "absent", reason="torch finds no GPU")
        elif reason := backend.unsupported(device) or backend.load():
            yield Finding(backend.name, str(device), "absent", reason=reason)
        else:
            yield from _verify_variants(backend, device)


def _verify_variants(backend: Backend, device: torch.device) -> Iterator[Finding]:
    names = [variant.name for variant in backend.variants(device)]
    try:
        for verdict in check_isolated(backend, device, "all", names):
            if backend.needs_startup_check(device):
                remember(backend, device, [verdict])
            yield Finding(
                backend.name,
                str(device),
                "failed" if verdict.fault else "passed",
                verdict.variant,
                verdict.fault or "",
                verdict.errors,
            )
    except CheckDidNotRun as cause:
        yield Finding(backend.name, str(device), "failed", reason=f"not checked: {cause}")
