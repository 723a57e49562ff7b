"""Which of a source's files `convert` reads, and which it carries over."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.convert import Conversion
from blockfp8.convert.target import Request
from blockfp8.measure.inspection import inspect_model
from blockfp8.measure.sharding import Layout
from tests.checkpoint.forms import edit_config, read_config, read_tensors, toy_folder
from tests.cli.converting import convert, refusal
from tests.paths import MODEL

INDEX = "model.safetensors.index.json"
HEAD = "lm_head.weight"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\xef\xbb\xbf[bold]\r\n" + name.encode())


@pytest.mark.parametrize("keeps_old_shards", [False, True])
def test_a_single_file_comes_before_an_older_index(source, out, keeps_old_shards):
    old, shard = toy_folder(source), "model-00001-of-00001.safetensors"
    (source / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(old, shard)}))
    if keeps_old_shards:
        (source / "model.safetensors").rename(source / shard)
    new = toy_folder(source)
    convert(source, out, "fp8")
    assert torch.equal(read_tensors(out)[HEAD], new[HEAD])
    assert files_in(out) == {"README.md", "config.json", "model.safetensors"}
    with pytest.raises(CheckpointError, match="vLLM and transformers would load different"):
        inspect_model(str(source), Layout())


def test_the_same_weights_in_a_file_and_in_shards_are_served(source):
    tensors, shard = toy_folder(source), "model-00001-of-00001.safetensors"
    alone = inspect_model(str(source), Layout())
    shutil.copy(source / "model.safetensors", source / shard)
    (source / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    assert inspect_model(str(source), Layout()).layers == alone.layers


def test_an_index_may_add_draft_layers_to_a_single_file(source, out):
    places = dict.fromkeys(toy_folder(source), "model.safetensors")
    draft = {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(draft, source / "model_mtp.safetensors")
    places |= dict.fromkeys(draft, "model_mtp.safetensors")
    (source / INDEX).write_text(json.dumps({"weight_map": places}))
    convert(source, out, "fp8")
    assert files_in(out) == {"README.md", "config.json", "model.safetensors"}
    assert torch.equal(read_tensors(out)["mtp.fc.weight"], draft["mtp.fc.weight"])

    (source / INDEX).write_text("{")
    convert(source, out / "again", "fp8")
    assert HEAD in load_file(out / "again/model.safetensors")


def test_the_config_may_name_the_weights(source, out):
    named = toy_folder(source)
    (source / "model.safetensors").rename(source / "ema.safetensors")
    toy_folder(source)
    edit_config(source, transformers_weights="ema.safetensors")
    convert(source, out, "bf16")
    assert torch.equal(read_tensors(out)[HEAD], named[HEAD])
    assert "transformers_weights" not in read_config(out)


@pytest.mark.parametrize("replace", [shutil.copyfile, os.replace])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_source_that_changes_meanwhile_leaves_nothing(source, out, tmp_path, replace, name):
    def change_once(size):
        if (newer := tmp_path / "newer" / name).exists():
            replace(newer, source / name)
            newer.unlink(missing_ok=True)

    toy_folder(source)
    os.utime(source / name, (0, 0))
    toy_folder(tmp_path / "newer")
    with pytest.raises(CheckpointError, match=f"{name} was changed"):
        Conversion(str(source), out, Request("fp8")).run(1, change_once)
    assert not list(tmp_path.glob("out*"))


def test_a_log_that_grows_meanwhile_fails_nothing(source, out):
    toy_folder(source, layers=1)
    with (source / "nohup.out").open("w") as log:
        Conversion(str(source), out, Request("fp8")).run(1, partial(print, file=log, flush=True))
    assert (out / "config.json").exists()


def test_all_but_other_forms_of_the_weights_is_carried_over(source):
    toy_folder(source)
    edit_config(source, note="Grüße \ud800")
    save_file({"base_model.lora_A.weight": torch.ones(2, 2)}, source / "adapter_model.safetensors")
    carried = ["tokenizer.json", "templates/chat.jinja", "adapter_config.json", "sparse_linear.pt"]
    carried += ["2_Dense/model.safetensors", "2_Dense/config.json"]
    write(source, *carried, ".git/config", "pytorch_model.bin", "model.fp16.safetensors")
    write(source, "onnx/model.onnx", "checkpoint-5/optimizer.pt", "x.partial-0a1b2c3d/vocab.json")
    convert(source, source / "earlier", "q3k")

    printed = convert(source, out := source / "out", "fp8")
    assert "pytorch_model.bin" in printed and "earlier/" in printed
    carried.append("adapter_model.safetensors")
    assert files_in(out) == {*carried, "README.md", "config.json", "model.safetensors", INDEX}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in carried)
    index = json.loads((out / INDEX).read_text())["weight_map"]  # so that vLLM skips the adapter
    assert index.keys() == load_file(out / "model.safetensors").keys()
    assert not any("lora" in name for name in index)
    assert "Grüße" in (out / "config.json").read_text() and read_config(out)["note"][-1] == "\ud800"


def test_a_second_model_of_the_same_shape_is_carried_over(source, out):
    toy_folder(source)
    second = toy_folder(source / "passage_encoder")
    convert(source, out, "fp8")
    assert torch.equal(read_tensors(out / "passage_encoder")[HEAD], second[HEAD])


def test_links_out_of_the_source_stay_links_and_are_never_read_or_written(source, out, tmp_path):
    toy_folder(source)
    write(tmp_path, "elsewhere/tokenizer.json", "elsewhere/README.md", "source/real/vocab.json")
    links = {"tokenizer.json": "../elsewhere/tokenizer.json", "1_Pooling": "../elsewhere"}
    links |= {"README.md": "../elsewhere/README.md", "vocab.json": "real/vocab.json"}
    for name, target in (links | {"alias": "real"}).items():
        (source / name).symlink_to(target)
    assert "tokenizer.json is a link to" in convert(source, out, "fp8")
    shutil.rmtree(source)
    assert (out / "tokenizer.json").readlink() == tmp_path / "elsewhere/tokenizer.json"
    assert (out / "1_Pooling").readlink() == tmp_path / "elsewhere"
    assert (out / "alias/vocab.json").read_bytes() == (out / "vocab.json").read_bytes()
    assert (out / "README.source.md").readlink() == tmp_path / "elsewhere/README.md"
    assert b"elsewhere" not in (out / "README.md").read_bytes()
    assert b"blockfp8" not in (tmp_path / "elsewhere/README.md").read_bytes()


@pytest.mark.parametrize(
    ("name", "is_needed"),
    [("2_Dense", True), ("tokenizer.json", True), ("notes.txt", False), ("lost+found", False)],
)
def test_only_what_the_model_may_need_fails_it_and_early(source, out, monkeypatch, name, is_needed):
    def deny(function):  # as file modes would, to all but root
        def denying(path, *arguments, **options):
            if path in (source / name, str(source / name)):
                raise PermissionError(13, "Permission denied", str(path))
            return function(path, *arguments, **options)

        return denying

    toy_folder(source)
    write(source, "2_Dense/config.json", "tokenizer.json", "notes.txt", "lost+found/1")
    monkeypatch.setattr(os, "scandir", deny(os.scandir))
    monkeypatch.setattr(Path, "open", deny(Path.open))
    if is_needed:
        with pytest.raises((CheckpointError, OSError), match=name):
            Conversion(str(source), out, Request("fp8")).run(1, pytest.fail)
    else:
        convert(source, out, "fp8")
    assert out.exists() != is_needed


@pytest.mark.parametrize(
    "metadata", [b"", b"---\nlicense: mit\n---\n", b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\n"]
)
def test_the_model_card_says_what_the_folder_now_is(source, out, metadata):
    toy_folder(source)
    text = b"# Caf\xe9\r\n\n---\n"
    (source / "README.md").write_bytes(metadata + text)
    convert(source, out, "fp8")
    convert(out, out / "back", "bf16")
    first, second = ((folder / "README.md").read_bytes() for folder in (out, out / "back"))
    assert all(card.startswith(metadata) and card.endswith(text) for card in (first, second))
    assert b"14 in FP8" in first and b"Only vLLM with the blockfp8 plugin" in first
    assert b"18 in BF16" in second and b"FP8" not in second


@pytest.fixture
def cached(source, tmp_path, monkeypatch):
    """The snapshot of a model in the Hub's cache, with the Hub out of reach."""
    repository = tmp_path / "cache/models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    toy_folder(source)
    write(source, "tokenizer.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return shutil.copytree(source, repository / "snapshots" / ("a" * 40))


@pytest.mark.parametrize("absent", ["model.safetensors", "tokenizer.json"])
def test_a_partial_download_is_called_one(cached, out, absent):
    convert("some/model", out.with_name("whole"), "fp8")
    (cached / absent).unlink()
    assert "only part of the model was downloaded" in refusal("some/model", out, "fp8")


def test_a_folder_without_weights_is_not_taken_for_pickled(source, out):
    toy_folder(source)
    (source / "model.safetensors").unlink()
    assert "a download that did not finish" in refusal(source, out, "fp8")


@pytest.mark.slow
def test_files_that_the_hub_lists_but_does_not_give(out, monkeypatch):
    def with_one_more(name):
        info = huggingface_hub.HfApi().model_info(MODEL, files_metadata=True)
        info.siblings.append(SimpleNamespace(rfilename=name, size=1))
        monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)

    with_one_more("absent/tokenizer.json")
    with pytest.raises(CheckpointError, match="does not give absent/tokenizer"):
        Conversion(MODEL, out, Request("fp8")).run(1, pytest.fail)
    with_one_more("absent.md")
    assert "not copied: the Hub does not give absent.md" in convert(MODEL, out, "fp8")
    assert (out / "tokenizer.json").exists()
