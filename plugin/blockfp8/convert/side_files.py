"""Carries over all that is not the model's own weights: its tokenizer, heads, licence and so on."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from blockfp8.checkpoint.errors import CheckpointError, LeavesFolder
from blockfp8.checkpoint.files import CachedSnapshot, Files, Folder, leaves_folder
from blockfp8.checkpoint.model import MODELOPT_CONFIG, Checkpoint, ModelConfig, config_name
from blockfp8.convert.card import CARD, LINKED_CARD
from blockfp8.convert.config import with_scheme

# The same weights in another form, or the state of their training.
_OTHER_FORM = re.compile(
    r"((pytorch_|tf_|flax_|rust_|openvino_)?model|consolidated|optimizer)(\.\w+)?(-\d+-of-\d+)?"
    r"\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|onnx|onnx_data|xml)(\.index(\.\w+)?\.json)?$"
    r"|[^/]*\.(gguf|tflite)$|(config|params)\.json$"
    r"|(onnx|openvino|coreml|original|checkpoint-\d+|[^/]*\.partial-\w{8})/"
)
_PREPARES_INPUT = r"tokenizer|vocab|merges|tekken|\.model$|\.tiktoken$|processor"
# What libraries open as they load a model. No other file can fail a conversion.
_NEEDED = re.compile(
    rf"{_PREPARES_INPUT}|_tokens|chat_template|(config|modules|normalizer)\.json$"
    r"|\.(py|safetensors)$|model\.bin$"
)


def carry_over(source: Checkpoint, own_files: Collection[str], folder: Path) -> list[str]:
    """Copies them into `folder`. Returns notes on those that are not there as plain copies."""
    files = source.files
    if isinstance(files, CachedSnapshot):
        files.require("its tokenizer", re.compile(_PREPARES_INPUT))
    names = {n for n in files.names - {*own_files, MODELOPT_CONFIG} if not leaves_folder(n)}
    copies_of_the_model = tuple(_copies_of_the_model(source))

    def other_form(name: str) -> str | None:
        """The file or folder that it belongs to, if that is one."""
        if found := _OTHER_FORM.match(name):
            return found[0]
        return next(filter(name.startswith, copies_of_the_model), None)

    notes = [_carry_file(files, name, folder) for name in sorted(names) if not other_form(name)]
    if isinstance(files, Folder):
        for name in sorted(files.unreadable_folders - {"lost+found"}):
            if not other_form(f"{name}/"):
                raise CheckpointError(
                    f"{name} cannot be read, and the model may need what it holds"
                )
        links = sorted(name for name in files.linked_folders if not other_form(f"{name}/"))
        notes += [_link(files, name, folder) for name in links]
        names |= {f"{name}/" for name in files.linked_folders | files.unreadable_folders}
    if left_out := sorted(set(filter(None, map(other_form, names)))):
        notes.append(f"not copied, as other forms of the weights: {_some(left_out)}")
    return list(filter(None, notes))


def _copies_of_the_model(source: Checkpoint) -> list[str]:
    """Subfolders that hold the same model in another format, as an earlier conversion's does.

    One with the very same config is no conversion: it may be a second encoder, or averaged weights.
    """
    config, found = config_name(source.layout), []
    unquantized = with_scheme(source.config, None)
    for name in source.files.names:
        if name.endswith(f"/{config}") and not _OTHER_FORM.match(name):
            with suppress(CheckpointError, OSError):  # then it is treated as any other folder
                other = ModelConfig(source.files.read_json(name))
                if other != source.config and with_scheme(other, None) == unquantized:
                    found.append(name.removesuffix(config))
    return sorted(found)


def _carry_file(files: Files, name: str, folder: Path) -> str | None:
    try:
        original = files.path(name).open("rb")
    except LeavesFolder:
        assert isinstance(files, Folder)
        return _link(files, name, folder)
    except (CheckpointError, OSError) as cause:
        if _NEEDED.search(name):
            raise
        return f"not copied: {cause}"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with original, (folder / name).open("xb") as copy:
        shutil.copyfileobj(original, copy)
    return None


def _link(files: Folder, name: str, folder: Path) -> str | None:
    """A link stays one. Were it followed, a stranger's model could have any private file copied."""
    link, target = folder / name, Path(os.path.realpath(files.root / name))
    link.parent.mkdir(parents=True, exist_ok=True)
    if name == CARD:  # that name is taken by the note on what the folder now is
        link = folder / LINKED_CARD
    if target.is_relative_to(files.root):
        copy = folder / target.relative_to(files.root)
        if copy.exists():
            link.symlink_to(os.path.relpath(copy, link.parent))
            return None
    link.symlink_to(target)
    return f"{link.relative_to(folder)} is a link to {target}, as in the source"


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
