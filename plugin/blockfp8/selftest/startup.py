"""The start-up check: each GPU or AMX kernel proves itself here before it is first used."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import triton

from blockfp8._native import library_path
from blockfp8.backends.base import Backend
from blockfp8.backends.variants import Variant
from blockfp8.selftest.isolation import CheckDidNotRun, Verdict, check, check_isolated
from blockfp8.selftest.subject import Subject

logger = logging.getLogger(__name__)

Variants = Sequence[Variant]


def startup_faults(backend: Backend, device: torch.device, variants: Variants) -> dict[str, str]:
    """What is wrong with each of these variants that may not be used on `device`."""
    faults = _remembered(backend, device, variants)
    if unchecked := [variant.name for variant in variants if variant.name not in faults]:
        logger.info("Checking %d %s kernels on %s, once", len(unchecked), backend.name, device)
        try:
            verdicts = _check(backend, device, unchecked)
        except CheckDidNotRun as cause:
            faults |= dict.fromkeys(unchecked, f"could not be checked, as {cause}")
        else:
            remember(backend, device, verdicts)
            faults |= {verdict.variant: _describe(verdict) for verdict in verdicts}
    return {name: f"{name} {fault}" for name, fault in faults.items() if fault}


def known_faults(backend: Backend, device: torch.device, variants: Variants) -> dict[str, str]:
    """The same from earlier checks alone."""
    faults = _remembered(backend, device, variants)
    return {name: f"{name} {fault}" for name, fault in faults.items() if fault}


def remember(backend: Backend, device: torch.device, verdicts: Sequence[Verdict]) -> None:
    """Caches each verdict, unless it may differ next time."""
    folder = cache_folder(backend, device)
    for verdict in verdicts:
        with suppress(OSError):  # with a read-only cache, the check just runs every time
            folder.mkdir(parents=True, exist_ok=True)
            file = folder / f"{verdict.variant}.json"
            if verdict.is_repeatable:
                file.write_text(json.dumps({"fault": _describe(verdict)}))
            else:
                file.unlink()


def _check(backend: Backend, device: torch.device, names: list[str]) -> list[Verdict]:
    try:
        return list(check_isolated(backend, device, "short", names))
    except CheckDidNotRun as cause:  # as on a card that takes one process, or is full
        logger.info("Checking them in this process, as a second one failed: %s", cause)
        return [check(Subject(backend, backend.variant(device, n), device), "short") for n in names]


def _describe(verdict: Verdict) -> str | None:
    advice = "`blockfp8 verify` checks it again"
    return verdict.fault and f"failed its start-up check ({verdict.fault}); {advice}"


def _remembered(
    backend: Backend, device: torch.device, variants: Variants
) -> dict[str, str | None]:
    if not backend.needs_startup_check(device):
        return dict.fromkeys(variant.name for variant in variants)
    folder, faults = cache_folder(backend, device), {}
    for variant in variants:
        with suppress(OSError, ValueError):
            faults[variant.name] = json.loads((folder / f"{variant.name}.json").read_text())[
                "fault"
            ]
    return faults


def describe_device(device: torch.device) -> dict[str, str]:
    """The card and driver, or the processor."""
    if device.type != "cuda":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {"device": names[0] if names else os.uname().machine}
    name = torch.cuda.get_device_name(device)
    # Only the name of the driver's library gives its full version in every kind of container.
    driver = re.search(r"lib(cuda|amdhip64)\.so\S*", Path("/proc/self/maps").read_text())
    return {"device": name, "driver": driver[0] if driver else "unknown"}


def cache_folder(backend: Backend, device: torch.device) -> Path:
    """For what holds of this card, driver and build."""
    key = hashlib.sha256(
        f"{describe_device(device)} {torch.__version__} {triton.__version__}".encode()
    )
    package = Path(__file__).parents[1]
    sources = [file for part in ("backends", "selftest") for file in (package / part).rglob("*.py")]
    for file in [*sorted(sources), library_path(device.type)]:
        key.update(file.read_bytes() if file else b"")
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_home / "blockfp8" / f"{backend.name}-{key.hexdigest()[:16]}"
