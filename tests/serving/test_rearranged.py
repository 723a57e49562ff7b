"""Models whose code in vLLM moves a stored weight about, or writes past our loaders."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests import oracle
from tests.checkpoint.forms import (
    FORMS,
    SCALAR,
    Form,
    edit_config,
    edit_tensors,
    modelopt,
    read_tensors,
)
from tests.engine import VOCABULARY
from tests.gpusim.simulator import long
from tests.serving.loading import loaded
from tests.serving.models import FP8_CONFIG, dequantized_model
from tests.serving.ranks import assert_serves, run_experts
from tests.serving.served import assert_same_model, ours
from tests.serving.tiny import WEIGHT_ONLY, quantize, tiny_model

pytestmark = pytest.mark.slow

FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}
BY_BLOCK, BY_TENSOR = Form(), SCALAR.but(input_scale=None)


@pytest.mark.parametrize(
    ("kind", "changes", "form", "ranks"),
    [
        ("falcon", FALCON_40B, BY_BLOCK, 1),
        ("gpt2", {}, BY_BLOCK, 1),
        long("falcon", FALCON_40B | {"num_attention_heads": 2}, BY_BLOCK, 1),
        long("falcon", FALCON_40B, FORMS["compressed-tensors, per channel"], 2),
        long("bloom", {"n_head": 2}, BY_BLOCK, 1),
        long("bloom", {}, BY_TENSOR, 1),
        long("gpt_neox", {}, BY_BLOCK, 1),
    ],
    ids=lambda value: str(getattr(value, "block", value)),
)
def test_against_transformers(tmp_path, monkeypatch, kind, changes, form, ranks):
    from transformers.models.bloom import modeling_bloom

    # transformers alone approximates Bloom's GELU.
    monkeypatch.setattr(modeling_bloom.BloomGelu, "forward", staticmethod(torch.nn.GELU()))
    tiny_model(kind, **changes).save_pretrained(tmp_path)
    reals = quantize(tmp_path, WEIGHT_ONLY | {"weight_block_sizes": [form.block]}, form)
    with ours(tmp_path, tensor_parallel_size=ranks) as llm:
        assert_same_model(llm, dequantized_model(tmp_path, reals))


def save_mimo(folder):
    """Two chunks, with heads as wide as the published ones. Returns each module's q, k and v."""
    hidden, heads, chunks = 128, 4, 2
    sizes = {"num_attention_heads": heads, "head_dim": 192, "v_head_dim": 128}
    config = {"model_type": "mimo_v2_flash", "architectures": ["MiMoV2ForCausalLM"]}
    config |= sizes | {f"swa_{key}": size for key, size in sizes.items()}
    config |= {"num_key_value_heads": chunks, "swa_num_key_value_heads": 4}
    config |= {"hidden_size": hidden, "intermediate_size": hidden, "vocab_size": VOCABULARY}
    config |= {"num_hidden_layers": 2, "hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0]}
    config |= {"sliding_window_size": 16, "layernorm_epsilon": 1e-5, "n_routed_experts": 2}
    config |= {"attention_projection_layout": "fused_qkv", "quantization_config": FP8_CONFIG}
    (folder / "config.json").write_text(json.dumps(config))

    draft = "model.mtp.layers.0"
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, hidden))
    shapes |= {"model.norm": (hidden,), f"{draft}.eh_proj": (hidden, 2 * hidden)}
    norms = "enorm", "hnorm", "final_layernorm"
    shapes |= {f"{draft}.{name}": (hidden,) for name in norms}
    tensors, reals = {}, {}
    for layer, kv_heads in ("model.layers.0", 2), ("model.layers.1", 4), (draft, 4):
        second_norm = "pre_mlp" if layer == draft else "post_attention"
        shapes |= {f"{layer}.{name}_layernorm": (hidden,) for name in ("input", second_norm)}
        shapes |= {f"{layer}.mlp.{name}_proj": (hidden, hidden) for name in ("gate", "up", "down")}
        shapes[f"{layer}.self_attn.o_proj"] = hidden, heads * 128
        rows = [size // chunks for size in (heads * 192, kv_heads * 192, kv_heads * 128)]
        name = f"{layer}.self_attn.qkv_proj.weight"
        each = [Form().quantize(name, oracle.uneven(sum(rows), hidden)) for _ in range(chunks)]
        tensors |= {key: torch.cat([stored[key] for stored, _ in each]) for key in each[0][0]}
        parts = zip(*(real.split(rows) for _, real in each), strict=True)
        reals[layer] = [torch.cat(part) for part in parts]
    tensors |= {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return reals


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2), long(3, 4)])
def test_mimos_fused_qkv_is_not_rounded_again_on_any_number_of_ranks(
    tmp_path, monkeypatch, rank, ranks
):
    from vllm import distributed
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    def join_as_one_of_many(join=distributed.initialize_model_parallel):
        join()
        vars(distributed.get_tp_group()).update(rank_in_group=rank, world_size=ranks)

    def own_rows(part, head):
        heads = part.split(head)
        count = max(1, len(heads) // ranks)
        return torch.cat(heads[rank * len(heads) // ranks :][:count])

    monkeypatch.setattr(distributed, "initialize_model_parallel", join_as_one_of_many)
    reals = save_mimo(tmp_path)
    with loaded(tmp_path, speculative_config={"method": "mtp", "num_speculative_tokens": 1}) as m:
        config = get_current_vllm_config()
        draft = get_model(
            vllm_config=config, model_config=config.speculative_config.draft_model_config
        )
        for name, parts in reals.items():
            layer = (draft if "mtp" in name else m).get_submodule(f"{name}.self_attn.qkv_proj")
            assert_serves(layer, *map(own_rows, parts, (192, 192, 128)))


def test_modelopts_llama_4_has_one_scale_for_all_experts(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    sizes = dict.fromkeys(["hidden_size", "intermediate_size"], 192) | {"num_hidden_layers": 1}
    text = sizes | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48}
    text |= {"num_local_experts": 4, "vocab_size": VOCABULARY, "pad_token_id": 0}
    tower = sizes | dict.fromkeys(["vision_output_dim", "projector_input_dim"], 64)
    tower |= {"projector_output_dim": 64, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama4", text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    experts, stacks = "language_model.model.layers.0.feed_forward.experts", []
    for name in f"{experts}.gate_up_proj", f"{experts}.down_proj":
        shape = read_tensors(tmp_path)[name].shape
        stored, real = SCALAR.quantize("weight", oracle.uneven(shape[0] * shape[1], shape[2]) / 12)
        stacks += real.view(shape).mT.split(192, dim=1)
        weight = stored.pop("weight").view(shape)
        edit_tensors(tmp_path, {name: weight} | {f"{name}_{n}": t for n, t in stored.items()})
    edit_config(tmp_path, quantization_config=modelopt("FP8") | {"quant_method": "modelopt"})
    x, ids, weights = torch.randn(9, 192), torch.randint(4, (9, 1)), torch.rand(9, 1)
    with loaded(tmp_path, language_model_only=True) as model:
        got = run_experts(model.get_submodule(experts).routed_experts, x, ids, weights)
    want = oracle.experts(x * weights, ids, torch.ones(9, 1), *(s.double() for s in stacks))
    oracle.assert_experts_close(got, want)
