"""VLLM_BATCH_INVARIANT=1 on the host platform."""

import pytest
import torch
from torch.nn import functional

from tests.engine import engine
from tests.serving.models import moe_model, random_model, simulate
from tests.serving.served import assert_same_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM runs on the GPU"),
]


@pytest.fixture(autouse=True, scope="module")
def own_compile_cache():
    """vLLM traces its logprobs for each kind of batch, and a process may do so only eight times."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def all_logprobs(llm, prompts):
    from vllm import SamplingParams

    options = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=3, prompt_logprobs=0, seed=0)
    return [
        [{token: each.logprob for token, each in step.items()} for step in steps]
        for result in llm.generate(prompts, options, use_tqdm=False)
        for steps in [result.prompt_logprobs[1:] + list(result.outputs[0].logprobs)]
    ]


@pytest.mark.parametrize(
    ("kind", "dtype"), [("qwen2", "bfloat16"), ("qwen2", "float32"), ("deepseek_v3", "float32")]
)
def test_a_request_gets_the_same_bits_alone_and_in_a_batch(tmp_path, monkeypatch, kind, dtype):
    # torch splits a row's sum among threads from 32768 elements on.
    sizes = {"vocab_size": 40000, "intermediate_size": 328}
    model = random_model(kind, **sizes) if kind == "qwen2" else moe_model(kind)
    model.save_pretrained(tmp_path)
    prompts = [torch.randint(256, (length,)).tolist() for length in (3, 70, 1, 21, 9)]
    ignored = {name for name, _ in model.named_modules() if name.endswith(("o_proj", "v_proj"))}
    options = {"blockfp8": {"ignore": sorted(ignored)}}
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with engine(tmp_path, quantization="blockfp8", dtype=dtype, additional_config=options) as llm:
        alone = [all_logprobs(llm, [prompt])[0] for prompt in prompts]
        assert all_logprobs(llm, prompts) == alone
        if kind == "deepseek_v3":
            assert_same_model(llm, simulate(model, ignored))


def test_the_replacements_compute_what_torch_does_and_leave_with_their_library(native):
    from blockfp8.host.invariance import replace_kernels

    a, b, bias = torch.randn(2, 7, 21), torch.randn(2, 21, 5), torch.randn(5)

    def results():
        return [
            a @ b,
            a.double() @ b.double(),
            a[0, :0] @ b[0],
            torch.bmm(a, b, out=torch.empty(7, 2, 5).transpose(0, 1)),
            functional.linear(a, b[0].T, bias),
            torch.addmm(bias, a[0], b[0], beta=0.5, alpha=2),
            functional.gelu(a.mT, approximate="tanh"),
            functional.softplus(a, 2),
            torch.arange(3).sigmoid(),
            a[0, 0, 0].tanh(),
            a[0].logsumexp(-1, keepdim=True),
            a.logsumexp(0),
        ]

    want, library = results(), replace_kernels()
    got = results()
    del library
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-5)
    assert not torch.equal(got[0], want[0])
    assert all(map(torch.equal, results(), want))


@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        ("compilation_config", "mode", 2, "no compilation"),
        ("parallel_config", "tensor_parallel_size", 4, "at most two"),
    ],
)
def test_what_would_vary_is_refused(section, name, value, message):
    from vllm.config import VllmConfig

    from blockfp8.host.invariance import check_settings

    check_settings(config := VllmConfig())
    setattr(getattr(config, section), name, value)
    with pytest.raises(ValueError, match=message):
        check_settings(config)
