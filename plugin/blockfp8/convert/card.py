"""Makes a model card say what its folder now is."""

import re
from pathlib import Path

from blockfp8.checkpoint.scheme import Scheme

CARD, LINKED_CARD = "README.md", "README.source.md"
_START, _END = "<!-- blockfp8 convert -->", "<!-- /blockfp8 convert -->"
# The Hub's metadata must stay first. An earlier note is out of date.
_HEAD = re.compile(
    rf"(?P<metadata>(\xef\xbb\xbf)?(\s*---\r?\n.*?\n---[ \t]*(\r?\n|\Z))?)"
    rf"(\n{_START}.*?{_END}\n\n)?".encode(),
    re.DOTALL,
)
_READERS = {
    "fp8": "blockfp8, vLLM and transformers read it.",
    "compressed-tensors": "blockfp8, vLLM and compressed-tensors read it.",
}
_ONLY_US = (
    "Only vLLM with the blockfp8 plugin reads it: `vllm serve MODEL --quantization blockfp8`."
)


def write_card(folder: Path, scheme: Scheme | None, contents: str) -> None:
    """The rest of the card stays byte for byte as it is."""
    path = folder / CARD
    card = path.read_bytes() if path.exists() else b""
    head = _HEAD.match(card)
    assert head, "all of it is optional"
    readers = _READERS.get(scheme.dialect, _ONLY_US) if scheme else "It is not quantized."
    note = (
        f"\n{_START}\n> **This folder was written by `blockfp8 convert`.** Its weight matrices: "
        f"{contents}. {readers}\n> Any text below, with its figures and examples, is about the "
        f"model that it was made from.\n{_END}\n\n"
    )
    path.write_bytes(head["metadata"] + note.encode() + card[head.end() :])
