"""The files that go along with a model's weights: its tokenizer, templates, licence and so on."""

import re

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.files import Folder, leaves_folder
from blockfp8.checkpoint.model import MODELOPT_CONFIG, Checkpoint, config_name

_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|pkl|pickle|gguf|onnx|onnx_data|h5|msgpack)(\.index\.json)?$"
)
_CONFIGS = {"config.json", "params.json", MODELOPT_CONFIG}  # they describe the source's weights


def choose_side_files(source: Checkpoint) -> tuple[list[str], list[str]]:
    """Those to copy, and warnings about those that are left out."""
    rewritten = {header.file for header in source.headers.values()}
    rewritten |= {config_name(source.layout), f"{source.layout}.safetensors.index.json"}
    chosen, others, warnings = [], [], []
    for name in sorted(source.files.names - rewritten - {MODELOPT_CONFIG}):
        if name in _CONFIGS or _WEIGHTS.search(name) or leaves_folder(name):
            others.append(name)
            continue
        try:
            if isinstance(source.files, Folder):
                source.files.path(name)
            chosen.append(name)
        except CheckpointError as cause:
            warnings.append(f"not copied: {cause}")
    if others:
        warnings.append(f"not copied, as other forms of the weights: {_some(others)}")
    return chosen, warnings


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
