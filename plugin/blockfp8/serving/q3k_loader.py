"""Collects a Q3_K linear layer. Each row has its own scales, so only columns need padding."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from blockfp8.formats import q3k
from blockfp8.formats.grid import cover
from blockfp8.formats.q3k import BLOCK_BYTES, Q3KTensor
from blockfp8.ops.arguments import check_values
from blockfp8.ops.packing import Placement
from blockfp8.serving import tensors
from blockfp8.serving.linear_loader import LinearLoader
from blockfp8.serving.source import Source


class Q3KLinearLoader(LinearLoader):
    """vLLM would cut a row's bytes inside a block, so it gets only the blocks that we have chosen.

    A block that two ranks share goes to both, and each multiplies the other's part by zeros.
    """

    def __init__(
        self,
        layer: Any,
        source: Source,
        name: str,
        parts: Sequence[str],
        vllm_loader: Callable[..., None],
        columns: int,
    ) -> None:
        super().__init__(layer, source, name, parts, vllm_loader)
        first_column = layer.tp_rank * columns if columns < layer.input_size else 0
        blocks, self._lead, _ = cover(first_column, columns, q3k.COLUMNS)
        self._bytes = slice(blocks.start * BLOCK_BYTES, blocks.stop * BLOCK_BYTES)
        self.row_bytes = self._bytes.stop - self._bytes.start
        self.sliceable = {"output_dim": 0}

    def load_as_stored(self, param: nn.Parameter, weight: Tensor, shard_id: Any = None) -> None:
        shape = (len(weight), self._whole_shape[1])
        tensors.require_stored(self._module(shard_id), weight, q3k.FORMAT, shape)
        self._place(param, weight[:, self._bytes], shard_id)

    def take_weight(self, blocks: Tensor, is_dummy: bool) -> tuple[Q3KTensor, Placement]:
        runs, self._runs = list(self._runs.values()), {}
        if is_dummy:
            tensors.fill_dummy_q3k(blocks)
        else:
            self._check_complete(runs, len(blocks) - self._padding_rows)
        blocks[len(blocks) - self._padding_rows :] = 0
        for run in runs:
            rows = blocks[run.start : run.start + run.size]
            check_values(f"{self._module(run.shard_id)}.weight", rows)
        return Q3KTensor(blocks), Placement(self._lead, ((0, len(blocks)),))
