"""Runs the checks in a subprocess, since a bad kernel can hang or poison its CUDA context."""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Literal

import torch

from blockfp8.backends import checks
from blockfp8.backends.base import Backend
from blockfp8.backends.checks.subject import Fault, Subject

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
        with _Worker.start(backend, device, suite, variants) as worker:
            while variants:
                verdict = worker.verdict(variants.pop(0))
                yield verdict
                if verdict.fault:
                    break


class _WorkerLost(Exception):
    pass


@dataclass
class _Worker:
    process: subprocess.Popen[bytes]
    events: Connection
    output: IO[bytes]

    @classmethod
    @contextmanager
    def start(
        cls, backend: Backend, device: torch.device, suite: Suite, variants: list[str]
    ) -> Iterator["_Worker"]:
        # Not multiprocessing's Process: vLLM's workers are daemons, which may not start one.
        events, sender = Pipe(duplex=False)
        target = f"{type(backend).__module__}:{type(backend).__qualname__}"
        arguments = [str(sender.fileno()), target, str(device), suite, *variants]
        with events, tempfile.TemporaryFile() as output:
            try:
                with sender:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, *arguments],
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                        pass_fds=[sender.fileno()],
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                    )
            except OSError as error:
                raise CheckDidNotRun(f"its process did not start: {error}") from error
            try:
                worker = cls(process, events, output)
                worker._await_ready()
                yield worker
            finally:
                process.kill()
                process.wait()

    def verdict(self, variant: str) -> Verdict:
        verdict, case = Verdict(variant), "setting up"
        try:
            while True:
                match self._receive(CASE_SECONDS):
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
        except _WorkerLost as lost:
            verdict.fault, verdict.is_repeatable = f"{case}: it {lost}", False
        return verdict

    def _await_ready(self) -> None:
        try:
            self._receive(START_SECONDS)
        except _WorkerLost as lost:
            raise CheckDidNotRun(f"its process {lost}") from None

    def _receive(self, seconds: float) -> tuple:
        if not self.events.poll(seconds):
            raise _WorkerLost(f"did not finish in {seconds:g} s")
        try:
            return self.events.recv()
        except EOFError:
            status = self.process.wait()
            self.output.seek(0)
            last_line = self.output.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise _WorkerLost(f"crashed ({cause}) {last_line}".strip()) from None


def _work(descriptor: str, target: str, device_name: str, suite: str, *variants: str) -> None:
    events = Connection(int(descriptor), readable=False)
    backend, device = pkgutil.resolve_name(target)(), torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    if reason := backend.load():
        sys.exit(reason)
    # In this mode torch fills new tensors with NaN, so an element that no kernel wrote shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    events.send(("ready",))

    try:
        for variant in variants:
            torch.manual_seed(0)
            for case in getattr(checks, suite)(Subject(backend, variant, device)):
                events.send(("started", case.name))
                events.send(("passed", case.run()))
            events.send(("finished",))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or repr(error)
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in reason:
            events.send(("out of memory",))
        else:
            events.send(("failed", reason, isinstance(error, Fault)))


if __name__ == "__main__":
    _work(*sys.argv[1:])
