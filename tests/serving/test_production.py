"""What production users switch on, as far as vLLM's real loader takes it without a GPU."""

import json
import logging
from contextlib import ExitStack
from itertools import product

import pytest
import torch
from safetensors.torch import save_file

from tests import oracle
from tests.checkpoint.forms import Form, read_config, read_tensors
from tests.engine import VOCABULARY
from tests.serving.models import BLOCK, FP8_CONFIG, random_model
from tests.serving.ranks import PROJECTIONS, assert_serves, run_experts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="they build models on the host platform"),
]

DEEPSEEK_SIZES = {
    "head_dim": 16,
    "num_key_value_heads": 4,
    "q_lora_rank": 160,
    "kv_lora_rank": 144,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 160,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


class Checkpoint:
    """A saved model, to be edited by tensor name."""

    def __init__(self, model, folder):
        model.bfloat16().save_pretrained(folder)
        self.folder, self.tensors, self.config = folder, read_tensors(folder), read_config(folder)

    def quantize(self, chosen=lambda name: "_proj" in name):
        self.config["quantization_config"] = FP8_CONFIG
        for name in filter(chosen, list(self.tensors)):
            self.tensors |= Form().quantize(name, self.tensors[name])[0]

    def weight(self, module):
        weight = self.tensors[f"{module}.weight"]
        scales = self.tensors.get(f"{module}.weight_scale_inv")
        return (weight if scales is None else oracle.dequantize(weight, scales, BLOCK)).float()

    def save(self):
        save_file(self.tensors, self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(self.config))


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Makes a checkpoint's VllmConfig current, as a worker does before it loads."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backend import AttentionBackend

    from blockfp8.host.mla import HostMLA
    from blockfp8.host.platform import HostPlatform

    # These models are never run, so the host need not refuse what it could not run.
    monkeypatch.setattr(AttentionBackend, "validate_configuration", lambda **_: [])
    monkeypatch.setattr(HostMLA, "is_sparse", True)
    monkeypatch.setattr(HostPlatform, "uses_standalone_cpu_model_runner", lambda _: False)

    def configure(checkpoint, **settings):
        checkpoint.save()
        config = EngineArgs(
            str(checkpoint.folder),
            quantization="blockfp8",
            dtype="float32",
            max_model_len=256,
            skip_tokenizer_init=True,
            **settings,
        ).create_engine_config()
        stack.enter_context(set_current_vllm_config(config))
        stack.callback(distributed.cleanup_dist_env_and_memory)
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        return config

    with ExitStack() as stack:
        yield configure


@pytest.fixture
def summaries(caplog, monkeypatch):
    logger = logging.getLogger("blockfp8.serving.summary")
    caplog.set_level(logging.INFO, logger.name)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return lambda: [line for line in caplog.messages if line.startswith("blockfp8: ")]


def load(config, model_config=None):
    from vllm.model_executor.model_loader import get_model

    return get_model(vllm_config=config, model_config=model_config)


def quantized_modules(model):
    methods = {name: getattr(m, "quant_method", None) for name, m in model.named_modules()}
    return [
        name for name, method in methods.items() if type(method).__name__.startswith("BlockFp8")
    ]


def qwen3_vl():
    from transformers import AutoConfig, AutoModelForImageTextToText

    sizes = {"hidden_size": 192, "intermediate_size": 320}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48}
    rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 8, 8]}}
    text = sizes | heads | rope | {"num_hidden_layers": 1, "vocab_size": VOCABULARY}
    tower = {"depth": 1, "num_heads": 4, "out_hidden_size": 192, "deepstack_visual_indexes": [0]}
    config = AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=sizes | tower)
    return AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("source", ["fp8", "bf16"])
def test_a_vision_tower_stays_unquantized(tmp_path, configure, source):
    checkpoint = Checkpoint(qwen3_vl(), tmp_path)
    if source == "fp8":  # with no skip list
        checkpoint.quantize()
    model = load(configure(checkpoint))

    leaves = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
    assert quantized_modules(model) == [f"language_model.model.layers.0.{leaf}" for leaf in leaves]
    for name, parameter in model.visual.named_parameters():
        assert torch.equal(parameter, checkpoint.tensors[f"model.visual.{name}"].float()), name


def test_all_that_shapes_the_graph_is_in_the_language_models_cache_key(
    tmp_path, configure, monkeypatch
):
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.config import CompilationMode

    from blockfp8.ops import selection

    checkpoint = Checkpoint(qwen3_vl(), tmp_path)
    checkpoint.quantize()
    config = configure(checkpoint, compilation_config={"mode": CompilationMode.DYNAMO_TRACE_ONCE})
    compilation = config.compilation_config
    options = dict(compilation.inductor_compile_config)

    def key(load_format="auto"):
        compilation.static_forward_context.clear()
        compilation.inductor_compile_config = dict(options)
        config.load_config.load_format = load_format
        its_copy = config.with_hf_config(config.model_config.hf_text_config, ["Qwen3ForCausalLM"])
        load(config)
        # On a CPU, vLLM leaves a function there that it cannot hash.
        compilation.inductor_compile_config.pop("guard_filter_fn", None)
        return aot_compile_hash_factors(its_copy)

    real = key()
    assert key("dummy") == real
    with monkeypatch.context() as patch:
        # As when a better backend fails its check.
        patch.setattr(selection, "BACKENDS", {"reference": selection.BACKENDS["reference"]})
        assert key() != real
    # The same folder and config, with one part of a fused layer unquantized.
    module = "model.language_model.layers.0.self_attn.k_proj"
    checkpoint.tensors[f"{module}.weight"] = checkpoint.weight(module)
    del checkpoint.tensors[f"{module}.weight_scale_inv"]
    checkpoint.save()
    config.quant_config = config.get_quantization_config(config.model_config, config.load_config)
    assert key() != real


