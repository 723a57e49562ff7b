"""Times `vllm serve` with and without blockfp8, and beside the peers that are present."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from statistics import quantiles

import torch

from evals import command
from evals.server import QUANTIZED, ServerError
from evals.speed import Speed, Workload, step_seconds, timed_server

TRITON = ("--additional-config", json.dumps({"blockfp8": {"backend": "triton"}}))
LLAMA_CPP, Q3K = "llama.cpp", "blockfp8 Q3_K"
RECIPES = {"blockfp8": "Q8_0", Q3K: "Q3_K_S"}  # llama.cpp's nearest to each of ours


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--input-tokens", type=command.positive, default=128)
    parser.add_argument("--output-tokens", type=command.positive, default=64)
    parser.add_argument("--q3k", help="also time this conversion of the model to Q3_K")
    options, engine_args = parser.parse_known_args()
    if options.output_tokens < 2:
        parser.error("it takes two output tokens to time a decoding step")
    workload = Workload(options.input_tokens, options.output_tokens)

    servers: dict[str, tuple[str, ...]] = {
        "blockfp8": (options.model, *QUANTIZED),
        "baseline": (options.model,),
    }
    if torch.cuda.device_count():
        servers["blockfp8 on Triton"] = (options.model, *QUANTIZED, *TRITON)
    if options.q3k:
        servers[Q3K] = (options.q3k, *QUANTIZED)
    speeds, peers, leads = {}, {}, {}
    for name, (model, *flags) in servers.items():
        print(f"Timing {name}", file=sys.stderr)
        with timed_server(model, [*engine_args, *flags], workload) as (server, speeds[name]):
            if name in RECIPES and not torch.cuda.device_count():
                our_step = partial(step_seconds, server, model, workload)
                if timed := _llama_cpp(options.model, RECIPES[name], workload, our_step):
                    peer = f"{LLAMA_CPP} {RECIPES[name]}"
                    peers[peer], leads[f"{name} against {peer}"] = timed

    _print_report(speeds | peers)
    if leads:
        rows = [[pair, *(f"{q:.2f}" for q in quantiles(turns))] for pair, turns in leads.items()]
        command.print_table([["decode, in turns", "lower quartile", "median", "upper"], *rows])
    command.record(
        *("bench-serve", options.model, options.output, ["llama-cpp-python"] if peers else []),
        workload=asdict(workload),
        speeds={name: asdict(speed) for name, speed in (speeds | peers).items()},
        decode_ratios_in_turns=leads,
    )


def _llama_cpp(
    model: str, recipe: str, workload: Workload, our_step: Callable[[], float]
) -> tuple[Speed, list[float]] | None:
    from transformers import AutoConfig

    if not find_spec("llama_cpp"):
        print(f"{LLAMA_CPP} is not installed; `make llama-cpp` builds it.")
        return None
    try:
        from evals.llama_peer import time_llama_cpp

        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        print(f"Timing {LLAMA_CPP} {recipe}", file=sys.stderr)
        return time_llama_cpp(config, recipe, workload, our_step)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"{LLAMA_CPP} did not run: {error}")
        return None


def _print_report(speeds: dict[str, Speed]) -> None:
    rows: list[list[object]] = [
        ["", "requests", "prefill tokens/s", "decode tokens/s", "first token s", "blockfp8 is"]
    ]
    for index, ours in enumerate(speeds["blockfp8"].rates):
        for name, speed in speeds.items():
            for rates in speed.rates[index : index + 1]:
                prefill, decode = rates.prefill_tokens_per_second, rates.decode_tokens_per_second
                ratios = (
                    ours.prefill_tokens_per_second / prefill,
                    ours.decode_tokens_per_second / decode,
                )
                cells = f"{prefill:.1f}", f"{decode:.2f}", f"{rates.seconds_to_first_token:.3g}"
                ratio = "" if rates is ours else "{:.2f}x prefill, {:.2f}x decode".format(*ratios)
                rows.append([name, rates.concurrency, *cells, ratio])
    command.print_table(rows)

    has_gpu = torch.cuda.device_count() > 0
    rows = [["", "start-up s", "host memory GiB", *["weights on a GPU GiB"] * has_gpu]]
    for name, speed in speeds.items():
        figures = [f"{speed.startup_seconds:.0f}", f"{speed.host_memory_gib:.2f}"]
        rows.append([name, *figures, *[speed.gpu_weights_gib] * has_gpu])
    command.print_table(rows)


if __name__ == "__main__":
    try:
        main()
    except ServerError as error:
        sys.exit(str(error))
