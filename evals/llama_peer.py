"""Times llama.cpp's Q8_0 on a model of the same shapes with random weights, without a server."""

import ctypes
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import llama_cpp
import numpy as np
import psutil

from evals.speed import SINGLE_REQUESTS, Rates, Speed, Workload

Q8_0 = np.dtype([("scale", np.float16), ("values", np.int8, 32)])


def time_llama_cpp(config: Any, workload: Workload) -> Speed:
    """`config` is transformers', of a Llama."""
    llama_cpp._logger.set_verbose(False)
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(config, path := Path(folder, "random.gguf"))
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

        prefills, steps = [], []
        for _ in range(1 + SINGLE_REQUESTS):  # the first warms up, and the medians drop it
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
            prefills.append(_evaluate(context, workload.input_tokens))
            steps += [_evaluate(context, 1) for _ in range(workload.output_tokens - 1)]
        memory = (psutil.Process().memory_full_info().pss - memory_before) / 2**30
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)
    first_token = median(prefills[1:])
    rates = Rates(1, workload.input_tokens / first_token, 1 / median(steps), first_token)
    return Speed(startup_seconds, memory, None, [rates])


def _evaluate(context: Any, count: int) -> float:
    tokens = (ctypes.c_int32 * count)(*(index % 100 for index in range(count)))
    start = time.perf_counter()
    if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, count)):
        raise RuntimeError("llama_decode failed")
    llama_cpp.llama_synchronize(context)
    return time.perf_counter() - start


def _write_gguf(config: Any, path: Path) -> None:
    hidden, width, head = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    shapes = {"token_embd": (config.vocab_size, hidden)}
    if not config.tie_word_embeddings:
        shapes["output"] = shapes["token_embd"]
    norms = ["output_norm"]
    for layer in range(config.num_hidden_layers):
        sizes = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
        sizes |= {"attn_output": (hidden, queries), "ffn_down": (hidden, width)}
        sizes |= {"ffn_gate": (width, hidden), "ffn_up": (width, hidden)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in sizes.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    row = np.zeros(max(hidden, width, queries) // 32, Q8_0)
    row["scale"], row["values"] = 1e-4, np.random.default_rng(0).integers(-127, 128, (len(row), 32))
    for name, (rows, columns) in shapes.items():
        blocks = np.tile(row[: columns // 32].view(np.uint8), (rows, 1))
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
