"""Runs a backend's checks in a subprocess, so that a variant's fault hides no other's verdict."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch

from blockfp8.backends import checks
from blockfp8.backends.base import Backend
from blockfp8.backends.checks.subject import Fault, Subject
from blockfp8.backends.worker import Send, Worker, WorkerLost, first_line

Suite = Literal["short_cases", "all_cases"]

# A case includes compiling its Triton kernels, perhaps while other ranks compile theirs.
CASE_SECONDS = 120.0
START_SECONDS = 300.0


class CheckDidNotRun(Exception):
    """The check failed for a reason that says nothing about the kernels."""


@dataclass
class Verdict:
    variant: str
    errors: dict[str, float] = field(default_factory=dict)  # of each case that passed
    fault: str | None = None
    # A crash or a time-out may be the machine's doing. Wrong numbers will be wrong again.
    is_repeatable: bool = True


def check_isolated(backend: Backend, device: torch.device, suite: Suite) -> Iterator[Verdict]:
    """A verdict on each variant. After a fault, a new process takes the variants that are left."""
    variants = backend.variants(device)
    while variants:
        try:
            with Worker.start(_work, type(backend), device, suite, variants) as worker:
                worker.receive(START_SECONDS)
                while variants:
                    verdict = _verdict(worker, variants.pop(0))
                    yield verdict
                    if verdict.fault:
                        break
        except WorkerLost as lost:
            raise CheckDidNotRun(f"its process {lost}") from None


def _verdict(worker: Worker, variant: str) -> Verdict:
    verdict, case = Verdict(variant), "setting up"
    try:
        while True:
            match worker.receive(CASE_SECONDS):
                case ("started", name):
                    case = name
                case ("passed", error):
                    verdict.errors[case] = error
                case ("failed", reason, is_repeatable):
                    verdict.fault, verdict.is_repeatable = f"{case}: {reason}", is_repeatable
                    break
                case ("out of memory",):
                    raise CheckDidNotRun("the device has too little free memory")
                case ("finished",):
                    break
    except WorkerLost as lost:
        verdict.fault, verdict.is_repeatable = f"{case}: it {lost}", False
    return verdict


def _work(
    send: Send, kind: type[Backend], device: torch.device, suite: Suite, variants: list[str]
) -> None:
    backend = kind()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    if reason := backend.load():
        sys.exit(reason)
    # In this mode torch fills new tensors with NaN, so an element that no kernel wrote shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    send(("ready",))

    try:
        for variant in variants:
            torch.manual_seed(0)
            for case in getattr(checks, suite)(Subject(backend, variant, device)):
                send(("started", case.name))
                send(("passed", case.run()))
            send(("finished",))
    except Exception as error:
        reason = first_line(error)
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in reason:
            send(("out of memory",))
        else:
            send(("failed", reason, isinstance(error, Fault)))
