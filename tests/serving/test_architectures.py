"""Every text architecture in vLLM's registry, at a tiny size and in block FP8.

A test that fails names one that stock `fp8` loads and we do not, or that we run wrongly.
"""

import re
from contextlib import ExitStack

import pytest
import torch

from tests.engine import engine, logprob_errors
from tests.host.test_runner import logprobs
from tests.serving.loading import loaded
from tests.serving.models import FP8_CONFIG, dequantized_model
from tests.serving.tiny import WEIGHT_ONLY, quantize, tiny_config, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.long]

TEXT_BACKENDS = "Transformers(MoE)?ForCausalLM"
# The others need more of a GPU than the simulator has, even to load.
STOCK = {"linear_backend": "triton", "moe_backend": "triton"}
# Without this, stock leaves a parameter as it lies if transformers stores it under another name.
STRICT = {"model_loader_extra_config": {"enable_weights_track": True}}


def kind_in_transformers(architecture):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as theirs

    kinds = [kind for kind, name in theirs.items() if name == architecture]
    return min(kinds, key=lambda kind: (not kind.endswith("_text"), len(kind)), default=None)


def pytest_generate_tests(metafunc):
    """Listing them imports vLLM's registry, which a run without the long tests can spare."""
    names = ["LlamaForCausalLM"]
    if "not long" not in metafunc.config.option.markexpr:
        from vllm.model_executor.models import registry

        borrowed = registry._TRANSFORMERS_SUPPORTED_MODELS.items()
        names = [name for name, (_, kind) in borrowed if re.fullmatch(TEXT_BACKENDS, kind)]
        names = sorted({*names, *registry._TEXT_GENERATION_MODELS})
    metafunc.parametrize("architecture", names)


def failure(function, *arguments, **settings):
    try:
        function(*arguments, **settings)
    except Exception as error:
        return error
    return None


def save_checkpoint(architecture, folder):
    tiny_model(kind_in_transformers(architecture)).save_pretrained(folder)
    quantize(folder)


def save_config(architecture, folder):
    """In the class that is named after it. One whose code comes with the model borrows another."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    stem = architecture.removesuffix("ForCausalLM").lower()
    names = f"{stem}textconfig", f"{stem}config"
    ours = [k for k, name in dict.items(_CONFIG_REGISTRY) if str(name).lower() in names]
    theirs = [kind for kind, name in CONFIG_MAPPING_NAMES.items() if name.lower() in names]
    generic = "deepseek_v3" if re.search("Deepseek|Pangu|Large3", architecture) else "qwen3"
    kind = _CONFIG_REGISTRY[ours[-1]] if ours else CONFIG_MAPPING[[generic, *theirs][-1]]
    config = tiny_config(kind, architectures=[architecture], quantization_config=FP8_CONFIG)
    config.save_pretrained(folder)


def load(folder, quantization, **settings):
    with loaded(folder, quantization, **settings) as model:
        methods = {type(getattr(layer, "quant_method", None)).__name__ for layer in model.modules()}
    assert any("Fp8" in method for method in methods)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="stock `fp8` needs a GPU")
def test_we_load_what_stock_fp8_loads(tmp_path, architecture):
    """From a checkpoint if transformers can write one. Else, from dummy weights."""
    causes = []
    for save, load_format in (save_checkpoint, "auto"), (save_config, "dummy"):
        folder = tmp_path / load_format
        if not (cause := failure(save, architecture, folder)):
            if not (ours := failure(load, folder, "blockfp8", load_format=load_format)):
                return
            stock = STOCK | (STRICT if "not initialized from checkpoint" in str(ours) else {})
            if not (cause := failure(load, folder, "fp8", load_format=load_format, **stock)):
                raise ours
        causes.append(f"{cause!r:.200}")
    pytest.skip(f"stock does not load {architecture} at this size either: {causes}")


def assert_runs_as(model, folder, **settings):
    with engine(folder, max_model_len=64, **settings) as llm:
        assert logprob_errors(llm, model, lengths=(2, 9)).median() < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="it runs in float32, on the host platform")
def test_what_runs_as_in_transformers_does_so_in_fp8(tmp_path, architecture):
    plain, fp8 = tmp_path / "plain", tmp_path / "fp8"
    try:
        model = tiny_model(kind_in_transformers(architecture))
        for folder in plain, fp8:
            model.save_pretrained(folder)
        twin = dequantized_model(fp8, quantize(fp8, WEIGHT_ONLY))
    except Exception as error:
        pytest.skip(f"transformers does not build {architecture} at this size: {error!r:.200}")

    if ours := failure(assert_runs_as, twin, fp8, quantization="blockfp8"):
        if not (cause := failure(assert_runs_as, model, plain)):
            raise ours
        pytest.skip(f"{architecture} does not run so here unquantized either: {cause!r:.200}")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is of the host platform")
def test_a_replayed_step_gives_the_same_bits(tmp_path, architecture, monkeypatch):
    with ExitStack() as stack:
        try:
            tiny_model(kind_in_transformers(architecture)).save_pretrained(tmp_path)
            settings = {"quantization": "blockfp8", "enable_prefix_caching": False}
            llm = stack.enter_context(engine(tmp_path, **settings))
            with monkeypatch.context() as patch:
                patch.setattr("blockfp8.host.runner.MAX_GRAPH_REQUESTS", 0)
                eager = logprobs(llm)
        except Exception as error:
            pytest.skip(f"{architecture} does not run here eagerly either: {error!r:.200}")
        assert logprobs(llm) == eager
