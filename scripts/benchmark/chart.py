"""A panel of bars for each workload: the median rate, with the range over rounds."""

from __future__ import annotations

import io
import math
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from .catalogue import LOADERS, PEERS, VARIANTS

_SHORT_TITLES = {
    "transforms": "SPDL, our transforms",
    "drop-in": "mdpipe.torch",
    "regions": "mdpipe, TurboJPEG",
    "no-c": "mdpipe, no C",
}


def draw(panels: dict[str, dict[str, list[float]]], file_format: str = "svg") -> bytes:
    columns = min(3, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure = Figure((4.4 * columns, 2.7 * lines + 0.3), layout="constrained")
    for number, (title, rates) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, number)
        loaders = sorted(set(rates) - {"control"} or rates, key=lambda loader: -median(rates[loader]))
        for place, loader in enumerate(loaders):
            each = rates[loader]
            colour = (
                "#1f6feb" if loader in ("mdpipe", *VARIANTS) else "#8c959f" if loader in PEERS else "#d0d7de"
            )
            axes.barh(place, median(each), color=colour)
            axes.plot([min(each), max(each)], [place, place], color="#24292f", linewidth=1)
            axes.text(max(each), place, f" {median(each):,.0f}", va="center", fontsize=9)
        titles = [_SHORT_TITLES.get(loader, LOADERS[loader].title) for loader in loaders]
        axes.set_yticks(range(len(loaders)), titles, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.3 * max(map(max, rates.values()))), ylim=(11.5, -0.6))
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(length=0)
        axes.set_frame_on(False)
    figure.suptitle("Rows a second: median and range (grey: peers; pale: references)", fontsize=10)
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mdpipe"}):
        figure.savefig(content, format=file_format, metadata={"Date": None})
    return content.getvalue()
