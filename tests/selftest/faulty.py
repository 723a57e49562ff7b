"""Backends with planted faults. The start-up check imports them in its subprocess."""

import ctypes
import os
import signal
import time
from pathlib import Path

import torch
from triton import knobs

from blockfp8.backends.reference import Reference
from blockfp8.backends.variants import Variant, Work
from blockfp8.formats import fp8, q3k

_COMPILED = []


def _misbehave(variant):
    if log := os.environ.get("FAULTY_CALL_LOG"):
        Path(log).touch()
    if variant == "crashes":
        ctypes.string_at(0)
    if variant == "hangs":
        time.sleep(600)
    if variant == "raises":
        raise RuntimeError("an illegal memory access\nand a long explanation")
    if variant == "runs out of memory":
        raise torch.OutOfMemoryError
    is_in_subprocess = os.getpid() != int(os.environ.get("FAULTY_PARENT", os.getpid()))
    if variant.startswith("is killed") and is_in_subprocess:
        os.kill(os.getpid(), signal.SIGKILL)
    if variant == "compiles slowly" and not _COMPILED:
        _COMPILED.append(knobs.runtime.jit_cache_hook())  # as Triton calls them
        time.sleep(2 * float(os.environ["FAULTY_LIMIT"]))
        knobs.runtime.jit_post_compile_hook()


class Faulty(Reference):
    """A variant's name says what is wrong with it."""

    name = "faulty"

    def __init__(self, *variants):
        self._variants = variants

    def variants(self, device):
        def takes(name):
            return {"weights": (q3k.ENCODING if "Q3_K" in name else fp8.BLOCKWISE,)}

        return [
            Variant(name=n, work=Work.LINEAR | Work.GROUPED, **takes(n)) for n in self._variants
        ]

    def needs_startup_check(self, device):
        return True

    def quantize(self, x, format, lead=0, variant=""):
        if variant == "rounds what it should not" and format is fp8.UNQUANTIZED:
            format = fp8.E4M3
        result = super().quantize(x, format, lead)
        if variant == "rounds badly":
            result.codes[result.codes == 0x3A] = 0x39
        return result

    def quantize_rows(self, x, pow2, variant=""):
        codes, scales = super().quantize_rows(x, pow2)
        return codes, scales * 2 if variant == "misses the maximum" else scales

    def linear(self, x, weight, launch, lead=0):
        _misbehave(variant := launch.variant.name)
        if variant.endswith("misplaces scales"):
            weight = weight._replace(scales=weight.scales.flip(0))
        result = super().linear(x, weight, launch, lead)
        out = torch.empty_like(result)
        written = slice(-1 if variant == "skips a row" else None)
        out[written] = result[written]
        return out

    def grouped_gemm(self, x, weights, routes, launch, out):
        if launch.variant.name == "mixes up experts":
            routes = routes._replace(ids=routes.ids.flip(0))
        super().grouped_gemm(x, weights, routes, launch, out)


class CannotStart(Faulty):
    def __setstate__(self, state):  # as the subprocess receives it
        raise RuntimeError("all devices are busy")
