"""LoRA in a real engine, against the same update in transformers."""

import copy
import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from tests import oracle
from tests.checkpoint.forms import read_tensors
from tests.engine import VOCABULARY, engine
from tests.gpusim.simulator import long
from tests.serving.models import block_linears, moe_model, random_model, save_fp8, simulate
from tests.serving.ranks import PROJECTIONS

pytestmark = pytest.mark.slow

RANK, ALPHA = 8, 16


def save_adapter(shapes, folder):
    """Writes a LoRA for each of these matrices as peft does. Returns each one's update."""
    tensors, updates = {}, {}
    for name, (rows, columns) in shapes.items():
        a, b = torch.randn(RANK, columns), torch.randn(rows, RANK)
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
    model = random_model("qwen3")
    save_fp8(model, tmp_path)
    shapes = {name: module.weight.shape for name, module in block_linears(model).items()}
    updates = save_adapter(shapes, tmp_path / "adapter")
    base = simulate(model)
    adapted = copy.deepcopy(base)
    for name, module in block_linears(adapted).items():
        adapted.set_submodule(name, Adapted(module, updates[name]))
    assert_serves_both(tmp_path, base, adapted)


@pytest.mark.parametrize(
    ("width", "settings"),
    [
        (320, {}),
        long(256, {"tensor_parallel_size": 2}),
        long(320, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_lora_on_experts(tmp_path, width, settings):
    model = moe_model("qwen3_moe", moe_intermediate_size=width)
    save_fp8(model, tmp_path)
    weights = {n: t for n, t in read_tensors(tmp_path).items() if re.search(r"experts.*weight$", n)}
    shapes = {name.removesuffix(".weight"): weight.shape for name, weight in weights.items()}
    updates = save_adapter(shapes, tmp_path / "adapter")
    base = simulate(model)
    adapted = copy.deepcopy(base)

    def run_experts(name, stacks, x, ids, routing):
        def product(row, expert, number):
            update = updates[f"{name}.{expert}.{PROJECTIONS[number]}"]
            rounded = oracle.rounded_input(row, False, False)
            return (rounded @ stacks[number][expert].T).float() + row @ update.T

        total = torch.zeros_like(x)
        for token, choice in (ids >= 0).nonzero().tolist():
            expert, row = int(ids[token, choice]), x[token, None]
            gated = torch.nn.functional.silu(product(row, expert, 0)) * product(row, expert, 1)
            total[token] += routing[token, choice] * product(gated, expert, 2)[0]
        return total

    for name, module in adapted.named_modules():
        if name.endswith(".experts"):
            module.forward = partial(run_experts, name, *module.forward.args)
    assert_serves_both(tmp_path, base, adapted, **settings)


def assert_serves_both(folder, base, adapted, **settings):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    settings |= {"quantization": "blockfp8", "enable_lora": True, "max_lora_rank": RANK}
    prompts = torch.randint(VOCABULARY, (16, 3))
    with engine(folder, **settings) as llm:
        results = llm.generate(
            prompts.tolist(),
            SamplingParams(max_tokens=1, temperature=0, logprobs=0),
            lora_request=[LoRARequest("adapter", 1, str(folder / "adapter")), None] * 8,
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
