from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from blockfp8.backends.selection import local_devices
from blockfp8.backends.startup import describe_device
from blockfp8.cli.report import write_report
from blockfp8.measure.bench import Measurement, backends_to_time
from blockfp8.measure.bench_experts import LAYERS, bench_experts
from blockfp8.measure.bench_linear import SHAPES, bench_linear
from blockfp8.measure.bench_quantizers import QUANTIZERS, bench_quantizer
from blockfp8.measure.peers import measure_ceiling

# Timings of one kernel differ by about this much from sample to sample.
NOISE = 1.1


def run(json_file: Path | None) -> int:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 120
    device = local_devices()[0]
    if not backends_to_time(device):
        console.print(f"There is nothing to time: only the reference backend works on {device}.")
        return 1

    with console.status("Measuring the ceiling"):
        ceiling = measure_ceiling(device)
    console.print(
        f"{describe_device(device)['device']}: torch reads {ceiling.bytes_per_second / 1e9:.1f} "
        f"GB/s and multiplies at {ceiling.flops / 1e12:.3g} TFLOPS.\n"
        "Our times include the quantizer. A ratio above 1 means that we are faster."
    )
    measurements: list[Measurement] = []
    for layer in (
        *(bench_linear(shape, device, ceiling) for shape in SHAPES[device.type]),
        *(bench_experts(experts, device, ceiling) for experts in LAYERS[device.type]),
        *(bench_quantizer(name, device, ceiling) for name in QUANTIZERS),
    ):
        with console.status("Timing"):
            rows = list(layer)
        console.print(_table(rows))
        for name, reason in {n: r for row in rows for n, r in row.failures.items()}.items():
            console.print(f"{name} could not run: {reason}")
        measurements += rows
    write_report(
        json_file, "bench", ceiling=ceiling._asdict(), measurements=list(map(asdict, measurements))
    )
    return 0


def _table(rows: list[Measurement]) -> Table:
    peers = list(dict.fromkeys(name for row in rows for name in row.speedups))
    headers = ["rows", "backend", "µs", "TFLOPS", "GB/s", "ceiling", *peers, "faster variant"]
    table = Table(
        *(Column(header, justify="right") for header in headers),
        title=f"\n{rows[0].layer}",
        box=None,
    )
    for row in rows:
        variant, seconds = min(row.variant_seconds.items(), key=lambda item: item[1])
        table.add_row(
            *(str(row.tokens), row.backend, f"{row.seconds * 1e6:.1f}", f"{row.tflops:.4g}"),
            *(f"{row.gigabytes_per_second:.1f}", f"{row.of_ceiling:.2f}"),
            *(f"{row.speedups[name]:.2f}" if name in row.speedups else "" for name in peers),
            f"{variant} {row.seconds / seconds:.2f}" if row.seconds > seconds * NOISE else "",
        )
    return table
