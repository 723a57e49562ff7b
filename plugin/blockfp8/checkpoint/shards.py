"""Finds the safetensors files that make up a model, and every tensor's header."""

import re
from contextlib import suppress
from pathlib import PurePosixPath

import torch

from blockfp8._threads import map_in_threads
from blockfp8.checkpoint.errors import CheckpointError, LeavesFolder, NoHeaders
from blockfp8.checkpoint.files import Files, Folder, Header, leaves_folder

# How each layout begins its files' names. Mistral's repositories often hold both.
TRANSFORMERS, MISTRAL = "model", "consolidated"
INDEX_SUFFIX = ".safetensors.index.json"
# One rank's parameters, as `save_sharded_state` writes them.
_SAVED_STATE = re.compile(r".*(rank|tp)[-_]?\d+.*part[-_]?\d+\.safetensors")
_NUMBERED = re.compile(r"(?P<stem>.*-)(?P<number>\d+)-of-(?P<count>\d{1,5})\.safetensors")


def layouts(files: Files) -> list[str]:
    is_mistral = [name.startswith(MISTRAL) for name in _top_level_shards(files)]
    if not any(is_mistral):
        return [TRANSFORMERS]
    has_both = not all(is_mistral) and "config.json" in files.names
    return [TRANSFORMERS, MISTRAL] if has_both else [MISTRAL]


def saved_state(files: Files) -> list[str]:
    """Its files, if the folder holds a sharded state and no checkpoint."""
    shards = _top_level_shards(files)
    return shards if all(map(_SAVED_STATE.fullmatch, shards)) else []


def vllms_entry(files: Files, layout: str) -> str | None:
    """The index by which vLLM finds the weights. Without one, it loads every shard."""
    index, single = f"{layout}{INDEX_SUFFIX}", f"{layout}.safetensors"
    if index not in files.names:
        return None
    if single in files.names and isinstance(files, Folder):
        shards = set(_read_index(files, index).values())
        if single not in shards and not _repeats(files, single, shards):
            raise CheckpointError(
                f"{index} does not list {single}, so vLLM and transformers would load different "
                "weights. Delete whichever of the two is out of date."
            )
    return index


def _repeats(folder: Folder, single: str, shards: set[str]) -> bool:
    """Whether one file holds the very tensors that the shards do."""

    def data(header: Header) -> torch.Tensor:
        return folder.read(header._replace(dtype="U8", shape=(header.size,)))

    if not shards <= folder.names:
        return False
    whole = folder.headers(single)
    parts = {name: header for shard in shards for name, header in folder.headers(shard).items()}
    return whole.keys() == parts.keys() and all(
        (one.dtype, one.shape) == (parts[name].dtype, parts[name].shape)
        and torch.equal(data(one), data(parts[name]))
        for name, one in whole.items()
    )


def transformers_entry(files: Files, layout: str, named: object) -> str | None:
    """The file or index that transformers loads. `named` is the config's `transformers_weights`."""
    if isinstance(named, str) and named.endswith((".safetensors", INDEX_SUFFIX)):
        if named not in files.names:
            raise CheckpointError(f"{named} is missing, which config.json names as the weights")
        return named
    single, index = f"{layout}.safetensors", f"{layout}{INDEX_SUFFIX}"
    if {single, index} <= files.names:
        with suppress(CheckpointError, OSError):  # transformers does not open it
            shards = set(_read_index(files, index).values())
            # Such an index adds tensors that only vLLM loads, such as those of draft layers.
            if {single} < shards <= files.names:
                return index
    return next((name for name in (single, index) if name in files.names), None)


def read_headers(files: Files, layout: str, entry: str | None) -> dict[str, Header]:
    """Of `entry`, which is one file or an index, or else of every shard in the folder."""
    index = _read_index(files, entry) if entry and entry.endswith(INDEX_SUFFIX) else {}
    if entry and entry.endswith(".safetensors"):
        shards = [entry]
    else:
        shards = sorted(set(index.values())) or _unindexed_shards(files, layout)
    missing = [shard for shard in shards if shard not in files.names]
    if not shards:
        has_pickles = any(re.fullmatch(r"[^/]*model[^/]*\.(bin|pth?)", n) for n in files.names)
        raise NoHeaders(
            "there is no .safetensors file, and blockfp8 reads no pickled weights"
            if has_pickles
            else f"{layout}.safetensors is missing, as after a download that did not finish"
        )
    if missing:
        error = NoHeaders if missing == shards else CheckpointError
        others = f", and so are {len(missing) - 1} other shards" if missing[1:] else ""
        raise error(f"{missing[0]} is missing{others}")
    if all(map(_SAVED_STATE.fullmatch, shards)):
        raise NoHeaders(f"{shards[0]} is a saved state, for vLLM's --load-format sharded_state")

    for shard in shards if index else ():
        try:
            files.size(shard)
        except LeavesFolder as error:  # vLLM must not follow an index there either
            raise CheckpointError(str(error)) from None

    headers: dict[str, Header] = {}
    # Each thread waits for the network, or for a disk.
    for of_shard in map_in_threads(files.headers, shards, workers=16):
        for name in of_shard.keys() & headers.keys():
            raise CheckpointError(f"{name} is in {headers[name].file} and {of_shard[name].file}")
        headers |= of_shard
    for name in sorted(index.keys() - headers.keys()):
        raise CheckpointError(f"{name} is missing from {index[name]}, where {entry} puts it")
    return headers


def _read_index(files: Files, name: str) -> dict[str, str]:
    index = files.read_json(name).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise CheckpointError(f"{name} has no weight_map from tensors to files")
    normal = {file: str(PurePosixPath(file)) for file in set(index.values())}
    for file in normal:
        if leaves_folder(file):
            raise CheckpointError(f"{name} names {file}, which is outside the model's folder")
        if not file.endswith(".safetensors"):
            raise CheckpointError(f"{name} names {file}, and blockfp8 reads only safetensors")
    return {tensor: normal[file] for tensor, file in index.items()}


def _top_level_shards(files: Files) -> list[str]:
    shard = re.compile(r"(?!adapter_model\.)[^./][^/]*\.safetensors")  # a LoRA is no part of it
    return sorted(filter(shard.fullmatch, files.names))


def _unindexed_shards(files: Files, layout: str) -> list[str]:
    """Those that are there, and those that their names promise."""
    shards = {s for s in _top_level_shards(files) if s.startswith(MISTRAL) == (layout == MISTRAL)}
    numbered = list(filter(None, map(_NUMBERED.fullmatch, shards)))
    for stem, digits, count in {(m["stem"], len(m["number"]), m["count"]) for m in numbered}:
        names = [f"{stem}{i:0{digits}}-of-{count}.safetensors" for i in range(int(count) + 1)]
        shards.update(names[:-1] if names[0] in shards else names[1:])  # some count from zero
    return sorted(shards)
