"""Backends with planted faults. The start-up check imports them in its subprocess."""

import ctypes
import os
import signal
import time
from pathlib import Path

import torch
from triton import knobs

from blockfp8.backends import reference
from blockfp8.backends.base import Backend, Ops
from blockfp8.backends.reference import Reference
from blockfp8.formats import fp8

_COMPILED = []


def _quantize(x, lead, pow2, variant="", format=fp8.FORMAT):
    codes, scales = reference._quantize(x, lead, pow2, format=format)
    if variant == "rounds what it should not" and format is fp8.WEIGHT_ONLY:
        return reference._quantize(x, lead, pow2)
    if variant == "rounds badly":
        codes[codes == 0x3A] = 0x39
    return codes, scales


def _quantize_rows(x, pow2, variant=""):
    codes, scales = Reference.ops.quantize_rows(x, pow2)
    return codes, scales * 2 if variant == "misses the maximum" else scales


def _gemm(codes, scales, weight, weight_scales, dtype, variant=""):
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
    if variant.endswith("misplaces scales"):
        weight_scales = weight_scales.flip(0)
    result = Reference.ops.gemm(codes, scales, weight, weight_scales, dtype)
    out = torch.empty_like(result)
    written = slice(-1 if variant == "skips a row" else None)
    out[written] = result[written]
    return out


def _experts(chunk):
    ids = chunk.ids.clamp(min=0) if chunk.variant == "skips no route" else chunk.ids
    reference._experts(chunk._replace(ids=ids))


class Faulty(Backend):
    name = "faulty"
    ops = Ops(name)
    ops.implement(_quantize, _quantize_rows, _gemm, _experts)

    def __init__(self, *variants):
        self._variants = variants

    def variants(self, device):
        return list(self._variants)

    def needs_startup_check(self, device):
        return True


class CannotStart(Faulty):
    def __init__(self, *variants):
        if not variants:  # as the subprocess builds it
            raise RuntimeError("all devices are busy")
        super().__init__(*variants)
