"""Times `vllm serve` with and without blockfp8, and beside the peers that are present."""

import json
import sys
from dataclasses import asdict
from importlib.util import find_spec

import torch

from evals import command
from evals.server import QUANTIZED, ServerError
from evals.speed import Speed, Workload, time_server

TRITON = ("--additional-config", json.dumps({"blockfp8": {"backend": "triton"}}))
LLAMA_CPP, Q3K = "llama.cpp", "blockfp8 Q3_K"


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
    speeds = {}
    for name, (model, *flags) in servers.items():
        print(f"Timing {name}", file=sys.stderr)
        speeds[name] = time_server(model, [*engine_args, *flags], workload)
    recipes = ["Q8_0", "Q3_K_S"] if options.q3k else ["Q8_0"]
    peers = {} if torch.cuda.device_count() else _llama_cpp(options.model, recipes, workload)

    _print_report(speeds | peers)
    command.record(
        *("bench-serve", options.model, options.output, ["llama-cpp-python"] if peers else []),
        workload=asdict(workload),
        speeds={name: asdict(speed) for name, speed in (speeds | peers).items()},
    )


def _llama_cpp(model: str, recipes: list[str], workload: Workload) -> dict[str, Speed]:
    from transformers import AutoConfig

    speeds: dict[str, Speed] = {}
    if not find_spec("llama_cpp"):
        print(f"{LLAMA_CPP} is not installed; `make llama-cpp` builds it.")
        return speeds
    try:
        from evals.llama_peer import time_llama_cpp

        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        for recipe in recipes:
            print(f"Timing {LLAMA_CPP} {recipe}", file=sys.stderr)
            speeds[f"{LLAMA_CPP} {recipe}"] = time_llama_cpp(config, recipe, workload)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"{LLAMA_CPP} did not run: {error}")
    return speeds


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
