"""Experts on two real ranks: under data parallelism, and after vLLM has moved them."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import pytest
import torch

from evals.server import serve
from tests.engine import VOCABULARY
from tests.gpusim.simulator import long
from tests.serving.models import moe_model, save_fp8, simulate
from tests.serving.served import assert_same_model, distance, ours

pytestmark = pytest.mark.slow

PLACES = [2, 1, 3, 0]  # the expert that each place holds afterwards; two change ranks


def logprobs(server, rank, prompt):
    """Of each of the prompt's tokens but the first."""
    body = {"prompt": prompt, "max_tokens": 2, "prompt_logprobs": 0}
    headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(rank)}
    with urlopen(
        Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
    ) as reply:
        steps = json.load(reply)["choices"][0]["prompt_logprobs"][1:]
    return [step[str(token)]["logprob"] for step, token in zip(steps, prompt[1:], strict=True)]


@pytest.mark.parametrize(
    "flag", [long("--enable-expert-parallel"), long("--no-enable-expert-parallel")]
)
def test_data_parallel_ranks_give_one_ranks_logprobs(tmp_path, flag):
    from vllm import SamplingParams

    model = moe_model("deepseek_v3")
    save_fp8(model, tmp_path)
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in [2, 3, 5] * 8]
    with ours(tmp_path) as llm:
        assert_same_model(llm, simulate(model))
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    want = [
        step[token].logprob
        for result in results
        for step, token in zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    ]
    options = "--quantization blockfp8 --dtype float32 --max-model-len 64 --skip-tokenizer-init"
    options += f" --kv-cache-memory-bytes 8M --data-parallel-size 2 --api-server-count 1 {flag}"
    with serve(tmp_path, *options.split()) as server, ThreadPoolExecutor(3) as pool:
        # Three at a time, so that the ranks' batches differ in size, and one is often idle.
        replies = pool.map(lambda i: logprobs(server, i % 2, prompts[i]), range(len(prompts)))
        got = [logprob for reply in replies for logprob in reply]
        assert "MoEPrepareAndFinalizeNaiveDPEPModular" in server.log
    assert (torch.tensor(got) - torch.tensor(want)).abs().median() < 1e-4


def experts_of(worker):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    return [layer for layer in worker.get_model().modules() if isinstance(layer, RoutedExperts)]


def rearrange(worker):
    """With EPLB's own code. vLLM's CPU runner has no balancer that would call it."""
    from vllm.distributed import get_ep_group
    from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    group, weights = get_ep_group(), [layer.get_expert_weights() for layer in experts_of(worker)]
    buffers = [torch.empty_like(weight) for weight in weights[0]]
    communicator = create_eplb_communicator(group, "torch_gloo", weights, buffers)
    before, after = (torch.tensor([places] * len(weights)) for places in (sorted(PLACES), PLACES))
    with torch.no_grad():
        rearrange_expert_weights_inplace(
            before, after, weights, buffers, group.cpu_group, communicator
        )


def follow_the_experts(worker):
    for layer in experts_of(worker):
        layer.expert_map.copy_(layer.expert_map[torch.tensor(PLACES).argsort()])


@pytest.mark.long
def test_experts_that_eplb_has_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send functions to the workers
    model = moe_model("qwen3_moe")
    save_fp8(model, tmp_path)
    model = simulate(model)
    with ours(tmp_path, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        llm.collective_rpc(rearrange)
        assert distance(llm, model) > 1e-2
        llm.collective_rpc(follow_the_experts)
        llm.reset_prefix_cache()
        assert_same_model(llm, model)
