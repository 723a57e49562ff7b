"""LoRA in a real engine, against the same update in transformers."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.engine import VOCABULARY, engine
from tests.serving.models import block_linears, random_model, save_fp8, simulate

pytestmark = pytest.mark.slow

RANK, ALPHA = 8, 16


def save_adapter(model, folder):
    """Writes a LoRA for every linear layer as peft does. Returns each layer's update."""
    tensors, updates = {}, {}
    for name, module in block_linears(model).items():
        a, b = torch.randn(RANK, module.in_features), torch.randn(module.out_features, RANK)
        tensors[f"base_model.model.{name}.lora_A.weight"] = a = a / 30
        tensors[f"base_model.model.{name}.lora_B.weight"] = b = b / 30
        updates[name] = b @ a * ALPHA / RANK
    targets = sorted({name.rpartition(".")[2] for name in updates})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return updates


class Adapted(torch.nn.Module):
    """The update sees the layer's input as it was before rounding."""

    def __init__(self, base, update):
        super().__init__()
        self.base, self.update = base, update

    def forward(self, x):
        return self.base(x) + x @ self.update.T


def test_lora_beside_requests_without_it(tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    model = random_model("qwen3")
    save_fp8(model, tmp_path)
    updates = save_adapter(model, tmp_path / "adapter")
    base = simulate(model)
    adapted = copy.deepcopy(base)
    for name, module in block_linears(adapted).items():
        adapted.set_submodule(name, Adapted(module, updates[name]))

    prompts = torch.randint(VOCABULARY, (16, 3))
    with engine(tmp_path, quantization="blockfp8", enable_lora=True, max_lora_rank=RANK) as llm:
        results = llm.generate(
            prompts.tolist(),
            SamplingParams(max_tokens=1, temperature=0, logprobs=0),
            lora_request=[LoRARequest("adapter", 1, str(tmp_path / "adapter")), None] * 8,
            use_tqdm=False,
        )
    outputs = [result.outputs[0] for result in results]
    got = torch.tensor([output.cumulative_logprob for output in outputs])
    tokens = torch.tensor([output.token_ids for output in outputs])

    @torch.no_grad()
    def errors(model):
        want = model(prompts).logits[:, -1].log_softmax(-1).gather(1, tokens).flatten()
        return (got - want).abs()

    # The median, since a last-bit difference now and then tips an activation to the next code.
    assert errors(adapted)[::2].median() < 1e-4 < 1e-2 < errors(base)[::2].median()
    assert errors(base)[1::2].median() < 1e-4
