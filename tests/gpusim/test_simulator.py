"""The simulator itself: it runs kernels that work on hardware, and stops those that would not."""

import pytest

from tests.gpusim.simulator import (
    PROGRAMS,
    assert_passes,
    assert_tests_pass,
    long,
    read_trace,
    simulate,
)

pytestmark = pytest.mark.slow  # they need the programs that `make test` builds

each_seed = pytest.mark.parametrize("seed", [0, 1, 2])


@each_seed
@pytest.mark.parametrize("sm", [90, 100, 120])
def test_a_plain_cutlass_gemm_is_exact(sm, seed):
    output = assert_passes(sm, PROGRAMS / f"builder_gemm_{sm}", seed=seed)
    assert output == "0 of 60000 results are wrong\n"


@each_seed
@pytest.mark.parametrize("sm", [100, 120])
def test_cutlasss_mxfp8_gemm_is_exact(sm, seed):
    output = assert_passes(sm, PROGRAMS / f"block_scaled_gemm_{sm}", seed=seed)
    assert output == "0 of 60000 results are wrong\n"


@pytest.mark.parametrize("sm", [long(sm) for sm in (89, 90, 100, 120)])
def test_vllms_own_kernels_are_right(sm):
    assert_tests_pass(sm, "tests/gpu/test_vllm.py")


@each_seed
def test_the_tile_is_right_with_no_fault_planted(seed, tmp_path):
    trace = tmp_path / "trace"
    assert_passes(90, PROGRAMS / "planted_faults", "none", seed=seed, GPUSIM_TRACE=trace)
    produce, multiply = read_trace(trace)
    assert "produce" in produce.kernel and produce[1:5] == ("1x1x1", "32", "0", "-")
    assert "multiply" in multiply.kernel and multiply[1:5] == ("1x1x1", "128", "0", "early")
    m, n, k = 64, 8, 128
    assert produce[5:] == (m * k, m * k, m * k, 0)
    assert multiply[5:] == ((m + n) * k, 4 * m * n, m * k, 1)


@each_seed
@pytest.mark.parametrize(
    ("fault", "complaints"),
    [
        ("no-barrier-wait", ["nothing has waited for the copy"]),
        ("too-many-bytes", ["a deadlock"]),
        # Which of the two depends on which copy lands first.
        ("too-few-bytes", ["a deadlock", "nothing has waited for the copy"]),
        ("early-read", ["has not waited for that kernel"]),
        ("row-too-far", ["outside every allocation"]),
        ("wrong-swizzle", ["of 512 results are wrong"]),
        ("early-reuse", ["changed while wgmma was reading it"]),
        ("no-product-wait", ["without waiting for its wgmma"]),
        ("sync-in-capture", ["during a capture"]),
        ("unknown-instruction", ["lacks this instruction"]),
        ("unknown-qualifier", ["lacks .xorsign"]),
    ],
)
def test_a_planted_fault_is_caught(fault, complaints, seed):
    result = simulate(90, PROGRAMS / "planted_faults", fault, seed=seed)
    assert result.returncode == 1
    assert any(complaint in result.stdout for complaint in complaints), result.stdout


def test_a_kernel_for_another_generation_is_refused():
    result = simulate(100, PROGRAMS / "planted_faults", "none")
    assert result.returncode == 1 and "no PTX for this card" in result.stdout


def test_an_unknown_card_is_refused():
    result = simulate(75, "true")
    assert result.returncode == 2 and "80, 89, 90, 100 or 120" in result.stdout
