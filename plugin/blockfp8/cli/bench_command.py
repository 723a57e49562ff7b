from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import typer
from rich.table import Column, Table
from rich.text import Text

from blockfp8.cli.output import plain_console, printable
from blockfp8.cli.report import write_report
from blockfp8.measure.bench import Measurement, Point, backends_to_time
from blockfp8.measure.ceiling import Ceiling, measure_ceiling
from blockfp8.measure.schedule import Result, Workload, run_workloads, workloads_for
from blockfp8.measure.timing import EFFORTS
from blockfp8.ops.selection import local_devices
from blockfp8.selftest.startup import describe_device, known_faults

# Timings of one kernel differ by about this much from sample to sample.
NOISE = {"cpu": 1.1, "cuda": 1.03}


class Timings(NamedTuple):
    ceiling: Ceiling
    results: list[Result]


def run(json_file: Path | None, plot_file: Path | None) -> int:
    timings = time_workloads(workloads_for(local_devices()[0]), json_file)
    draw(plot_file, "", points_of(timings))
    return int(not points_of(timings))


def time_workloads(workloads: Sequence[Workload], json_file: Path | None) -> Timings:
    """Prints a table for each as it ends."""
    console, device = plain_console(), local_devices()[0]
    if not (backends := backends_to_time(device)):
        console.print(f"There is nothing to time: only the reference backend works on {device}.")
        raise typer.Exit(1)
    for backend in backends:
        for fault in known_faults(backend, device, backend.variants(device)).values():
            console.print(f"{backend.name}'s {fault}.")

    effort = EFFORTS[device.type]
    with console.status("Measuring the ceiling"):
        ceiling = measure_ceiling(device, effort)
    console.print(
        f"{describe_device(device)['device']}: torch reads {ceiling.bytes_per_second / 1e9:.1f} "
        f"GB/s, copies {ceiling.copy_bytes_per_second / 1e9:.1f} GB/s and multiplies at "
        f"{ceiling.flops / 1e12:.3g} TFLOPS.\nA ratio above 1 means that we are faster."
    )
    timings = Timings(ceiling, [])
    said: set[str] = set()
    with console.status(f"Timing 1 of {len(workloads)}") as status:
        for result in run_workloads(workloads, device, effort, ceiling):
            timings.results.append(result)
            status.update(f"Timing {len(timings.results) + 1} of {len(workloads)}")
            if result.measurements:
                console.print(_table(result.measurements, NOISE[device.type]), soft_wrap=False)
            failures = {name: why for m in result.measurements for name, why in m.failures.items()}
            failures |= {result.name: result.failure} if result.failure else {}
            lines = {f"{name} could not run: {why}" for name, why in failures.items()}
            for line in sorted(lines - said):
                console.print(printable(line))
            said |= lines
            write(json_file, timings)  # now, so that an interrupted run leaves its part
    return timings


def write(json_file: Path | None, timings: Timings, **sections: object) -> None:
    ceiling, results = timings
    write_report(
        json_file,
        "bench",
        ceiling=ceiling._asdict(),
        measurements=[asdict(each) for result in results for each in result.measurements],
        failures={result.name: result.failure for result in results if result.failure},
        **sections,
    )


def points_of(timings: Timings) -> list[Point]:
    return [
        Point(
            printable(row.layer),
            *(row.tokens, row.backend, row.seconds, row.peer_seconds),
            roofline_seconds=row.seconds * row.of_ceiling,
        )
        for result in timings.results
        for row in result.measurements
        if row.seconds and row.of_ceiling
    ]


def draw(plot_file: Path | None, subject: str, points: Sequence[Point]) -> None:
    if plot_file and points:
        from blockfp8.cli.picture import write_picture
        from blockfp8.measure.bench_plot import plot_speeds

        title = f"{subject}{describe_device(local_devices()[0])['device']}"
        write_picture(plot_file, lambda: plot_speeds(title, points))


def _table(rows: list[Measurement], noise: float) -> Table:
    peers = list(dict.fromkeys(name for row in rows for name in row.speedups))
    alone = ["GEMM µs", "TFLOPS", "GB/s"] if any(row.gemm_seconds for row in rows) else []
    headers = ["rows", "backend", "µs", "TFLOPS", "GB/s", "ceiling", *alone, *peers]
    has_variants = any(row.variant_seconds for row in rows)
    headers += ["faster variant"] * has_variants
    title = Text(f"\n{printable(rows[0].layer)}", "table.title")
    columns = (Column(header, justify="right") for header in headers)
    table = Table(*columns, title=title, min_width=len(title), box=None)
    for row in rows:
        whole = _rates(row.seconds, row.tflops, row.gigabytes_per_second)
        gemm = _rates(row.gemm_seconds, row.gemm_tflops, row.gemm_gigabytes_per_second)
        ceiling = f"{row.of_ceiling:.2f}" if row.of_ceiling else ""
        table.add_row(
            *(str(row.tokens), row.backend, *whole, ceiling, *gemm[: len(alone)]),
            *(f"{row.speedups[name]:.2f}" if name in row.speedups else "" for name in peers),
            *[_faster_variant(row, noise)] * has_variants,
        )
    return table


def _rates(seconds: float | None, tflops: float | None, gigabytes: float | None) -> list[str]:
    return [f"{seconds * 1e6:.1f}", f"{tflops:.4g}", f"{gigabytes:.1f}"] if seconds else [""] * 3


def _faster_variant(row: Measurement, noise: float) -> str:
    chosen = row.gemm_seconds or row.seconds
    if not row.variant_seconds:
        return ""
    seconds, variant = min((seconds, name) for name, seconds in row.variant_seconds.items())
    if not chosen:
        return f"{variant} in {seconds * 1e6:.1f} µs"
    return f"{variant} {chosen / seconds:.2f}" if chosen > seconds * noise else ""
