"""Q3_K in vLLM's real layer classes, rank by rank in one process."""

import pytest
import torch

from blockfp8 import quantize_q3k
from blockfp8.formats import q3k
from blockfp8.serving.source import Source
from tests import oracle

pytestmark = pytest.mark.slow


@pytest.fixture
def build(as_rank, monkeypatch):
    from vllm.model_executor.layers import linear

    def build(kind, *sizes, rank=0, ranks=1):
        config = as_rank(rank, ranks)
        source = Source(config.scheme, frozenset([q3k.ENCODING]))
        monkeypatch.setattr(config, "_source", lambda *_: source)
        return getattr(linear, kind)(*sizes, bias=False, quant_config=config, prefix="m")

    return build


@pytest.mark.parametrize(("depth", "ranks"), [(512, 8), (768, 2), (1280, 4), (768, 3)])
def test_row_parallel_shards_serve_the_checkpoints_own_weights(build, depth, ranks):
    blocks = quantize_q3k(torch.randn(70, depth)).blocks
    for rank, want in enumerate(oracle.dequantize_q3k(blocks).chunk(ranks, dim=1)):
        layer = build("RowParallelLinear", depth, 70, rank=rank, ranks=ranks)
        layer.weight.weight_loader(layer.weight, blocks)
        for _ in range(2):  # the second time finds it packed
            layer.quant_method.process_weights_after_loading(layer)
        got = layer.quant_method.apply(layer, 127 * torch.eye(depth // ranks)).T / 127
        torch.testing.assert_close(got, want, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (None, "m.weight is missing"),
        (torch.zeros(64, 110, dtype=torch.uint8), r"m.weight has shape \[64, 110\]"),
        (torch.full((64, 220), 0x7E, dtype=torch.uint8), "m.weight holds NaN"),
        (torch.zeros(64, 512), "m.weight is torch.float32"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(build, blocks, message):
    layer = build("ReplicatedLinear", 512, 64)
    with pytest.raises(ValueError, match=message):
        if blocks is not None:
            layer.weight.weight_loader(layer.weight, blocks)
        layer.quant_method.process_weights_after_loading(layer)
