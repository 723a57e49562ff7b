"""Each family of checkpoints in a real engine, against its dequantized weights in transformers."""

import json
import shutil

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
    quantize_folder,
    read_tensors,
)
from tests.gpusim.simulator import long
from tests.serving.loading import loaded
from tests.serving.models import dequantized_model, moe_model, random_model, simulate
from tests.serving.ranks import served_weight
from tests.serving.served import assert_same_model, ours
from tests.serving.tiny import tiny_model

pytestmark = pytest.mark.slow

ATTENTION = "model.layers.0.self_attn"


def is_weight_only(form):
    if form.config == modelopt("W8A16_FP8"):
        return True
    groups = form.config.get("config_groups", {}).values()
    return any(group["input_activations"] is None for group in groups)


def prepare(model, folder, form, unquantized=()):
    """Writes the checkpoint, and returns the model that it must be served as."""
    model.save_pretrained(folder)
    reals = quantize_folder(folder, form, unquantized)
    if is_weight_only(form):
        return dequantized_model(folder, reals)
    rounding = (
        oracle.MX if form.block[1] == 32 else {"pow2": form.config.get("scale_fmt") == "ue8m0"}
    )
    return simulate(dequantized_model(folder, reals), unquantized, block=None, **rounding)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "deepseek"])
def test_each_form_with_linear_layers_and_experts(tmp_path, name, log):
    form = FORMS[name]
    want = prepare(moe_model("qwen3_moe", num_hidden_layers=1), tmp_path, form)
    with ours(tmp_path) as llm:
        assert_same_model(llm, want)
    notes = {record for record in log.records if "the checkpoint asks for" in record.getMessage()}
    assert len(notes) == (form.block[1] == -1 and not is_weight_only(form))


def as_fnuz(folder, largest):
    """Rewrites one FP8 weight in AMD's type. Returns its values, and the scale of each."""
    name = f"{ATTENTION}.k_proj.weight"
    tensors = read_tensors(folder)
    values = (tensors[name].float() * (largest / 448)).to(torch.float8_e4m3fnuz)
    values.view(torch.uint8)[0, :16] = torch.arange(16)  # of which e4m3 lacks every other
    scales = tensors[f"{name}_scale_inv"]
    edit_tensors(folder, {name: values})
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return values.float(), spread[: len(values), : values.shape[1]]


@pytest.mark.parametrize(("largest", "step"), [(224, 0), (240, 2**-10)])
def test_e4m3fnuz_is_exact_unless_it_reaches_240(tmp_path, largest, step):
    prepare(random_model("qwen3", num_hidden_layers=1), tmp_path, Form())
    values, scales = as_fnuz(tmp_path, largest)
    with loaded(tmp_path) as model:
        got = served_weight(model.get_submodule(f"{ATTENTION}.qkv_proj"))[192:288] / scales
    allowed = 3e-7 * values.abs() + torch.where(values.abs() < 1 / 64, step * 1.001, 0)
    assert values.abs().max() == largest and ((got - values).abs() <= allowed).all()


def test_modelopts_wish_for_an_fp8_kv_cache_does_not_stop_a_cpu(tmp_path):
    config = modelopt("FP8")
    config["quantization"]["kv_cache_quant_algo"] = "FP8"
    want = prepare(random_model("llama"), tmp_path, SCALAR.but(config=config))
    edit_tensors(tmp_path, {f"{ATTENTION}.{x}_proj.{x}_scale": torch.tensor(0.1) for x in "kv"})
    with ours(tmp_path) as llm:
        assert_same_model(llm, want)


