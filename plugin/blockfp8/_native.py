"""Loads the libraries that are built from csrc/."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch


def library_path(name: str) -> Path | None:
    spec = find_spec(f"blockfp8._{name}")
    return Path(spec.origin) if spec and spec.origin else None


def how_to_build(name: str) -> str:
    if (Path(__file__).parents[2] / "csrc").is_dir():
        return f"`make {'cuda' if name == 'cuda' else 'install'}` builds it"
    return (
        "on this machine, `pip install --force-reinstall --no-deps --no-cache-dir` of blockfp8's "
        "source builds it"
    )


@cache
def load_library(name: str) -> str | None:
    """Registers a library's ops with torch. Returns why that failed, or None."""
    path = library_path(name)
    if path is None:
        return f"the {name} library is not built; {how_to_build(name)}"
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        return f"the {name} library does not load ({error.__cause__}); {how_to_build(name)}"
    return None
