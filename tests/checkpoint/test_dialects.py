import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockfp8.checkpoint.dialects import read_scheme
from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import ModelConfig
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.scheme import Scheme
from tests.checkpoint.forms import DEEPSEEK, FORMS, compressed_tensors, modelopt, quark
from tests.paths import DATA
from tests.serving.models import compressed_tensors_config

PUBLIC = json.loads((DATA / "quantization_configs.json").read_text())


def read_public(entry):
    ModelConfig(entry.get("outer_config", {})).check_expert_dtype()
    return read_scheme(entry["config"])


@pytest.mark.parametrize("entry", PUBLIC, ids=lambda entry: entry["id"])
def test_public_checkpoints(entry):
    meaning = entry["meaning"]
    if entry["expect"] == "refuse":
        with pytest.raises(CheckpointError, match=r"has \S+=.*without --quantization blockfp8"):
            read_public(entry)
        return
    scheme = read_public(entry)
    if "block" in meaning:
        whole = (1, -1) if entry["tensors"]["scale_shape"] == "[N, 1]" else (-1, -1)
        assert scheme.blocks == (tuple(meaning["block"] or whole),)
    [encoding, *_] = scheme.fp8_encodings
    assert scheme.operands(encoding, None).activations.pow2 == (
        meaning.get("scale_format") == "ue8m0"
    )
    assert (scheme.activations_note is None) == (
        meaning.get("activations") in ("dynamic 1x128", "dynamic 1x32")
        or scheme.activations == "unquantized"
    )


@pytest.mark.parametrize(
    ("changes", "scheme"),
    [
        ({}, Scheme()),
        ({"scale_fmt": "UE8M0"}, Scheme(pow2=True)),
        ({"scale_fmt": "float", "modules_to_not_convert": None}, Scheme()),
        ({"modules_to_not_convert": None, "ignored_layers": ["a"]}, Scheme(skipped=("a",))),
        ({"weight_block_size": None}, Scheme(blocks=((-1, -1),), activations="per-token")),
    ],
)
def test_variations_of_deepseeks_config(changes, scheme):
    assert read_scheme(DEEPSEEK | changes) == scheme


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (DEEPSEEK | {"quant_method": "awq"}, "quant_method='awq'"),
        (DEEPSEEK | {"weight_block_size": [64, 64]}, "weight_block_size=[64, 64]"),
        (DEEPSEEK | {"weight_block_size": [128]}, "weight_block_size=[128]"),
        (DEEPSEEK | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (DEEPSEEK | {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        (DEEPSEEK | {"ignored_layers": "lm_head"}, "ignored_layers='lm_head'"),
        ({}, "no quant_method"),
        (compressed_tensors(strategy="block"), "no block_structure"),
        (compressed_tensors(strategy="block", block_structure="64x64"), "structure='64x64'"),
        (compressed_tensors(symmetric=False), "weights.symmetric=False"),
        (compressed_tensors(group_size=128, actorder="group"), "actorder='group'"),
        (compressed_tensors() | {"transform_config": {"a": {}}}, "transform_config="),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24"}}, "sparse-24"),
        (quark({"qscheme": "per_tensor"}, qscheme="per_channel", ch_axis=1), "ch_axis=1"),
        (quark({"qscheme": "per_tensor"}, qscheme="per_group", dtype="fp4"), "dtype='fp4'"),
        (FORMS["auto-round"].config | {"bits": 4}, "bits=4"),
        (modelopt("W4A8_AWQ"), "quant_algo='W4A8_AWQ'"),
        ({"qformat_weight": "int4"}, "qformat_weight='int4'"),
    ],
)
def test_anything_else_is_refused_with_its_cause(config, cause):
    with pytest.raises(CheckpointError) as refusal:
        read_scheme(config)
    assert cause in str(refusal.value)


@pytest.mark.slow
def test_compressed_tensors_own_presets():
    for preset, block, activations in [
        ("FP8_BLOCK", (128, 128), "1x128"),
        ("FP8_DYNAMIC", (1, -1), "per-token"),
        ("FP8", (-1, -1), "static"),
        ("MXFP8", (1, 32), "1x32"),
        ("MXFP8A16", (1, 32), "unquantized"),
    ]:
        scheme = read_scheme(compressed_tensors_config(preset))
        assert (scheme.blocks, scheme.activations) == ((block,), activations)
    for preset in "W8A8", "W4A16", "NVFP4", "MXFP4":
        with pytest.raises(CheckpointError):
            read_scheme(compressed_tensors_config(preset))


SEEDS = [form.config for form in FORMS.values()] + [{"qformat_weight": "fp8_e4m3"}]
SEEDS += [entry["config"] for entry in PUBLIC]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


WORDS = sorted({key for part in containers(SEEDS) if isinstance(part, dict) for key in part})
patterns = st.text(r"()[]{}?*+|\.^$-,:<>=!#Paix019", max_size=12)
texts = st.sampled_from(WORDS) | st.text() | patterns | patterns.map("re:".__add__)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_config_gives_a_scheme_or_a_refusal(data):
    holder = [copy.deepcopy(data.draw(st.sampled_from(SEEDS)))]
    for _ in range(data.draw(st.integers(1, 3))):
        part = data.draw(st.sampled_from([each for each in containers(holder) if each]))
        keys = [*part, *WORDS] if isinstance(part, dict) else range(len(part))
        part[data.draw(st.sampled_from(keys))] = data.draw(json_values)
    with suppress(CheckpointError):
        for encoding in read_scheme(holder[0]).fp8_encodings:
            assert encoding.format.kernel_block([encoding.block]) in encoding.format.blocks


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@settings(max_examples=400)
@given(patterns | patterns.map("re:".__add__))
def test_any_pattern_gives_a_list_or_a_refusal(entry):
    skipped = read_scheme(DEEPSEEK | {"ignored_layers": [entry]}).skipped
    with suppress(CheckpointError):
        assert NameList(skipped).entries == (entry,)
