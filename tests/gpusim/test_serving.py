"""`vllm serve` on the simulator, under vLLM's own CUDA runner, against the cpu backend."""

import json
import re
from collections import Counter
from contextlib import contextmanager

import pytest
import requests
import torch
from huggingface_hub.constants import HF_HOME

from evals.server import QUANTIZED, serve
from tests.engine import VOCABULARY
from tests.gpusim.simulator import assert_tests_pass, launcher, long, read_trace
from tests.paths import MODEL
from tests.serving.models import moe_model, random_model, save_fp8
from tests.serving.served import ours

pytestmark = pytest.mark.slow  # they need `make cuda`

SIZES = (
    *("--dtype", "bfloat16", "--max-model-len", 64, "--max-num-seqs", 2),
    *("--max-num-batched-tokens", 16, "--kv-cache-memory-bytes", "8M"),
)
ATTENTION = "--attention-backend", "TRITON_ATTN"
MLA = "--attention-config", '{"backend": "TRITON_MLA", "mla_prefill_backend": "CPU"}'
SCORED = {"prompt_logprobs": 0, "return_token_ids": True}
# Patterns for the names of the GEMMs, and of a kernel that each layer of experts has once.
GEMMS = {
    "cutlass": ("^_ZN7cutlass|(narrow|wide)_gemm", "combine_routes"),
    "triton": ("^(grouped_)?gemm_kernel", "^route_kernel"),
}
FUSED_NORM, FUSED_SILU = "rms_norm_per_block_quant", "silu_and_mul_per_block_quant"
QUANTIZER = "quantize_groups|per_token_group_fp8_quant"
CUTLASS_GEMM, TRITON_GEMM = GEMMS["cutlass"][0], GEMMS["triton"][0]
# vLLM's fused quantizers take no others.
WHOLE_GROUPS = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
# vLLM's MLA kernels take only the published sizes of a head.
MLA_HEAD = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# Sizes, flags, and layers: linear, MoE, and those that MLA folds into the attention.
MOE_MODELS = {
    "deepseek_v3": (MLA_HEAD | {"head_dim": 64}, MLA, 12, 1, 2),
    "qwen3_moe": ({}, ATTENTION, 4, 2, 0),
}


@contextmanager
def served(sm, model, folder, *flags):
    """Every cache lies in `folder`, so the first start there runs the start-up check."""
    variables = {"GPUSIM_TRACE": folder / "trace", "GPUSIM_CACHE": folder, "XDG_CACHE_HOME": folder}
    variables["HF_HOME"] = HF_HOME  # which would follow XDG_CACHE_HOME
    simulator = launcher(sm, VLLM_SERVER_DEV_MODE=1, **variables)
    with serve(model, *QUANTIZED, *SIZES, *flags, launcher=simulator) as server:
        yield server


def tiny(sm, folder, *flags):
    flags += "--skip-tokenizer-init", "--return-tokens-as-token-ids"
    return served(sm, folder / "model", folder, *flags)


def post(server, path, **body):
    reply = requests.post(server.url + path, json=body)
    assert reply.ok, server.log
    return reply


def complete(server, prompts, tokens):
    options = SCORED | {"logprobs": 0, "seed": 0, "ignore_eos": True}
    reply = post(server, "/v1/completions", prompt=prompts, max_tokens=tokens, **options)
    return reply.json()["choices"]


def prompt_logprobs(reply):
    steps = zip(reply["prompt_logprobs"][1:], reply["prompt_token_ids"][1:], strict=True)
    return [step[str(token)]["logprob"] for step, token in steps]


def assert_agree_with_cpu(model, texts, logprobs):
    """`logprobs` are of every token but the first of each text.

    A last-bit difference tips an activation to the next code, so no two 16-bit runs agree closely.
    The measure of that is how far the cpu backend is from itself in float32.
    """
    from vllm import SamplingParams

    def on_cpu(dtype):
        with ours(model, dtype=dtype, kv_cache_memory_bytes=2**25) as llm:
            results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        return torch.tensor(
            [
                step[token].logprob
                for result in results
                for step, token in zip(
                    result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True
                )
            ]
        )

    want = on_cpu("bfloat16")
    distance, noise = (
        (each - want).abs().mean() for each in (torch.tensor(logprobs), on_cpu("float32"))
    )
    print(
        f"Log-probabilities are {distance:.3f} from the cpu backend's, whose noise is {noise:.3f}"
    )
    assert distance < 2 * noise < want.std() / 4


def assert_same_model(server, folder):
    """The long prompt comes in chunks, beside the short one's decoding."""
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (2, 21)]
    texts, logprobs = [], []
    for choice in complete(server, prompts, 10):
        texts.append(choice["prompt_token_ids"] + choice["token_ids"])
        logprobs += prompt_logprobs(choice) + choice["logprobs"]["token_logprobs"]
    assert_agree_with_cpu(folder / "model", texts, logprobs)


def launches_of_a_step(server, folder, *patterns):
    (folder / "trace").unlink()
    complete(server, [[3]], 1)
    names = [launch.kernel for launch in read_trace(folder / "trace")]
    return Counter(pattern for pattern in patterns for name in names if re.search(pattern, name))


def checked_backends(folder):
    return [file.name.partition("-")[0] for file in folder.glob("blockfp8/*")]


