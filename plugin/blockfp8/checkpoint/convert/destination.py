"""Makes a folder appear whole or not at all, and never in the place of anything."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blockfp8.checkpoint.errors import CheckpointError

_STAGING = ".partial-"


def check_destination(destination: Path, size: int) -> None:
    if os.path.lexists(destination):
        is_plain = destination.is_dir() and not (destination.is_symlink() or destination.is_mount())
        if not is_plain or any(destination.iterdir()) or destination.samefile("."):
            raise CheckpointError(f"{destination} exists, and convert never overwrites")
    nearest = next(parent for parent in destination.parents if parent.exists())
    if (free := shutil.disk_usage(nearest).free) < size:
        raise CheckpointError(f"{destination} needs {size:,} bytes, and its disk has {free:,} free")


def leftovers(destination: Path) -> list[Path]:
    """Of a conversion that was killed, or that is still running."""
    siblings = destination.parent.glob(f"*{_STAGING}*")
    return sorted(path for path in siblings if path.name.startswith(destination.name + _STAGING))


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    staging = destination.with_name(destination.name + _STAGING + secrets.token_hex(4))
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in *staging.rglob("*"), staging:
            _flush(path)
        staging.rename(destination)  # fails on anything but an empty folder
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    _flush(destination.parent)


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now, and users delete the source afterwards."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
