"""Follows the advice of `blockfp8 compare --layers`, and holds it against random layers."""

import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blockfp8.cli.progress import stages
from blockfp8.measure.compare import Comparison
from blockfp8.measure.compare.errors import CompareError
from blockfp8.text.prompts import read_prompts
from evals import command

Layer = dict[str, Any]  # as the report has it


def main() -> int:
    parser = command.parser(__doc__)
    parser.add_argument("report", type=Path, help="from `compare MODEL --layers --json`")
    parser.add_argument("prompts", type=Path, help="others than those that the advice came from")
    parser.add_argument("--tokens", type=command.positive, default=2048, help="to score")
    parser.add_argument("--draws", type=command.positive, default=5, help="of random layers")
    options, arguments = parser.parse_known_args()
    report = json.loads(options.report.read_text("utf-8"))
    if not (advice := report["advice"]) or advice["option"] != "ignore":
        parser.error(f"{options.report} has no advice for a model that is quantized as it loads")

    layers = sorted(report["layers"], key=lambda layer: layer["modules"])
    lists = {"none": [], "advised": [e for e in layers if e["modules"][0] in advice["modules"]]}
    for draw in range(1, options.draws + 1):
        lists[f"random {draw}"] = random_layers(layers, advice["extra_bytes"], seed=draw)
    results = {}
    with stages() as progress:
        plain = Comparison(options.model, None, arguments, progress)
        reference = plain.run_baseline(read_prompts(options.prompts), options.tokens)
        for name, chosen in lists.items():
            ignore = [module for layer in chosen for module in layer["modules"]]
            flags = ["--additional-config", json.dumps({"blockfp8": {"ignore": ignore}})]
            trial = Comparison(options.model, None, [*arguments, *flags], progress)
            results[name] = _size(chosen), trial.run_ours(reference).mean_kl

    table: list[Sequence[object]] = [["ignored", "MiB more", "mean KL", "from", "to"]]
    for name, (size, kl) in results.items():
        table.append([name, f"{size / 2**20:.1f}", *(f"{each:.4f}" for each in kl)])
    command.print_table(table)
    command.record(
        *("advice", options.model, options.output, []),
        tokens=sum(window.scored for window in reference.windows),
        advised=advice["modules"],
        results={n: {"extra_bytes": s, "mean_kl": kl._asdict()} for n, (s, kl) in results.items()},
    )
    _, advised, *others = (kl.value for _, kl in results.values())
    return int(advised >= min(others))


def random_layers(layers: Sequence[Layer], size: int, seed: int) -> list[Layer]:
    """They take at least `size` more bytes."""
    chosen: list[Layer] = []
    for layer in random.Random(seed).sample(layers, len(layers)):
        if _size(chosen) < size:
            chosen.append(layer)
    return chosen


def _size(layers: Sequence[Layer]) -> int:
    return sum(layer["extra_bytes"] for layer in layers)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CompareError as error:
        sys.exit(str(error))
