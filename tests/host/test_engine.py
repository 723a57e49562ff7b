"""Small random models in a real engine, against the same models in transformers."""

import pytest
import torch

from tests import oracle
from tests.engine import VOCABULARY, engine, logprob_errors
from tests.serving.models import BLOCK, block_linears, save_fp8

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM runs on the GPU"),
]

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 128}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "intermediate_size": 128,
}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
GROUPED_ROUTING = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    # transformers takes these two for granted, and vLLM does not.
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
EXPERT_PARALLEL = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
MODELS = {
    "llama": GROUPED | {"attention_bias": True},
    "gemma2": GROUPED | {"sliding_window": 24, "attn_logit_softcapping": 1.0},
    "bloom": {},  # ALiBi
    "gpt2": {"activation_function": "gelu_new"},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 4},
    "deepseek_v3": LATENT | EXPERTS | GROUPED_ROUTING | {"first_k_dense_replace": 1},
}


def save_model(folder, kind, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = SIZES | MODELS[kind] | changes
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, initializer_range=0.2, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(0, 0.3)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param("gemma2", {}, id="window and soft cap"),
        pytest.param("bloom", {}, id="alibi"),
        pytest.param("gpt2", {}, id="gelu"),
        pytest.param("llama", {"model_impl": "vllm", "block_size": 16}, id="vllm's own layers"),
        pytest.param("qwen3_moe", {"optimization_level": 3}, id="compiled"),
        pytest.param("llama", {"tensor_parallel_size": 2}, id="two ranks"),
        pytest.param("qwen3_moe", {}, id="experts"),
        pytest.param("deepseek_v3", {}, id="mla and grouped routing"),
        pytest.param("deepseek_v3", EXPERT_PARALLEL, id="expert parallel"),
    ],
)
def test_matches_transformers(tmp_path, kind, settings):
    model = save_model(tmp_path, kind)
    with engine(tmp_path, **settings) as llm:
        # Most of this allowance is for Bloom, whose GELU only transformers approximates.
        assert logprob_errors(llm, model).max() < 5e-3


def test_mla_recovers_a_quantized_kv_b_proj(tmp_path):
    model = save_model(tmp_path, "deepseek_v3", first_k_dense_replace=2)
    linears = block_linears(model)
    others = [name for name in linears if not name.endswith("kv_b_proj")]
    save_fp8(model, tmp_path, unquantized=others)
    for name in linears.keys() - others:
        linears[name].weight.data = oracle.rounded(linears[name].weight.data, BLOCK).float()
    with engine(tmp_path, quantization="blockfp8") as llm:
        assert logprob_errors(llm, model).max() < 1e-3


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_runs_where_amx_is_reported(tmp_path, monkeypatch, kind):
    for feature in ("amx_tile", "avx512", "avx512_bf16"):
        monkeypatch.setattr(torch.cpu, f"_is_{feature}_supported", lambda: True)
    model = save_model(tmp_path, kind)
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
