"""Hands the Triton backend's kernels to vLLM's warm-up."""

from vllm.model_executor.warmup.jit_warmup import VllmJitKernel

from blockfp8.backends.base import Backend
from blockfp8.backends.triton import Triton
from blockfp8.backends.triton.warmup import ExpertsWarmup, LinearWarmup

Job = LinearWarmup | ExpertsWarmup


class BlockFp8Triton(VllmJitKernel):
    def get_warmup_keys(self, job: Job) -> list[Job]:
        return [job]

    def compile(self, job: Job) -> None:
        job.run()


_KERNELS = BlockFp8Triton()


def register_warmup(backend: Backend, job: Job) -> None:
    if isinstance(backend, Triton):  # the others compile nothing
        _KERNELS.register_warmup(job)
