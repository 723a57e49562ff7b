"""What `convert` writes is served by us and read by others; what `inspect` foresees is so."""

import shutil

import pytest
import torch

from blockfp8.convert import Conversion
from blockfp8.convert.readers import READ_EXPERT_BY_EXPERT, READ_ONLY_AS_STACKS
from blockfp8.convert.target import Request
from blockfp8.measure.inspection import inspect_model
from blockfp8.measure.sharding import Layout
from tests import oracle
from tests.checkpoint.forms import (
    FORMS,
    edit_config,
    is_projection,
    quantize_folder,
    read_config,
    read_tensors,
)
from tests.engine import VOCABULARY
from tests.serving.models import dequantized_model, moe_model, random_model, simulate
from tests.serving.served import assert_same_model, ours, weight_bytes

pytestmark = pytest.mark.slow

ON_THE_GRID = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}


def convert(folder, *request, **options):
    conversion = Conversion(str(folder), folder / "out", Request(*request, **options))
    conversion.run(workers=2, advance=lambda size: None)
    return folder / "out"


@pytest.mark.parametrize("block", [(128, 128), (-1, -1)], ids=str)
@pytest.mark.parametrize("format", ["fp8", "compressed-tensors"])
def test_transformers_reads_it(tmp_path, format, block):
    from transformers import AutoConfig, AutoModelForCausalLM

    # transformers cannot apply compressed-tensors' block scales to experts, whoever wrote them.
    dense = [0, 1] if (format, block) == ("compressed-tensors", (128, 128)) else [0]
    moe_model("qwen3_moe", mlp_only_layers=dense, **ON_THE_GRID).save_pretrained(tmp_path)
    reals = {
        name: oracle.rounded(tensor, block).float() if is_projection(name) else tensor
        for name, tensor in read_tensors(tmp_path).items()
    }
    out = convert(tmp_path, format, block)
    config = AutoConfig.from_pretrained(out)
    config.quantization_config["dequantize"] = True
    got = AutoModelForCausalLM.from_pretrained(out, config=config, dtype=torch.float32)
    torch.testing.assert_close(got.state_dict(), dequantized_model(out, reals).state_dict())


def test_transformers_reads_mxfp8(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    random_model("qwen3").save_pretrained(tmp_path)
    reals = {
        name: oracle.rounded(tensor, (1, 32), pow2=True).float() if is_projection(name) else tensor
        for name, tensor in read_tensors(tmp_path).items()
    }
    config = AutoConfig.from_pretrained(out := convert(tmp_path, "mxfp8"))
    config.quantization_config["dequantize"] = True
    got = AutoModelForCausalLM.from_pretrained(out, config=config).state_dict()
    assert all(torch.equal(got[name].float(), reals[name]) for name in filter(is_projection, reals))


def test_compressed_tensors_reads_the_experts(tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    moe_model("qwen3_moe", **ON_THE_GRID).save_pretrained(tmp_path)
    expert = "model.layers.1.mlp.experts.3.down_proj"
    want = oracle.rounded(read_tensors(tmp_path)[f"{expert}.weight"], (128, 128)).float()
    out = convert(tmp_path, "compressed-tensors")
    config = QuantizationConfig.model_validate(read_config(out)["quantization_config"])
    stored = {name: read_tensors(out)[f"{expert}.{name}"] for name in ("weight", "weight_scale")}
    compressor = BaseCompressor.get_value_from_registry(config.format)
    assert torch.equal(
        compressor.decompress(stored, config.config_groups["group_0"])["weight"], want
    )


def test_compressed_tensors_decompresses_it(tmp_path):
    from transformers import AutoModelForCausalLM

    random_model("qwen3", hidden_size=256, intermediate_size=384, head_dim=64).save_pretrained(
        tmp_path
    )
    name = "model.layers.1.mlp.down_proj.weight"
    want = oracle.quantize(read_tensors(tmp_path)[name], (128, 128), pow2=True)
    model = AutoModelForCausalLM.from_pretrained(convert(tmp_path, "compressed-tensors", pow2=True))
    model(torch.tensor([[1, 2]]))  # the library decompresses on first use
    got = model.get_parameter(name).double()
    assert torch.equal(got, oracle.dequantize(*want, (128, 128)))


def test_compressed_tensors_spares_the_vision_tower_too(tmp_path):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
        | sizes,
        text_config={"model_type": "llama", "vocab_size": 64} | sizes,
    )
    LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    out = convert(tmp_path, "compressed-tensors", ignore=("o_proj",))
    _, report = LlavaForConditionalGeneration.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


@pytest.mark.parametrize("format", ["fp8", "compressed-tensors"])
def test_deepseek_off_the_grid_is_served(tmp_path, format):
    model = moe_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    with ours(convert(tmp_path, format)) as llm:
        assert_same_model(llm, simulate(model))


def loss(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    tokens = torch.arange(3, 131).view(4, -1)
    return model(tokens, labels=tokens).loss.item()


GRANITE = {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
WHOLE_BLOCKS = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256}


@pytest.mark.parametrize("format", ["fp8", "compressed-tensors"])
@pytest.mark.parametrize(
    ("kind", "sizes", "is_read"),
    [
        ("llama", WHOLE_BLOCKS | {"intermediate_size": 512, "num_key_value_heads": 1}, True),
        ("llama", {}, False),
        ("granitemoe", WHOLE_BLOCKS | GRANITE | {"intermediate_size": 256}, False),
    ],
    ids=["a few layers off the grid", "all off the grid", "stacked experts"],
)
def test_transformers_gives_the_models_loss_or_refuses(tmp_path, format, kind, sizes, is_read):
    random_model(kind, **sizes).bfloat16().save_pretrained(tmp_path)
    out = convert(tmp_path, format)
    if is_read:
        assert loss(out) == pytest.approx(loss(tmp_path), rel=0.01)
    else:
        with pytest.raises(ValueError, match="only vLLM with the blockfp8 plugin reads this"):
            loss(out)


def test_transformers_stops_at_experts_in_compressed_tensors_blocks(tmp_path):
    moe_model("qwen3_moe", **ON_THE_GRID).save_pretrained(tmp_path)
    out = convert(tmp_path, "compressed-tensors")
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        loss(out)


def test_stock_vllm_skips_the_layers_that_stay_unquantized(tmp_path):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

    random_model("llama", **WHOLE_BLOCKS).save_pretrained(tmp_path)
    out = convert(tmp_path, "fp8", ignore=("0.self_attn.k_proj",))
    skipped = Fp8Config.from_config(read_config(out)["quantization_config"]).ignored_layers
    fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}  # it raises if only some are skipped
    layers = [f"model.layers.{layer}.self_attn.qkv_proj" for layer in (0, 1)]
    assert [is_layer_skipped(layer, skipped, fused) for layer in layers] == [True, False]


def test_compressed_tensors_spares_a_tied_head_of_any_name(tmp_path):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    sizes = {
        f"{side}_{key}": size for key, size in sizes.items() for side in ("encoder", "decoder")
    }
    WhisperForConditionalGeneration(WhisperConfig(d_model=128, **sizes)).save_pretrained(tmp_path)
    out = convert(tmp_path, "compressed-tensors")
    _, report = WhisperForConditionalGeneration.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_transformers_joins_the_experts_of_the_models_that_we_say():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    for model_type in READ_EXPERT_BY_EXPERT:
        sources = [each.source_patterns for each in get_checkpoint_conversion_mapping(model_type)]
        assert "mlp.experts.*.gate_proj.weight" in str(sources), model_type
    for model_type in READ_ONLY_AS_STACKS:
        sources = [each.source_patterns for each in get_checkpoint_conversion_mapping(model_type)]
        assert "experts.*" not in str(sources), model_type


def test_transformers_refuses_granites_experts_once_they_are_apart(tmp_path):
    random_model("granitemoe", **WHOLE_BLOCKS | GRANITE).save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="granitemoehybrid")  # whose experts are always taken apart
    apart = convert(tmp_path, "fp8")
    edit_config(apart, model_type="granitemoe")
    with pytest.raises(ValueError, match="reads this model's experts only as stacks"):
        loss(convert(apart, "bf16"))
    shutil.rmtree(apart / "out")
    with pytest.raises(ValueError, match="only vLLM with the blockfp8 plugin"):
        loss(convert(apart, "fp8"))


