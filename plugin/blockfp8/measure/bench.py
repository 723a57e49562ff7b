"""Times our backends, and each of their variants, against peers on one problem."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from blockfp8.backends.base import Backend
from blockfp8.backends.variants import Gemm, Launch, Operands, Work
from blockfp8.formats import ACTIVATIONS, ENCODINGS, Quantized, fp8
from blockfp8.measure.ceiling import Ceiling
from blockfp8.measure.timing import Call, Effort, Sampler, interleaved_medians, sampler
from blockfp8.ops.choice import Chooser
from blockfp8.ops.selection import BACKENDS
from blockfp8.selftest.worker import first_line

PEER_SETUP_SECONDS = 90  # DeepGEMM runs nvcc for nearly every shape and batch

# Makes a call for every copy of the weights. Whatever it raises is a line in the report.
Candidate = Callable[[], Sequence[Call]]


class Formats(NamedTuple):
    """A GEMM's operands by their names, which is how they can go to another process."""

    weight: str = fp8.BLOCKWISE.name
    activations: str = fp8.E4M3.name

    @property
    def operands(self) -> Operands:
        """A checkpoint that asks for powers of two has them in its weights' scales too."""
        format = ACTIVATIONS[self.activations]
        return Operands(ENCODINGS[self.weight], format, torch.bfloat16, format is fp8.E4M3_POW2)


USUAL_FORMATS, POW2_FORMATS = Formats(), Formats(activations=fp8.E4M3_POW2.name)


class BackendCandidates(NamedTuple):
    """The ways to run one backend."""

    whole: Candidate  # from bfloat16 activations, on the kernel that it chooses
    variants: Mapping[str, Candidate]  # each kernel forced: for the GEMM alone, where that is timed
    gemm: Candidate | None = None  # from quantized activations, on the kernel that it chooses


class Peer(NamedTuple):
    candidate: Candidate
    is_gemm_alone: bool = False


class Problem(NamedTuple):
    layer: str
    tokens: int
    operations: int
    moved_bytes: int
    ours: dict[str, BackendCandidates]
    peers: dict[str, Peer]


@dataclass(frozen=True)
class Measurement:
    layer: str
    tokens: int
    backend: str
    # None if the kernel that the backend chooses could not run, though another variant did.
    seconds: float | None
    tflops: float | None
    gigabytes_per_second: float | None
    of_ceiling: float | None  # the roofline's time over ours
    # Without the quantizer, for linear layers.
    gemm_seconds: float | None
    gemm_tflops: float | None
    gemm_gigabytes_per_second: float | None
    speedups: dict[str, float]  # each peer's time over ours, for the same work
    peer_seconds: dict[str, float]
    variant_seconds: dict[str, float]
    failures: dict[str, str]  # candidates that could not run


class Point(NamedTuple):
    """For a picture: our time and the others' for one count of tokens."""

    panel: str
    tokens: int
    backend: str
    seconds: float
    peer_seconds: dict[str, float]
    roofline_seconds: float


def backends_to_time(device: torch.device) -> list[Backend]:
    """Also those that fail their check, whose other variants may be sound."""
    return [
        backend
        for backend in BACKENDS.values()
        if backend.name != "reference" and backend.is_for(device)
        if not (backend.unsupported(device) or backend.load())
    ]


def backends_taking(device: torch.device, work: Work, *operands: Operands) -> list[Backend]:
    def takes(backend: Backend, each: Operands) -> bool:
        return any(v.work & work and v.takes(each) for v in backend.variants(device))

    return [b for b in backends_to_time(device) if all(takes(b, each) for each in operands)]


def random_weight(shape: tuple[int, int], operands: Operands, device: torch.device) -> Quantized:
    """FP8 is rounded from normal values as a model's is, since a GPU's clock depends on them."""
    format, block = operands.weight
    if format is fp8.FORMAT:
        reals = torch.randn(shape, device=device) / shape[1] ** 0.5
        return fp8.quantize(reals, block, operands.is_pow2)
    whole_blocks = shape[0], shape[1] + -shape[1] % format.columns
    return format.random(whole_blocks, block, shape[1] ** -0.5, device)


