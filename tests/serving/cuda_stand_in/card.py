"""Answers for a GPU that is not there, so that vLLM chooses its own CUDA platform."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from triton import JITFunction

NAME = "Stand-in GPU"
MEMORY = 80 * 2**30


class Idle:
    """A stream or an event on which there is never anything to wait for."""

    def __init__(self, *_, **__):
        pass

    record = wait = wait_event = wait_stream = __init__


def install(capability):
    """Lasts for the whole process, and must come before vLLM looks for its platform."""
    from vllm.third_party import pynvml

    properties = SimpleNamespace(
        name=NAME,
        major=capability[0],
        minor=capability[1],
        total_memory=MEMORY,
        multi_processor_count=132,
        is_integrated=False,
    )
    _answer(
        pynvml,
        nvmlInit=None,
        nvmlShutdown=None,
        nvmlDeviceGetCount=1,
        nvmlDeviceGetHandleByIndex=object(),
        nvmlDeviceGetCudaComputeCapability=capability,
        nvmlDeviceGetName=NAME,
        nvmlDeviceGetMemoryInfo=SimpleNamespace(total=MEMORY),
    )
    _answer(
        torch.cuda,
        current_device=0,
        get_device_capability=capability,
        get_device_name=NAME,
        get_device_properties=properties,
        current_stream=Idle(),
        set_stream=None,
        stream=nullcontext(),
    )
    mock.patch.multiple(torch.cuda, Stream=Idle, Event=Idle).start()
    _answer(JITFunction, run=None)
    _answer(torch.accelerator, empty_cache=None, max_memory_allocated=0)


def _answer(module, **answers):
    for function, answer in answers.items():
        mock.patch.object(module, function, lambda *_, answer=answer, **__: answer).start()
