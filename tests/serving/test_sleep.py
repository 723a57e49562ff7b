"""Sleep and wake, under vLLM's CUDA worker."""

from typing import ClassVar

import pytest
import torch

from tests.serving.models import moe_model, save_fp8
from tests.serving.served import ours

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/gpusim runs it with no GPU"),
]


class Scribbler:
    """Spoils what vLLM says may be lost. Its own backend unmaps it, which the simulator cannot."""

    parameters: ClassVar[list[torch.Tensor]] = []

    @classmethod
    def is_supported(cls):
        return True

    def suspend(self, discardable):
        for parameter in self.parameters:
            if parameter.untyped_storage().data_ptr() in discardable:
                parameter.data.flatten().view(torch.uint8).fill_(0xFF)

    def resume(self, tags):
        pass


def test_the_model_is_the_same_after_each_level(tmp_path, monkeypatch):
    from vllm import SamplingParams
    from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory

    def logprob():
        options = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
        return llm.generate([[3, 4, 5]], options)[0].outputs[0].cumulative_logprob

    monkeypatch.setitem(SleepModeBackendFactory._registry, "scribbler", lambda: Scribbler)
    save_fp8(moe_model("qwen3_moe", num_hidden_layers=1), tmp_path)
    settings = {"dtype": "bfloat16", "max_model_len": 16, "max_num_batched_tokens": 16}
    settings |= {"attention_config": {"backend": "TRITON_ATTN"}, "enforce_eager": True}
    with ours(tmp_path, **settings) as llm:
        llm.llm_engine.vllm_config.model_config.sleep_mode_backend = "scribbler"
        [parameters] = llm.apply_model(lambda model: list(model.parameters()))
        monkeypatch.setattr(Scribbler, "parameters", parameters)
        want = logprob()
        llm.sleep(level=1)
        llm.wake_up()
        assert logprob() == want
        llm.sleep(level=2)
        assert all((each.data.flatten().view(torch.uint8) == 0xFF).all() for each in parameters)
        llm.wake_up(["weights"])
        llm.collective_rpc("reload_weights")
        llm.wake_up(["kv_cache"])
        assert logprob() == want
