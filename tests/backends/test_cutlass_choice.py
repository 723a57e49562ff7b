"""The functions of csrc/cuda/choice.h."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockfp8.backends.cutlass import Cutlass
from tests.paths import NATIVE_TEST_BUILD

pytestmark = pytest.mark.slow  # they need the libraries that `make test` builds

H100, B200, RTX_5090 = (9, 132), (10, 148), (12, 170)
gpus = st.tuples(st.sampled_from([9, 10, 12]), st.integers(1, 256))
sizes = st.integers(1, 40_000)


@pytest.fixture(scope="module")
def table():
    library = ctypes.CDLL(NATIVE_TEST_BUILD / "libchoice.so")
    library.gemm_name.restype = ctypes.c_char_p
    return library


@pytest.mark.parametrize(
    ("gpu", "shape", "name"),
    [
        (H100, (1, 24576, 1536), "narrow"),
        (H100, (1, 2112, 7168), "stream-k"),
        (H100, (64, 2112, 7168), "stream-k"),
        (H100, (64, 7168, 16384), "stream-k"),
        (H100, (64, 2112, 512), "narrow"),  # too shallow to split
        ((9, 30), (1, 2112, 7168), "narrow"),  # 17 tiles are over half of these SMs
        (H100, (64, 24576, 1536), "medium"),
        (H100, (128, 7168, 16384), "medium"),
        (H100, (4096, 7168, 16384), "wide"),
        (B200, (64, 24576, 1536), "narrow"),
        (B200, (129, 24576, 1536), "wide"),
        (RTX_5090, (16, 2176, 7168), "narrow"),
        (RTX_5090, (4097, 2176, 7168), "wide"),
    ],
    ids=str,
)
def test_dense_choices(table, gpu, shape, name):
    assert table.gemm_name(table.chosen_dense(*gpu, False, *shape)).decode() == name


def test_the_grouped_choice_follows_the_tokens_of_an_expert(table):
    chosen = [
        table.chosen_grouped(*H100, False, 8 * tokens, 256) for tokens in (1, 256, 1024, 4096)
    ]
    assert list(map(table.gemm_name, chosen)) == [b"narrow", b"narrow", b"medium", b"wide"]


@given(gpu=gpus, is_invariant=st.booleans(), tokens=st.integers(1, 300) | sizes, n=sizes, k=sizes)
def test_only_the_gpus_own_kernels_are_chosen(table, gpu, is_invariant, tokens, n, k):
    dense = table.chosen_dense(*gpu, is_invariant, tokens, n, k)
    grouped = table.chosen_grouped(*gpu, is_invariant, tokens, n)
    assert min(dense, grouped) >= 0
    assert [table.gemm_major(dense), table.gemm_major(grouped)] == [gpu[0]] * 2
    assert [table.gemm_is_grouped(dense), table.gemm_is_grouped(grouped)] == [False, True]


@given(gpu=gpus, fours=st.integers(0, 80) | sizes, n=sizes, k=sizes)
def test_there_is_no_cliff_between_multiples_of_four(table, gpu, fours, n, k):
    assert len({table.chosen_dense(*gpu, False, 4 * fours + i, n, k) for i in (1, 2, 3, 4)}) == 1


@given(gpu=gpus, n=sizes, k=sizes)
def test_batch_invariance_takes_one_kernel_that_never_splits(table, gpu, n, k):
    batches = 1, 17, 100, 5000
    [dense] = {table.chosen_dense(*gpu, True, tokens, n, k) for tokens in batches}
    assert table.gemm_name(dense) != b"stream-k"
    assert len({table.chosen_grouped(*gpu, True, routes, 8) for routes in batches}) == 1


@pytest.mark.parametrize("capability", [(8, 9), (11, 0), (13, 0)])
def test_other_gpus_are_declined(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert "for Hopper and Blackwell" in Cutlass().unsupported(torch.device("cuda"))