def test_a_router_that_transformers_renames_is_spared(tmp_path):
    random_model("phimoe", **WHOLE_BLOCKS | GRANITE).bfloat16().save_pretrained(tmp_path)
    out = convert(tmp_path, "compressed-tensors", (-1, -1))
    assert loss(out) == pytest.approx(loss(tmp_path), rel=0.03)


def test_gpt2_is_served_with_one_scale_a_tensor(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY, n_embd=192, n_layer=1, n_head=3, initializer_range=0.1
    )
    model = GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path)
    for name, layer in model.named_modules():
        if ".c_" in name:
            layer.weight.data = oracle.rounded(layer.weight.data, (-1, -1)).float()
            layer.register_forward_pre_hook(
                lambda _, x: oracle.rounded(x[0].flatten(0, -2), (1, 128)).float().view_as(x[0])
            )
    with ours(convert(tmp_path, "fp8")) as llm:
        assert_same_model(llm, model)


@pytest.mark.parametrize(("width", "stays_stacked"), [(128, True), (192, False)])
def test_granites_stacked_experts_are_served(tmp_path, width, stays_stacked):
    model = random_model(
        "granitemoe", num_hidden_layers=1, **GRANITE | {"intermediate_size": width}
    )
    model.model.layers[0].block_sparse_moe.router.weight.data.normal_(std=0.1)
    model.save_pretrained(tmp_path)
    out = convert(tmp_path, "fp8")
    assert any(tensor.ndim == 3 for tensor in read_tensors(out).values()) == stays_stacked
    with ours(out) as llm:
        assert_same_model(llm, simulate(model))


@pytest.mark.parametrize(
    ("kind", "form"), [("deepseek_v3", "deepseek"), ("qwen3_moe", "modelopt, per channel")]
)
def test_inspect_foresees_each_ranks_memory(tmp_path, monkeypatch, kind, form):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # for apply_model
    ranks = 2 if kind == "deepseek_v3" else 1
    moe_model(kind, intermediate_size=320).save_pretrained(tmp_path)
    quantize_folder(tmp_path, FORMS[form])
    foreseen = [rank.total for rank in inspect_model(str(tmp_path), Layout(ranks)).fit.ranks]
    with ours(tmp_path, tensor_parallel_size=ranks) as llm:
        assert llm.apply_model(weight_bytes) == pytest.approx(foreseen, rel=1e-3)
