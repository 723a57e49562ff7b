from pathlib import Path

ROOT = Path(__file__).parents[1]
NATIVE_TEST_BUILD = ROOT / "build/native/tests/native"
