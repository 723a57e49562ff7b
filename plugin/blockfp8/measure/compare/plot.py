"""The picture of `compare --plot`: the error that each layer adds."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from matplotlib.figure import Figure

from blockfp8.measure.compare.advice import LayerError

_NUMBERED = re.compile(r"(?:^|\.)(\d+)\.(.*)")
LEAST_SHOWN = 1e-9  # a logarithmic axis has no zero


def plot_errors(
    title: str, errors: Sequence[LayerError], advised: Collection[LayerError]
) -> Figure:
    """A line for each kind of layer, over the depth in the model."""
    lines, rings = defaultdict(list), []
    for error in errors:
        numbered = _NUMBERED.search(error.layer.name)
        depth, kind = (int(numbered[1]), numbered[2]) if numbered else (0, error.layer.name)
        lines[kind].append(point := (depth, max(error.kl, LEAST_SHOWN)))
        rings += [point] * (error in advised)

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for kind, points in sorted(lines.items()):
        axes.plot(*zip(*sorted(points), strict=True), marker=".", label=kind)
    if rings:
        axes.plot(*zip(*rings, strict=True), "ko", markersize=10, fillstyle="none", label="advised")
    axes.set(xlabel="layer", ylabel="KL divergence that it adds, nats", yscale="log", title=title)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
