"""Our GPU backends on the simulator: the tests that a machine with a card would run directly."""

import json
import sys

import pytest

from tests.gpusim.simulator import assert_passes, assert_tests_pass, long, read_trace

pytestmark = pytest.mark.slow  # they need `make cuda`

CARDS = [(90, "cutlass"), (100, "cutlass"), (120, "cutlass")]
CARDS += [(80, "triton"), (89, "triton"), (90, "triton")]
OF_EVERY_BACKEND = (
    "tests/backends/test_kernels.py",
    "tests/backends/test_weight_only.py",
    "tests/ops",
)


@pytest.mark.parametrize(
    ("sm", "backend", "seed"),
    [(*card, seed) for seed, card in enumerate(CARDS, 1)]
    + [long(*card, seed) for card in CARDS for seed in (10, 11, 12)],
)
def test_every_variant(sm, backend, seed):
    files = "tests/gpu/test_variants.py", "tests/gpu/test_cutlass_ops.py"
    assert_tests_pass(sm, *files, "-k", backend, seed=seed)


@pytest.mark.parametrize(
    ("sm", "backend"),
    [card if card in [(90, "cutlass"), (80, "triton")] else long(*card) for card in CARDS],
)
def test_the_kernel_and_layer_tests(sm, backend):
    assert_tests_pass(sm, *OF_EVERY_BACKEND, "-k", f"{backend}-cuda", "-m", "not slow", seed=20)


@pytest.mark.parametrize(
    ("sm", "backend"), [(100, "cutlass"), (120, "cutlass"), long(89, "triton")]
)
def test_the_start_up_check_lets_the_best_backend_serve(sm, backend, tmp_path):
    """The tests of serving show the same for sm80 and sm90."""
    code = (
        "import blockfp8, torch; weight = blockfp8.quantize(torch.ones(8, 8, device='cuda'))\n"
        "print(blockfp8.Linear(weight, dtype=torch.bfloat16).backend)"
    )
    assert assert_passes(sm, sys.executable, "-c", code, XDG_CACHE_HOME=tmp_path) == f"{backend}\n"
    [verdict] = tmp_path.glob("blockfp8/*.json")
    assert verdict.name.startswith(backend) and json.loads(verdict.read_text()) == {"fault": None}


@pytest.mark.parametrize("sm", [long(sm) for sm in (80, 89, 90, 100, 120)])
def test_verify(sm, tmp_path):
    report = tmp_path / "report.json"
    assert_passes(sm, "blockfp8", "verify", "--json", report, XDG_CACHE_HOME=tmp_path)
    findings = json.loads(report.read_text())["findings"]
    passed = {each["backend"] for each in findings if each["status"] == "passed"}
    assert passed == {"triton", "cpu", "reference"} | ({"cutlass"} if sm >= 90 else set())


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 2112, 7168), long(128, 2112, 7168), long(64, 7168, 16384)]
)
def test_stream_k_really_splits_where_it_is_chosen_and_narrow_starts_early(m, n, k, tmp_path):
    code = f"""
import torch
from blockfp8.backends.cutlass import Cutlass
Cutlass().load()
x, weight = (torch.zeros(rows, {k}, dtype=torch.uint8, device="cuda") for rows in ({m}, {n}))
operands = x.bfloat16(), weight, torch.ones({-(-n // 128)}, {k // 128}, device="cuda"), 0, False
for variant in "", "narrow":
    torch.cuda.reset_peak_memory_stats()
    Cutlass.ops.linear(*operands, variant)
    print(torch.cuda.max_memory_allocated())
"""
    output = assert_passes(90, sys.executable, "-c", code, sms=132, GPUSIM_TRACE=tmp_path / "trace")
    _, chosen, _, narrow = read_trace(tmp_path / "trace")
    assert "StreamK" in chosen.kernel and (chosen.start, narrow.start) == ("-", "early")
    with_partial_sums, without = map(int, output.split())
    assert with_partial_sums - without >= 17 * (32 * 128 * 4)  # tiles of float32
