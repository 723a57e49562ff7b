"""The paged attention kernel against attention in float64."""

from itertools import accumulate

import pytest
import torch

# Rounding the output to the dtype is the only error allowed to show.
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 3e-6}
# (new tokens, all tokens): decodes, prefills and later chunks, on and off every boundary.
REQUESTS = [(1, 1), (1, 16), (1, 17), (1, 300), (2, 129), (37, 37), (0, 5), (70, 263)]


class Batch:
    """Random requests, scattered over a cache whose unused slots are NaN."""

    def __init__(self, native, requests, heads=6, kv_heads=2, size=64, block=32, dtype=None):
        self.native, self.requests = native, requests
        dtype = dtype or torch.float32
        width = max(-(-length // block) for _, length in requests)
        self.table = torch.randperm(len(requests) * width).int().view(-1, width)
        self.cache = torch.full((self.table.numel(), kv_heads, block, 2 * size), torch.nan).to(
            dtype
        )
        self.queries, self.keys, self.values = [], [], []
        for blocks, (new, length) in zip(self.table, requests, strict=True):
            # Slices of one projection, as models pass them.
            fused = torch.randn(length, heads + 2 * kv_heads, size).to(dtype)
            query, key, value = fused.split([heads, kv_heads, kv_heads], dim=1)
            positions = torch.arange(length)
            slots = blocks[positions // block] * block + positions % block
            native.write_kv_cache(self.cache, key, value, slots)
            self.queries.append(query[length - new :])
            self.keys.append(key)
            self.values.append(value)

    def arguments(self):
        query = torch.cat(self.queries)
        starts = [0, *accumulate(new for new, _ in self.requests)]
        return {
            "output": torch.full_like(query, torch.nan),
            "query": query,
            "kv_cache": self.cache,
            "query_start_loc": torch.tensor(starts).int(),
            "seq_lens": torch.tensor([length for _, length in self.requests]).int(),
            "block_table": self.table,
            "scale": 0.2,
        }

    def attend(self, **changes):
        arguments = self.arguments() | changes
        self.native.paged_attention(**arguments)
        return arguments["output"]

    def check(self, **options):
        got = self.attend(**options)
        requests = zip(self.queries, self.keys, self.values, strict=True)
        want = torch.cat([attention_in_float64(*request, **options) for request in requests])
        errors = (got.double() - want).norm(dim=-1) / want.norm(dim=-1)
        assert errors.max() < TOLERANCE[got.dtype]


def attention_in_float64(
    query, key, value, scale=0.2, window=None, soft_cap=None, alibi_slopes=None, sinks=None
):
    group = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(group, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    positions = torch.arange(len(key))
    age = positions[len(key) - len(query) :, None] - positions
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if alibi_slopes is not None:
        scores -= alibi_slopes.double()[:, None, None] * age
    scores.masked_fill_((age < 0) | (age >= (window or len(key))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block"),
    [(2, 2, 64, 128), (4, 2, 128, 16), (9, 3, 64, 32), (7, 1, 80, 48), (40, 1, 16, 256)],
)
def test_matches_float64(native, heads, kv_heads, size, block, dtype):
    Batch(native, REQUESTS, heads, kv_heads, size, block, dtype).check()


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 20},
        {"window": 128},
        {"soft_cap": 2.0},
        {"alibi_slopes": 0.5 ** torch.arange(1.0, 7)},
        {"sinks": torch.linspace(-4, 8, 6)},
        {"window": 50, "soft_cap": 3.0, "alibi_slopes": torch.ones(6), "sinks": torch.ones(6)},
    ],
    ids="+".join,
)
def test_honours(native, options):
    Batch(native, REQUESTS).check(**options)


def test_huge_scores_do_not_overflow(native):
    Batch(native, REQUESTS, dtype=torch.bfloat16).check(scale=32.0)


def test_blocks_before_the_window_are_not_read(native):
    batch = Batch(native, [(3, 200)])
    batch.table[0, :5] = -1  # the first query sees position 160 onwards
    batch.check(window=38)


@pytest.mark.parametrize("window", [None, 150])
def test_decode_agrees_with_prefill_bit_for_bit(native, window):
    batch = Batch(native, [(300, 300)])
    prefill = batch.attend(window=window)
    query = batch.queries[0]
    for length in (1, 16, 129, 277, 300):
        batch.requests, batch.queries = [(1, length)], [query[length - 1 : length]]
        assert torch.equal(batch.attend(window=window)[0], prefill[length - 1])


def test_nan_reaches_its_own_row_only(native):
    batch = Batch(native, REQUESTS)
    batch.queries[3][0, 4, 0] = torch.nan
    assert batch.attend().isnan().any(-1).nonzero().tolist() == [[3, 4]]


def test_padding_is_not_cached(native):
    cache, tokens = torch.zeros(2, 1, 16, 32), torch.ones(2, 1, 16)
    native.write_kv_cache(cache, tokens, tokens, torch.tensor([-1, 20]))
    assert cache.sum((1, 2, 3)).tolist() == [0, 32]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_table": ints([0, 2])}, "block 2 is outside"),
        ({"block_table": ints([-1, 0])}, "block -1 is outside"),
        ({"block_table": torch.tensor([[0, 1]])}, "block_table must be Int"),
        ({"seq_lens": ints(65)}, "has length 65"),
        ({"seq_lens": ints(2)}, "has length 2"),
        ({"query_start_loc": ints(0, 4)}, "query_start_loc must rise"),
        ({"query_start_loc": ints(0)}, "axis 0 of query_start_loc"),
        ({"output": torch.empty(2, 6, 64)}, "axis 0 of output"),
        ({"query": torch.empty(3, 6, 128)[..., ::2]}, "last axis of query"),
        ({"query": torch.empty(3, 5, 64), "output": torch.empty(3, 5, 64)}, "multiple of the 2"),
        ({"kv_cache": torch.zeros(2, 2, 32, 128, dtype=torch.uint8)}, "kv_cache must be Float"),
        ({"kv_cache": torch.zeros(2, 2, 24, 128)}, "multiples of 16"),
        ({"kv_cache": torch.zeros(2, 32, 2, 128).transpose(1, 2)}, "pages of kv_cache"),
        ({"sinks": torch.zeros(2)}, "axis 0 of sinks"),
        ({"window": 0}, "window must be positive"),
    ],
)
def test_attention_refuses(native, changes, message):
    with pytest.raises(RuntimeError, match=message):
        Batch(native, [(3, 40)]).attend(**changes)


@pytest.mark.parametrize(
    ("slots", "dtype", "message"),
    [
        ([32], torch.float32, "slot 32 is outside"),
        ([0, 1], torch.float32, "axis 0 of slot_mapping"),
        ([0], torch.float64, "must be bfloat16, float16 or float32"),
    ],
)
def test_cache_write_refuses(native, slots, dtype, message):
    cache, token = torch.zeros(2, 1, 16, 32, dtype=dtype), torch.ones(1, 1, 16, dtype=dtype)
    with pytest.raises(RuntimeError, match=message):
        native.write_kv_cache(cache, token, token, torch.tensor(slots))
