"""Finds the layers of a mixed checkpoint that are in a format of someone else's."""

import re
from collections.abc import Mapping

from blockfp8.checkpoint.files import Header
from blockfp8.checkpoint.weights import FOREIGN, FP8_NAMES, REAL_NAMES

_WEIGHT = re.compile(r"(\.weight|_proj|_blocks)$")
_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\.\d+\.\w+$")


def split_by_owner(headers: Mapping[str, Header]) -> tuple[dict[str, Header], set[str]]:
    """The tensors that are ours or unquantized, and the modules that hold the others."""
    theirs = {_parent(name) for name in headers if _shows_other_format(name, headers)}
    ours = {name: header for name, header in headers.items() if _parent(name) not in theirs}
    return ours, {_WITHIN_EXPERTS.sub("", module) for module in theirs}


def _shows_other_format(name: str, headers: Mapping[str, Header]) -> bool:
    if not _WEIGHT.search(name):
        return bool(FOREIGN.search(name))
    return headers[name].dtype not in (*FP8_NAMES, *REAL_NAMES)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
