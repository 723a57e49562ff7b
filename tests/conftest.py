import os

# vLLM stays on loopback.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
# Tests share the cores with their subprocesses. OpenMP reads this as torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

import pytest
import torch
from hypothesis import settings

from evals.clients import CONTEXT
from evals.server import serve
from tests.paths import MODEL

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# With no GPU, tests/gpusim runs these on the simulator.
collect_ignore = [] if torch.cuda.is_available() else ["gpu"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def exact_allocations():
    """Each tensor gets GPU memory of its own, so that the simulator sees an access beyond it."""
    if torch.cuda.is_available():
        torch.cuda.caching_allocator_enable(False)


@pytest.fixture(scope="session")
def server():
    sizes = "--max-model-len", CONTEXT, "--kv-cache-memory-bytes", "512M"
    with serve(MODEL, "--quantization", "blockfp8", *sizes) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    from openai import OpenAI

    with OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
