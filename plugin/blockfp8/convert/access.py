"""Keeps a copy of a private model private, as `cp -r` would."""

import stat
from collections.abc import Collection
from contextlib import suppress
from functools import reduce
from operator import and_
from pathlib import Path

from blockfp8.checkpoint.files import Folder


def limit_access(copy: Path, source: Folder, weights: Collection[str]) -> None:
    """Takes from the group and from others what they may not do with each path's original.

    A file that has no original, such as a new shard, goes by the source's `weights`.
    """
    of_weights = reduce(and_, (source.path(name).stat().st_mode for name in weights))
    for path in copy, *copy.rglob("*"):
        if not path.is_symlink():
            original = source.root / path.relative_to(copy)
            allowed = original.stat().st_mode if original.exists() else of_weights
            if path.suffix == ".safetensors" and path.parent == copy:
                allowed &= of_weights  # its namesake may be another form of them
            mode = stat.S_IMODE(path.stat().st_mode)
            if denied := mode & ~allowed & (stat.S_IRWXG | stat.S_IRWXO):
                with suppress(OSError):  # on FAT or a bucket, the mount sets all modes
                    path.chmod(mode & ~denied)
