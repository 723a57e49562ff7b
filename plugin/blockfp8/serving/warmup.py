"""What happens in vLLM's warm-up: Triton's kernels are compiled, and every GPU layer is tuned."""

import logging
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dp_group, get_tp_group
from vllm.model_executor.warmup.jit_warmup import VllmJitKernel

from blockfp8.backends.base import Packed
from blockfp8.backends.triton import Triton
from blockfp8.ops import tuning
from blockfp8.ops.choice import Timings, is_batch_invariant
from blockfp8.ops.timings import TimingsFile
from blockfp8.ops.warmup import Warmup
from blockfp8.serving.options import read_options

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Entry:
    job: Warmup | None  # None if this rank has no part of the layer
    layer: weakref.ref
    names: tuple[str, ...]  # of its parameters: the codes and scales of each GEMM
    most_tokens: int  # to tune it for; 0 for no tuning
    tunes_with_replicas: bool

    def weights(self) -> list[Packed] | None:
        """None if they are offloaded, since their timing would then be the bus's."""
        assert self.job
        tensors: list[Any] = [getattr(self.layer(), name, None) for name in self.names]
        if any(t is None or not t.is_cuda or "_vllm_is_uva_offloaded" in vars(t) for t in tensors):
            return None
        encodings = (gemm.operands.weight for gemm in self.job.chooser.gemms)
        return list(map(Packed, tensors[::2], tensors[1::2], encodings))


class BlockFp8Kernels(VllmJitKernel):
    def get_warmup_keys(self, entry: _Entry) -> list[_Entry]:
        return [entry]

    def compile(self, entry: _Entry) -> None:
        self.compile_many([entry])

    def compile_many(self, entries: Iterable[_Entry]) -> None:
        entries = list(entries)
        for job in dict.fromkeys(entry.job for entry in entries):
            if job and isinstance(job.chooser.backend, Triton):  # the others compile nothing
                job.run()
        if tuned := [entry for entry in entries if entry.most_tokens]:
            _tune(tuned)


_KERNELS = BlockFp8Kernels()


def register_warmup(job: Warmup | None, layer: Any, names: Sequence[str]) -> None:
    """Every rank calls this for each of its layers, since they tune together."""
    config = get_current_vllm_config()
    if config.device_config.device_type != "cuda":
        return
    tunes = read_options(config.additional_config).tune and not is_batch_invariant()
    most_tokens = config.scheduler_config.max_num_batched_tokens if tunes else 0
    # A replica that joins an elastic deployment warms up while the others serve.
    with_replicas = not config.parallel_config.enable_elastic_ep
    _KERNELS.register_warmup(
        _Entry(job, weakref.ref(layer), tuple(names), most_tokens, with_replicas)
    )


def _tune(entries: list[_Entry]) -> None:
    start, most_tokens = time.monotonic(), entries[0].most_tokens
    files = {entry.job: TimingsFile(entry.job, most_tokens) for entry in entries if entry.job}
    known = {file.shape: file.read() for file in files.values()}
    unknown: dict[Warmup, list[list[Packed]]] = defaultdict(list)
    for entry in entries:
        if entry.job and known[files[entry.job].shape] is None and (weights := entry.weights()):
            unknown[entry.job].append(weights)
    for job, timings in tuning.measure(unknown, most_tokens).items():
        if timings:  # else the next start tries again
            known[files[job].shape] = files[job].offer(timings)

    agreed = {shape: timings for shape, timings in known.items() if timings}
    agreed = agree(agreed, get_tp_group())
    if entries[0].tunes_with_replicas:
        agreed = agree(agreed, get_dp_group())
    for job, file in files.items():
        if (timings := agreed.get(file.shape, {})) != (known[file.shape] or {}):
            file.replace(timings)
        job.chooser.learn(timings)
    if unknown:
        seconds = time.monotonic() - start
        logger.info("blockfp8: tuned %d shapes of layer in %.1f s, once", len(unknown), seconds)


def agree(own: dict[str, Timings], group: Any) -> dict[str, Timings]:
    """For each shape, the timings of the first rank that has any."""
    if group.world_size == 1:
        return own
    of_ranks: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(of_ranks, own, group=group.cpu_group)
    return {shape: timings for each in reversed(of_ranks) for shape, timings in each.items()}
