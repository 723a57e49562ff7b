"""Collects a Q3_K linear layer. Each row has its own scales, so only columns need padding."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from blockfp8.formats import q3k
from blockfp8.formats.grid import cover
from blockfp8.formats.q3k import BLOCK_BYTES, Q3KTensor
from blockfp8.ops.packing import Placement
from blockfp8.serving import tensors
from blockfp8.serving.linear_loader import LinearLoader, Loaded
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
        shape: tuple[int, int],
    ) -> None:
        rows, columns = shape
        first_column = layer.tp_rank * columns if columns < layer.input_size else 0
        blocks, self._lead, _ = cover(first_column, columns, q3k.COLUMNS)
        self._bytes = slice(blocks.start * BLOCK_BYTES, blocks.stop * BLOCK_BYTES)
        row_bytes = self._bytes.stop - self._bytes.start
        super().__init__(layer, source, name, parts, vllm_loader, (rows, row_bytes))
        self.sliceable = {"output_dim": 0}

    def load_as_stored(self, param: nn.Parameter, weight: Tensor, shard_id: Any = None) -> None:
        shape = (len(weight), self._whole_columns)
        tensors.require_stored(self._module(shard_id), weight, q3k.FORMAT, shape)
        self._place(param, weight[:, self._bytes], shard_id)

    def load_dummy(self, param: nn.Parameter) -> None:
        tensors.fill_dummy_q3k(param.data)
        for shard_id, rows in self._stored_rows().items():
            self._locate((rows, self.stored_shape[1]), param.dtype, shard_id)

    def take(self, values: Tensor) -> Loaded:
        runs, self._runs = self._runs.values(), {}
        values[len(values) - self._padding_rows :] = 0
        for run in runs:
            rows = values[run.start : run.start + run.size]
            q3k.FORMAT.check(f"{self._module(run.shard_id)}.weight", rows)
        return Loaded(Q3KTensor(values), Placement(self._lead, ((0, len(values)),)))
