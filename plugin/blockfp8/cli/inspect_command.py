import json
from dataclasses import asdict

from rich.table import Column, Table

from blockfp8._units import in_units
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.scheme import VERSION, Scheme
from blockfp8.cli.output import errors_as_messages, plain_console, printable
from blockfp8.formats import BLOCK_NAMES
from blockfp8.measure.inspection import Inspection, inspect_model
from blockfp8.ops.selection import NoBackend


def run(model: str, ranks: int, as_json: bool) -> None:
    with errors_as_messages(CheckpointError, NoBackend, OSError):
        found = inspect_model(model, ranks)
    if as_json:
        print(json.dumps({"model": model} | _as_dict(found), indent=1))
        return

    console = plain_console()
    console.print(f"Scheme   {_describe(found.scheme)}")
    if found.scheme and (note := found.scheme.activations_note):
        console.print(f"Note     {note}")
    console.print(f"Size     {in_units(found.size)}")
    console.print(f"Backend  {', '.join(found.backends)}")
    if not found.scales_checked:
        console.print("Only headers were read from the Hub. In a folder, scales are checked too.")

    def right(*names: str) -> list[Column]:
        return [Column(name, justify="right") for name in names]

    layers = Table(
        Column("module", overflow="fold"), "stored", "served", *right("count", "size"), box=None
    )
    for each in found.layers:
        name = printable(each.pattern if each.modules[1:] else each.modules[0])
        layers.add_row(name, each.stored, each.served, str(len(each.modules)), in_units(each.size))
    memory = Table(*right("rank", "weight memory", "of it padding"), box=None)
    for rank, footprint in enumerate(found.ranks):
        memory.add_row(str(rank), in_units(footprint.total), in_units(footprint.padding))
    console.print("", layers, "", memory, soft_wrap=False)


def _describe(scheme: Scheme | None) -> str:
    if scheme is None:
        return "unquantized; blockfp8 quantizes it to 128x128 blocks as it loads"
    blocks = " or ".join(BLOCK_NAMES[block] for block in scheme.blocks)
    pow2 = ", power-of-two scales" if scheme.pow2 else ""
    if scheme.dialect == "q3k":
        return f"q3k, version {VERSION}: Q3_K weights, and e4m3 ones in {blocks}{pow2}"
    return f"{scheme.dialect}: e4m3 weights, {blocks}, {scheme.activations} activations{pow2}"


def _as_dict(found: Inspection) -> dict[str, object]:
    fields = ("dialect", "blocks", "activations", "pow2")
    return asdict(found) | {
        "scheme": found.scheme and {field: getattr(found.scheme, field) for field in fields},
        "ranks": [{"weight_memory": total, "padding": padding} for total, padding in found.ranks],
    }
