"""Q3_K in a real engine, against gguf's dequantizer in transformers."""

import pytest
from safetensors.torch import save_file

from blockfp8 import quantize_q3k
from blockfp8.convert import Conversion
from blockfp8.convert.target import Request
from blockfp8.measure.inspection import inspect_model
from blockfp8.measure.sharding import Layout
from tests import oracle
from tests.checkpoint.forms import Form, edit_config, is_projection, read_tensors
from tests.serving.models import dequantized_model, moe_model, random_model, simulate
from tests.serving.served import (
    assert_dummy_weights_give_way_to,
    assert_same_model,
    ours,
    weight_bytes,
)

pytestmark = pytest.mark.slow

# Checkpoints with this config are in users' hands, so it must never change.
VERSION_1 = {
    "quant_method": "blockfp8",
    "format": "q3k",
    "version": 1,
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head"],
}


def save_version_1(model, folder):
    """Without `convert`."""
    model.save_pretrained(folder)
    tensors = read_tensors(folder)
    for name in filter(is_projection, list(tensors)):
        if tensors[name].shape[1] % 256:
            tensors |= Form().quantize(name, tensors[name])[0]
        else:
            tensors[name] = quantize_q3k(tensors[name]).blocks
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=VERSION_1)


def reference_model(folder):
    """The model that a checkpoint stands for, where each layer that can be Q3_K is."""
    stored, reals = read_tensors(folder), {}
    for name, tensor in stored.items():
        if (scales := stored.get(f"{name}_scale_inv")) is not None:
            reals[name] = oracle.dequantize(tensor, scales, (128, 128)).float()
        elif not name.endswith("_scale_inv"):
            reals[name] = oracle.dequantize_q3k(tensor) if tensor.itemsize == 1 else tensor
    model = dequantized_model(folder, reals)
    return simulate(model, block=None, is_q3k=lambda depth: depth % 256 == 0)


@pytest.mark.long
def test_deepseek_on_two_ranks_that_cut_its_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # for apply_model
    sizes = {"hidden_size": 256, "moe_intermediate_size": 768, "n_shared_experts": 1}
    save_version_1(moe_model("deepseek_v3", **sizes, kv_lora_rank=256), tmp_path)
    foreseen = [rank.total for rank in inspect_model(str(tmp_path), Layout(2)).fit.ranks]
    with ours(tmp_path, tensor_parallel_size=2) as llm:
        assert_same_model(llm, reference_model(tmp_path))
        assert llm.apply_model(weight_bytes) == pytest.approx(foreseen, rel=1e-3)


def test_dummy_weights_and_a_reload_of_experts_in_both_formats(tmp_path):
    model = moe_model("qwen3_moe", hidden_size=256)
    save_version_1(model, tmp_path)
    assert_dummy_weights_give_way_to(reference_model(tmp_path), tmp_path)


def test_granites_stacks_as_convert_writes_them(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    model = random_model("granitemoe", num_local_experts=4, num_experts_per_tok=2, **sizes)
    model.model.layers[0].block_sparse_moe.router.weight.data.normal_(std=0.1)
    model.save_pretrained(tmp_path)
    Conversion(str(tmp_path), tmp_path / "out", Request("q3k")).run(2, lambda size: None)
    with ours(tmp_path / "out") as llm:
        assert_same_model(llm, reference_model(tmp_path / "out"))
