"""Small random models in a real engine, against the same quantization in transformers."""

import copy
import re

import pytest
import torch

from tests import oracle
from tests.checkpoint.forms import Form, edit_config
from tests.engine import VOCABULARY, engine
from tests.serving.models import (
    FP8_CONFIG,
    compressed_tensors_config,
    random_model,
    save_fp8,
    simulate,
)
from tests.serving.served import assert_dummy_weights_give_way_to, assert_same_model, distance, ours

pytestmark = pytest.mark.slow

MODELOPT = {"quantization": {"quant_algo": "FP8"}}
K_PROJ = "model.layers.1.self_attn.k_proj"
DOWN_PROJ = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("qwen3", "auto"),
        pytest.param("qwen2", "auto", id="with a bias"),
        pytest.param("phi3", "auto", id="fused on disk"),
        ("llama", "vllm"),
        ("llama", "transformers"),
    ],
)
def test_an_fp8_checkpoint(tmp_path, kind, code):
    model = random_model(kind)
    save_fp8(model, tmp_path)
    with ours(tmp_path, model_impl=code) as llm:
        assert_same_model(llm, simulate(model))


def test_two_real_ranks(tmp_path):
    # Rows are cut inside blocks. Columns are not, or each rank would round its part of a group.
    model = random_model("qwen3", intermediate_size=256, head_dim=64)
    save_fp8(model, tmp_path)
    with ours(tmp_path, tensor_parallel_size=2) as llm:
        assert_same_model(llm, simulate(model))


def test_ue8m0_checkpoints_get_pow2_activation_scales(tmp_path):
    model = random_model("qwen3")
    save_fp8(model, tmp_path, scale_fmt="ue8m0")
    with ours(tmp_path) as llm:
        assert distance(llm, simulate(copy.deepcopy(model))) > 1e-2
        assert_same_model(llm, simulate(model, pow2=True))


def test_the_headers_say_what_is_fp8_whatever_the_skip_list_says(tmp_path):
    model = random_model("qwen3")
    save_fp8(model, tmp_path, unquantized=[DOWN_PROJ], modules_to_not_convert=["o_proj"])
    with ours(tmp_path) as llm:
        assert_same_model(llm, simulate(model, unquantized=[DOWN_PROJ]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantizing_at_load(tmp_path, dtype, log):
    model = random_model("qwen3")
    for weight in model.parameters():
        weight.data = weight.data.to(dtype).float()
    copy.deepcopy(model).to(dtype).save_pretrained(tmp_path)
    with ours(tmp_path) as llm:
        assert_same_model(llm, simulate(model))
    [line] = (r.getMessage() for r in set(log.records) if r.name.startswith("blockfp8"))
    assert re.match(r"blockfp8: 8 linear layers on \w+\. They take .* and save", line)


def test_the_user_names_a_backend(tmp_path, log):
    model = random_model("qwen3")
    save_fp8(model, tmp_path)
    with ours(tmp_path, additional_config={"blockfp8": {"backend": "reference"}}) as llm:
        assert_same_model(llm, simulate(model))
    assert "8 linear layers on reference" in log.text


@pytest.mark.parametrize(
    "name", [f"{K_PROJ}.weight_scale_inv", f"{DOWN_PROJ}.weight_scale_inv", f"{K_PROJ}.weight"]
)
def test_a_tensor_that_never_arrives_is_named(tmp_path, name):
    save_fp8(random_model("qwen3"), tmp_path, edit=lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"{name} is missing"), ours(tmp_path):
        pass


@pytest.mark.parametrize("form", ["fp8", "bf16"])
def test_a_missing_norm_is_named(tmp_path, form):
    model, name = random_model("qwen3"), "model.layers.1.input_layernorm.weight"
    if form == "fp8":
        save_fp8(model, tmp_path, edit=lambda tensors: tensors.pop(name))
    else:
        kept = {key: tensor for key, tensor in model.state_dict().items() if key != name}
        model.save_pretrained(tmp_path, state_dict=kept)
    with pytest.raises(ValueError, match=f"not initialized.*{name}"), ours(tmp_path):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blockfp8": {"bakend": "cpu"}}, "blockfp8.bakend: Extra inputs"),
        ({"blockfp8": {"backend": "gpu"}}, "blockfp8.backend: Input should be 'cutlass'"),
        ({"blockfp8": {"backend": "cutlass"}}, "cutlass backend"),
        ({"ignore": ["down_proj"]}, "reads 'ignore' only under 'blockfp8'"),
        ({"block_FP8": {"backend": "cpu"}}, "Did you mean 'blockfp8'"),
    ],
)
def test_a_bad_option_stops_start_up(tmp_path, options, message):
    save_fp8(random_model("qwen3"), tmp_path)
    with pytest.raises(ValueError, match=message), ours(tmp_path, additional_config=options):
        pass


