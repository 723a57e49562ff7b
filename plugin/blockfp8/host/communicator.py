"""The two collectives that vLLM's CPU code lacks for experts under data parallelism."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class HostCommunicator(CpuCommunicator):
    """`sizes` has each rank's number of rows. Gloo takes only tensors of one size."""

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if not isinstance(input_, Tensor):
            return [self._gather(each, dim, sizes) for each in input_]
        return self._gather(input_, dim, sizes)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        parts = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
        return parts[self.rank_in_group].contiguous()

    def _gather(self, tensor: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        own = tensor.movedim(dim, -1)
        sizes = sizes or [own.shape[-1]] * self.world_size
        padded = pad(own, (0, max(sizes) - own.shape[-1])).contiguous()
        parts = zip(self.all_gather(padded[None], dim=0), sizes, strict=True)
        return torch.cat(
            [part[..., :size].movedim(-1, dim) for part, size in parts], dim
        ).contiguous()
