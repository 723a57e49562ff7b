"""Random layers of experts, their inputs, and what they should give."""

import torch

import blockfp8
from tests import oracle


def stacks(experts, hidden, width, device="cpu", block=(128, 128), pow2=False):
    return [
        blockfp8.quantize(
            torch.stack([oracle.uneven(*shape) for _ in range(experts)]).to(device) / 8, block, pow2
        )
        for shape in [(width, hidden), (width, hidden), (hidden, width)]
    ]


def mx_stacks(experts, hidden, width, device="cpu"):
    return [
        blockfp8.quantize_mxfp8(
            oracle.uneven_spans(experts * rows, columns).view(experts, rows, columns).to(device)
            / 16
        )
        for rows, columns in [(width, hidden), (width, hidden), (hidden, width)]
    ]


def batch(tokens, hidden, top_k, experts, dtype=torch.float32, device="cpu"):
    ids = torch.randint(-1, experts, (tokens, top_k))
    return [
        t.to(device) for t in (oracle.uneven(tokens, hidden, dtype), ids, torch.rand(ids.shape))
    ]


def want(weights, x, ids, routing_weights, **options):
    return oracle.experts(x, ids, routing_weights, *(w.dequantize() for w in weights), **options)
