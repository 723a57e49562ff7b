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
    [(*card, seed) for card, seed in zip(CARDS, (1, 2, 4, 6, 5), strict=False)]
    + [long(*card, seed) for card in CARDS for seed in (10, 11, 12)],
)
def test_every_variant(sm, backend, seed):
    files = (
        "tests/gpu/test_variants.py",
        "tests/gpu/test_cutlass_ops.py",
        "tests/gpu/test_own_gemms.py",
        "tests/gpu/test_triton_stages.py",
        "tests/backends/test_mxfp8.py",
    )
    assert_tests_pass(sm, *files, "-k", backend, seed=seed)


@pytest.mark.parametrize(
    ("sm", "backend"),
    [card if card == (90, "cutlass") else long(*card) for card in CARDS],
)
def test_the_kernel_and_layer_tests(sm, backend):
    assert_tests_pass(sm, *OF_EVERY_BACKEND, "-k", f"{backend}-cuda", "-m", "not slow", seed=20)


@pytest.mark.parametrize("sm", [long(80), long(90)])
def test_experts_as_a_modular_kernel(sm):
    """On triton and on cutlass. vLLM's kernels for the other activations come without PTX."""
    lacking = "limit or swigluoai or situ or relu2"
    if sm >= 90:  # there its LoRA kernel builds a tensor map, which the simulator cannot do
        lacking += " or lora"
    assert_tests_pass(sm, "tests/serving/test_modular_experts.py", "-k", f"not ({lacking})")


@pytest.mark.long
def test_speculative_decoding():
    assert_tests_pass(90, "tests/serving/test_speculation.py")


@pytest.mark.parametrize(
    ("sm", "backend"), [(100, "cutlass"), long(120, "cutlass"), long(89, "triton")]
)
def test_the_start_up_check_lets_the_best_backend_serve(sm, backend, tmp_path):
    """The tests of serving show the same for the other cards."""
    code = (
        "import blockfp8, torch; weight = blockfp8.quantize(torch.ones(8, 8, device='cuda'))\n"
        "print(blockfp8.Linear(weight, dtype=torch.bfloat16).backend)"
    )
    assert assert_passes(sm, sys.executable, "-c", code, XDG_CACHE_HOME=tmp_path) == f"{backend}\n"
    verdicts = {(v.parent.name.partition("-")[0], v.read_text()) for v in tmp_path.rglob("*.json")}
    assert verdicts == {(backend, json.dumps({"fault": None}))}


@pytest.mark.parametrize("sm", [long(sm) for sm in (80, 89, 90, 100, 120)])
def test_verify(sm, tmp_path):
    report = tmp_path / "report.json"
    assert_passes(sm, "blockfp8", "verify", "--json", report, XDG_CACHE_HOME=tmp_path)
    findings = json.loads(report.read_text())["findings"]
    passed = {each["backend"] for each in findings if each["status"] == "passed"}
    assert passed == {"triton", "cpu", "reference"} | ({"cutlass"} if sm >= 90 else set())


@pytest.mark.parametrize("marker", ["not long", long("long")])
@pytest.mark.parametrize(
    ("sm", "sms"), [(90, 132), (100, 148), long(120, 170), long(80, 108), long(89, 142)]
)
def test_launches_and_bytes_on_a_whole_card(sm, sms, marker, tmp_path):
    places = {"XDG_CACHE_HOME": tmp_path, "GPUSIM_TRACE": tmp_path / "trace"}
    assert_tests_pass(sm, "tests/gpusim/counted.py", "-m", marker, sms=sms, **places)


def test_dependent_launch_has_an_off_switch(tmp_path):
    tests = "tests/gpu/test_variants.py", "-k", "a_graph and cutlass and (narrow-8x or builder)"
    assert_tests_pass(90, *tests, GPUSIM_TRACE=tmp_path / "trace", BLOCKFP8_DEPENDENT_LAUNCH=0)
    assert {launch.start for launch in read_trace(tmp_path / "trace")} == {"-", "host"}


def test_the_tuner(tmp_path):
    assert_tests_pass(90, "tests/gpu/test_tuning.py", XDG_CACHE_HOME=tmp_path)
