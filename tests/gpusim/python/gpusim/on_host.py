"""Runs a CUDA op as a CPU function over the same memory: at once, or whenever its graph replays."""

import ctypes
import os
import traceback
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

CPU, META = torch.device("cpu"), torch.device("meta")

_simulator = ctypes.CDLL("libcuda.so.1")
_simulator.gpusim_is_capturing.restype = ctypes.c_bool
_graph_nodes = []  # never freed, since a graph may call them


def run_on_host(op, function, *args, **kwargs):
    """`function` takes the op's arguments, with CPU tensors in the place of CUDA ones."""
    stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(0))
    is_capturing = _simulator.gpusim_is_capturing(stream)
    if not is_capturing and _simulator.gpusim_submit(stream, None):
        torch.cuda.synchronize()  # raises the error

    returned = _returned_arguments(op, args, kwargs)
    # An empty `out` is resized by the op, which a view of device memory cannot be.
    resized = {
        name: torch.empty(0, dtype=value.dtype, device=CPU)
        for name, value in kwargs.items()
        if any(value is each for each in returned if isinstance(each, Tensor)) and not value.numel()
    }
    compute = partial(
        _traced, op, function, *_each(_as_cpu, args), **_each(_as_cpu, kwargs) | resized
    )
    if not is_capturing:
        outlines = _as_list(op, compute())
    elif all(each is not None for each in returned) and not resized:
        outlines = returned
    else:  # only their shapes are known until the graph replays
        outlines = _as_list(op, function(*_each(_as_meta, args), **_each(_as_meta, kwargs)))

    results = list(map(_place, returned, outlines))
    destinations = _each(_as_cpu, results)
    if is_capturing:
        _add_node(stream, lambda: _copy(destinations, _as_list(op, compute())))
    else:
        _copy(destinations, outlines)
    return results[0] if len(results) == 1 else tuple(results) or None


def _traced(op, function, /, *args, **kwargs):
    """On a card this would be a launch, so it gets a line too. Its sizes are unknown."""
    if file := os.environ.get("GPUSIM_TRACE"):
        with Path(file).open("a") as trace:
            print(op.name(), "- - - host 0 0 0 0", file=trace)
    return function(*args, **kwargs)


def leaves(value):
    found = []
    _each(found.append, value)
    return found


def _each(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_each(function, item) for item in value)
    if isinstance(value, dict):
        return {key: _each(function, item) for key, item in value.items()}
    return function(value)


def _as_cpu(value):
    if isinstance(value, Tensor) and value.is_cuda:
        memory = value.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), CPU, memory.nbytes()
        )
        blank = torch.empty(0, dtype=value.dtype, device=CPU)
        return blank.set_(same, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, torch.Generator) and value.device != CPU:
        return torch.Generator().manual_seed(value.initial_seed())
    return CPU if isinstance(value, torch.device) else value


def _as_meta(value):
    if isinstance(value, Tensor) and value.is_cuda:
        return _empty_like(value, META)
    return META if isinstance(value, torch.device) else value


def _empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _returned_arguments(op, args, kwargs):
    """For each of the op's results, the argument that it is, or None if it is new."""
    schema = op._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    by_alias = {
        frozenset(each.alias_info.before_set): given.get(each.name)
        for each in schema.arguments
        if each.alias_info
    }
    aliases = [each.alias_info for each in schema.returns]
    return [alias and by_alias[frozenset(alias.before_set)] for alias in aliases]


def _as_list(op, result):
    return [result] if len(op._schema.returns) == 1 else list(result or ())


def _place(argument, outline):
    """Gives one result its memory on the device."""
    if argument is None:
        return _each(lambda x: _empty_like(x, "cuda") if isinstance(x, Tensor) else x, outline)
    return argument if argument.shape == outline.shape else argument.resize_(outline.shape)


def _copy(destinations, results):
    for destination, result in zip(leaves(destinations), leaves(results), strict=True):
        if isinstance(result, Tensor) and destination.data_ptr() != result.data_ptr():
            destination.copy_(result)


def _add_node(stream, work):
    @ctypes.CFUNCTYPE(ctypes.c_int)
    def node():
        try:
            with torch.inference_mode():
                work()
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    _graph_nodes.append(node)
    _simulator.gpusim_submit(stream, node)
