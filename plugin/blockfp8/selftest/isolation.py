"""Runs a backend's checks in a subprocess, so that a variant's fault hides no other's verdict."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from triton import knobs

from blockfp8.backends.base import Backend
from blockfp8.selftest.subject import Fault, Subject
from blockfp8.selftest.suites import Suite, cases
from blockfp8.selftest.worker import Send, Worker, WorkerKilled, WorkerLost, first_line

# For one op, once it is compiled. A sound one takes milliseconds.
KERNEL_SECONDS = 120.0
# For each other step, such as importing or compiling. A busy machine says nothing of the kernels.
HOST_SECONDS = 1800.0


class CheckDidNotRun(Exception):
    """The check failed for a reason that says nothing about the kernels."""


@dataclass
class Verdict:
    variant: str
    errors: dict[str, float] = field(default_factory=dict)  # of each case that passed
    fault: str | None = None
    # A crash or a time-out may be the machine's doing. Wrong numbers will be wrong again.
    is_repeatable: bool = True


def check_isolated(
    backend: Backend, device: torch.device, suite: Suite, names: Iterable[str]
) -> Iterator[Verdict]:
    """A verdict on each variant. After a fault, a new process takes the variants that are left."""
    variants = list(names)
    while variants:
        try:
            with Worker.start(_work, backend, device, suite, variants) as worker:
                while variants:
                    verdict = _verdict(worker, variants.pop(0))
                    yield verdict
                    if verdict.fault:
                        break
        except WorkerLost as lost:
            raise CheckDidNotRun(f"its process {lost}") from None


def check(subject: Subject, suite: Suite, announce: Callable[[str], object] = str) -> Verdict:
    """In this process, which a kernel that crashes or hangs takes with it."""
    verdict, name = Verdict(subject.variant.name), "setting up"
    try:
        with _torchs_defaults():
            for name, run in cases(subject, suite):
                announce(name)
                verdict.errors[name] = run()
    except Exception as error:
        reason = first_line(error)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in reason:
            raise CheckDidNotRun("there is too little free memory") from None
        verdict.fault, verdict.is_repeatable = f"{name}: {reason}", isinstance(error, Fault)
    return verdict


def _verdict(worker: Worker, variant: str) -> Verdict:
    case, is_in_kernel = "", False
    try:
        while True:
            match worker.receive(KERNEL_SECONDS if is_in_kernel else HOST_SECONDS):
                case ("started", name):
                    case = name
                case ("in kernel", flag):
                    is_in_kernel = flag
                case ("finished", verdict):
                    return verdict
                case ("did not run", cause):
                    raise cause
    except WorkerLost as lost:
        if not is_in_kernel or isinstance(lost, WorkerKilled):
            raise
        return Verdict(variant, fault=f"{case}: it {lost}", is_repeatable=False)


def _work(
    send: Send, backend: Backend, device: torch.device, suite: Suite, variants: list[str]
) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    if reason := backend.load():
        sys.exit(reason)
    # Triton compiles inside the op, as it first meets each kernel.
    knobs.runtime.jit_cache_hook = lambda **_: send(("in kernel", False))
    knobs.runtime.jit_post_compile_hook = lambda **_: send(("in kernel", True))

    try:
        for name in variants:
            variant = backend.variant(device, name)
            subject = Subject(backend, variant, device, partial(_in_kernel, send))
            verdict = check(subject, suite, lambda case: send(("started", case)))
            send(("finished", verdict))
    except CheckDidNotRun as cause:
        send(("did not run", cause))


@contextmanager
def _in_kernel(send: Send) -> Iterator[None]:
    send(("in kernel", True))
    yield
    send(("in kernel", False))


@contextmanager
def _torchs_defaults() -> Iterator[None]:
    """vLLM builds layers with others. The caller's, and its random numbers, come back after."""
    dtype = torch.get_default_dtype()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_default_dtype(torch.float32)
    # In this mode torch fills new tensors with NaN, so an element that no kernel wrote shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)