def test_a_dense_model_compiled_and_in_graphs_after_a_start_on_dummy_weights(tmp_path):
    save_fp8(random_model("qwen3", **WHOLE_GROUPS), tmp_path / "model")
    with tiny(90, tmp_path, *ATTENTION, "--load-format", "dummy") as server:
        # Its graphs were captured on the dummy weights' storage.
        real_weights = {"load_config": {"load_format": "auto"}}
        post(server, "/collective_rpc", method="update_config", args=[real_weights])
        post(server, "/collective_rpc", method="reload_weights")
        assert_same_model(server, tmp_path)
        assert "blockfp8: tuned 4 shapes of layer" in server.log
    with tiny(90, tmp_path, *ATTENTION) as server:
        assert "blockfp8: tuned" not in server.log, "the timings were not kept"
        assert "8 linear layers on cutlass." in server.log
        assert "Directly load" in server.log, "the compile cache was not used"
        assert "Graph capturing finished" in server.log
        # Of two layers' eight GEMMs, only each o_proj may have a quantizer of its own.
        counts = {CUTLASS_GEMM: 8, FUSED_NORM: 4, FUSED_SILU: 2}
        launches = launches_of_a_step(server, tmp_path, *counts, QUANTIZER)
        assert launches.pop(QUANTIZER, 0) <= 2 and launches == counts
        graphs = "".join(file.read_text(errors="replace") for file in tmp_path.rglob("*.py"))
        assert FUSED_NORM in graphs and FUSED_SILU in graphs
        assert_same_model(server, tmp_path)
    assert checked_backends(tmp_path) == ["cutlass"]


@pytest.mark.long
@pytest.mark.parametrize(("kind", "flags"), [("qwen3", ()), ("llama", ("--enforce-eager",))])
def test_a_step_takes_no_more_launches_than_with_stock_fp8(kind, flags, tmp_path):
    """Of stock's GEMMs, only the one in Triton has PTX. Each of them is a single launch."""
    save_fp8(random_model(kind, **WHOLE_GROUPS), tmp_path / "model")
    counts = []
    for method in QUANTIZED, ("--quantization", "fp8", "--linear-backend", "triton"):
        with tiny(90, tmp_path, *ATTENTION, *flags, *method) as server:
            counts.append(launches_of_a_step(server, tmp_path, "", FUSED_SILU))
    print(f"Launches of a step, ours and stock's: {counts}")
    assert counts[0][""] <= counts[1][""] and counts[0][FUSED_SILU] == 2


@pytest.mark.long
def test_a_compiled_graph_is_not_taken_for_one_of_another_backend(tmp_path):
    """Nothing in the flags differs: cutlass fails its check between the two starts."""
    save_fp8(random_model("qwen3", head_dim=64), tmp_path / "model")
    for kernel in CUTLASS_GEMM, TRITON_GEMM:
        with tiny(90, tmp_path, *ATTENTION) as server:
            assert launches_of_a_step(server, tmp_path, CUTLASS_GEMM, TRITON_GEMM) == {kernel: 8}
        for verdict in tmp_path.glob("blockfp8/cutlass-*/*.json"):
            verdict.write_text(json.dumps({"fault": "a wrong result"}))


@pytest.mark.parametrize(
    ("kind", "sm", "backend"),
    [
        ("deepseek_v3", 90, "cutlass"),
        long("qwen3_moe", 80, "triton"),
        long("deepseek_v3", 100, "cutlass"),
        long("qwen3_moe", 120, "cutlass"),
        long("deepseek_v3", 89, "triton"),
    ],
)
def test_experts_with_nothing_of_ours_compiled_for_a_request(kind, sm, backend, tmp_path):
    def compiled():
        kernels = "gemm", "grouped_gemm", "quantize", "route", "combine"
        return {file for name in kernels for file in tmp_path.glob(f"triton/*/{name}_kernel.ptx")}

    sizes, flags, linear, moe, folded = MOE_MODELS[kind]
    save_fp8(moe_model(kind, **sizes), tmp_path / "model")
    with tiny(sm, tmp_path, *flags, "--enforce-eager") as server:
        assert f"{linear} linear layers on {backend}, {moe} MoE layers on {backend}" in server.log
        at_start = compiled()
        gemm, once = GEMMS[backend]
        launches = launches_of_a_step(server, tmp_path, gemm, once)
        assert launches == {gemm: linear - folded + 2 * moe, once: moe}
        assert_same_model(server, tmp_path)
        assert compiled() == at_start and bool(at_start) == (backend == "triton")
    assert checked_backends(tmp_path) == [backend]


@pytest.mark.long
def test_a_real_model_answers_on_cutlass(tmp_path):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = SCORED | {"max_tokens": 8, "temperature": 0, "logprobs": True}
    with served(90, MODEL, tmp_path, *ATTENTION, "--enforce-eager") as server:
        assert "120 linear layers on cutlass." in server.log
        reply = post(server, "/v1/chat/completions", messages=messages, **options).json()
    [choice] = reply["choices"]
    assert "Paris" in choice["message"]["content"]
    logprobs = prompt_logprobs(reply) + [each["logprob"] for each in choice["logprobs"]["content"]]
    assert_agree_with_cpu(MODEL, [reply["prompt_token_ids"] + choice["token_ids"]], logprobs)


@pytest.mark.long
@pytest.mark.parametrize(
    "topic", ["architectures", "deepseek_v4", "handover", "mixed_experts", "pooling", "sleep"]
)
def test_what_needs_vllms_cuda_platform(topic):
    assert_tests_pass(90, f"tests/serving/test_{topic}.py", "-m", "slow")


@pytest.mark.parametrize("sm", [long(90), long(100)])
def test_an_fp8_head(sm):
    assert_tests_pass(sm, "tests/serving/test_head.py::test_on_a_gpu")
