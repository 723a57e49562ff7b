"""Whatever this machine can run, as test parameters."""

from dataclasses import replace

import pytest
import torch

from blockfp8.ops.selection import BACKENDS, local_devices
from tests import oracle

assert not BACKENDS["cpu"].load(), "the tests need `make install`"

_TARGETS = [
    (backend, device)
    for backend in BACKENDS.values()
    for device in local_devices()
    if backend.is_for(device) and not backend.unsupported(device) and not backend.load()
]

_BACKENDS = [pytest.param(b, d, id=f"{b.name}-{d.type}") for b, d in _TARGETS]

each_backend = pytest.mark.parametrize(("backend", "device"), _BACKENDS)
each_native_backend = pytest.mark.parametrize(
    ("backend", "device"), [p for p in _BACKENDS if p.values[0].name in ("cpu", "cutlass")]
)
each_variant = pytest.mark.parametrize(
    ("backend", "device", "variant"),
    [
        pytest.param(b, d, v, id=f"{b.name}-{d.type}-{v}")
        for b, d in _TARGETS
        for v in b.variants(d)
    ],
)
each_gpu_variant = pytest.mark.parametrize(
    ("backend", "device", "variant"),
    [p for p in each_variant.args[1] if p.values[0].needs_startup_check(p.values[1])],
)


def pack_on(backend, device, weight):
    """A backend pads a weight for the device that it is on."""
    tensors = {
        name: part.to(device) for name, part in vars(weight).items() if torch.is_tensor(part)
    }
    return backend.pack(replace(weight, **tensors))


def dtypes_of(backend):
    return [dtype for dtype in oracle.TOLERANCE if not backend.declines((128, 128), dtype)]


def tolerance(dtype, device):
    """On a GPU, 16-bit products may run on FP8 tensor cores, which sum more coarsely."""
    is_coarse = torch.device(device).type == "cuda" and dtype != torch.float32
    return oracle.FP8_TENSOR_CORE_TOLERANCE if is_coarse else oracle.TOLERANCE[dtype]


def same_bits(got, want):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[want.element_size()]
    return torch.equal(got.cpu().view(integers), want.cpu().view(integers))
