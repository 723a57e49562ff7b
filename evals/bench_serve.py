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
LLAMA_CPP = "llama.cpp Q8_0"


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--input-tokens", type=command.positive, default=128)
    parser.add_argument("--output-tokens", type=command.positive, default=64)
    options, engine_args = parser.parse_known_args()
    if options.output_tokens < 2:
        parser.error("it takes two output tokens to time a decoding step")
    workload = Workload(options.input_tokens, options.output_tokens)

    flags: dict[str, tuple[str, ...]] = {"blockfp8": QUANTIZED, "baseline": ()}
    if torch.cuda.device_count():
        flags["blockfp8 on Triton"] = (*QUANTIZED, *TRITON)
    speeds = {}
    for name, flag in flags.items():
        print(f"Timing {name}", file=sys.stderr)
        speeds[name] = time_server(options.model, [*engine_args, *flag], workload)
    if not torch.cuda.device_count():
        speeds |= _llama_cpp(options.model, workload)

    _print_report(speeds)
    command.record(
        *(
            "bench-serve",
            options.model,
            options.output,
            ["llama-cpp-python"] * (LLAMA_CPP in speeds),
        ),
        workload=asdict(workload),
        speeds={name: asdict(speed) for name, speed in speeds.items()},
    )


def _llama_cpp(model: str, workload: Workload) -> dict[str, Speed]:
    from transformers import AutoConfig

    if not find_spec("llama_cpp"):
        print(f"{LLAMA_CPP} is not installed; `make llama-cpp` builds it.")
        return {}
    try:
        from evals.llama_peer import time_llama_cpp

        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        if config.model_type != "llama":
            raise ValueError("only the shapes of a Llama are written for it")
        print(f"Timing {LLAMA_CPP}", file=sys.stderr)
        return {LLAMA_CPP: time_llama_cpp(config, workload)}
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"{LLAMA_CPP} did not run: {error}")
        return {}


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
