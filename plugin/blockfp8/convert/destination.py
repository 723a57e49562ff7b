"""Makes a model appear whole or not at all, and never in the place of anything."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blockfp8.checkpoint.errors import CheckpointError

_STAGING = ".partial-blockfp8"


def check_destination(destination: Path) -> None:
    if not destination.exists():
        return
    harmless = {_STAGING, "lost+found"}  # a new file system has the second
    if not destination.is_dir() or {path.name for path in destination.iterdir()} - harmless:
        raise CheckpointError(f"{destination} exists, and convert never overwrites")


@contextmanager
def staged(destination: Path, last: str) -> Iterator[Path]:
    """A folder whose content becomes that of `destination`, with the file `last` after all others.

    A destination that exists is filled from within, so it keeps its mode, group and file system.
    """
    staging = destination / _STAGING if destination.is_dir() else Path(f"{destination}{_STAGING}")
    staging.mkdir(0o700, parents=True, exist_ok=True)  # until the files have their own modes
    model = staging / "model"
    with (staging / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another conversion is writing {destination}") from None
        except OSError:  # many Lustre and NFS mounts have no locks
            if model.exists():
                raise CheckpointError(
                    f"another conversion may be writing {destination}. If not, delete {staging}."
                ) from None
        try:
            check_destination(destination)
            shutil.rmtree(model, ignore_errors=True)  # of a run that was killed
            model.mkdir()
            yield model
            for path in *model.rglob("*"), model:
                if not path.is_symlink():
                    _flush(path)
            _publish(model, destination, last)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    _flush(staging.parent)


def _publish(model: Path, destination: Path, last: str) -> None:
    check_destination(destination)
    if not destination.exists():
        model.rename(destination)
        return
    paths = sorted(model.iterdir(), key=lambda path: path.name == last)
    try:
        for path in paths:
            path.rename(destination / path.name)
    except BaseException:
        for path in paths:
            if not os.path.lexists(path):
                (destination / path.name).rename(path)
        raise


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now, and users delete the source afterwards."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
