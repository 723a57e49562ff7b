import json
import os

import pytest
import torch
from typer.testing import CliRunner

from blockfp8.checkpoint import files
from blockfp8.cli import app
from tests.checkpoint.forms import (
    FORMS,
    FP8,
    Form,
    edit_config,
    edit_tensors,
    read_config,
    read_tensors,
    toy_folder,
)
from tests.paths import MODEL

UP = "model.layers.1.mlp.up_proj.weight"
SCALE = f"{UP}_scale_inv"
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def folder(tmp_path):
    toy_folder(tmp_path / "model", Form())
    return tmp_path / "model"


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = inspect(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*arguments):
    result = inspect(*arguments)
    assert result.exit_code == 1 and result.stderr.count("\n") == 1
    return result.stderr


def write_index(folder, shard):
    weight_map = dict.fromkeys(read_tensors(folder), shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("name", FORMS)
def test_each_dialect(tmp_path, name):
    toy_folder(tmp_path, FORMS[name])
    found = report(tmp_path)
    assert found["scheme"]["blocks"] == [list(FORMS[name].block)]
    assert found["size"] == sum(tensor.nbytes for tensor in read_tensors(tmp_path).values())
    plain = {each["pattern"] for each in found["layers"] if each["served"] == "unquantized"}
    assert plain == {"lm_head", "model.embed_tokens", "model.layers.*.mlp.gate"}


def test_the_report_for_people(folder):
    edit_tensors(folder, {UP: torch.ones(320, 256), SCALE: None})
    lines = [" ".join(line.split()) for line in inspect(folder, "--tp", 2).stdout.splitlines()]
    assert "Scheme fp8: e4m3 weights, 128x128 blocks, 1x128 activations" in lines
    assert "model.layers.1.mlp.up_proj F32 unquantized 1 0.3 MiB" in lines
    assert "model.layers.*.self_attn.q_proj F8_E4M3 FP8, 128x128 blocks 2 0.1 MiB" in lines
    assert [line.split()[0] for line in lines[-7:-4]] == ["rank", "0", "1"]
    assert "4 attention heads" in refusal(folder, "--tp", 3)


def test_the_smallest_layout_fits_and_none_before_it_does(folder):
    edit_config(folder, max_position_embeddings=3 << 20)  # 2 KiB a token, so 6 GiB a request
    small = "--gpu-memory", "5GiB"
    fitting = [report(folder, *small, "--tp", tp) for tp in (1, 2, 4)]
    assert [each["request_bytes"] for each in fitting] == [6 << 30, 3 << 30, 3 << 29]
    assert [each["fits"] for each in fitting] == [False, False, True]
    assert fitting[0]["command"].endswith(" --quantization blockfp8 --tensor-parallel-size 4")
    found = fitting[2]
    free = 0.92 * (5 << 30) - found["workspace"] - found["ranks"][0]["weight_memory"]
    assert (
        found["kv_tokens"] == found["smallest"]["kv_tokens"] == pytest.approx(free / 512, rel=1e-3)
    )

    shorter = inspect(folder, *small, "--kv-cache-dtype", "fp8", "--max-model-len", 2 << 20).stdout
    assert shorter.endswith(f"blockfp8 --kv-cache-dtype fp8 --max-model-len {2 << 20}\n")
    staged = report(folder, "--gpu-memory", "3.3GiB")["command"]
    assert staged.endswith("--tensor-parallel-size 4 --pipeline-parallel-size 2")
    assert "no layout fits" in inspect(folder, "--gpu-memory", "2GB").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--pp", 3), "2 layers are too few"),
        (("--ep",), "needs a model with experts"),
        (("--gpu-memory", 80), "no size with a unit"),
        (("--kv-cache-dtype", "int3"), "'int3' is not one of"),
        (("--tp", 1024, "--dp", 2), "over 1024 GPUs"),
    ],
)
def test_a_layout_that_cannot_be_is_named(folder, options, message):
    result = inspect(folder, *options)
    assert result.exit_code and message in result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SCALE: None}, f"{SCALE} is missing"),
        ({UP: None}, f"{UP} is missing"),
        ({SCALE: torch.ones(2, 3)}, f"{SCALE} has shape [2, 3]"),
        ({SCALE: torch.ones(5, 4)}, f"{SCALE} has shape [5, 4]"),  # as for 64x64 blocks
        ({SCALE: torch.ones(())}, f"{SCALE} has shape []"),
        ({SCALE: -torch.ones(3, 2)}, f"{SCALE} holds a negative"),
        ({SCALE: torch.ones(3, 2) / 0}, f"{SCALE} holds"),
        ({SCALE: torch.zeros(3, 2) / 0}, f"{SCALE} holds"),
        ({SCALE: torch.full((3, 2), 255, dtype=torch.uint8)}, f"{SCALE} holds"),
        ({SCALE: torch.ones(3, 2).int()}, f"{SCALE} is I32"),
        ({f"{UP}_scale": torch.ones(3, 2)}, f"{UP} has two scales"),
        ({UP: torch.ones(320, 256)}, f"{UP} is F32, yet has the scale"),
        ({UP: torch.ones(320, 128, dtype=torch.int8)}, f"{UP} is I8"),
        ({UP: torch.ones(320, 256).to(torch.float8_e5m2)}, f"{UP} is F8_E5M2"),
        ({"m.pre_quant_scale": torch.ones(1)}, "m.pre_quant_scale belongs to another"),
        ({"model.norm.weight": torch.ones(4).to(FP8)}, "model.norm.weight is FP8"),
        (Form().quantize("output.weight", torch.ones(4, 4))[0], "output.weight is quantized"),
        (
            Form().quantize(f"{EXPERTS}.0.gate_up_proj.weight", torch.ones(384, 4))[0],
            "joins gate and up at row 192",
        ),
        (
            Form().quantize(f"{EXPERTS}.0.w1.weight", torch.ones(4, 4))[0]
            | {f"{EXPERTS}.0.w2.weight": torch.ones(4, 4)},
            f"{EXPERTS}.0.w2.weight is unquantized",
        ),
        ({"[red]\x1b[2J.weight": torch.ones(1, 1).to(FP8)}, r"[red]\x1b[2J.weight is FP8"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(folder, changes, message):
    edit_tensors(folder, changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'"),
        ({"quantization_config": None}, "no quantization_config"),
        ({"quantization_config": "fp8"}, "not a JSON object"),
        ({"model_type": "deepseek_v4"}, "kernels of its own"),
    ],
)
def test_a_refused_config(folder, changes, message):
    edit_config(folder, **changes)
    assert message in refusal(folder)


