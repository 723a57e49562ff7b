import pytest
import torch

from blockfp8._native import load_library


@pytest.fixture(scope="session")
def native():
    problem = load_library("host")
    assert problem is None, problem
    return torch.ops.blockfp8_host
