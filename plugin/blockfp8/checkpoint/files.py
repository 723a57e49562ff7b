"""A model's files, in a folder or on the Hub. Nothing in them is trusted, and nothing is run."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub.constants
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from blockfp8.checkpoint.errors import CheckpointError, LeavesFolder, NoHeaders

MAX_CONFIG_BYTES = 16 << 20
MAX_INDEX_BYTES = 128 << 20

FNUZ = torch.float8_e4m3fnuz  # AMD's e4m3
# As safetensors names them.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": FNUZ,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
}


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes
    file: str = ""
    start: int = 0


class Files(ABC):
    names: set[str]  # relative to the model's folder

    @abstractmethod
    def path(self, name: str) -> Path:
        """Where a file can be read."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def headers(self, shard: str) -> dict[str, Header]: ...

    def read_json(self, name: str) -> dict[str, Any]:
        limit = MAX_INDEX_BYTES if name.endswith(".index.json") else MAX_CONFIG_BYTES
        if self.size(name) > limit:
            raise CheckpointError(f"{name} is over the limit of {limit >> 20} MiB")
        content = self.path(name).read_bytes()
        try:
            parsed = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise CheckpointError(f"{name} does not hold a JSON object")
        return parsed


class Folder(Files):
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.names = set()
        self.linked_folders: set[str] = set()  # neither these nor the unreadable are entered
        self.unreadable_folders: set[str] = set()
        for parent, folders, files in os.walk(self.root, onerror=self._note_unreadable):
            folders[:] = [name for name in folders if not name.startswith(".")]  # as .git
            here = Path(parent).relative_to(self.root)
            self.names.update(str(here / name) for name in files)
            links = filter(os.path.islink, (Path(parent, name) for name in folders))
            self.linked_folders.update(str(here / link.name) for link in links)
        # A snapshot in a Hub cache is made of links to its repository's blobs.
        blobs = [p.with_name("blobs") for p in self.root.parents if p.name == "snapshots"]
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
        self._allowed = [self.root, *(folder.resolve() for folder in (cache, *blobs))]
        self._paths: dict[str, Path] = {}
        self._versions: dict[str, tuple[int, ...]] = {}  # as each file was when first asked for

    def path(self, name: str) -> Path:
        if name not in self._paths:
            path = Path(os.path.realpath(self.root / name))
            if not any(map(path.is_relative_to, self._allowed)):
                raise LeavesFolder(
                    f"{name} is a link that leaves the model's folder. Put the file itself there, "
                    "or a hard link to it."
                )
            if not path.is_file():
                raise CheckpointError(f"{name} is missing, or is not a regular file")
            self._versions[name] = _version(path)
            self._paths[name] = path
        return self._paths[name]

    def size(self, name: str) -> int:
        return self.path(name).stat().st_size

    def headers(self, shard: str) -> dict[str, Header]:
        with self.path(shard).open("rb") as file:
            try:
                safe_open(file.name, "np")  # checks the header against itself and the file's size
            except SafetensorError as error:
                is_pointer = file.read(64).startswith(b"version https://git-lfs")
                cause = "a Git LFS pointer: run `git lfs pull`" if is_pointer else error
                raise CheckpointError(f"{shard} is cut off or damaged ({cause})") from None
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        return {name: _header(shard, 8 + length, entry) for name, entry in entries.items()}

    def read(self, header: Header) -> Tensor:
        """Read, not mapped, so that the memory is free again once the tensor is."""
        data = torch.empty(header.size, dtype=torch.uint8)
        with self.path(header.file).open("rb") as file:
            file.seek(header.start)
            size = file.readinto(data.numpy().data)
        self.require_unchanged(header.file)
        if size != header.size:
            raise CheckpointError(f"{header.file} was cut off while it was being read")
        return data.view(DTYPES[header.dtype]).view(header.shape)

    def require_unchanged(self, name: str) -> None:
        """Since it was first asked for, so that all that was read of it belongs together."""
        if _version(self.path(name)) != self._versions[name]:
            raise CheckpointError(f"{name} was changed while the model was being read")

    def _note_unreadable(self, error: OSError) -> None:
        if Path(error.filename) == self.root:
            raise error
        self.unreadable_folders.add(str(Path(error.filename).relative_to(self.root)))


class CachedSnapshot(Folder):
    """What earlier downloads left of a repository that cannot be reached now."""

    def __init__(self, root: Path, unreachable: NoHeaders) -> None:
        super().__init__(root)
        self._unreachable = unreachable

    def require(self, part: str, names: re.Pattern[str]) -> None:
        if not any(map(names.search, self.names)):
            raise NoHeaders(
                f"only part of the model was downloaded, without {part}, and {self._unreachable}"
            )


class Hub(Files):
    """Downloads only what `path` is asked for. Headers come through range requests."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        with _reaching(f"{repository} is not a folder, and the Hub does not give it"):
            info = huggingface_hub.model_info(
                repository, revision=revision, files_metadata=True, timeout=30
            )
        self.revision = info.sha
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        self.names = set(self._sizes)

    def path(self, name: str) -> Path:
        with _reaching(f"the Hub does not give {name} of {self.repository}"):
            return Path(
                huggingface_hub.hf_hub_download(self.repository, name, revision=self.revision)
            )

    def size(self, name: str) -> int:
        return self._sizes[name]

    def headers(self, shard: str) -> dict[str, Header]:
        with _reaching(f"the Hub does not give {shard} of {self.repository}"):
            tensors = huggingface_hub.parse_safetensors_file_metadata(
                self.repository, shard, revision=self.revision
            ).tensors
        headers = {name: _header(shard, 0, vars(entry)) for name, entry in tensors.items()}
        if 0 < self.size(shard) < sum(header.size for header in headers.values()):
            raise CheckpointError(f"{shard} is cut off")
        return headers

    def download(self, names: Iterable[str]) -> Folder:
        """One by one, since the client's `snapshot_download` may settle for a part of them."""
        [snapshot] = {self.path(name).parents[name.count("/")] for name in names}
        return Folder(snapshot)


@contextmanager
def _reaching(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise NoHeaders(f"{failure}: {cause}") from None


def find_files(model: str, revision: str | None = None) -> Files:
    """A folder, a repository on the Hub, or else what the Hub's cache has of it."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        return Folder(path)
    if os.path.lexists(path):
        raise NoHeaders(f"{model} is not a folder. Name the folder that holds config.json.")
    try:
        return Hub(model, revision)
    except NoHeaders as unreachable:
        try:
            cached = huggingface_hub.hf_hub_download(
                model, "config.json", revision=revision, local_files_only=True
            )
        except (OSError, ValueError):
            raise unreachable from None
        snapshot = CachedSnapshot(Path(cached).parent, unreachable)
        snapshot.require("safetensors weights", re.compile(r"\.safetensors$"))
        return snapshot


def leaves_folder(name: str) -> bool:
    path = PurePosixPath(name)
    return path.is_absolute() or ".." in path.parts


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _header(file: str, data_start: int, entry: dict[str, Any]) -> Header:
    start, end = entry["data_offsets"]
    return Header(entry["dtype"], tuple(entry["shape"]), end - start, file, data_start + start)
