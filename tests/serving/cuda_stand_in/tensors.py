"""Meta tensors that pass for CUDA ones: they have shapes and dtypes, and no values."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, META = torch.device("cuda", 0), torch.device("meta")


@contextmanager
def stand_in_tensors():
    """Yields the count of each op that has been dispatched."""
    with _CudaAsMeta(), _Dispatcher() as dispatcher:
        yield dispatcher.counts


class _CudaAsMeta(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == Tensor.device.__get__ and args[0].is_meta:
            return CUDA
        if func == Tensor.is_cuda.__get__:
            return args[0].is_meta
        kwargs = {name: _to_meta(value) for name, value in (kwargs or {}).items()}
        if func is Tensor.to:
            args = map(_to_meta, args)
        return func(*args, **kwargs)


def _to_meta(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return META if is_cuda else value


class _Dispatcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op._schema.name] += 1
        if not op._schema.returns:  # a kernel that only writes values
            return None
        return op(*args, **kwargs or {})
