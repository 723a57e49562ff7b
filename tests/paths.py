from pathlib import Path

ROOT = Path(__file__).parents[1]
NATIVE_TEST_BUILD = ROOT / "build/native/tests/native"
DATA = ROOT / "tests/data"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