@pytest.mark.parametrize("name", ["compressed-tensors, per channel", long("mxfp8, 32x32")])
def test_finer_scales_on_two_ranks(tmp_path, name):
    want = prepare(moe_model("qwen3_moe"), tmp_path, FORMS[name])
    with ours(tmp_path, tensor_parallel_size=2) as llm:
        assert_same_model(llm, want)


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8_DYNAMIC"])
def test_a_checkpoint_that_compressed_tensors_wrote(tmp_path, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = random_model("qwen3", hidden_size=256, intermediate_size=384, head_dim=64)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = module.weight_scale.shape
            blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
            module.weight_scale.data = calculate_qparams(*extremes, scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert read_tensors(tmp_path)[f"{ATTENTION}.q_proj.weight"].dtype == torch.float8_e4m3fn
    compressor.decompress_model(model)
    want = simulate(dequantized_model(tmp_path, model.state_dict()), block=None)
    with ours(tmp_path) as llm:
        assert_same_model(llm, want)


MISTRAL_WORDS = {
    **{"model.layers": "layers", "model.norm": "norm", "model.embed_tokens": "tok_embeddings"},
    **{"lm_head": "output", "input_layernorm": "attention_norm", "self_attn": "attention"},
    **{"post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"},
    **{"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    **{f"{part}_proj": f"w{part}" for part in "qkvo"},
}


@pytest.mark.parametrize("scales", ["BLOCK", "TENSOR"])
def test_mistrals_own_format(tmp_path, scales):
    form = Form() if scales == "BLOCK" else SCALAR.but(input_scale="qscale_act")
    unquantized = [f"{ATTENTION}.v_proj", f"{ATTENTION}.o_proj"]
    model = random_model("mistral", hidden_size=256, head_dim=64, sliding_window=None)
    want = prepare(model, tmp_path / "hf", form.but(scale_name="qscale_weight"), unquantized)
    tensors = {}
    for name, tensor in read_tensors(tmp_path / "hf").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its rotary pairs are neighbours
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        for theirs, mistrals in MISTRAL_WORDS.items():
            name = name.replace(theirs, mistrals)
        tensors[name] = tensor
    shutil.rmtree(tmp_path / "hf")
    save_file(tensors, tmp_path / "consolidated.safetensors")
    quantization = {"qformat_weight": "fp8_e4m3", "qscheme_weight": scales, "qscheme_act": scales}
    params = {"dim": 256, "hidden_dim": 320, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    params |= {"head_dim": 64, "vocab_size": 256, "norm_eps": 1e-6, "rope_theta": 10000.0}
    params |= {"max_position_embeddings": 256}
    params["quantization"] = quantization | {"block_size_out": 128, "block_size_in": 128}
    (tmp_path / "params.json").write_text(json.dumps(params))
    with ours(tmp_path) as llm:
        assert_same_model(llm, want)


@pytest.mark.parametrize("settings", [{}, {"compilation_config": {"mode": 3}}], ids=str)
def test_unquantized_parts_of_fused_layers_stay_exact(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    unquantized = [f"{ATTENTION}.k_proj", "model.layers.1.mlp.gate_proj"]
    want = prepare(random_model("qwen2"), tmp_path, Form(), unquantized)
    with ours(tmp_path, **settings) as llm:
        assert_same_model(llm, want)
        want = prepare(random_model("qwen2"), tmp_path, Form(), unquantized)
        llm.collective_rpc("reload_weights")
        assert_same_model(llm, want)


def test_weights_behind_a_link_are_served_without_their_headers(tmp_path):
    folder, unquantized = tmp_path / "model", [f"{ATTENTION}.o_proj"]
    want = prepare(random_model("qwen3"), folder, FORMS["modelopt, blocks"], unquantized)
    elsewhere = (folder / "model.safetensors").rename(tmp_path / "weights")
    (folder / "model.safetensors").symlink_to(elsewhere)
    with ours(folder) as llm:
        assert_same_model(llm, want)


def test_the_users_ignore_list_when_quantizing_at_load(tmp_path):
    model = random_model("qwen3")
    model.save_pretrained(tmp_path)
    ignore = ["layers.0.*.v_proj", r"re:.*\.1\.mlp"]
    unquantized = [f"{ATTENTION}.v_proj"]
    unquantized += [f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")]
    with ours(tmp_path, additional_config={"blockfp8": {"ignore": ignore}}) as llm:
        assert_same_model(llm, simulate(model, unquantized))


@pytest.mark.parametrize("form", [Form(), SCALAR.but(input_scale=None)], ids=["blocks", "tensor"])
def test_stacked_experts(tmp_path, form):
    model = moe_model("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=128)
    model.save_pretrained(tmp_path)
    plain = read_tensors(tmp_path)
    reals, experts = quantize_folder(tmp_path, form), "model.layers.0.mlp.experts"
    changes = {name: None for name in read_tensors(tmp_path) if name.startswith(experts)}
    for stack, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
        stored = []
        for expert in range(4):
            names = [f"{experts}.{expert}.{part}_proj.weight" for part in parts]
            tensors, real = form.quantize("weight", torch.cat([plain[name] for name in names]))
            stored.append(tensors.values())
            reals |= dict(zip(names, real.chunk(len(names)), strict=True))
        weights, scales = map(torch.stack, zip(*stored, strict=True))
        suffix = form.scale_name.removeprefix("weight")
        changes |= {f"{experts}.{stack}": weights, f"{experts}.{stack}{suffix}": scales}
    edit_tensors(tmp_path, changes)
    with ours(tmp_path) as llm:
        assert_same_model(llm, simulate(dequantized_model(tmp_path, reals), block=None))


def test_serving_makes_the_checks_of_inspect_before_any_weight_loads(tmp_path):
    from vllm import EngineArgs

    def refusal():
        with pytest.raises(ValueError) as error:
            settings = {"quantization": "blockfp8", "skip_tokenizer_init": True}
            EngineArgs(str(tmp_path), **settings).create_engine_config()
        return str(error.value)

    prepare(random_model("qwen3"), tmp_path, Form())
    scale = f"{ATTENTION}.o_proj.weight_scale_inv"
    edit_tensors(tmp_path, {scale: -torch.ones(2, 2)})
    assert f"{scale} holds a negative" in refusal()
    shard = tmp_path / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "model.safetensors is cut off" in refusal()
    edit_config(tmp_path, expert_dtype="fp4")
    assert "expert_dtype='fp4'" in refusal()


def test_deepseek_v4_is_not_quantized_as_it_loads(tmp_path):
    """Its `wo_a` can run only on vLLM's `fp8`."""
    tiny_model("deepseek_v4").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="serves deepseek_v4 only with quant_method fp8"):
        loaded(tmp_path).__enter__()
