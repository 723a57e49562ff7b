import pytest

from blockfp8.checkpoint.scheme import CheckpointError, Scheme, read_scheme
from tests.serving.models import compressed_tensors_config

DEEPSEEK = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}


@pytest.mark.parametrize(
    ("changes", "scheme"),
    [
        ({}, Scheme(False, ())),
        ({"scale_fmt": "ue8m0"}, Scheme(True, ())),
        ({"scale_fmt": "float", "modules_to_not_convert": None}, Scheme(False, ())),
        ({"modules_to_not_convert": ["lm_head"]}, Scheme(False, ("lm_head",))),
        ({"fmt": "float8_e4m3fn", "ignored_layers": ["gate"]}, Scheme(False, ("gate",))),
    ],
)
def test_deepseek_and_qwen_configs(changes, scheme):
    assert read_scheme(DEEPSEEK | changes) == scheme


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("quant_method", "awq"),
        ("weight_block_size", [64, 64]),
        ("weight_block_size", None),
        ("activation_scheme", "static"),
        ("fmt", "e5m2"),
        ("scale_fmt", "e4m3"),
        ("ignored_layers", "lm_head"),
    ],
)
def test_anything_else_is_refused_with_the_key_and_its_value(key, value):
    with pytest.raises(CheckpointError) as refusal:
        read_scheme(DEEPSEEK | {key: value})
    assert f"{key}={value!r}" in str(refusal.value)


def test_a_per_tensor_config_is_refused():
    with pytest.raises(CheckpointError, match="has no weight_block_size"):
        read_scheme({"quant_method": "fp8"})


@pytest.mark.slow
def test_of_compressed_tensors_presets_only_fp8_block_is_read():
    block = compressed_tensors_config()
    assert read_scheme(block) == Scheme(False, ("lm_head",), "weight_scale")
    for config, cause in [
        (compressed_tensors_config("FP8_DYNAMIC"), "strategy='channel'"),
        (compressed_tensors_config("W8A8"), "type='int'"),
        (block | {"transform_config": {"config_groups": {}}}, "transform_config="),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            read_scheme(config)