def test_a_classifier_is_quantized_as_inspect_says(tmp_path, configure):
    from transformers import AutoModelForSequenceClassification

    from blockfp8.measure.inspection import inspect_model
    from blockfp8.measure.sharding import Layout

    classifier = AutoModelForSequenceClassification.from_config(random_model("qwen3").config)
    checkpoint = Checkpoint(classifier, tmp_path)
    checkpoint.tensors["score.bias"] = torch.randn(2)
    model = load(configure(checkpoint))

    for name, parameter in model.score.named_parameters():
        assert torch.equal(parameter, checkpoint.tensors[f"score.{name}"].float())
    served = {
        part
        for name in quantized_modules(model)
        for part in model.get_submodule(name).quant_method.parts
    }
    planned = [
        each for each in inspect_model(str(tmp_path), Layout()).layers if "FP8" in each.served
    ]
    assert served == {module for each in planned for module in each.modules} != set()


def test_fp8_for_a_layer_that_the_model_holds_unquantized_is_refused(tmp_path, configure):
    checkpoint = Checkpoint(random_model("deepseek_v3", **DEEPSEEK_SIZES), tmp_path)
    checkpoint.quantize(lambda name: "_proj" in name or name.endswith("mlp.gate.weight"))
    # vLLM would stop at this scale, but Qwen's models drop one that has no place.
    config = configure(checkpoint)
    del checkpoint.tensors["model.layers.1.mlp.gate.weight_scale_inv"]
    checkpoint.save()
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.gate\.weight is FP8, but this model"):
        load(config)


def test_an_mtp_draft_gets_its_weights_exactly(tmp_path, configure, summaries):
    checkpoint = Checkpoint(random_model("deepseek_v3", **DEEPSEEK_SIZES), tmp_path)
    checkpoint.quantize()
    # The second layer becomes the draft.
    checkpoint.config |= {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    shapes = {"eh_proj": (192, 384), "shared_head.head": (VOCABULARY, 192)}
    shapes |= dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (192,))
    checkpoint.tensors |= {f"model.layers.1.{n}.weight": torch.randn(s) for n, s in shapes.items()}
    for layer, part in product(range(2), "kv"):
        checkpoint.tensors[f"model.layers.{layer}.self_attn.{part}_scale"] = torch.tensor(
            layer + 2.0
        )
    config = configure(
        checkpoint, speculative_config={"method": "mtp", "num_speculative_tokens": 1}
    )
    config.cache_config.cache_dtype = "fp8"
    target = load(config)
    draft = load(config, config.speculative_config.draft_model_config).model.layers["1"]

    def saved(*modules):
        return [checkpoint.weight(f"model.layers.1.{module}") for module in modules]

    attention, mlp = draft.mtp_block.self_attn, draft.mtp_block.mlp
    layers = [*target.modules(), *draft.modules()]
    assert [float(layer._k_scale) for layer in layers if hasattr(layer, "_k_scale")] == [2.0, 3.0]
    assert torch.equal(draft.eh_proj.weight, *saved("eh_proj"))
    assert torch.equal(mlp.gate.weight, *saved("mlp.gate"))
    assert_serves(
        attention.fused_qkv_a_proj, *saved("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")
    )
    for name in "q_b_proj", "kv_b_proj", "o_proj":
        assert_serves(getattr(attention, name), *saved(f"self_attn.{name}"))
    gate, up, down = saved(*(f"mlp.shared_experts.{part}" for part in PROJECTIONS))
    assert_serves(mlp.shared_experts.gate_up_proj, gate, up)
    assert_serves(mlp.shared_experts.down_proj, down)

    stacks = [saved(*(f"mlp.experts.{e}.{part}" for e in range(4))) for part in PROJECTIONS]
    x, ids, weights = oracle.uneven(8, 192), torch.arange(8)[:, None] % 4, torch.ones(8, 1)
    got = run_experts(mlp.experts.routed_experts, x, ids, weights)
    assert oracle.error(got, oracle.experts(x, ids, weights, *stacks)) < 1e-5

    of_target, of_draft = summaries()
    assert "6 linear layers on cpu." in of_target
    assert "6 linear layers on cpu, 1 MoE layers on cpu." in of_draft


