"""On a vLLM that blockfp8 was not written for."""

import tomllib

import pytest

from blockfp8._compatibility import VLLM_SERIES, vllm_mismatch
from blockfp8.serving import register
from tests.checkpoint.forms import edit_config
from tests.engine import engine, logprob_errors
from tests.paths import ROOT
from tests.serving.models import random_model


@pytest.fixture
def other_vllm():
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.version.__version__", "0.37.1")
        register()
        yield
    register()


def test_the_guard_agrees_with_the_requirement():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    major, minor = VLLM_SERIES.split(".")
    assert f"vllm>={VLLM_SERIES},<{major}.{int(minor) + 1}" in requirements
    assert vllm_mismatch() is None


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, {"quant_method": "fp8"}])
def test_the_flag_names_both_versions(other_vllm, tmp_path, quantization):
    random_model("llama").save_pretrained(tmp_path)
    if quantization:
        edit_config(tmp_path, quantization_config=quantization)
    message = r"written for vLLM 0\.36, and this is vLLM 0\.37\.1"
    with pytest.raises(ValueError, match=message), engine(tmp_path, quantization="blockfp8"):
        pass


@pytest.mark.slow
def test_vllm_works_without_the_flag(other_vllm, tmp_path):
    (model := random_model("llama")).save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        assert logprob_errors(llm, model).max() < 1e-3
