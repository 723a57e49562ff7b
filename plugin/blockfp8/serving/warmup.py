"""Hands the Triton backend's kernels to vLLM's warm-up."""

from vllm.model_executor.warmup.jit_warmup import VllmJitKernel

from blockfp8.backends.triton import Triton
from blockfp8.ops.warmup import Warmup


class BlockFp8Triton(VllmJitKernel):
    def get_warmup_keys(self, job: Warmup) -> list[Warmup]:
        return [job]

    def compile(self, job: Warmup) -> None:
        job.run()


_KERNELS = BlockFp8Triton()


def register_warmup(job: Warmup) -> None:
    if isinstance(job.chooser.backend, Triton):  # the others compile nothing
        _KERNELS.register_warmup(job)
