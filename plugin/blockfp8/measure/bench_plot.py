"""The picture of `bench --plot`: speed by token count, against each peer and the roofline."""

import math
from collections import defaultdict
from collections.abc import Iterable

from matplotlib.figure import Figure

from blockfp8.formats.fp8 import ceil_div
from blockfp8.measure.bench import Point


def plot_speeds(title: str, points: Iterable[Point]) -> Figure:
    panels: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    ours = set()
    for point in points:
        ours.add(point.backend)
        times = {point.backend: point.seconds, "roofline": point.roofline_seconds}
        for name, seconds in (point.peer_seconds | times).items():
            panels[point.panel][name][point.tokens] = point.tokens / seconds
    names = sorted({name for lines in panels.values() for name in lines})
    styles = {name: {"color": f"C{index}", "marker": "."} for index, name in enumerate(names)}
    styles |= {name: styles[name] | {"linewidth": "2.5", "marker": "o"} for name in ours}
    styles["roofline"] = {"color": "black", "linestyle": ":", "marker": "_"}

    columns = math.ceil(math.sqrt(len(panels)))
    rows = ceil_div(len(panels), columns)
    figure, handles = Figure(figsize=(1 + 4 * columns, 1 + 3 * rows), layout="constrained"), {}
    for index, (panel, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, xscale="log", yscale="log")
        for name, speeds in lines.items():
            [line] = axes.plot(list(speeds), list(speeds.values()))
            line.set(**styles[name])
            handles[f"blockfp8, {name}" if name in ours else name] = line
        axes.set_title(panel.replace(": ", "\n"), fontsize="medium")
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.supylabel("tokens a second")
    figure.supxlabel("tokens in the batch")
    figure.legend(handles.values(), list(handles), loc="outside right upper", frameon=False)
    return figure
