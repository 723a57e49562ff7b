import re

from tests.paths import ROOT


def test_the_api_pages_example_runs():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    exec(example, {})  # it holds its own assertions