def test_weights_that_vllm_moves_away_from_their_scales(folder):
    form = Form(scale_name="weight_scale")
    edit_tensors(folder, form.quantize("h.0.q_proj.weight", torch.ones(384, 128))[0])
    edit_config(folder, model_type="llama4")
    assert "rearranges h.0.q_proj.weight" in refusal(folder)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_cut_off_shard(folder, keep):
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:keep])
    assert "model.safetensors is cut off" in refusal(folder)


def test_missing_shards_and_tensors(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert "model-00002-of-00002.safetensors is missing" in refusal(folder)
    write_index(folder, "gone.safetensors")
    assert "gone.safetensors is missing" in refusal(folder)
    index = {"weight_map": {"lost.weight": "./model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lost.weight is missing from model-00001" in refusal(folder)


def test_nothing_outside_the_folder_is_read(folder):
    outside = folder.parent / "other.safetensors"
    os.link(folder / "model.safetensors", outside)
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    for entry in "../other.safetensors", str(outside):
        write_index(folder, entry)
        assert "outside the model's folder" in refusal(folder)
    write_index(folder, "link.safetensors")
    (folder / "link.safetensors").symlink_to(outside)
    assert "link.safetensors is a link that leaves" in refusal(folder)


def test_a_hub_caches_own_links_are_followed(folder, tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots/abc"
    snapshot.mkdir(parents=True)
    for file in folder.rename(tmp_path / "models--a--b/blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    assert report(snapshot)["scales_checked"]


def test_pickles_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "reads no pickled weights" in refusal(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xff", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "does not hold a JSON object"),
        (b" " * (files.MAX_CONFIG_BYTES + 1), "over the limit of 16 MiB"),
    ],
    ids=range(5),
)
def test_a_damaged_config_file(folder, content, message):
    (folder / "config.json").write_bytes(content)
    assert f"config.json {'is ' * ('does' not in message)}{message}" in refusal(folder)


def test_a_config_as_editors_save_it_or_nested_reads_the_same(folder):
    clean, config = report(folder), read_config(folder)
    text = json.dumps(dict(reversed(config.items())), indent=2).replace("\n", "\r\n")
    for content in text.encode("utf-8-sig"), json.dumps({"text_config": config}).encode():
        (folder / "config.json").write_bytes(content)
        assert report(folder) == clean


def test_a_file_or_an_empty_folder_is_no_model(folder, tmp_path):
    assert "is not a folder" in refusal(folder / "config.json")
    assert "has no config.json" in refusal(tmp_path)


@pytest.mark.slow
def test_a_hub_model_is_inspected_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    found = report(MODEL)
    assert found["scheme"] is None and found["size"] == 2 * 134_515_008
    assert 0 < sum(file.stat().st_size for file in tmp_path.rglob("blobs/*")) < 100_000
