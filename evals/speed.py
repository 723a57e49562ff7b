"""Times one server with `vllm bench serve`."""

import json
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from statistics import median

from evals.server import HOST, VLLM, Server, ServerError, serve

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


@contextmanager
def timed_server(
    model: str, args: Sequence[str], workload: Workload
) -> Iterator[tuple[Server, Speed]]:
    """It goes on running, for a peer to take turns with."""
    start = time.monotonic()
    with serve(model, "--max-model-len", 2048, "--no-enable-prefix-caching", *args) as server:
        startup_seconds = time.monotonic() - start
        rates = [_bench(server, model, workload, concurrency) for concurrency in CONCURRENCIES]
        # A GPU's memory is always full, since the KV cache takes what the weights leave.
        weights = re.search(r"Model loading took ([\d.]+) GiB", server.log)
        gpu_weights = float(weights[1]) if weights else None
        yield server, Speed(startup_seconds, server.memory_gib, gpu_weights, rates)


def step_seconds(server: Server, model: str, workload: Workload) -> float:
    """The median time between the tokens of one streamed request."""
    body = {"model": model, "prompt": random.choices(range(1000), k=workload.input_tokens)}
    options = {"max_tokens": workload.output_tokens, "temperature": 0, "ignore_eos": True}
    # With ids, a token that ends in the middle of a character is sent as well.
    request = json.dumps(body | options | {"stream": True, "return_token_ids": True})
    with closing(HTTPConnection(HOST, server.port)) as connection:
        connection.request("POST", "/v1/completions", request, {"Content-Type": "application/json"})
        lines = connection.getresponse()
        arrivals = [time.perf_counter() for line in lines if line.startswith(b"data: {")]
    if len(arrivals) < 2:
        raise ServerError(f"a request was not answered:\n{server.log}")
    return median(end - start for start, end in pairwise(arrivals))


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
