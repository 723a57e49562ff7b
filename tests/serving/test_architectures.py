"""Every text architecture that both vLLM and transformers have, at a tiny size, in block FP8.

Activations stay unquantized, so that any model must agree with its dequantized twin to the last
bits. A model that the host platform cannot run is only loaded.
"""

from tempfile import TemporaryDirectory

import pytest
import torch
from safetensors.torch import save_file

from blockfp8.checkpoint.roles import may_quantize
from tests.checkpoint.forms import Form, edit_config, read_tensors
from tests.engine import VOCABULARY, engine, logprob_errors, one_full_collection
from tests.serving.models import dequantized_model

pytestmark = [pytest.mark.slow, pytest.mark.long]

WEIGHT_ONLY = {"quant_method": "blockfp8", "format": "fp8", "version": 1}
WEIGHT_ONLY |= {"weight_block_sizes": [[128, 128]], "activations": "unquantized"}
MAX_PARAMETERS = 30e6
SIZES = {
    256: "hidden_size n_embd d_model intermediate_size ffn_dim n_inner moe_intermediate_size "
    "shared_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "moe_shared_expert_intermediate_size word_embed_proj_dim ffn_hidden_size",
    128: "kv_lora_rank q_lora_rank",
    64: "head_dim v_head_dim",
    32: "qk_nope_head_dim qk_rope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head num_experts num_local_experts "
    "n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer num_experts_per_tok moe_top_k moe_k",
    1: "n_group topk_group first_k_dense_replace",
}
CHANGES = {"nemotron_h": {"layers_block_type": ["attention", "moe"]}}
# docs/checkpoints.md has the reason for each.
REFUSED = dict.fromkeys(
    ["bloom", "falcon", "gpt2", "gpt-sw3", "gpt_neox", "persimmon"], "rearranges"
)
REFUSED |= {"deepseek_v4": "kernels of its own"}


def architectures():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as theirs
    from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS as vllms

    return sorted(kind for kind, name in theirs.items() if name in vllms)


def tiny_model(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    defaults = AutoConfig.for_model(kind).to_dict()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in defaults}
    if "qk_rope_head_dim" in sizes:
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **sizes | tokens | CHANGES.get(kind, {}))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("it has sizes of its own")
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in name:
            weight.data.normal_(std=0.06)
    return model.eval()


def assert_runs_as(model, folder, **settings):
    with engine(folder, max_model_len=64, **settings) as llm:
        assert logprob_errors(llm, model, lengths=(2, 9)).median() < 1e-4


def quantize(folder):
    """Under scales that differ several times over. Returns the tensors that it then stands for."""
    tensors = read_tensors(folder)
    reals = dict(tensors)
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and name.endswith(".weight") and may_quantize(name[: -len(".weight")]):
            rows, columns = (torch.arange(size) // 128 for size in weight.shape)
            factors = 0.3 + torch.rand(rows[-1] + 1, columns[-1] + 1)
            stored, reals[name] = Form().quantize(name, weight * factors[rows][:, columns])
            tensors |= stored
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=WEIGHT_ONLY)
    return reals


def pytest_generate_tests(metafunc):
    """Listing them imports vLLM's registry, which a run without the long tests can spare."""
    is_wanted = "not long" not in metafunc.config.option.markexpr
    metafunc.parametrize("kind", architectures() if is_wanted else ["llama"])


def load(folder, **settings):
    """With no engine, and so with none of the host platform's demands."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.attention.backend import AttentionBackend

    from blockfp8.host.mla import HostMLA
    from blockfp8.host.platform import HostPlatform

    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as store:
        patch.setattr(AttentionBackend, "validate_configuration", lambda **_: [])
        patch.setattr(HostMLA, "is_sparse", True)
        patch.setattr(HostPlatform, "uses_standalone_cpu_model_runner", lambda _: False)
        settings |= {"dtype": "float32", "max_model_len": 64, "skip_tokenizer_init": True}
        config = EngineArgs(str(folder), **settings).create_engine_config()
        with set_current_vllm_config(config), one_full_collection():
            try:
                distributed.init_distributed_environment(1, 0, f"file://{store}/file", 0, "gloo")
                distributed.initialize_model_parallel()
                get_model(vllm_config=config)
            finally:
                distributed.cleanup_dist_env_and_memory()


def failure(function, *arguments, **settings):
    try:
        function(*arguments, **settings)
    except Exception as error:
        return error
    return None


def test_what_works_unquantized_works_in_fp8(tmp_path, kind):
    plain, fp8 = tmp_path / "plain", tmp_path / "fp8"
    try:
        model = tiny_model(kind)
        for folder in plain, fp8:
            model.save_pretrained(folder)
        twin = dequantized_model(fp8, quantize(fp8))
    except Exception as error:
        pytest.skip(f"transformers does not build it at this size: {error!r:.200}")

    if kind in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[kind]):
            load(fp8, quantization="blockfp8")
    elif ours := failure(assert_runs_as, twin, fp8, quantization="blockfp8"):
        if not (cause := failure(assert_runs_as, model, plain)):
            raise ours
        if not (ours := failure(load, fp8, quantization="blockfp8")):
            pytest.skip(f"it loads, but does not run here unquantized either: {cause!r:.200}")
        if not (cause := failure(load, plain)):
            raise ours
        pytest.skip(f"it does not load here unquantized either: {cause!r:.200}")
