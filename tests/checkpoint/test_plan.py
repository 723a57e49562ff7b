import pytest

from blockfp8.checkpoint.plan import Plan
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
