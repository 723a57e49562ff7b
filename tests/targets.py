"""Whatever this machine can run, as test parameters."""

import pytest
import torch

from blockfp8.backends.base import Packed
from blockfp8.backends.variants import Gemm, Operands, Work, sm_count
from blockfp8.formats import fp8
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


def each_variant_for(work, activations=fp8.E4M3, on_gpus_only=False):
    return pytest.mark.parametrize(
        ("backend", "device", "variant"),
        [
            pytest.param(b, d, v, id=f"{b.name}-{d.type}-{v.name}")
            for b, d in _TARGETS
            for v in b.variants(d)
            if v.work & work and activations in v.activations
            if (d.type == "cuda" and b.needs_startup_check(d)) or not on_gpus_only
            if on_gpus_only or not v.needs_pow2  # tests/gpu has weights for those
        ],
    )


each_variant = each_variant_for(Work.LINEAR)


def pack_on(backend, device, weight):
    """A backend pads a weight for the device that it is on."""
    return backend.arrange(Packed.of(weight).to(device))


def launches(variant, x, packed, activations=None, routes=1, is_gated=False):
    """Every way in which a variant can multiply these, the one that it prefers first."""
    activations = activations or packed.encoding.format.activations(variant.needs_pow2)
    operands = Operands(packed.encoding, activations, x.dtype, variant.needs_pow2)
    gemm = Gemm.of(operands, packed.codes.shape, max(1, len(x)), routes)._replace(is_gated=is_gated)
    return sorted(variant.launches(gemm, sm_count(x.device)), key=lambda launch: launch.cost)


def multiply(backend, variant, x, packed, lead=0, activations=None):
    return backend.linear(x, packed, launches(variant, x, packed, activations)[0], lead)


def takes(backend, device, work, encoding=fp8.BLOCKWISE, activations=None, dtype=torch.bfloat16):
    operands = Operands(encoding, activations or encoding.format.activations(), dtype)
    return any(v.work & work and v.takes(operands) for v in backend.variants(device))


def dtypes_of(backend):
    [device, *_] = (device for each, device in _TARGETS if each is backend)
    return [dtype for dtype in oracle.TOLERANCE if takes(backend, device, Work.LINEAR, dtype=dtype)]


def tolerance(dtype, device):
    """On a GPU, 16-bit products may run on FP8 tensor cores, which sum more coarsely."""
    is_coarse = torch.device(device).type == "cuda" and dtype != torch.float32
    return oracle.FP8_TENSOR_CORE_TOLERANCE if is_coarse else oracle.TOLERANCE[dtype]


def same_bits(got, want):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[want.element_size()]
    return torch.equal(got.cpu().view(integers), want.cpu().view(integers))