@pytest.mark.parametrize("spelling", ["{}_scale", "{}_proj.output_scale"])
def test_kv_cache_scales_reach_attention(tmp_path, configure, spelling):
    checkpoint = Checkpoint(random_model("qwen3"), tmp_path)
    checkpoint.quantize()
    scales = [(0.25, 0.5), (2.0, 3.0)]
    for layer, pair in enumerate(scales):
        for part, scale in zip("kv", pair, strict=True):
            name = f"model.layers.{layer}.self_attn.{spelling.format(part)}"
            checkpoint.tensors[name] = torch.tensor(scale)
    model = load(configure(checkpoint, kv_cache_dtype="fp8"))
    layers = [module for module in model.modules() if hasattr(module, "_k_scale")]
    assert [(float(layer._k_scale), float(layer._v_scale)) for layer in layers] == scales


def test_an_e5m2_cache_is_taken_unless_the_checkpoint_has_scales_for_another(tmp_path, configure):
    checkpoint = Checkpoint(random_model("qwen3"), tmp_path)
    checkpoint.quantize()
    config = configure(checkpoint)
    config.cache_config.cache_dtype = "fp8_e5m2"
    assert load(config).model.layers[0].self_attn.attn.kv_cache_dtype == "fp8_e5m2"

    checkpoint.tensors["model.layers.0.self_attn.k_scale"] = torch.tensor(0.5)
    checkpoint.save()
    config.quant_config.maybe_update_config(str(tmp_path), config.model_config.hf_config)
    config.compilation_config.static_forward_context.clear()
    with pytest.raises(ValueError, match="fp8_e5m2 kv-cache is not supported"):
        load(config)


def mla_with_kv_cache_scales(folder):
    checkpoint = Checkpoint(random_model("deepseek_v3", **DEEPSEEK_SIZES), folder)
    checkpoint.quantize()
    for part in "kv":
        checkpoint.tensors[f"model.layers.0.self_attn.{part}_scale"] = torch.tensor(0.25)
        checkpoint.tensors[f"model.layers.1.self_attn.{part}_proj.{part}_scale"] = torch.tensor(3.0)
    return checkpoint


def test_kv_cache_scales_reach_mla(tmp_path, configure):
    config = configure(mla_with_kv_cache_scales(tmp_path))
    config.cache_config.cache_dtype = "fp8"
    layers = [module for module in load(config).modules() if hasattr(module, "_k_scale")]
    assert [float(layer._k_scale) for layer in layers] == [0.25, 3.0]


def test_fp8_prefill_is_refused_where_it_would_ignore_them(tmp_path, configure):
    config = configure(mla_with_kv_cache_scales(tmp_path))
    config.cache_config.cache_dtype = "fp8"
    config.attention_config.use_prefill_query_quantization = True
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.k_scale is not 1"):
        load(config)


INDEXERS = [f"model.layers.{layer}.self_attn.indexer" for layer in range(2)]


def with_indexers(folder, source):
    checkpoint = Checkpoint(random_model("deepseek_v3", **DEEPSEEK_SIZES), folder)
    checkpoint.config |= {"index_topk": 16, "index_n_heads": 2, "index_head_dim": 128}
    shapes = {"wk": (128, 192), "wq_b": (256, 160), "weights_proj": (2, 192)}
    for indexer in INDEXERS:
        checkpoint.tensors |= {f"{indexer}.k_norm.{n}": torch.rand(128) for n in ("weight", "bias")}
        for name, shape in shapes.items():
            checkpoint.tensors[f"{indexer}.{name}.weight"] = oracle.uneven(*shape, torch.bfloat16)
    if source != "bf16":
        kept = ("weights_proj.weight", "k_norm.weight", "k_norm.bias")
        kept += () if source == "fp8" else ("wk.weight",)
        checkpoint.quantize(
            lambda name: ("_proj" in name or ".indexer." in name) and not name.endswith(kept)
        )
    return checkpoint


def assert_has_its_keys(model, checkpoint):
    for indexer in INDEXERS:
        parts = [checkpoint.weight(f"{indexer}.{name}") for name in ("wk", "weights_proj")]
        assert torch.equal(model.get_submodule(indexer).wk_weights_proj.weight, torch.cat(parts))


@pytest.mark.parametrize("source", ["fp8", "bf16", "fp8 but for wk"])
def test_the_sparse_indexers_keys(tmp_path, configure, summaries, source):
    checkpoint = with_indexers(tmp_path, source)
    assert_has_its_keys(load(configure(checkpoint)), checkpoint)
    [line] = summaries()
    assert "14 linear layers on cpu, 1 MoE layers on cpu." in line


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_an_update_of_the_sparse_indexers_keys(tmp_path, configure, monkeypatch, mode):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = load(config := configure(with_indexers(tmp_path, "fp8")))
    update = with_indexers(tmp_path / "update", "fp8")
    scales = [pair for pair in update.tensors.items() if pair[0].endswith("scale_inv")]
    weights = [pair for pair in update.tensors.items() if not pair[0].endswith("scale_inv")]
    for bucket in [weights, scales] if mode == "layerwise" else [weights + scales]:
        reload_weights_from_iterator(config, model, bucket, is_checkpoint_format=True)
    assert_has_its_keys(model, update)
