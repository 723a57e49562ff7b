"""The arithmetic again, in numpy and from e4m3's definition. Shares no code with the product."""

import gguf
import numpy as np
import torch

# The value of each code from 0 to 126. 127 is NaN.
MAGNITUDES = np.array(
    [
        (code % 8) * 2.0**-9 if code < 8 else (1 + code % 8 / 8) * 2.0 ** (code // 8 - 7)
        for code in range(127)
    ]
)
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5}
FP8_TENSOR_CORE_TOLERANCE = 1e-2
MX = {"pow2": True, "span": 32}  # how MXFP8's activations are rounded


def encode(values):
    magnitude = np.minimum(np.abs(values.astype(np.float64)), 448)
    above = np.searchsorted(MAGNITUDES, magnitude).clip(1, 126)
    gap = (MAGNITUDES[above] - magnitude) - (magnitude - MAGNITUDES[above - 1])
    codes = np.where((gap < 0) | ((gap == 0) & (above % 2 == 0)), above, above - 1)
    return (codes + 128 * np.signbit(values)).astype(np.uint8)


def decode(codes):
    return np.where(codes & 128, -1, 1) * MAGNITUDES[codes & 127]


def _block_numbers(shape, block):
    """For each axis, the block that each index lies in."""
    return [
        np.arange(extent) // (max(extent, 1) if size == -1 else size)
        for extent, size in zip(shape, block, strict=True)
    ]


def quantize(x, block, pow2=False):
    """The codes and scales of a matrix, as torch tensors."""
    x = x.cpu().float().numpy()
    numbers, amax = _block_numbers(x.shape, block), np.abs(x)
    for axis, each in enumerate(numbers):
        amax = np.maximum.reduceat(amax, np.unique(each, return_index=True)[1], axis)
    scales = np.maximum(amax, np.float32(1e-10)) / np.float32(448)
    if pow2:
        fraction, exponent = np.frexp(scales)
        scales = np.where(fraction == 0.5, scales, np.ldexp(np.float32(1), exponent))
    codes = encode(x / scales[np.ix_(*numbers)])
    return torch.from_numpy(codes).contiguous(), torch.from_numpy(scales).contiguous()


def dequantize(codes, scales, block):
    """In float64."""
    real = decode(codes.cpu().view(torch.uint8).numpy())
    numbers, factors = _block_numbers(real.shape, block), scales.cpu().double().numpy()
    if scales.dtype == torch.uint8:  # e8m0
        factors = 2 ** (factors - 127)
    return torch.from_numpy(real * factors[np.ix_(*numbers)])


def rounded(x, block, pow2=False):
    return dequantize(*quantize(x, block, pow2), block)


def dequantize_q3k(blocks):
    """By ggml's own Python package, in float32."""
    reals = gguf.quants.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType.Q3_K)
    return torch.from_numpy(reals)


def rounded_int8(x):
    """What Q3_K weights multiply, in float64."""
    groups = x.cpu().float().numpy().reshape(len(x), -1, 32)
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True), np.float32(1e-10)) / np.float32(127)
    return torch.from_numpy(np.rint(groups / scales).astype(np.float64) * scales).view(x.shape)


def rounded_input(x, is_q3k, pow2, span=128):
    return rounded_int8(x) if is_q3k else rounded(x, (1, span), pow2)


def linear(x, weight, pow2=False, lead=0, span=128):
    """`x` starts `lead` columns into the FP8Tensor `weight`."""
    activations = rounded(torch.nn.functional.pad(x, (lead, 0)), (1, span), pow2)
    return activations @ dequantize(weight.values, weight.scales, weight.block).T


def quantizer_output(x, lead, pow2):
    """What a backend's `quantize` op must return."""
    tokens, columns = x.shape
    padded = torch.nn.functional.pad(x, (lead, -(lead + columns) % 128, 0, -tokens % 4))
    codes, scales = quantize(padded, (1, 128), pow2)
    return codes[:tokens], scales.T.contiguous()


def error(got, want):
    assert got.shape == want.shape
    return float((got.cpu().double() - want).norm() / want.norm().clamp(min=1e-300))


def uneven(rows, columns, dtype=torch.float32):
    """Random values whose size changes from row to row and from group to group."""
    row_sizes = 4 ** torch.rand(rows, 1) * 4 ** (torch.arange(rows)[:, None] // 128 % 3)
    column_sizes = 3.0 ** (torch.arange(columns) // 128 % 3)
    return (torch.randn(rows, columns) * row_sizes * column_sizes / 16).to(dtype)


def uneven_spans(rows, columns, dtype=torch.float32):
    """The size also changes with each 32 values of a row, at random."""
    sizes = 2 ** (4 * torch.rand(rows, columns // 32 + 1) - 3)
    return (uneven(rows, columns) * sizes.repeat_interleave(32, 1)[:, :columns]).to(dtype)


def every_finite_bfloat16():
    """In rows of 127 and a 448, so that each is rounded as it stands; then in plain rows."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    values = values[values.isfinite()]
    small = values[values.abs() <= 448]
    rows = torch.nn.functional.pad(small, (0, -len(small) % 127)).view(-1, 127)
    return torch.cat([torch.nn.functional.pad(rows, (0, 1), value=448), values.view(-1, 128)])


ACTIVATIONS = {
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)),
    "gelu_tanh": lambda x: 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def experts(
    x,
    ids,
    weights,
    gates,
    ups,
    downs,
    activation="silu",
    pow2=False,
    q3k=(False, False),
    weight_only=False,
    span=128,
):
    """One route at a time. Each stack is a sequence of dequantized matrices.

    `q3k` says whether gate and up were Q3_K, and whether down was.
    """
    x, ids, weights = x.cpu(), ids.cpu(), weights.cpu()

    def product(row, matrix, is_q3k=q3k[0]):
        inputs = row.to(x.dtype).double() if weight_only else rounded_input(row, is_q3k, pow2, span)
        return (inputs @ matrix.cpu().double().T).to(x.dtype).double()

    total = torch.zeros(x.shape, dtype=torch.float64)
    for token, choice in (ids >= 0).nonzero().tolist():
        expert, row = ids[token, choice], x[token, None]
        gated = ACTIVATIONS[activation](product(row, gates[expert])) * product(row, ups[expert])
        total[token] += float(weights[token, choice]) * product(gated, downs[expert], q3k[1])[0]
    return total


def assert_experts_close(got, want):
    """A last-bit difference now and then moves an input of `down` to the next code."""
    assert got.shape == want.shape
    errors = (got.cpu().double() - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-300)
    assert errors.median() <= 3 * TOLERANCE[got.dtype]
    assert errors.max() <= 0.1
