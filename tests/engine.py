"""A real vLLM engine in this process, and its distance from a model in transformers."""

import gc
import os
from contextlib import contextmanager
from unittest import mock

import torch

VOCABULARY = 256


@contextmanager
def one_full_collection():
    """vLLM collects garbage eight times in an engine's life, a second each with all it imports."""
    gc.freeze()
    try:
        with mock.patch("gc.unfreeze"):
            yield
    finally:
        gc.unfreeze()
        gc.collect()


@contextmanager
def engine(folder, **changes):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    settings = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "max_model_len": 256,
        "max_num_batched_tokens": 64,  # so that prompts come in chunks, beside decodes
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 2**23,
    }
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"), one_full_collection():
        # vLLM compiles some functions anew for each dtype, and Dynamo allows eight traces of each.
        torch.compiler.reset()
        try:
            llm = LLM(str(folder), **settings | changes)
            try:
                yield llm
            finally:
                llm.llm_engine.engine_core.shutdown()
        finally:
            cleanup_dist_env_and_memory()


def logprob_errors(llm, model, lengths=(2, 150, 41)):
    """How far the logprob of each prompt token and each sampled token is from transformers'."""
    from vllm import SamplingParams

    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths]
    options = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=0)
    errors = []
    for result in llm.generate(prompts, options, use_tqdm=False):
        tokens = torch.tensor([*result.prompt_token_ids, *result.outputs[0].token_ids])
        steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        got = [step[token].logprob for step, token in zip(steps, tokens[1:].tolist(), strict=True)]
        with torch.no_grad():
            want = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        errors.append(torch.tensor(got) - want.flatten())
    return torch.cat(errors).abs()
