import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict

from rich.table import Column, Table

from blockfp8._units import in_units
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.scheme import VERSION, Scheme
from blockfp8.cli.output import errors_as_messages, plain_console, printable
from blockfp8.formats import block_name
from blockfp8.measure.fit import UTILIZATION, Fit
from blockfp8.measure.inspection import Inspection, inspect_model
from blockfp8.measure.kv_cache import CacheDtype
from blockfp8.measure.sharding import Layout
from blockfp8.ops.selection import NoBackend


def run(
    model: str,
    layout: Layout,
    gpu_memory: int | None,
    kv_cache_dtype: CacheDtype,
    max_model_len: int | None,
    as_json: bool,
) -> None:
    with errors_as_messages(CheckpointError, NoBackend, OSError):
        found = inspect_model(model, layout, gpu_memory, kv_cache_dtype, max_model_len)
    command = None
    if found.smallest:
        words = [
            "vllm",
            "serve",
            model,
            "--quantization",
            "blockfp8",
            *found.smallest.layout.options,
        ]
        words += ["--kv-cache-dtype", kv_cache_dtype] if kv_cache_dtype != "auto" else []
        words += ["--max-model-len", str(max_model_len)] if max_model_len else []
        command = shlex.join(words)
    if as_json:
        print(json.dumps({"model": model} | _as_dict(found) | {"command": command}, indent=1))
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
    for rank, footprint in enumerate(found.fit.ranks):
        memory.add_row(str(rank), in_units(footprint.total), in_units(footprint.padding))
    console.print("", layers, "", memory, "", soft_wrap=False)
    console.print(*_fit_lines(found, command), sep="\n")


def _fit_lines(found: Inspection, command: str | None) -> Iterator[str]:
    fit, request = found.fit, f"one request of {found.max_model_len:,} tokens"
    yield (
        f"Fullest   rank {fit.fullest}: {in_units(fit.ranks[fit.fullest].total)} of weights, and "
        f"about {in_units(fit.workspace)} of workspace"
    )
    if fit.request_bytes is None:
        yield "KV cache  not known for this kind of model, so only the rest is counted"
    else:
        yield f"KV cache  {in_units(fit.request_bytes)} for {request}"
    if not found.gpu_memory:
        yield "Pass --gpu-memory, such as 80GB, to see what fits."
        return
    memory = f"{UTILIZATION:.0%} of {in_units(found.gpu_memory)}"
    yield f"Fits      {'yes' if fit.fits else 'no'}, on {_gpus(fit)} with {memory}{_room(fit)}"
    if found.smallest:
        yield f"Smallest  {_gpus(found.smallest)}{_room(found.smallest)}"
        yield printable(command)
    else:
        yield "Smallest  no layout fits. A lower --max-model-len or --kv-cache-dtype fp8 may."


def _gpus(fit: Fit) -> str:
    return f"{fit.layout.gpus} GPU{'s' * (fit.layout.gpus > 1)}"


def _room(fit: Fit) -> str:
    each = " for each replica" * (fit.layout.dp > 1)
    return f": about {fit.kv_tokens:,} KV tokens{each}" if fit.kv_tokens else ""


def _describe(scheme: Scheme | None) -> str:
    if scheme is None:
        return "unquantized; blockfp8 quantizes it to 128x128 blocks as it loads"
    blocks = " or ".join(map(block_name, scheme.blocks))
    pow2 = ", power-of-two scales" if scheme.pow2 else ""
    if scheme.dialect == "q3k":
        return f"q3k, version {VERSION}: Q3_K weights, and e4m3 ones in {blocks}{pow2}"
    return f"{scheme.dialect}: e4m3 weights, {blocks}, {scheme.activations} activations{pow2}"


def _as_dict(found: Inspection) -> dict[str, object]:
    fields = ("dialect", "blocks", "activations", "pow2")
    report = asdict(found) | _fit_as_dict(found.fit)
    del report["fit"]
    return report | {
        "scheme": found.scheme and {field: getattr(found.scheme, field) for field in fields},
        "smallest": found.smallest and _fit_as_dict(found.smallest),
    }


def _fit_as_dict(fit: Fit) -> dict[str, object]:
    ranks = [{"weight_memory": total, "padding": padding} for total, padding in fit.ranks]
    return fit._asdict() | {"layout": fit.layout._asdict(), "ranks": ranks}
