import pytest

from blockfp8.checkpoint.plan import Plan, is_worth_quantizing
from blockfp8.checkpoint.scheme import CheckpointError

PARTS = ["mlp.gate_proj", "mlp.up_proj"]


def headers(dtypes):
    return {f"{name}.weight": {"dtype": dtype, "shape": [4, 4]} for name, dtype in dtypes.items()}


def test_headers_overrule_the_skip_list():
    plan = Plan(headers(dict.fromkeys(PARTS, "F8_E4M3") | {"o": "BF16"}), skipped=["mlp"])
    assert plan.is_fp8("mlp.gate_up_proj", PARTS)
    assert not plan.is_fp8("o", ["o"])


def test_a_tensor_that_is_fused_on_disk_decides_for_its_parts():
    assert not Plan(headers({"mlp.gate_up_proj": "BF16"}), ()).is_fp8("mlp.gate_up_proj", PARTS)


@pytest.mark.parametrize(
    ("skipped", "is_fp8"),
    [
        (["mlp"], False),
        (["gate_up_proj"], False),
        (PARTS, False),
        (["mlp.gate"], True),
        (["p_proj"], True),
    ],
)
def test_without_headers_the_skip_list_matches_whole_names(skipped, is_fp8):
    assert Plan({}, skipped).is_fp8("mlp.gate_up_proj", PARTS) == is_fp8


def test_modules_are_known_by_the_names_that_vllm_gives_them():
    plan = Plan(headers({"model.visual.fc": "BF16"}), skipped=["model.visual.merger"])
    plan.add_aliases(lambda name: name.removeprefix("model."))
    assert not plan.is_fp8("visual.fc", ["visual.fc"])
    assert not plan.is_fp8("visual.merger.fc", ["visual.merger.fc"])


def test_a_fused_layer_with_one_unquantized_part_is_refused():
    plan = Plan(headers({"mlp.gate_proj": "BF16", "mlp.up_proj": "F8_E4M3"}), ())
    with pytest.raises(CheckpointError, match=r"only mlp\.up_proj is FP8"):
        plan.is_fp8("mlp.gate_up_proj", PARTS)


@pytest.mark.parametrize(
    "module",
    [
        "model.layers.0.mlp.gate_up_proj",
        "model.layers.0.mlp.gate_proj",
        "model.layers.0.mlp.experts",
        "language_model.model.layers.0.self_attn.qkv_proj",
        "model.layers.0.mlp.activity_proj",
    ],
)
def test_the_language_models_layers_are_quantized_at_load(module):
    assert is_worth_quantizing(module)


@pytest.mark.parametrize(
    "module",
    [
        "model.layers.0.mlp.gate",
        "model.layers.0.feed_forward.router",
        "model.layers.0.mlp.shared_expert_gate",
        "visual.blocks.0.attn.qkv",
        "vision_tower.vision_model.encoder.layers.0.mlp.fc1",
        "multi_modal_projector.linear_1",
        "multi_modal_projector",
        "mlp1.0",
        "vpm.encoder.layers.0.mlp.fc1",
        "resampler.kv_proj",
        "embed_vision.embedding_projection",
        "audio_encoder.layers.0.fc1",
        "whisper_encoder.layers.0.mlp.fc1",
    ],
)
def test_routers_and_towers_are_not(module):
    assert not is_worth_quantizing(module)


def experts_plan(dtypes):
    return Plan(
        {f"m.experts.{name}": {"dtype": dtype, "shape": [4, 4]} for name, dtype in dtypes.items()},
        skipped=(),
    )


@pytest.mark.parametrize("name", ["0.up_proj.weight", "11.w2.weight", "gate_up_proj", "down_proj"])
@pytest.mark.parametrize(("dtype", "is_fp8"), [("F8_E4M3", True), ("BF16", False)])
def test_experts_are_one_module_whether_stacked_or_not(name, dtype, is_fp8):
    assert experts_plan({name: dtype}).is_fp8("m.experts", ["m.experts"]) == is_fp8


def test_one_fp8_expert_makes_the_layer_fp8_so_that_its_loader_names_the_others():
    plan = experts_plan({"0.up_proj.weight": "F8_E4M3", "1.up_proj.weight": "BF16"})
    assert plan.is_fp8("m.experts", ["m.experts"])


@pytest.mark.parametrize("name", ["gate_up_proj", "0.gate_up_proj.weight"])
def test_experts_that_join_gate_and_up_inside_a_block_are_refused(name):
    plan = experts_plan({name: "F8_E4M3"})
    plan.add_aliases(lambda name: f"language_model.{name}")
    for module in "m.experts", "language_model.m.experts":
        plan.check_experts(module, width=256)
        with pytest.raises(CheckpointError, match="joins gate and up at row 192"):
            plan.check_experts(module, width=192)
    experts_plan({"0.gate_proj.weight": "F8_E4M3"}).check_experts("m.experts", width=192)