def test_without_the_flag_vllm_keeps_its_own_method(tmp_path):
    from vllm.config import ModelConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    save_fp8(random_model("qwen3"), tmp_path)
    flagged = ModelConfig(str(tmp_path), skip_tokenizer_init=True, quantization="blockfp8")
    assert flagged.quantization == "blockfp8"
    if torch.cuda.is_available():
        assert ModelConfig(str(tmp_path), skip_tokenizer_init=True).quantization == "fp8"
        return
    for config in FP8_CONFIG, compressed_tensors_config(), {"quant_method": "modelopt"} | MODELOPT:
        edit_config(tmp_path, quantization_config=config)
        with pytest.raises(ValueError, match="add --quantization blockfp8"):
            ModelConfig(str(tmp_path), skip_tokenizer_init=True)


def test_our_options_without_the_flag_stop_start_up(tmp_path):
    random_model("qwen3").save_pretrained(tmp_path)
    options = {"blockfp8": {"ignore": ["down_proj"]}}
    message = "Add --quantization blockfp8"
    with pytest.raises(ValueError, match=message), engine(tmp_path, additional_config=options):
        pass


def test_a_misspelt_ignore_stops_start_up(tmp_path):
    random_model("qwen3").save_pretrained(tmp_path)
    options = {"blockfp8": {"ignore": ["qkv_proj", "down_porj"]}}
    with pytest.raises(ValueError, match="down_porj"), ours(tmp_path, additional_config=options):
        pass


def test_a_misspelt_ignore_stops_start_up_with_no_headers_too(tmp_path):
    model = random_model("qwen3")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    options = {"blockfp8": {"ignore": ["qkv_proj", "lm_head", "layers.0", "down_porj"]}}
    with pytest.raises(ValueError, match="down_porj"), ours(tmp_path, additional_config=options):
        pass


def test_an_fp8_embedding_that_the_head_shares(tmp_path):
    model = random_model("qwen3", tie_word_embeddings=True)
    table = model.model.embed_tokens.weight
    stored, reals = Form().quantize("model.embed_tokens.weight", oracle.uneven(*table.shape) / 8)
    save_fp8(model, tmp_path, edit=lambda tensors: tensors.update(stored))
    table.data = reals
    with ours(tmp_path) as llm:
        assert_same_model(llm, simulate(model))


def test_an_fp8_output_head(tmp_path):
    def quantize(tensors):
        tensors |= Form().quantize("lm_head.weight", tensors["lm_head.weight"])[0]

    model = random_model("qwen3", num_hidden_layers=1, vocab_size=VOCABULARY + 44)
    save_fp8(model, tmp_path, edit=quantize)
    model.lm_head = torch.nn.Sequential(model.lm_head)  # so that it is rounded as any other layer
    assert_dummy_weights_give_way_to(simulate(model), tmp_path)


def test_another_quantization_is_refused_before_weights_load(tmp_path):
    save_fp8(random_model("qwen3"), tmp_path, quant_method="awq", bits=4)
    with pytest.raises(ValueError, match="quant_method='awq'"), ours(tmp_path):
        pass
