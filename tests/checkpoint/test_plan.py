import pickle

import pytest

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import Header
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.plan import Plan
from blockfp8.checkpoint.roles import with_fused_layers
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.weights import find_weights
from blockfp8.formats import q3k
from blockfp8.formats.base import Encoding

PARTS = ["mlp.gate_proj", "mlp.up_proj"]
BLOCK, CHANNEL, TENSOR = (128, 128), (1, -1), (-1, -1)


def plan(grids, skipped=()):
    """Each module has scales of a shape, or None."""
    scheme, headers = Scheme(skipped=tuple(skipped), blocks=(TENSOR, CHANNEL, BLOCK)), {}
    for module, grid in grids.items():
        headers[f"{module}.weight"] = Header("BF16" if grid is None else "F8_E4M3", (256, 256), 0)
        if grid is not None:
            headers[f"{module}.weight_scale"] = Header("F32", grid, 0)
    return Plan(find_weights(headers, scheme).values(), scheme)


def kernel_block(encodings):
    return Encoding.for_kernels(encodings).block if encodings else None


def block_of(plan, module, parts):
    return kernel_block(plan.encodings(module, parts))


def test_headers_overrule_the_skip_list():
    ours = plan(dict.fromkeys(PARTS, (2, 2)) | {"o": None}, skipped=["mlp"])
    assert block_of(ours, "mlp.gate_up_proj", PARTS) == BLOCK
    assert block_of(ours, "o", ["o"]) is None


def test_a_tensor_that_is_fused_on_disk_decides_for_its_parts():
    assert block_of(plan({"mlp.gate_up_proj": None}), "mlp.gate_up_proj", PARTS) is None


@pytest.mark.parametrize(
    ("grids", "block"),
    [
        ([(), ()], BLOCK),
        ([None, (2, 2)], BLOCK),
        ([(), (256,)], CHANNEL),
        ([(2, 2), (256, 1)], (1, 128)),
    ],
)
def test_a_fused_layer_gets_blocks_that_hold_the_scales_of_all_its_parts(grids, block):
    assert block_of(plan(dict(zip(PARTS, grids, strict=True))), "mlp.gate_up_proj", PARTS) == block


@pytest.mark.parametrize(
    ("skipped", "is_fp8"),
    [
        (["mlp"], False),
        (["gate_up_proj"], False),
        (PARTS, False),
        (["re:.*(gate|up)_proj"], False),
        (PARTS[:1], True),
        (["mlp.gate"], True),
    ],
)
def test_without_headers_the_skip_list_decides(skipped, is_fp8):
    assert bool(block_of(plan({}, skipped), "mlp.gate_up_proj", PARTS)) == is_fp8


def test_modules_are_known_by_the_names_that_vllm_gives_them():
    ours = plan({"model.visual.fc": None}, skipped=["model.visual.merger"])
    ours.add_aliases(lambda name: name.removeprefix("model."))
    assert block_of(ours, "visual.fc", ["visual.fc"]) is None
    assert block_of(ours, "visual.merger.fc", ["visual.merger.fc"]) is None
    assert ours.is_named("visual.fc", NameList(["re:model.visual"]))


def test_a_layers_experts_are_one_module():
    for grids, blocks in [([(2, 2), (256,)], (BLOCK, CHANNEL)), ([None, None], (None, None))]:
        ours = plan(dict(zip(["m.experts.11.w1", "m.experts.11.w2"], grids, strict=True)))
        assert (
            block_of(ours, "m.experts", ["m.experts"]),
            kernel_block(ours.down_encodings("m.experts")),
        ) == blocks


def test_mistyped_entries_are_refused():
    ours, fused = plan(dict.fromkeys(PARTS)), {"gate_up_proj": ["gate_proj", "up_proj"]}
    modules = with_fused_layers(ours.stored_names, fused)
    NameList(["up_proj", "mlp.gate_up_proj", "lm_head"]).require_matches(modules, "ignore")
    for entry in "upproj", "mpl.gate_up_proj":
        with pytest.raises(CheckpointError, match=f"ignore '{entry}' names no layer"):
            NameList([entry]).require_matches(modules, "ignore")


def test_a_checkpoints_patterns_are_not_compiled_where_the_headers_decide():
    ours = plan(dict.fromkeys(PARTS, (2, 2)), skipped=["re:(?!mlp)"])
    assert block_of(ours, "mlp.gate_up_proj", PARTS) == BLOCK
    with pytest.raises(CheckpointError, match="no lookaround"):
        block_of(ours, "unseen", ["unseen"])


def test_q3k_is_found_without_the_models_prefix_and_with_a_part_that_is_not_stored():
    scheme = Scheme(other_encodings=(q3k.ENCODING,))
    headers = {f"layers.0.{part}_proj.weight": Header("U8", (256, 110), 0) for part in "qk"}
    ours = Plan(find_weights(headers, scheme).values(), scheme)
    parts = [f"model.layers.0.{part}_proj" for part in "qkv"]
    assert ours.encodings("model.layers.0.qkv_proj", parts) == {q3k.ENCODING}
    assert pickle.loads(pickle.dumps(ours)).encodings(parts[0], parts[:1]) == {q3k.ENCODING}
