"""What `blockfp8 inspect` reports."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.variants import Work
from blockfp8.checkpoint.files import Folder
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.formats import block_name
from blockfp8.formats.base import Encoding
from blockfp8.formats.fp8 import BLOCKWISE
from blockfp8.measure.fit import Fit, Fitter
from blockfp8.measure.kv_cache import CacheDtype
from blockfp8.measure.memory import WeightSizer
from blockfp8.measure.served import open_servable, served_weights
from blockfp8.measure.sharding import Layout, Sharding
from blockfp8.ops.selection import foresee, local_devices

ONE_GPU = Layout()
LENGTH_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "model_max_length"
USUAL_LENGTH = 2048  # as in vLLM, where the config has none


@dataclass
class Layers:
    """Modules whose names differ only in their numbers, and that are stored alike."""

    pattern: str
    stored: str
    served: str
    modules: list[str]
    size: int


@dataclass(frozen=True)
class Inspection:
    scheme: Scheme | None
    size: int
    layers: list[Layers]
    backends: list[str]
    scales_checked: bool
    gpu_memory: int | None
    max_model_len: int
    fit: Fit  # of the layout that was asked about
    smallest: Fit | None


def inspect_model(
    model: str,
    layout: Layout = ONE_GPU,
    gpu_memory: int | None = None,
    kv_cache_dtype: CacheDtype = "auto",
    max_model_len: int | None = None,
) -> Inspection:
    """The memory is by default that of this machine's GPU, and the length the model's own."""
    checkpoint = open_servable(model)
    weights, config = served_weights(checkpoint), checkpoint.config
    is_half = (config.text.get("dtype") or config.text.get("torch_dtype")) == "float16"
    dtype, device = torch.float16 if is_half else torch.bfloat16, local_devices()[0]

    @cache
    def backend(stored: Encoding) -> Backend:
        operands = (checkpoint.scheme or Scheme()).operands(Encoding.for_kernels([stored]), dtype)
        return foresee(device, Work.LINEAR, [operands])

    sizes: dict[tuple[str, str, str], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for weight in sorted(weights, key=lambda weight: _in_order(weight.module)):
        own = weight.encoding
        served = f"{own.format.name}, {block_name(own.block)}" if own else "unquantized"
        pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", weight.module)
        sizes[pattern, weight.header.dtype, served][weight.module] += weight.header.size
    encodings = {weight.encoding for weight in weights if weight.encoding} or {BLOCKWISE}

    if not gpu_memory and device.type == "cuda":
        gpu_memory = torch.cuda.get_device_properties(device).total_memory
    length = max_model_len or config.count(*LENGTH_KEYS) or USUAL_LENGTH
    sharding = Sharding(checkpoint)
    sizer = WeightSizer(sharding, lambda encoding: backend(encoding).row_multiple(device))
    fitter = Fitter(sharding, sizer, gpu_memory, kv_cache_dtype, length)
    return Inspection(
        checkpoint.scheme,
        checkpoint.size,
        layers=[Layers(*key, list(each), sum(each.values())) for key, each in sizes.items()],
        backends=sorted({backend(encoding).name for encoding in encodings}),
        scales_checked=isinstance(checkpoint.files, Folder),
        gpu_memory=gpu_memory,
        max_model_len=length,
        fit=fitter.fit(layout),
        smallest=fitter.smallest(),
    )


def _in_order(module: str) -> list[str]:
    return [word.zfill(8) if word.isdigit() else word for word in module.split(".")]
