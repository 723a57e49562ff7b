"""`vllm serve` on the simulator, under vLLM's own CUDA runner, against the cpu backend."""

from collections import Counter
from contextlib import contextmanager

import pytest
import requests
import torch
from huggingface_hub.constants import HF_HOME
from openai import OpenAI

from evals.server import QUANTIZED, serve
from tests.engine import VOCABULARY
from tests.gpusim.simulator import launcher, long, read_trace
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
CUTLASS = "_ZN7cutlass"  # how its kernels' names begin
# Of log-probabilities in bfloat16, at the median. Those of the tiny models spread over about 8.
TOLERANCE = 0.1


@contextmanager
def served(sm, model, folder, *flags):
    """Every cache lies in `folder`, so the first start there runs the start-up check."""
    variables = {"GPUSIM_TRACE": folder / "trace", "GPUSIM_CACHE": folder, "XDG_CACHE_HOME": folder}
    variables["HF_HOME"] = HF_HOME  # which would follow XDG_CACHE_HOME
    simulator = launcher(sm, VLLM_SERVER_DEV_MODE=1, **variables)
    with (
        serve(model, *SIZES, *flags, launcher=simulator) as server,
        OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield server, client


def tiny(sm, folder, *flags):
    flags += "--served-model-name", "tiny", "--skip-tokenizer-init", "--return-tokens-as-token-ids"
    return served(sm, folder / "model", folder, *flags)


def call_workers(server, method, *args):
    reply = requests.post(f"{server.url}/collective_rpc", json={"method": method, "args": args})
    assert reply.ok, server.log


def complete(client, prompts, tokens):
    return client.completions.create(
        model="tiny",
        prompt=prompts,
        max_tokens=tokens,
        logprobs=0,
        seed=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    ).choices


def distance_from_cpu(model, answers):
    """Each answer is its prompt's tokens, its own, and their log-probabilities."""
    from vllm import SamplingParams

    texts = [prompt + tokens for prompt, tokens, _ in answers]
    with ours(model, dtype="bfloat16") as llm:
        scored = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    differences = [
        step[token].logprob - got
        for result, (prompt, tokens, logprobs) in zip(scored, answers, strict=True)
        for step, token, got in zip(
            result.prompt_logprobs[len(prompt) :], tokens, logprobs, strict=True
        )
    ]
    print(sorted(round(abs(each), 3) for each in differences))
    return torch.tensor(differences).abs().median()


def assert_agrees_with_cpu(client, folder):
    """The long prompt comes in chunks, beside the short one's decoding."""
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (2, 21)]
    answers = [
        (prompt, choice.token_ids, choice.logprobs.token_logprobs)
        for prompt, choice in zip(prompts, complete(client, prompts, 8), strict=True)
    ]
    assert distance_from_cpu(folder / "model", answers) < TOLERANCE


def launches_of_a_step(client, folder, *kernels):
    (folder / "trace").unlink()
    complete(client, [[3]], 1)
    names = [launch.kernel for launch in read_trace(folder / "trace")]
    return Counter(kernel for kernel in kernels for name in names if kernel in name)


def checked_backends(folder):
    return [file.name.partition("-")[0] for file in folder.glob("blockfp8/*.json")]


def test_a_dense_model_compiled_and_in_graphs_after_a_start_on_dummy_weights(tmp_path):
    save_fp8(random_model("qwen3", head_dim=64), tmp_path / "model")
    flags = *QUANTIZED, *ATTENTION
    with tiny(90, tmp_path, *flags, "--load-format", "dummy") as (server, client):
        # The graphs were captured on the dummy weights' storage.
        call_workers(server, "update_config", {"load_config": {"load_format": "auto"}})
        call_workers(server, "reload_weights")
        assert_agrees_with_cpu(client, tmp_path)
    with tiny(90, tmp_path, *flags) as (server, client):
        assert "8 linear layers on cutlass." in server.log
        assert "Directly load" in server.log, "the compile cache was not used"
        assert "Graph capturing finished" in server.log
        assert launches_of_a_step(client, tmp_path, CUTLASS) == {CUTLASS: 8}
        assert_agrees_with_cpu(client, tmp_path)
    assert checked_backends(tmp_path) == ["cutlass"]


@pytest.mark.long
def test_a_compiled_graph_is_not_taken_for_another_backend(tmp_path):
    save_fp8(random_model("qwen3", head_dim=64), tmp_path / "model")
    for backend, kernel in ("cutlass", CUTLASS), ("triton", "gemm_kernel"):
        option = "--additional-config", f'{{"blockfp8": {{"backend": "{backend}"}}}}'
        with tiny(90, tmp_path, *QUANTIZED, *ATTENTION, *option) as (_, client):
            assert launches_of_a_step(client, tmp_path, CUTLASS, "gemm_kernel") == {kernel: 8}


@pytest.mark.parametrize("sm", [90, long(100), long(120)])
def test_deepseek_v3_on_cutlass(sm, tmp_path):
    # vLLM's MLA kernels take only the published sizes of a head.
    head = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    save_fp8(moe_model("deepseek_v3", head_dim=64, **head), tmp_path / "model")
    with tiny(sm, tmp_path, *QUANTIZED, *MLA, "--enforce-eager") as (server, client):
        assert "12 linear layers on cutlass, 1 MoE layers on cutlass." in server.log
        # A dense layer, then one with a shared expert. MLA folds kv_b_proj into the attention.
        launches = launches_of_a_step(client, tmp_path, "QuantizeJob", "GroupProblemShape")
        assert launches == {"QuantizeJob": 10, "GroupProblemShape": 2}
        assert_agrees_with_cpu(client, tmp_path)


@pytest.mark.parametrize("sm", [80, long(89)])
def test_qwen3_moe_on_triton_with_nothing_compiled_for_a_request(sm, tmp_path):
    def compiled():
        kernels = "gemm", "grouped_gemm", "quantize", "activate", "sort_routes", "combine"
        return {file for name in kernels for file in tmp_path.glob(f"triton/*/{name}_kernel.ptx")}

    save_fp8(moe_model("qwen3_moe"), tmp_path / "model")
    with tiny(sm, tmp_path, *QUANTIZED, *ATTENTION, "--enforce-eager") as (server, client):
        assert "4 linear layers on triton, 2 MoE layers on triton" in server.log
        at_start = compiled()
        launches = launches_of_a_step(client, tmp_path, "gemm_kernel", "combine_kernel")
        assert launches == {"gemm_kernel": 4 + 2 * 2, "combine_kernel": 2}
        assert_agrees_with_cpu(client, tmp_path)
        assert at_start and compiled() == at_start
    assert checked_backends(tmp_path) == ["triton"]


@pytest.mark.long
def test_a_real_model_answers_on_cutlass(tmp_path):
    with served(90, MODEL, tmp_path, *QUANTIZED, *ATTENTION, "--enforce-eager") as (server, client):
        assert "120 linear layers on cutlass." in server.log
        reply = client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            max_tokens=8,
            temperature=0,
            logprobs=True,
            extra_body={"return_token_ids": True},
        )
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    logprobs = [token.logprob for token in choice.logprobs.content]
    answer = reply.prompt_token_ids, choice.token_ids, logprobs
    assert distance_from_cpu(MODEL, [answer]) < TOLERANCE
