from dataclasses import asdict
from pathlib import Path

from rich.table import Column, Table

from blockfp8.cli.output import plain_console
from blockfp8.cli.report import write_report
from blockfp8.measure.bench import Measurement, backends_to_time
from blockfp8.measure.ceiling import Ceiling, measure_ceiling
from blockfp8.measure.schedule import Result, run_workloads, workloads_for
from blockfp8.measure.timing import EFFORTS
from blockfp8.ops.selection import local_devices
from blockfp8.selftest.startup import describe_device, known_faults

# Timings of one kernel differ by about this much from sample to sample.
NOISE = {"cpu": 1.1, "cuda": 1.03}


def run(json_file: Path | None) -> int:
    console, device = plain_console(), local_devices()[0]
    if not (backends := backends_to_time(device)):
        console.print(f"There is nothing to time: only the reference backend works on {device}.")
        return 1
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
    results: list[Result] = []
    said: set[str] = set()
    with console.status("Timing"):
        for result in run_workloads(workloads_for(device), device, effort, ceiling):
            results.append(result)
            if result.measurements:
                console.print(_table(result.measurements, NOISE[device.type]), soft_wrap=False)
            failures = {name: why for m in result.measurements for name, why in m.failures.items()}
            failures |= {result.name: result.failure} if result.failure else {}
            lines = {f"{name} could not run: {why}" for name, why in failures.items()}
            for line in sorted(lines - said):
                console.print(line)
            said |= lines
            _write(json_file, ceiling, results)  # now, so that an interrupted run leaves its part
    return int(not any(each.seconds for result in results for each in result.measurements))


def _write(json_file: Path | None, ceiling: Ceiling, results: list[Result]) -> None:
    write_report(
        *(json_file, "bench"),
        ceiling=ceiling._asdict(),
        measurements=[asdict(each) for result in results for each in result.measurements],
        failures={result.name: result.failure for result in results if result.failure},
    )


def _table(rows: list[Measurement], noise: float) -> Table:
    peers = list(dict.fromkeys(name for row in rows for name in row.speedups))
    alone = ["GEMM µs", "TFLOPS", "GB/s"] if any(row.gemm_seconds for row in rows) else []
    headers = ["rows", "backend", "µs", "TFLOPS", "GB/s", "ceiling", *alone, *peers]
    table = Table(
        *(Column(header, justify="right") for header in (*headers, "faster variant")),
        title=f"\n{rows[0].layer}",
        box=None,
    )
    for row in rows:
        whole = _rates(row.seconds, row.tflops, row.gigabytes_per_second)
        gemm = _rates(row.gemm_seconds, row.gemm_tflops, row.gemm_gigabytes_per_second)
        ceiling = f"{row.of_ceiling:.2f}" if row.of_ceiling else ""
        table.add_row(
            *(str(row.tokens), row.backend, *whole, ceiling, *gemm[: len(alone)]),
            *(f"{row.speedups[name]:.2f}" if name in row.speedups else "" for name in peers),
            _faster_variant(row, noise),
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
