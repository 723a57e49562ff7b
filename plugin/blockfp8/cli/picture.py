"""Writes the picture of a command's report."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

# A model's name may hold dollar signs, which would be read as a formula.
PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


def write_picture(file: Path, draw: Callable[[], Figure]) -> None:
    with matplotlib.rc_context(PLAIN_TEXT):  # type: ignore[arg-type]
        figure = draw()
        for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() == "log":  # its usual labels are formulas
                axis.set_major_locator(LogLocator(subs=(1, 3)))
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(NullFormatter())
        figure.savefig(file, dpi=110)
