from pathlib import Path

ROOT = Path(__file__).parents[1]
NATIVE_TEST_BUILD = ROOT / "build/native/tests/native"
SHARED_DATA = ROOT.parent / "shared/data"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
