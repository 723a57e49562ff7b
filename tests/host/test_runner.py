"""Decode steps that are replayed, against the same engine under --enforce-eager."""

import pytest
import torch

from tests.engine import engine
from tests.gpusim.simulator import long
from tests.host.test_engine import save_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM runs on the GPU"),
]

STEPS = 40


def logprobs(llm):
    """Requests cross pages and end one by one, so that the batch has three sizes."""
    from vllm import SamplingParams

    prompts = [list(range(start, start + length)) for start, length in [(3, 1), (9, 14), (50, 30)]]
    options = [
        SamplingParams(max_tokens=count, ignore_eos=True, logprobs=3, seed=count)
        for count in (STEPS // 4, STEPS, STEPS // 2)
    ]
    return [each.outputs[0].logprobs for each in llm.generate(prompts, options, use_tqdm=False)]


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [
        ("qwen3_moe", "blockfp8"),
        ("deepseek_v3", None),
        *(long(kind, None) for kind in ("llama", "gemma2", "bloom", "gpt2", "qwen3_moe")),
    ],
)
def test_the_same_bits_with_few_calls_of_the_model(tmp_path, kind, quantization):
    save_model(tmp_path, kind)
    settings = {"quantization": quantization, "dtype": "bfloat16", "enable_prefix_caching": False}
    results, calls = {}, {True: [], False: []}
    for is_eager, own in calls.items():
        with engine(tmp_path, enforce_eager=is_eager, **settings) as llm:
            [model] = llm.apply_model(lambda model: model)
            model.register_forward_pre_hook(lambda *_, own=own: own.append(1))
            results[is_eager] = logprobs(llm)
    assert results[False] == results[True]
    assert len(calls[True]) == STEPS
    assert len(calls[False]) == 1 + 3 * 2  # the prefill, and two for each size of batch


def test_a_model_that_was_changed_is_recorded_again(tmp_path):
    def negate_norm(worker):
        weight = worker.model_runner.model.model.norm.weight
        weight.data = -weight.data

    def replace_norm(model):
        norm = model.model.norm
        norm.weight = torch.nn.Parameter(2 * norm.weight, requires_grad=False)

    def after_each_change(llm):
        results = [logprobs(llm)]
        llm.apply_model(replace_norm)
        results.append(logprobs(llm))
        llm.collective_rpc(negate_norm)
        return [*results, logprobs(llm)]

    save_model(tmp_path, "llama")
    with engine(tmp_path, enable_prefix_caching=False) as llm:
        first, second, third = after_each_change(llm)
    with engine(tmp_path, enforce_eager=True, enable_prefix_caching=False) as llm:
        assert after_each_change(llm) == [first, second, third]
    assert first != second != third
