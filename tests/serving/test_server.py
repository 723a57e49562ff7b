"""A real model behind `vllm serve --quantization blockfp8`."""

import re
from pydoc_data.topics import topics

import pytest
import torch

import blockfp8
from tests.paths import MODEL
from tests.serving.models import simulate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


def test_one_line_says_where_the_layers_run(server):
    [line] = re.findall(r"blockfp8: \d+ linear layers.*", server.log)
    # Thirty blocks, each with qkv, o, gate_up and down.
    assert f"120 linear layers on {blockfp8.available_backends()[0]}" in line
    assert re.search(r"padding, and save [\d.]+ MiB", line)


def test_the_log_has_no_line_that_does_not_apply(server):
    lines = "Attempted to load weight", "by user settings", "SSM cache", "Torch threads"
    assert [line for line in lines if line in server.log] == []


@pytest.mark.long
def test_logprobs_drift_no_more_than_the_quantization_itself_explains(client):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    names = ["assignment", "execmodel", "exceptions", "import", "objects", "naming", "try", "with"]
    tokens = torch.tensor([tokenizer(topics[name][:3000]).input_ids[:256] for name in names])

    def logprobs(model):
        with torch.no_grad():
            logits = model(tokens[:, :-1]).logits
        return logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    exact = logprobs(model)
    simulated = logprobs(simulate(model))
    choices = client.completions.create(
        model=MODEL, prompt=tokens.tolist(), echo=True, logprobs=0, max_tokens=1
    ).choices
    served = torch.tensor([choice.logprobs.token_logprobs[1:-1] for choice in choices])

    served_drift, simulated_drift = ((each - exact).abs().mean() for each in (served, simulated))
    print(f"drift: {served_drift:.4f} served, {simulated_drift:.4f} simulated")
    assert served_drift <= 1.3 * simulated_drift
