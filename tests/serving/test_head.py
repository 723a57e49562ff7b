"""The `fp8_head` option."""

import pytest
import torch

from tests import oracle
from tests.checkpoint.forms import read_tensors
from tests.gpusim.simulator import long
from tests.serving.loading import loaded
from tests.serving.models import random_model, simulate
from tests.serving.served import assert_same_model, ours
from tests.serving.test_updates import save, transfer
from tests.serving.tiny import tiny_model

pytestmark = pytest.mark.slow

FP8_HEAD = {"additional_config": {"blockfp8": {"fp8_head": True}}}


def saved(folder, form, is_tied, **sizes):
    """What an engine should be: the head is rounded as any other layer, and the table is not."""
    save(model := random_model("llama", tie_word_embeddings=is_tied, **sizes), folder, form)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.lm_head = torch.nn.Sequential(model.lm_head)
    return simulate(model)


@pytest.mark.parametrize(
    ("form", "is_tied", "mode"),
    [
        ("bf16", True, "direct"),
        ("fp8", True, "layerwise"),
        ("fp8", False, "direct"),
        long("bf16", False, "layerwise"),
    ],
)
def test_it_is_quantized_as_it_loads_and_as_it_is_updated(
    tmp_path, monkeypatch, form, is_tied, mode
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = (saved(tmp_path / name, form, is_tied) for name in ("first", "second"))
    with ours(tmp_path / "first", weight_transfer_config={"backend": "inproc"}, **FP8_HEAD) as llm:
        assert_same_model(llm, first)
        transfer(llm, list(read_tensors(tmp_path / "second").items()))
        assert_same_model(llm, second)


@pytest.mark.long
@pytest.mark.parametrize("ranks", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_two_ranks(tmp_path, ranks):
    sizes = {"head_dim": 64, "intermediate_size": 256}  # so that no rank cuts a group of inputs
    model = saved(tmp_path, "bf16", is_tied=True, **sizes)
    with ours(tmp_path, **{ranks: 2}, **FP8_HEAD) as llm:
        assert_same_model(llm, model)


def test_it_is_refused_where_it_would_be_misread_or_do_nothing(tmp_path):
    tiny_model("gemma2").save_pretrained(gemma := tmp_path / "gemma")
    tiny_model("llama").save_pretrained(llama := tmp_path / "llama")
    draft = {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 1}
    for folder, settings, cause in [
        (gemma, {}, "Gemma2ForCausalLM has no head"),
        (llama, {"runner": "pooling"}, "only for models that generate"),
        (llama, {"speculative_config": draft}, "with a draft model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            loaded(folder, **settings, **FP8_HEAD).__enter__()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/gpusim runs it with no GPU")
@pytest.mark.parametrize("backend", ["cutlass", "triton"])
def test_on_a_gpu(tmp_path, backend):
    model = random_model("llama", tie_word_embeddings=True, vocab_size=300).bfloat16()
    model.save_pretrained(tmp_path)
    x, options = oracle.uneven(3, 192, torch.bfloat16), {"fp8_head": True, "backend": backend}
    with loaded(tmp_path, additional_config={"blockfp8": options}) as served:
        got = served.compute_logits(x.cuda()).cpu()
    want = oracle.rounded(x, (1, 128)) @ oracle.rounded(model.lm_head.weight.data, (128, 128)).T
    assert oracle.error(got, want) < oracle.TOLERANCE[torch.bfloat16]
