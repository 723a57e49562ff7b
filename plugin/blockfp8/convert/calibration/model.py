"""Runs a checkpoint in transformers with no more than one of its layers' matrices in memory."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_layers import GradientCheckpointingLayer

from blockfp8.checkpoint.model import QUANTIZATION_KEYS, Checkpoint
from blockfp8.checkpoint.roles import fused_with, is_cut_by_column, is_linear_layer, is_router
from blockfp8.checkpoint.weights import REAL_NAMES, Weight
from blockfp8.convert.reader import Matrix, Reader, matrices_of


class Tokens(NamedTuple):
    """Those that reach one matrix, in the order of their windows."""

    inputs: Tensor  # [tokens, K]
    windows: Tensor  # the number of each one's window
    shares: Tensor  # what the router will weight each one's output by, or 1


Multiply = Callable[[Matrix, Tokens], Tensor]


def transformers_config(source: Checkpoint) -> Any:
    """From the fields alone, so that no code of the checkpoint's can be run."""
    config, names = source.config, source.headers
    if config.model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it has no model_type {config.model_type!r}")
    if any(name.endswith(".A_log") and f"{name.removesuffix('A_log')}D" in names for name in names):
        raise ValueError("on a CPU, its Mamba layers would take gigabytes for each window of text")
    return transformers.CONFIG_MAPPING[config.model_type].from_dict(_plain(config.fields))


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A key such as `attn_implementation` can name a kernel for transformers to download."""
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in QUANTIZATION_KEYS and "_implementation" not in key
    }


class StreamedModel:
    """The layers' products are left to the caller, who can read each matrix as its turn comes.

    All tokens pass a layer together, so that turn comes once.
    """

    def __init__(self, source: Checkpoint, config: Any, rounded: Container[str]) -> None:
        """It is refused unless those `rounded` weights that it has can all be streamed."""
        self._source, self._reader = source, Reader(source)
        with torch.device("meta"):
            self._model = getattr(transformers, config.architectures[0])(config).eval()
        self._restore_buffers()
        self._stream(self._load(rounded))
        self.vocabulary: int = self._model.get_input_embeddings().weight.shape[0]
        self._multiply: Multiply
        self._window_of: Tensor

    def matrix(self, matrix: Matrix) -> Tensor:
        """[outputs, inputs], in float32."""
        reals = self._reader.reals(matrix).float()
        return reals.T.contiguous() if matrix.weight.is_transposed else reals

    def logprobs(self, windows: Tensor, multiply: Multiply, scored: Any = ...) -> Tensor:
        """[windows, tokens, vocabulary], for what `scored` indexes of the first two."""
        self._multiply = multiply
        self._window_of = torch.arange(len(windows)).repeat_interleave(windows.shape[1])
        head = self._model.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, inputs: inputs[0][scored]),
            nullcontext() if torch.is_grad_enabled() else _AttendByWindow(),
        ):
            return self._model(input_ids=windows, use_cache=False).logits.log_softmax(-1)

    def _restore_buffers(self) -> None:
        """Those that no checkpoint holds, such as rotary frequencies, come from initializing."""
        for name, buffer in list(self._model.named_buffers(remove_duplicate=False)):
            self._set(name, torch.zeros_like(buffer, device="cpu"))
        self._model.initialize_weights()

    def _load(self, rounded: Container[str]) -> dict[str, list[Weight]]:
        """Loads what is small, and returns the weights of each module that is to be streamed."""
        model, parameters = self._model, self._model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        streamed: dict[str, list[Weight]] = defaultdict(list)
        loaded: dict[str, Tensor] = {}
        for name, header in self._source.headers.items():
            key, is_converted = rename_source_key(
                name, renamings, converters, model.base_model_prefix, parameters
            )
            if key not in parameters:  # such as a scale, or a layer for speculative decoding
                continue
            module, weight = key.rpartition(".")[0], self._source.weights.get(name)
            if weight and weight.is_expert:
                streamed[module].append(weight)
            elif is_converted:
                continue
            elif weight and _is_streamed(weight, model.get_submodule(module)):
                streamed[module].append(weight)
            elif name in rounded:
                raise ValueError(f"it does not run {name} as a plain linear layer")
            elif weight and not weight.is_stack:
                loaded[key] = self.matrix(Matrix(weight))
            elif header.dtype in REAL_NAMES:
                loaded[key] = self._reader.read(name, header).float()
        for tied, original in model.all_tied_weights_keys.items():
            if original in loaded:
                loaded.setdefault(tied, loaded[original])
        for key, parameter in parameters.items():
            # What was not loaded takes no memory, and spoils the result if the model uses it.
            absent = torch.tensor(torch.nan).expand(parameter.shape)
            self._set(key, loaded[key].view(parameter.shape) if key in loaded else absent)
        return streamed

    def _set(self, key: str, tensor: Tensor) -> None:
        parent, _, name = key.rpartition(".")
        module = self._model.get_submodule(parent)
        is_parameter = isinstance(getattr(module, name), nn.Parameter)
        setattr(module, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def _stream(self, weights: Mapping[str, Sequence[Weight]]) -> None:
        for name, module in self._model.named_modules():
            if name in weights and weights[name][0].is_expert:
                module.forward = partial(self._experts, module, _by_expert(weights[name]))
            elif name in weights:
                module.forward = partial(self._linear, module, Matrix(weights[name][0]))
            elif isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(_recomputed, module.forward)

    def _linear(self, module: nn.Linear, matrix: Matrix, x: Tensor) -> Tensor:
        count = len(self._window_of)
        tokens = Tokens(x.reshape(count, x.shape[-1]), self._window_of, torch.ones(count))
        y = self._multiply(matrix, tokens).view(*x.shape[:-1], -1)
        return y if module.bias is None else y + module.bias

    def _experts(
        self,
        module: Any,
        matrices: Mapping[int, Sequence[Matrix]],
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        if module.has_bias or module.has_post_expert_norm:
            raise ValueError("its experts have biases or norms")
        x, ids, weights = (
            each.reshape(len(self._window_of), -1)
            for each in (hidden_states, top_k_index, top_k_weights)
        )
        activate = module._apply_gate if module.has_gate else module.act_fn
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            rows, choices = (ids == expert).nonzero(as_tuple=True)
            tokens = Tokens(x[rows], self._window_of[rows], weights[rows, choices])
            *firsts, down = matrices[expert]
            middle = torch.cat([self._multiply(each, tokens) for each in firsts], dim=-1)
            y = self._multiply(down, tokens._replace(inputs=activate(middle)))
            out.index_add_(0, rows, y * tokens.shares[:, None])
        return out.view(hidden_states.shape)


class _AttendByWindow(TorchFunctionMode):
    """Where keys and values differ in size, as in MLA, torch holds all scores at once."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not nn.functional.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        count, outputs = len(args[0]), []
        for window in range(count):

            def own(each: Any, window: int = window) -> Any:
                has_all = isinstance(each, Tensor) and each.ndim == 4 and len(each) == count
                return each[window : window + 1] if has_all else each

            outputs.append(function(*map(own, args), **{k: own(v) for k, v in kwargs.items()}))
        return torch.cat(outputs)


def _is_streamed(weight: Weight, module: nn.Module) -> bool:
    """Models often read a router's weight directly."""
    return (
        type(module) is nn.Linear
        and is_linear_layer(weight.module)
        and not is_router(weight.module)
    )


def _by_expert(weights: Sequence[Weight]) -> dict[int, list[Matrix]]:
    """Each expert's gate, up and down."""

    def position(weight: Weight) -> tuple[bool, int]:
        name = weight.projection
        return is_cut_by_column(name), fused_with(name).index(name)

    experts = defaultdict(list)
    for weight in sorted(weights, key=position):
        for matrix in matrices_of(weight):
            expert = matrix.place if weight.is_stack else int(weight.name.split(".")[-3])
            experts[expert].append(matrix)
    return experts


def _recomputed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """A backward pass then holds one layer's activations at a time."""
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)
