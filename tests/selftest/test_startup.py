"""The start-up check, on kernels that are wrong, that crash and that hang."""

import os

import pytest
import torch

from blockfp8.backends.variants import Operands, Work
from blockfp8.formats import q3k
from blockfp8.measure.verify import verify
from blockfp8.ops import selection
from blockfp8.selftest import isolation
from blockfp8.selftest.startup import startup_faults
from tests.selftest.faulty import CannotStart, Faulty

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
FP8, Q3K = selection.USUAL_OPERANDS, Operands(q3k.ENCODING, q3k.INT8, torch.bfloat16)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def choose_with(monkeypatch):
    def choose(backend, name=None, operands=FP8):
        monkeypatch.setattr(selection, "BACKENDS", {backend.name: backend, **selection.BACKENDS})
        return selection.choose(CPU, Work.LINEAR, [operands], name)

    return choose


def test_each_kind_of_fault_is_found_and_hides_no_other_variant(monkeypatch):
    monkeypatch.setattr(isolation, "KERNEL_SECONDS", 5)
    monkeypatch.setenv("FAULTY_LIMIT", "5")
    expected = {
        "misplaces scales": "over the limit",
        "rounds badly": "codes differ",
        "misses the maximum": "tensor-wide quantizer: 1 of 1 scales differ",
        "rounds what it should not": "unquantized activations",
        "skips a row": "the error is nan",
        "mixes up experts": "experts, uneven routing",
        "raises": "an illegal memory access",
        "crashes": "crashed (Segmentation fault)",
        "hangs": "did not finish in 5 s",
    }
    names = *expected, "compiles slowly"
    *faulty, sound = isolation.check_isolated(Faulty(*names), CPU, "short", names)
    assert [verdict.variant for verdict in faulty] == list(expected)
    for verdict in faulty:
        assert expected[verdict.variant] in verdict.fault
    assert sound.fault is None and len(sound.errors) == 8


def test_a_variant_that_fails_is_dropped_with_one_warning_and_costs_no_other(choose_with, caplog):
    backend = Faulty("misplaces scales", "sound", "Q3_K misplaces scales")
    assert choose_with(backend).backend is backend
    assert [v.name for v in selection.usable_variants(backend, CPU, Work.LINEAR, FP8)] == ["sound"]
    assert "Q3_K" not in caplog.text, "a kernel that the layer does not need is not checked"
    for _ in range(2):
        choice = choose_with(backend, operands=Q3K)
        assert choice.backend.name == "cpu"
        assert "Q3_K misplaces scales failed its start-up check" in choice.passed_over["faulty"]
    assert caplog.text.count("Not using a kernel of blockfp8's faulty backend") == 2


def test_a_backend_that_the_user_named_is_never_swapped(choose_with, tmp_path):
    with pytest.raises(ValueError, match=r"faulty backend cannot be used.*Segmentation fault"):
        choose_with(Faulty("crashes"), name="faulty")
    assert not list(tmp_path.rglob("*.json")), "a crash is checked again at the next start"


def test_the_verdict_is_cached_until_verify_replaces_it(tmp_path, monkeypatch):
    def faults():
        return startup_faults(backend, CPU, backend.variants(CPU))

    backend = Faulty("sound")
    assert not faults()
    [verdict] = tmp_path.rglob("sound.json")
    verdict.write_text('{"fault": "failed once"}')
    monkeypatch.setenv("FAULTY_CALL_LOG", str(ran := tmp_path / "ran"))
    assert faults() == {"sound": "sound failed once"} and not ran.exists()

    assert [finding.status for finding in verify([backend])] == ["passed"]
    assert ran.exists() and not faults()


@pytest.mark.parametrize("kind", [CannotStart, Faulty], ids=["no subprocess", "killed"])
def test_without_a_subprocess_the_check_runs_in_this_one(choose_with, monkeypatch, tmp_path, kind):
    monkeypatch.setenv("FAULTY_PARENT", str(os.getpid()))
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):  # as vLLM has a GPU for its default
            choice = choose_with(kind("is killed, or misplaces scales"))
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert (
        "is killed, or misplaces scales failed its start-up check" in choice.passed_over["faulty"]
    )
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_backend_that_cannot_be_checked_at_all_does_not_serve(choose_with, tmp_path):
    choice = choose_with(Faulty("runs out of memory"))
    assert (
        "could not be checked, as there is too little free memory" in choice.passed_over["faulty"]
    )
    assert not list(tmp_path.rglob("*.json"))


def test_the_reference_backend_serves_on_a_gpu_only_when_named(monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", {"reference": selection.BACKENDS["reference"]})
    layer = torch.device("cuda", 0), Work.LINEAR, [FP8]
    with pytest.raises(ValueError, match="if you name it"):
        selection.choose(*layer, None)
    with pytest.raises(ValueError, match="if you name it"):
        selection.foresee(*layer)
    assert selection.choose(*layer, "reference").backend.name == "reference"
