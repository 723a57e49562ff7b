"""The start-up check: a GPU backend proves its kernels on this card before it is first used."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
import triton

from blockfp8._native import library_path
from blockfp8.backends.base import Backend
from blockfp8.selftest.isolation import CheckDidNotRun, Verdict, check_here, check_isolated

logger = logging.getLogger(__name__)


def startup_fault(backend: Backend, device: torch.device) -> str | None:
    """What is wrong with the backend's kernels on `device`, or None."""
    try:
        fault = _cached_fault(backend, device)
    except (OSError, ValueError):
        logger.info("Checking the %s kernels on %s, once for this build", backend.name, device)
        try:
            fault = remember(backend, device, _first_failure(backend, device))
        except CheckDidNotRun as cause:
            return f"its start-up check could not run, as {cause}"
    return fault and f"it failed its start-up check ({fault}); `blockfp8 verify` checks it again"


def _first_failure(backend: Backend, device: torch.device) -> Verdict | None:
    def first(verdicts: Iterable[Verdict]) -> Verdict | None:
        return next((verdict for verdict in verdicts if verdict.fault), None)

    try:
        return first(check_isolated(backend, device, "short_cases"))
    except CheckDidNotRun as cause:  # as on a card that takes one process, or is full
        logger.info("Checking them in this process, as a second one failed: %s", cause)
        return first(check_here(backend, device, "short_cases"))


def has_failed_before(backend: Backend, device: torch.device) -> bool:
    with suppress(OSError, ValueError):
        return _cached_fault(backend, device) is not None
    return False


def _cached_fault(backend: Backend, device: torch.device) -> str | None:
    return json.loads(_verdict_file(backend, device).read_text())["fault"]


def remember(backend: Backend, device: torch.device, failed: Verdict | None) -> str | None:
    """Caches a backend's verdict, unless it may differ next time. Returns the fault, if any."""
    fault = f"{failed.variant}, {failed.fault}" if failed else None
    file = _verdict_file(backend, device)
    with suppress(OSError):  # with a read-only cache, the check just runs every time
        file.parent.mkdir(parents=True, exist_ok=True)
        if failed and not failed.is_repeatable:
            file.unlink()
        else:
            file.write_text(json.dumps({"fault": fault}))
    return fault


def describe_device(device: torch.device) -> dict[str, str]:
    """The card and driver, or the processor."""
    if device.type != "cuda":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {"device": names[0] if names else os.uname().machine}
    name = torch.cuda.get_device_name(device)
    # Only the name of the driver's library gives its full version in every kind of container.
    driver = re.search(r"lib(cuda|amdhip64)\.so\S*", Path("/proc/self/maps").read_text())
    return {"device": name, "driver": driver[0] if driver else "unknown"}


def _verdict_file(backend: Backend, device: torch.device) -> Path:
    key = hashlib.sha256(
        f"{describe_device(device)} {torch.__version__} {triton.__version__}".encode()
    )
    package = Path(__file__).parents[1]
    sources = [file for part in ("backends", "selftest") for file in (package / part).rglob("*.py")]
    for file in [*sorted(sources), library_path("cuda")]:
        key.update(file.read_bytes() if file else b"")
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_home / "blockfp8" / f"{backend.name}-{key.hexdigest()[:16]}.json"