def launches_to_time(
    backend: Backend, device: torch.device, work: Work, gemms: Sequence[Gemm], tokens: int
) -> dict[str, tuple[Launch, ...]]:
    """Each variant's best by the cost model, and the best of all under the name ""."""
    variants = [variant for variant in backend.variants(device) if variant.work & work]
    if not any(variant.takes(gemms[0].operands) for variant in variants):
        return {}
    ranked = Chooser(backend, device, tuple(gemms), variants).candidates(tokens)
    best = {
        each[0].variant.name: each for each in ranked[::-1] if each[0].variant is each[-1].variant
    }
    return {"": ranked[0]} | dict(sorted(best.items()))


@dataclass(frozen=True)
class Benchmark:
    device: torch.device
    effort: Effort
    ceiling: Ceiling
    excluded: Mapping[str, str]  # candidates that have brought a process down, and how
    announce: Callable[[str], None]  # is told whose kernels are about to run
    setup_seconds: dict[str, float]  # that each peer has taken so far

    def measure(self, problem: Problem) -> Iterator[Measurement]:
        candidates = {name: peer.candidate for name, peer in problem.peers.items()}
        for name, ours in problem.ours.items():
            candidates |= {
                f"{name} {variant}": candidate for variant, candidate in ours.variants.items()
            }
            candidates |= {name: ours.whole} | ({f"{name} GEMM": ours.gemm} if ours.gemm else {})
        failures = {name: cause for name, cause in self.excluded.items() if name in candidates}
        for name in problem.peers:
            if self.setup_seconds.get(name, 0) > PEER_SETUP_SECONDS:
                failures[name] = f"it has used up its {PEER_SETUP_SECONDS} s for compiling"
        samplers = {}
        for name in (name for name in candidates if name not in failures):
            self.announce(name)
            start = time.monotonic()
            try:
                samplers[name] = partial(
                    self._sample, name, sampler(candidates[name](), self.device)
                )
            except Exception as error:
                if self.device.type == "cuda":
                    torch.cuda.synchronize()  # raises if the context is lost, and we with it
                failures[name] = first_line(error)
            if self.device.type == "cuda":  # on a CPU, setting up is mostly running
                self.setup_seconds[name] = (
                    self.setup_seconds.get(name, 0) + time.monotonic() - start
                )
        seconds = interleaved_medians(samplers, self.effort.candidate_seconds)
        self.announce("")
        for name in problem.ours:
            yield self._measurement(problem, name, seconds, failures)

    def _sample(self, name: str, sample: Sampler) -> float:
        self.announce(name)
        return sample()

    def _measurement(
        self, problem: Problem, name: str, seconds: dict[str, float], failures: dict[str, str]
    ) -> Measurement:
        own, gemm = seconds.get(name), seconds.get(f"{name} GEMM")
        others = [other for other in (*problem.peers, *problem.ours) if other != name]
        peer_seconds = {other: seconds[other] for other in others if other in seconds}
        alone = {other for other, peer in problem.peers.items() if peer.is_gemm_alone}
        variants = {variant: f"{name} {variant}" for variant in problem.ours[name].variants}
        return Measurement(
            *(problem.layer, problem.tokens, name, own),
            tflops=own and problem.operations / own / 1e12,
            gigabytes_per_second=own and problem.moved_bytes / own / 1e9,
            of_ceiling=own and self.ceiling.seconds(problem.moved_bytes, problem.operations) / own,
            gemm_seconds=gemm,
            gemm_tflops=gemm and problem.operations / gemm / 1e12,
            gemm_gigabytes_per_second=gemm and problem.moved_bytes / gemm / 1e9,
            speedups={
                other: theirs / (gemm if gemm and other in alone else own)
                for other, theirs in peer_seconds.items()
                if own
            },
            peer_seconds=peer_seconds,
            variant_seconds={v: seconds[key] for v, key in variants.items() if key in seconds},
            failures=failures,
        )
