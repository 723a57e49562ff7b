"""Times one server with `vllm bench serve`."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evals.server import VLLM, Server, ServerError, serve

CONCURRENCIES = (1, 16)
SINGLE_REQUESTS = 3


@dataclass(frozen=True)
class Workload:
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Rates:
    """Tokens a second are those of all requests together."""

    concurrency: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    seconds_to_first_token: float


@dataclass(frozen=True)
class Speed:
    startup_seconds: float
    host_memory_gib: float
    gpu_weights_gib: float | None
    rates: list[Rates]


def time_server(model: str, args: Sequence[str], workload: Workload) -> Speed:
    start = time.monotonic()
    with serve(model, "--max-model-len", 2048, "--no-enable-prefix-caching", *args) as server:
        startup_seconds = time.monotonic() - start
        rates = [_bench(server, model, workload, concurrency) for concurrency in CONCURRENCIES]
        memory = server.memory_gib
        # A GPU's memory is always full, since the KV cache takes what the weights leave.
        weights = re.search(r"Model loading took ([\d.]+) GiB", server.log)
    return Speed(startup_seconds, memory, float(weights[1]) if weights else None, rates)


def _bench(server: Server, model: str, workload: Workload, concurrency: int) -> Rates:
    requests = SINGLE_REQUESTS if concurrency == 1 else concurrency
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        options = {
            "base-url": server.url,
            "model": model,
            "dataset-name": "random",
            "temperature": 0,
            "random-input-len": workload.input_tokens,
            "random-output-len": workload.output_tokens,
            "num-prompts": requests,
            "max-concurrency": concurrency,
            "num-warmups": int(concurrency == CONCURRENCIES[0]),
            "percentile-metrics": "ttft,itl",
            "metric-percentiles": 100,
            "result-filename": file,
        }
        command = [VLLM, "bench", "serve", "--ignore-eos", "--save-result"]
        command += [f"--{name}={value}" for name, value in options.items()]
        run = subprocess.run(command, capture_output=True, text=True)
        result = json.loads(file.read_text()) if file.exists() else {}
    if result.get("completed") != requests:
        raise ServerError(f"vllm bench failed:\n{run.stdout}{run.stderr}\n{server.log}")

    # Concurrent requests arrive at once, so all are prefilled when the last has its first token.
    prefill_ms = result["median_ttft_ms" if concurrency == 1 else "p100_ttft_ms"]
    prefilled = result["total_input_tokens"] / requests * concurrency
    return Rates(
        concurrency,
        prefill_tokens_per_second=1e3 * prefilled / prefill_ms,
        # The median leaves out the steps that also prefill.
        decode_tokens_per_second=1e3 * concurrency / result["median_itl_ms"],
        seconds_to_first_token=result["median_ttft_ms"] / 1e3,
    )
