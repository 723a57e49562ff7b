from pathlib import Path

from rich.table import Column, Table

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.cli.bench_command import draw, points_of, time_workloads, write
from blockfp8.cli.output import errors_as_messages, plain_console, printable
from blockfp8.measure.bench import Point
from blockfp8.measure.bench_linear import UNQUANTIZED
from blockfp8.measure.bench_model import Step, model_layers, sum_steps
from blockfp8.measure.served import open_servable
from blockfp8.measure.sharding import Sharding
from blockfp8.ops.selection import local_devices


def run(model: str, tp: int, json_file: Path | None, plot_file: Path | None) -> int:
    with errors_as_messages(CheckpointError, OSError):
        layers = model_layers(Sharding(open_servable(model)), tp, local_devices()[0])
    timings = time_workloads(layers, json_file)
    steps = sum_steps(layers, timings.results)
    write(json_file, timings, model=model, tp=tp, steps=[step._asdict() for step in steps])

    console = plain_console()
    if steps:
        console.print("\nA step, without its attention, norms, sampling and communication:")
        console.print(_table(steps), soft_wrap=False)
    else:
        console.print("\nThere is no sum, since no backend of ours ran every layer.")
    points = [Point("A step: all its layers", *step[1:]) for step in steps]
    points += [point for point in points_of(timings) if point.backend != UNQUANTIZED]
    draw(plot_file, f"{printable(model)} at TP{tp}, on ", points)
    return int(not steps)


def _table(steps: list[Step]) -> Table:
    peers = list(dict.fromkeys(name for step in steps for name in step.peer_seconds))
    headers = "step", "tokens", "backend", "ms", "tokens/s", "ceiling", *peers
    table = Table(*(Column(header, justify="right") for header in headers), box=None)
    for kind, tokens, backend, seconds, theirs, roofline in steps:
        table.add_row(
            *(kind, str(tokens), backend, f"{seconds * 1e3:.2f}", f"{tokens / seconds:.1f}"),
            f"{roofline / seconds:.2f}",
            *(f"{theirs[name] / seconds:.2f}" if name in theirs else "" for name in peers),
        )
    return table
