"""Runs `bench` in a subprocess. A kernel that brings it down is excluded, and the rest go on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from blockfp8.measure import bench_experts, bench_linear, bench_q3k, bench_quantizers
from blockfp8.measure.bench import Benchmark, Measurement, Problem
from blockfp8.measure.ceiling import Ceiling
from blockfp8.measure.timing import Effort
from blockfp8.selftest.worker import Send, Worker, WorkerLost, first_line

CANDIDATE_SECONDS = 180.0  # a peer may import vLLM, and compile


class Workload(Protocol):
    """The problems on one weight."""

    @property
    def name(self) -> str: ...

    def problems(self, device: torch.device, effort: Effort) -> Iterator[Problem]: ...


class Result(NamedTuple):
    name: str
    measurements: list[Measurement]
    failure: str | None = None  # that ended it early


def workloads_for(device: torch.device) -> list[Workload]:
    modules = bench_linear, bench_experts, bench_q3k, bench_quantizers
    return [workload for module in modules for workload in module.WORKLOADS[device.type]]


def run_workloads(
    workloads: Sequence[Workload], device: torch.device, effort: Effort, ceiling: Ceiling
) -> Iterator[Result]:
    waiting = list(workloads)
    # For each kind of workload, since one name stands for other kernels in each.
    excluded: dict[type, dict[str, str]] = defaultdict(dict)
    while waiting:
        running = ""
        try:
            with Worker.start(_work, waiting, device, effort, ceiling, excluded) as worker:
                while waiting:
                    match worker.receive(CANDIDATE_SECONDS):
                        case ("running", name):
                            running = name
                        case ("finished", result):
                            waiting.pop(0)
                            yield result
        except WorkerLost as lost:
            if running:
                excluded[type(waiting[0])][running] = f"it {lost}"
            else:
                yield Result(waiting.pop(0).name, [], f"it {lost}")


def _work(
    send: Send,
    workloads: list[Workload],
    device: torch.device,
    effort: Effort,
    ceiling: Ceiling,
    excluded: dict[type, dict[str, str]],
) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    setup_seconds: dict[str, float] = {}

    def announce(name: str) -> None:
        send(("running", name))

    for workload in workloads:
        benchmark = Benchmark(
            device, effort, ceiling, excluded[type(workload)], announce, setup_seconds
        )
        torch.manual_seed(0)
        measurements: list[Measurement] = []
        failure = None
        try:
            for problem in workload.problems(device, effort):
                measurements += benchmark.measure(problem)
        except Exception as error:
            if device.type == "cuda":
                torch.cuda.synchronize()  # raises if the context is lost, and we with it
            failure = first_line(error)
        send(("finished", Result(workload.name, measurements, failure)))
        announce("")
