"""A CPU's counterpart of a CUDA graph: the ops of one call, to run again on the same inputs.

Python's share of a decode step is large, since streaming the weights leaves it no warm cache. A
replay is one function with a line for each op that computes, and no modules around them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

# On this platform their ops are written in Python, so what those call can be recorded instead.
_PYTHON_NAMESPACES = "vllm", "_C"
# Their memory is kept from the recording.
_ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty
_UNTRACEABLE = (
    aten.resolve_conj.default,  # which `numpy` and `tolist` call
    aten.lift_fresh.default,  # which `torch.tensor` and `from_numpy` call
    aten.tensor_split.tensor_indices_or_sections,  # which reads a tensor's values unseen
    # These make views that are more than strides.
    aten._conj.default,
    aten._neg_view.default,
)
_FUNCTIONS = {
    aten.add.Tensor: torch.add,
    aten.mul.Tensor: torch.mul,
    aten.silu.default: torch._C._nn.silu,
    aten._softmax.default: torch._softmax,
    aten.topk.default: torch.topk,
}


class Graph(NamedTuple):
    replay: Callable[[], Tensor] | None
    obstacle: str | None  # the op that prevents a replay


def record(call: Callable[[], Tensor]) -> tuple[Tensor, Graph]:
    """Runs `call` once. A replay sees what has since been written to its tensors, and no more."""
    with torch.compiler.set_stance("force_eager"), _Recorder() as recorder:
        result = call()
    replay = None if recorder.obstacle else recorder.program.compile(result)
    return result, Graph(replay, recorder.obstacle)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.program = _Program()
        self.obstacle: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _UNTRACEABLE:
            self.obstacle = self.obstacle or str(op)
        if self.obstacle:
            return op(*args, **kwargs)
        is_composite = _is_composite(op)
        if not (is_composite or op.namespace in _PYTHON_NAMESPACES):
            result = op(*args, **kwargs)
            self._add(op, args, kwargs, result)
            return result

        first = len(self.program.lines)
        with self:
            result = op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if self.obstacle and not is_composite:  # such an op is replayed whole, with its Python
            self.program.lines[first:], self.obstacle = [], None
            self._add(op, args, kwargs, result)
        return result

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not _is_replayable(op, args, result):
            self.obstacle = str(op)
        elif not (op.is_view or op.overloadpacket in (*_ALLOCATIONS, aten._unsafe_view)):
            self.program.add(_quickest_form(op, kwargs), args, kwargs, result)


def _quickest_form(op: Any, kwargs: Any) -> Any:
    """torch's own functions take their arguments more quickly than the dispatcher's do."""
    if op is aten._to_copy.default and kwargs.keys() == {"dtype"}:
        return partial(Tensor.to, copy=True)
    return _FUNCTIONS.get(op, op._op)


def _is_composite(op: Any) -> bool:
    """Whether all that it does on a CPU is to call other ops."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)


def _is_replayable(op: Any, args: Any, result: Any) -> bool:
    """No tensor's values may reach Python, not even as a shape. A view may change only strides."""
    if op is aten.index.Tensor:
        return all(i is None or i.dtype in (torch.int32, torch.int64) for i in args[1])
    if {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view} & set(op.tags):
        return False
    results = [] if result is None else tree_leaves(result)
    return all(
        isinstance(each, Tensor) and not (op.is_view and each.dtype != args[0].dtype)
        for each in results
    )


class _Line(NamedTuple):
    code: str
    variables: set[str]


class _Program:
    """Each result is a variable. Any other tensor is a constant, or a view of such a result."""

    def __init__(self) -> None:
        self.lines: list[_Line] = []
        self._results: dict[UntypedStorage, tuple[str, str]] = {}  # its variable and its layout
        self._constants: dict[str, Any] = {}
        self._originals: list[Any] = []  # so that no id is used twice

    def add(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        used: set[str] = set()
        arguments = [self._expression(each, used) for each in args]
        arguments += [f"{key}={self._expression(each, used)}" for key, each in kwargs.items()]
        code = f"{self._constant(function)}({', '.join(arguments)})"
        if result is not None:
            given = {
                t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)
            }
            code = f"{self._target(result, given, used)} = {code}"
        self.lines.append(_Line(code, used))

    def compile(self, result: Tensor) -> Callable[[], Tensor]:
        """A result is freed after its last use, so that the next gets memory that is still warm."""
        alive: set[str] = set()
        body = [f"return {self._expression(result, alive)}"]
        for code, variables in reversed(self.lines):
            body += [*(f"del {name}" for name in sorted(variables - alive)), code]
            alive |= variables
        exec("\n    ".join(["def replay():", *reversed(body)]), self._constants)
        replay: Callable[[], Tensor] = self._constants.pop("replay")
        return replay

    def _target(self, result: Any, given: set[UntypedStorage], used: set[str]) -> str:
        if not isinstance(result, Tensor):
            return f"[{', '.join(self._target(each, given, used) for each in result)}]"
        if (storage := result.untyped_storage()) in given:  # the op worked in place
            return "_"
        name = f"result_{len(self.lines)}_{len(used)}"
        self._results[storage] = name, _layout(result)
        used.add(name)
        return name

    def _expression(self, value: Any, used: set[str]) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._expression(each, used) for each in value)}]"
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if not (isinstance(value, Tensor) and value.untyped_storage() in self._results):
            return self._constant(value)
        name, layout = self._results[value.untyped_storage()]
        used.add(name)
        return name if layout == _layout(value) else f"{name}.as_strided{_layout(value)}"

    def _constant(self, value: Any) -> str:
        if (name := f"constant_{id(value)}") not in self._constants:
            self._originals.append(value)
            # A parameter's class would run Python of its own for each op.
            self._constants[name] = _plain(value) if isinstance(value, Tensor) else value
        return name


def _plain(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def _layout(tensor: Tensor) -> str:
    return str((tuple(tensor.shape), tensor.stride(), tensor.storage_offset()))
