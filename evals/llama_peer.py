"""Times llama.cpp on a model of the same shapes with random weights, without a server."""

import ctypes
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import llama_cpp
import psutil

from evals.random_gguf import write_gguf
from evals.speed import Rates, Speed, Workload

GGML_LOG_LEVEL_ERROR = 4
TURNS = 21


@llama_cpp.llama_log_callback
def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == GGML_LOG_LEVEL_ERROR:
        sys.stderr.buffer.write(text)


def time_llama_cpp(
    config: Any, recipe: str, workload: Workload, rival_step: Callable[[], float]
) -> tuple[Speed, list[float]]:
    """`config` is transformers', and `recipe` one of random_gguf.RECIPES.

    It takes turns with a rival, so that a change in the machine's load falls on both. The list says
    how many times as fast the rival decoded in each turn.
    """
    llama_cpp.llama_log_set(_log_errors, None)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(config, recipe, path := Path(folder, "random.gguf"))
        start, memory_before = time.monotonic(), psutil.Process().memory_full_info().pss
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = workload.input_tokens + workload.output_tokens
        threads = int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1)
        parameters.n_threads = parameters.n_threads_batch = min(
            threads, len(os.sched_getaffinity(0))
        )
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        context = model and llama_cpp.llama_init_from_model(model, parameters)
        if not context:
            raise RuntimeError("llama.cpp did not load the model")
        startup_seconds = time.monotonic() - start

        prefills, steps, leads = [], [], []
        for _ in range(1 + TURNS):  # the first warms up
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
            prefills.append(_evaluate(context, workload.input_tokens))
            steps.append(median(_evaluate(context, 1) for _ in range(workload.output_tokens - 1)))
            leads.append(steps[-1] / rival_step())
        memory = (psutil.Process().memory_full_info().pss - memory_before) / 2**30
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)
    first_token = median(prefills[1:])
    rates = Rates(1, workload.input_tokens / first_token, 1 / median(steps[1:]), first_token)
    return Speed(startup_seconds, memory, None, [rates]), leads[1:]


def _evaluate(context: Any, count: int) -> float:
    tokens = (ctypes.c_int32 * count)(*random.choices(range(1000), k=count))
    start = time.perf_counter()
    if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, count)):
        raise RuntimeError("llama_decode failed")
    llama_cpp.llama_synchronize(context)
    return time.perf_counter() - start
