"""All that a conversion will write, from the source's headers alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import Checkpoint
from blockfp8.checkpoint.servable import check_servable
from blockfp8.checkpoint.weights import Weight, find_weights
from blockfp8.convert.config import ONLY_AS_STACKS, WEIGHTS_KEY, skip_list, with_scheme
from blockfp8.convert.readers import needs_a_stack
from blockfp8.convert.steps import Planner
from blockfp8.convert.target import Request, choose_target
from blockfp8.formats import BLOCK_NAMES, q3k


class Output:
    def __init__(self, source: Checkpoint, request: Request) -> None:
        _check_readable(source.weights.values())
        self.target = target = choose_target(source, request)
        config, groups = source.config, list(Planner(source, target).groups())
        headers = {name: header for group in groups for name, header in group.outputs.items()}
        written = find_weights(headers, target.scheme, config.qkv_chunks).values()
        _check_order(written)
        self.scheme = target.scheme
        if target.scheme:
            check_servable(written, config)
            self.scheme = replace(target.scheme, skipped=skip_list(written, target.scheme, config))
        self.config = with_scheme(config, self.scheme)
        if any(needs_a_stack(weight, config) for weight in written):
            self.config.setdefault(WEIGHTS_KEY, ONLY_AS_STACKS)
        counts = Counter(map(_format_name, written)).most_common()
        self.contents = ", ".join(f"{count} in {name}" for name, count in counts)
        self.size = sum(header.size for header in headers.values())
        self.bytes_to_read = sum(step.bytes_read for group in groups for step in group.steps)
        self.new_q3k = {
            name: weight
            for name, weight in source.weights.items()
            if target.rounds(weight) and target.encodings[name] == q3k.ENCODING
        }


def _check_readable(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.is_fnuz:
            raise CheckpointError(f"{weight.name} is e4m3fnuz, which only `vllm serve` reads")
        _check_order([weight])


def _check_order(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.chunks and weight.encoding:
            raise CheckpointError(
                f"vLLM takes the rows of {weight.name} in one order in FP8, and in another "
                "unquantized. Serve an FP8 model as it is; for another, add `--ignore qkv_proj`."
            )


def _format_name(weight: Weight) -> str:
    if not weight.encoding:
        return weight.header.dtype
    return f"{weight.encoding.format.name} ({BLOCK_NAMES[weight.encoding.block]})"
