"""Holds a server on loopback under many clients, good and bad, and fails if it falters."""

import asyncio
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
from rich.console import Console
from rich.progress import track

from evals import command
from evals.clients import ABANDONED, CONTEXT, REFUSED, Client, Fault, idle_answers
from evals.server import QUANTIZED, Server, ServerError, serve

MEMORY_SAMPLES = 20
MOST_GROWTH = 1.05  # of the peak in the last quarter over that in the second
REQUEST_SECONDS = 600


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    memory_gib: list[float] = field(default_factory=list)

    def count(self, ending: str) -> int:
        return sum(count for outcome, count in self.outcomes.items() if outcome.endswith(ending))

    @property
    def growth(self) -> float:
        quarter = len(self.memory_gib) // 4
        return max(self.memory_gib[-quarter:]) / max(self.memory_gib[quarter : 2 * quarter])


def main() -> int:
    parser = command.parser(__doc__)
    parser.add_argument("--clients", type=command.positive, default=64)
    parser.add_argument("--seconds", type=command.positive, default=600)
    options, engine_args = parser.parse_known_args()

    with serve(options.model, "--max-model-len", CONTEXT, *engine_args, *QUANTIZED) as server:
        report = asyncio.run(apply_load(server, options.clients, options.seconds))
        if not server.is_healthy():
            raise ServerError(f"{server.log}\nFAILED: the server died under load.")
        report.faults.update(f"{name} outlived the server" for name in server.stop())
    if report.growth > MOST_GROWTH:
        report.faults[f"memory grew by {report.growth - 1:.0%}"] += 1

    command.print_table([("request", "count"), *sorted(report.outcomes.items())])
    print("\nMemory, GiB:", *(f"{size:.2f}" for size in report.memory_gib))
    command.record(
        *("load", options.model, options.output, []),
        clients=options.clients,
        seconds=options.seconds,
        **vars(report),
    )
    for fault, count in report.faults.items():
        print(f"FAILED, {count} times: {fault}")
    return int(bool(report.faults))


async def apply_load(server: Server, clients: int, seconds: int) -> Report:
    report = Report()
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(REQUEST_SECONDS)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        answers = await idle_answers(session)
        finished_before = await _finished_when_idle(session)
        deadline = time.monotonic() + seconds
        await asyncio.gather(
            _watch_memory(server, seconds, report),
            *(_run(Client(session, answers, seed), deadline, report) for seed in range(clients)),
        )
        if not report.faults:
            finished = await _finished_when_idle(session) - finished_before
            abandoned = report.count(ABANDONED)
            unwanted = finished - (report.outcomes.total() - abandoned - report.count(REFUSED))
            if unwanted > abandoned / 10:  # a few may finish just as their clients leave
                report.faults[f"{unwanted} requests ran on after their clients had gone"] += 1
    return report


async def _run(client: Client, deadline: float, report: Report) -> None:
    while time.monotonic() < deadline:
        request = client.choose()
        try:
            report.outcomes[f"{request.__name__}: {await request()}"] += 1
        except (Fault, aiohttp.ClientError, TimeoutError) as error:
            report.faults[f"{request.__name__}: {error!r}"] += 1
            await asyncio.sleep(1)  # the server may be gone


async def _watch_memory(server: Server, seconds: int, report: Report) -> None:
    for _ in track(range(MEMORY_SAMPLES), "Under load", console=Console(stderr=True)):
        await asyncio.sleep(seconds / MEMORY_SAMPLES)
        report.memory_gib.append(server.memory_gib)


async def _finished_when_idle(session: aiohttp.ClientSession) -> int:
    """How many requests the server has run to their full length, once it has none left."""
    async with asyncio.timeout(REQUEST_SECONDS):
        while True:
            async with session.get("/metrics") as reply:
                metrics = await reply.text()
            if not _metric(metrics, r"num_requests_(?:running|waiting)\{"):
                return _metric(metrics, r'request_success_total\{.*"length"')
            await asyncio.sleep(1)


def _metric(metrics: str, pattern: str) -> int:
    values = re.findall(rf"^vllm:{pattern}.* (\S+)$", metrics, re.MULTILINE)
    assert values, "vLLM's metrics are turned off"
    return round(sum(map(float, values)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ServerError as error:
        sys.exit(str(error))
