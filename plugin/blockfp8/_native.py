"""Loads the libraries that are built from csrc/."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch


def library_path(name: str) -> Path | None:
    spec = find_spec(f"blockfp8._{name}")
    return Path(spec.origin) if spec and spec.origin else None


@cache
def load_library(name: str) -> str | None:
    """Registers a library's ops with torch. Returns why that failed, or None."""
    command = "make cuda" if name == "cuda" else "make install"
    path = library_path(name)
    if path is None:
        return f"the {name} library is not built; `{command}` builds it"
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        return f"the {name} library does not load ({error.__cause__}); `{command}` rebuilds it"
    return None
