"""Brings each dialect's scales to our parameters. vLLM does this at every level of a model."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor
from vllm.model_executor.models.utils import WeightsMapper

from blockfp8.checkpoint.plan import Plan
from blockfp8.checkpoint.scales import INPUT_SCALES, ZERO_POINTS, companion
from blockfp8.checkpoint.weights import Weight
from blockfp8.serving.trainer import for_any_expert

_STACKS = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}  # and Granite's names
_STACK_SCALE = re.compile(r"(experts\.(gate_up|down)_proj_|moe\.(in|out)put_linear\.weight_)scale")
_ONE_EXPERTS_JOINED_SCALE = re.compile(r"experts\.\d+\.gate_up_proj\.weight_scale")


def scale_mapper(plan: Plan, model_type: str) -> WeightsMapper:
    """Mistral's `qscale_weight` is left alone: its models rename that, after reordering it."""
    ours = plan.scale_name
    renames: dict[str, str | None] = {
        f".{suffix}": f".{suffix.removesuffix('scale')}{ours}"
        for suffix in plan.scale_suffixes
        if suffix.endswith(".scale")
    }
    for theirs in "weight_scale", "weight_scale_inv":
        if theirs != ours:
            renames[f".{theirs}"] = f".{ours}"
        for stack, granites in _STACKS.items():
            target = companion(f"experts.{stack}", ours)
            renames[companion(f"experts.{stack}", theirs)] = target
            if model_type != "granitemoehybrid":  # which takes its stacks apart by itself
                renames[f"moe.{granites}.{theirs}"] = f"moe.{target}"
    for unused in *INPUT_SCALES[:2], *ZERO_POINTS:
        renames[f".{unused}"] = renames[companion("_proj", unused)] = None
    renames |= dict.fromkeys(["w13_input_scale", "w2_input_scale"])  # as Llama 4's code names them
    return WeightsMapper(weights_transforms=[_spread_shared_scales], orig_to_new_suffix=renames)


class UnusedScaleFilter:
    """Takes the place of `scale_mapper` in a mixed checkpoint, whose other layers need theirs."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        ours, kinds = (w.name for w in weights if w.encoding), (*INPUT_SCALES, *ZERO_POINTS)
        self._unused = {
            companion(name, kind) for name in map(for_any_expert, ours) for kind in kinds
        }

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return (each for each in tensors if for_any_expert(each[0]) not in self._unused)


def _spread_shared_scales(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """vLLM takes the scales of stacks and of joined gates apart as it does their weights.

    So a single scale for a matrix becomes 2 x 2 views of itself, which can be halved either way.
    """
    for name, tensor in tensors:
        if _STACK_SCALE.search(name) and tensor.ndim:
            if tensor.numel() == len(tensor):
                tensor = tensor.reshape(-1, 1, 1).expand(-1, 2, 2)
            elif tensor.ndim in (2, 5):  # one for each channel, or ModelOpt's blocks
                tensor = tensor.reshape(*tensor.shape[:2], -1)
        elif _ONE_EXPERTS_JOINED_SCALE.search(name) and tensor.numel() == 1:
            tensor = tensor.reshape(1, 1).expand(2, 2)
        yield name, tensor
