"""Small random models in a real engine, against the same models in transformers."""

from contextlib import contextmanager

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM runs on the GPU"),
]

VOCABULARY = 256
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 128}
MODELS = {
    "llama": GROUPED | {"attention_bias": True},
    "gemma2": GROUPED | {"sliding_window": 24, "attn_logit_softcapping": 1.0},
    "bloom": {},  # ALiBi
    "gpt2": {"activation_function": "gelu_new"},
}


@pytest.fixture(autouse=True)
def _in_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


def save_model(folder, kind, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = SIZES | MODELS[kind] | changes
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, initializer_range=0.2, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


@contextmanager
def engine(folder, **changes):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    settings = {
        "dtype": "float32",
        "max_model_len": 256,
        "max_num_batched_tokens": 64,  # so that prompts come in chunks, beside decodes
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 2**23,
    }
    llm = LLM(str(folder), skip_tokenizer_init=True, **settings | changes)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def logprob_errors(llm, model):
    """How far the logprob of each prompt token and each sampled token is from transformers'."""
    from vllm import SamplingParams

    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (2, 150, 41)]
    options = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=0)
    errors = []
    for result in llm.generate(prompts, options, use_tqdm=False):
        tokens = torch.tensor([*result.prompt_token_ids, *result.outputs[0].token_ids])
        steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        got = [step[token].logprob for step, token in zip(steps, tokens[1:].tolist(), strict=True)]
        with torch.no_grad():
            want = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        errors.append(torch.tensor(got) - want.flatten())
    return torch.cat(errors).abs()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param("gemma2", {}, id="window and soft cap"),
        pytest.param("bloom", {}, id="alibi"),
        pytest.param("gpt2", {}, id="gelu"),
        pytest.param("llama", {"model_impl": "vllm", "block_size": 16}, id="vllm's own layers"),
        pytest.param("llama", {"optimization_level": 3}, id="compiled"),
        pytest.param("llama", {"tensor_parallel_size": 2}, id="two ranks"),
    ],
)
def test_matches_transformers(tmp_path, kind, settings):
    model = save_model(tmp_path, kind)
    with engine(tmp_path, **settings) as llm:
        # Most of this allowance is for Bloom, whose GELU only transformers approximates.
        assert logprob_errors(llm, model).max() < 5e-3


def test_runs_where_amx_is_reported(tmp_path, monkeypatch):
    for feature in ("amx_tile", "avx512", "avx512_bf16"):
        monkeypatch.setattr(torch.cpu, f"_is_{feature}_supported", lambda: True)
    model = save_model(tmp_path, "llama")
    with engine(tmp_path, dtype="bfloat16") as llm, torch.profiler.profile() as profile:
        assert logprob_errors(llm, model).mean() < 0.1
    assert "_C::weight_packed_linear" in {event.key for event in profile.key_averages()}


def test_default_cache_holds_the_longest_request_and_threads_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("blockfp8.host.worker.DEFAULT_KV_CACHE_BYTES", 2**20)
    threads = torch.get_num_threads()
    save_model(tmp_path, "llama", max_position_embeddings=40960)
    with engine(tmp_path, max_model_len=None, kv_cache_memory_bytes=None) as llm:
        cache = llm.llm_engine.vllm_config.cache_config
        assert 40960 < cache.num_gpu_blocks * cache.block_size < 42000
        assert torch.get_num_threads() == threads
