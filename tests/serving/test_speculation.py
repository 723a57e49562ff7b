"""Speculative decoding gives the tokens of plain greedy decoding. It needs vLLM's CUDA runner."""

import pytest
import torch

from tests.checkpoint.forms import edit_config
from tests.engine import VOCABULARY
from tests.serving.models import moe_model, random_model, save_fp8
from tests.serving.served import ours

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/gpusim runs it with no GPU"),
]

PROMPT = list(range(10, 22))
SETTINGS = {"dtype": "bfloat16", "max_model_len": 64, "max_num_seqs": 1, "enforce_eager": True}
SETTINGS |= {"max_num_batched_tokens": 16, "disable_log_stats": False}
ATTENTION = {"attention_config": {"backend": "TRITON_ATTN"}}
MLA = {"attention_config": {"backend": "TRITON_MLA", "mla_prefill_backend": "CPU"}}


def decode(folder, **settings):
    """The tokens, and how many were drafted."""
    from vllm import SamplingParams

    with ours(folder, **SETTINGS | settings) as llm:
        # Only the prompt's tokens may come, so that there is always an n-gram to look up.
        options = SamplingParams(max_tokens=8, temperature=0, allowed_token_ids=PROMPT)
        [result] = llm.generate([PROMPT], options, use_tqdm=False)
        counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    return list(result.outputs[0].token_ids), counts.get("vllm:spec_decode_num_draft_tokens", 0)


def test_a_draft_model_and_ngrams(tmp_path):
    save_fp8(random_model("qwen3", head_dim=64, num_hidden_layers=1), tmp_path)
    want, _ = decode(tmp_path, **ATTENTION)

    draft = {"method": "draft_model", "model": str(tmp_path), "quantization": "blockfp8"}
    draft |= {"num_speculative_tokens": 2, "attention_backend": "TRITON_ATTN"}
    got, drafted = decode(tmp_path, speculative_config=draft, **ATTENTION)
    assert got == want and drafted

    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    ngram["prompt_lookup_max"] = 2
    got, drafted = decode(tmp_path, speculative_config=ngram, **ATTENTION)
    assert got == want and drafted


def test_mtp(tmp_path):
    """The model's second layer, which has experts, becomes its draft."""

    def add_draft(tensors):
        shapes = {"eh_proj": (192, 384), "shared_head.head": (VOCABULARY, 192)}
        shapes |= dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (192,))
        tensors |= {f"model.layers.1.{n}.weight": torch.randn(s) / 8 for n, s in shapes.items()}

    # vLLM's MLA kernels take only the published sizes of a head.
    head = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    save_fp8(moe_model("deepseek_v3", **head, head_dim=64), tmp_path, edit=add_draft)
    edit_config(tmp_path, num_hidden_layers=1, num_nextn_predict_layers=1)
    want, _ = decode(tmp_path, **MLA)
    mtp = {"method": "mtp", "num_speculative_tokens": 1, "attention_backend": "TRITON_MLA"}
    got, drafted = decode(tmp_path, speculative_config=mtp, **MLA)
    assert got == want and drafted
