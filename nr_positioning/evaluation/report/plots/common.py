"""Styles and helpers of all report plots. Matplotlib's constrained layout keeps each label inside its figure."""

import io
import math
from collections import Counter
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FormatStrFormatter, NullLocator
from numpy.typing import NDArray

from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.link_statistics import LinkStatistics

FIGURE_WIDTH_IN = 11.0
MAX_POINT_COUNT = 4000  # Of a decimated series. Assumed: bounds the drawing time.
PNG_COMPRESSION_LEVEL = 3  # of zlib, from 0 to 9; faster than the default of 6

LEGEND_ROW_HEIGHT_IN = 0.25
LEGEND_MARGIN_IN = 0.1
LEGEND_WIDTH_CHARACTERS = 135  # that fit across a figure
LEGEND_HANDLE_CHARACTERS = 5  # the width of an entry's symbol and spacing
MAX_LEGEND_COLUMN_COUNT = 7


class MarkerStyle(NamedTuple):
    """The Matplotlib colours and shape of a marker."""

    colour: str
    marker: str
    edge_colour: str = "white"


# Methods have cold colours, and the reasons for invalid fixes have warm ones.
METHOD_COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#999999", "#332288", "#999933")
REASON_STYLES = (
    MarkerStyle("#d55e00", "X"),
    MarkerStyle("#e69f00", "^"),
    MarkerStyle("#cc79a7", "s"),
    MarkerStyle("#882255", "D"),
    MarkerStyle("#8c510a", "v"),
    MarkerStyle("black", "P"),
)


def create_figure(layout: list[list[str]], height_in: float, **mosaic_options: Any) -> tuple[Figure, dict[str, Axes]]:
    """Create a figure `height_in` high, and its axes by their names in `layout`.

    `layout` and `mosaic_options` are the arguments of `Figure.subplot_mosaic`.
    """
    figure = Figure(figsize=(FIGURE_WIDTH_IN, height_in), dpi=100, layout="constrained")
    mosaic = figure.subplot_mosaic(list(map(list, layout)), **mosaic_options)
    for axes in mosaic.values():
        axes.grid(color="#e8e8e8")
        axes.set_axisbelow(True)
    return figure, {str(name): axes for name, axes in mosaic.items()}


def add_legend(figure: Figure) -> None:
    """Add one legend above all the axes of `figure`, with each distinct label once."""
    handles_by_label: dict[str, Artist] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles_by_label.setdefault(label, handle)
    if not handles_by_label:
        return

    entry_width = max(map(len, handles_by_label)) + LEGEND_HANDLE_CHARACTERS
    column_count = min(MAX_LEGEND_COLUMN_COUNT, max(LEGEND_WIDTH_CHARACTERS // entry_width, 1))
    figure.legend(
        handles_by_label.values(),
        handles_by_label,
        loc="upper center",
        ncols=column_count,
        frameon=False,
        borderaxespad=0.1,
    )
    # Matplotlib 3.6 reserves no space for a figure's legend.
    height_in = math.ceil(len(handles_by_label) / column_count) * LEGEND_ROW_HEIGHT_IN + LEGEND_MARGIN_IN
    figure.set_layout_engine(ConstrainedLayoutEngine(rect=(0, 0, 1, 1 - height_in / figure.get_figheight())))


def render_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG image without Matplotlib's Software tag. `savefig` would draw the figure twice."""
    buffer = io.BytesIO()
    options = {"metadata": {"Software": None}, "pil_kwargs": {"compress_level": PNG_COMPRESSION_LEVEL}}
    FigureCanvasAgg(figure).print_png(buffer, **options)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def escape_mathtext(name: str) -> str:
    """Escape the dollar signs in a user's `name`, which Matplotlib would parse as mathtext."""
    return name.replace("$", r"\$")


def set_decimal_ticks(axis: Axis) -> None:
    """Label the logarithmic `axis` with plain decimals, and remove its minor ticks."""
    axis.set(major_formatter=FormatStrFormatter("%g"), minor_locator=NullLocator())


def decimate_points[Points: NDArray[Any]](points: Points) -> Points:
    """Select evenly spaced rows of `points`, at most `MAX_POINT_COUNT`."""
    stride = max(math.ceil(len(points) / MAX_POINT_COUNT), 1)
    return points[::stride]  # type: ignore[return-value]


def assign_reason_styles(evaluation: Evaluation) -> dict[str, MarkerStyle]:
    """Assign a style to each reason among the untracked fixes of `evaluation`, so that all its plots agree."""
    counts = Counter[str]()
    for gnb in evaluation.gnb_evaluations:
        counts.update(gnb.link_statistics.estimates.invalid_counts)
    return {reason: style for (reason, _), style in zip(counts.most_common(), cycle(REASON_STYLES))}


def shade_invalid_intervals(axes: Axes, evaluation: Evaluation, link: LinkStatistics) -> None:
    """Shade each interval in which the fixes of `link` are invalid for one reason. An outage ends an interval.

    The x axis of `axes` must be the time since the start of `evaluation`, with its limits already set.
    """
    time_s = evaluation.compute_elapsed_s(link.stamp_ns)
    min_time_s, _ = axes.get_xlim()
    is_contiguous = np.r_[False, abs(np.diff(time_s)) <= link.outage_threshold_s]  # with the previous snapshot
    for reason, style in assign_reason_styles(evaluation).items():
        has_reason = (link.estimates.reason == reason) & (time_s >= min_time_s)
        if not has_reason.any():
            continue
        is_continuation = has_reason & np.roll(has_reason, 1) & is_contiguous
        start_s = time_s[has_reason & ~is_continuation]
        end_s = time_s[has_reason & ~np.roll(is_continuation, -1)]
        axes.broken_barh(
            list(zip(start_s, end_s - start_s + link.median_period_s, strict=True)),
            (0, 1),
            transform=axes.get_xaxis_transform(),  # so that (0, 1) is the full height
            label=reason,
            facecolor=style.colour,
            alpha=0.3,
            zorder=0.6,
        )
