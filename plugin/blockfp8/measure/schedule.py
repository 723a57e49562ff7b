"""Runs `bench` in a subprocess. A kernel that brings it down is barred, and the rest go on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from blockfp8.backends.worker import Send, Worker, WorkerLost, first_line
from blockfp8.measure import bench_experts, bench_linear, bench_q3k, bench_quantizers
from blockfp8.measure.bench import Contest, Measurement, Track
from blockfp8.measure.ceiling import Ceiling
from blockfp8.measure.timing import Effort

RIVAL_SECONDS = 180.0  # a peer may import vLLM, and compile


class Heat(Protocol):
    """The contests on one weight."""

    @property
    def name(self) -> str: ...

    def contests(self, device: torch.device, effort: Effort) -> Iterator[Contest]: ...


class Result(NamedTuple):
    name: str
    measurements: list[Measurement]
    failure: str | None = None  # that ended it early


def heats_for(device: torch.device) -> list[Heat]:
    modules = bench_linear, bench_experts, bench_q3k, bench_quantizers
    return [heat for module in modules for heat in module.HEATS[device.type]]


def run_heats(
    heats: Sequence[Heat], device: torch.device, effort: Effort, ceiling: Ceiling
) -> Iterator[Result]:
    waiting = list(heats)
    # For each kind of heat, since one name stands for other kernels in each.
    barred: dict[type, dict[str, str]] = defaultdict(dict)
    while waiting:
        running = ""
        try:
            with Worker.start(_work, waiting, device, effort, ceiling, barred) as worker:
                while waiting:
                    match worker.receive(RIVAL_SECONDS):
                        case ("running", name):
                            running = name
                        case ("finished", result):
                            waiting.pop(0)
                            yield result
        except WorkerLost as lost:
            if running:
                barred[type(waiting[0])][running] = f"it {lost}"
            else:
                yield Result(waiting.pop(0).name, [], f"it {lost}")


def _work(
    send: Send,
    heats: list[Heat],
    device: torch.device,
    effort: Effort,
    ceiling: Ceiling,
    barred: dict[type, dict[str, str]],
) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    setup_seconds: dict[str, float] = {}

    def announce(name: str) -> None:
        send(("running", name))

    for heat in heats:
        track = Track(device, effort, ceiling, barred[type(heat)], announce, setup_seconds)
        torch.manual_seed(0)
        measurements: list[Measurement] = []
        failure = None
        try:
            for contest in heat.contests(device, effort):
                measurements += track.race(contest)
        except Exception as error:
            if device.type == "cuda":
                torch.cuda.synchronize()  # raises if the context is lost, and we with it
            failure = first_line(error)
        send(("finished", Result(heat.name, measurements, failure)))
        announce("")
