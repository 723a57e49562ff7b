"""Which weights of an unquantized checkpoint are quantized, for `inspect` and `convert`."""

from collections.abc import Collection, Sequence

from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.names import NameList
from blockfp8.checkpoint.roles import TIED_HEAD, may_quantize
from blockfp8.checkpoint.servable import check_experts
from blockfp8.checkpoint.weights import Weight


def choose_weights(
    source: Checkpoint, ignore: Sequence[str] = (), others: Sequence[str] = ()
) -> list[Weight]:
    """`others` are tensors that are no weights, and that `ignore` may name all the same."""
    weights = source.weights.values()
    ignored = named_weights(weights, ignore, "--ignore", [TIED_HEAD, *others])
    allowed = (weight for weight in weights if may_quantize(weight.module) and weight.header.size)
    chosen = [weight for weight in allowed if weight.name not in ignored]
    check_experts(chosen)
    return chosen


def named_weights(
    weights: Collection[Weight], entries: Sequence[str], option: str, others: Sequence[str] = ()
) -> set[str]:
    """The names of those that `entries` match. Each entry must match one, or one of `others`."""
    if not entries:
        return set()
    names = NameList(entries)
    modules = {
        weight.name: {weight.name.removesuffix(".weight"), weight.module} for weight in weights
    }
    names.require_matches(set(others).union(*modules.values()), option)
    return {name for name, each in modules.items() if any(module in names for module in each)}
