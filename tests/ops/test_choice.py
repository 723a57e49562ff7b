"""How timings overrule the cost model, and how they are kept and agreed on."""

import multiprocessing
from types import SimpleNamespace

import pytest
import torch

from blockfp8.backends.cutlass import Cutlass
from blockfp8.backends.cutlass.variants import own_variants
from blockfp8.backends.variants import Gemm, Work
from blockfp8.ops import choice
from blockfp8.ops.choice import Chooser, name_of
from blockfp8.ops.selection import USUAL_OPERANDS
from blockfp8.ops.timings import TimingsFile
from blockfp8.ops.tuning import promising, token_buckets
from blockfp8.ops.warmup import Warmup


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "sm_count", lambda device: 132)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def layer(features=7168, depth=2048):
    variants = [variant for variant in own_variants(9) if variant.work is Work.LINEAR]
    return Chooser(
        Cutlass(), torch.device("cpu"), (Gemm(USUAL_OPERANDS, 0, features, depth),), variants
    )


def with_last_candidate_at(chooser, tokens, share):
    """Timings in which it takes that share of every other's time."""
    *others, last = promising(chooser.candidates(tokens))
    chooser.learn(
        {tokens: dict.fromkeys(map(name_of, others), 1e-5) | {name_of(last): share * 1e-5}}
    )
    return others[0], last


@pytest.mark.parametrize("tokens", [1, 16, 512, 4096])
def test_the_fastest_is_kept_unless_its_gain_may_be_noise(tokens):
    chooser = layer()
    favourite, last = with_last_candidate_at(chooser, tokens, 0.9)
    assert chooser.choose(tokens) == last
    with_last_candidate_at(chooser, tokens, 0.99)
    assert chooser.choose(tokens) == favourite


def test_a_timing_serves_its_bucket_and_no_other():
    chooser = layer()
    _, last = with_last_candidate_at(chooser, 32, 0.5)
    assert name_of(chooser.choose(20)) == name_of(last)
    for tokens in 16, 33:
        assert chooser.choose(tokens) == layer().choose(tokens)


def test_timings_of_kernels_that_are_gone_leave_the_cost_model():
    chooser = layer()
    chooser.learn({16: {"no such kernel": 1e-9}})
    assert chooser.choose(16) == layer().choose(16)


def test_batch_invariance_heeds_no_timing(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    chooser = layer()
    with_last_candidate_at(chooser, 4096, 0.1)
    assert chooser.choose(4096) == chooser.choose(1)


def test_buckets_double_up_to_the_largest_batch():
    assert [token_buckets(n) for n in (1, 8, 10)] == [[1], [1, 2, 4, 8], [1, 2, 4, 8, 10]]


def test_the_first_timings_of_a_shape_are_everyones(tmp_path):
    def file(features=7168, most_tokens=8192):
        return TimingsFile(Warmup(layer(features), 2048), most_tokens)

    first, second = {1: {"a": 1e-6}}, {1: {"a": 2e-6}}
    assert file().read() is None
    assert file().offer(first) == file().offer(second) == file().read() == first
    assert file(features=4096).read() is None and file(most_tokens=2048).read() is None
    file().replace(second)
    assert file().read() == second and len([p for p in tmp_path.rglob("*") if p.is_file()]) == 1


def test_a_cache_that_cannot_be_written_loses_no_timing(tmp_path):
    (tmp_path / "blockfp8").write_text("a file, where a folder should be")
    assert TimingsFile(Warmup(layer(), 2048), 8).offer({1: {"a": 1.0}}) == {1: {"a": 1.0}}


def _agree(rank, store, results):
    from blockfp8.serving.warmup import agree

    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    own = {"shared": {1: {"a": rank}}, f"only {rank}": {1: {"b": rank}}}
    results.put(agree(own, SimpleNamespace(world_size=2, cpu_group=torch.distributed.group.WORLD)))
    torch.distributed.barrier()


@pytest.mark.slow
def test_two_ranks_agree(tmp_path):
    import blockfp8.serving.warmup  # noqa: F401 (once, for both forks)

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [
        context.Process(target=_agree, args=(rank, tmp_path / "store", results)) for rank in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    agreed = {"shared": {1: {"a": 0}}, "only 0": {1: {"b": 0}}, "only 1": {1: {"b": 1}}}
    assert [results.get(timeout=60) for _ in ranks] == [agreed, agreed]
    for rank in ranks:
        rank.join()
