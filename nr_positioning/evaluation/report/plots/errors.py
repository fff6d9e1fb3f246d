"""Plots of each method's errors: over time, as distributions, and relative to its covariances."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nr_positioning.core.array_types import FloatArray
from nr_positioning.evaluation.evaluation import BASELINE_METHODS, Evaluation
from nr_positioning.evaluation.metrics import EstimationErrors
from nr_positioning.evaluation.report.plots.common import (
    METHOD_COLOURS,
    add_legend,
    create_figure,
    decimate_points,
    escape_mathtext,
    set_decimal_ticks,
    shade_invalid_intervals,
)

ERROR_AXIS_LIMITS = (0.01, 100)  # in metres or degrees
VISIBLE_ERROR_LIMITS = (0.011, 90)  # a time series is clipped to these, just inside the axis limits
CDF_ERROR_LIMIT = 1e6  # a distribution is clipped to this and its inverse, far outside the axis limits

_AXIS_LABELS = {  # by field of EstimationErrors
    "angle_deg": "AoA error (°)",
    "range_m": "range error (m)",
    "position_m": "position error (m)",
}


class _MethodSeries(NamedTuple):
    label: str
    colour: str
    errors: EstimationErrors


def plot_error_distributions(evaluation: Evaluation) -> Figure:
    """Plot the empirical CDF of each method's errors in `evaluation`. A curve ends at the fraction of valid fixes."""
    fields = list(_AXIS_LABELS) if evaluation.ground_truth.has_positions else ["angle_deg"]
    figure, panels = create_figure([fields], height_in=3.6)
    all_series = _compute_method_series(evaluation)
    for field, axes in panels.items():
        for series in all_series:
            points = _compute_cdf_points(getattr(series.errors, field))
            axes.plot(*points.T, drawstyle="steps-post", color=series.colour, label=series.label)
        axes.axhline(0.9, color="grey", linestyle=":")  # a curve crosses this line at its p90
        axes.set(xscale="log", xlim=ERROR_AXIS_LIMITS, ylim=(0, 1.01), xlabel=_AXIS_LABELS[field])
        set_decimal_ticks(axes.xaxis)
    panels["angle_deg"].set_ylabel("cumulative fraction of snapshots")
    add_legend(figure)
    return figure


def plot_error_time_series(evaluation: Evaluation) -> Figure:
    """Plot `draw_error_time_series` of `evaluation` as a figure by itself."""
    figure, panels = create_figure([["time"]], height_in=3.6)
    draw_error_time_series(panels["time"], evaluation)
    add_legend(figure)
    return figure


def draw_error_time_series(axes: Axes, evaluation: Evaluation) -> None:
    """Draw on `axes` the position errors of `evaluation` over time, or else the AoA errors.

    It draws AoA errors if there are no true positions, or if the fixes are bearings only.
    A baseline is omitted unless it is the primary method, because its points would hide the others.
    """
    has_positions = evaluation.ground_truth.has_positions and not evaluation.is_bearing_only
    field = "position_m" if has_positions else "angle_deg"
    time_s = evaluation.compute_elapsed_s(evaluation.stamp_ns)[evaluation.ground_truth.is_known]
    for index, series in enumerate(_compute_method_series(evaluation)):
        if index > 0 and series.label in BASELINE_METHODS:
            continue
        errors = getattr(series.errors, field)
        points = np.column_stack([time_s, errors.clip(*VISIBLE_ERROR_LIMITS)])[np.isfinite(errors)]
        axes.plot(*points.T, ".", markersize=2.5, color=series.colour, label=series.label, zorder=20 - index)
    axes.set(yscale="log", ylim=ERROR_AXIS_LIMITS, xlim=(time_s.min() - 0.5, time_s.max() + 0.5))
    axes.set(xlabel="time (s)", ylabel=_AXIS_LABELS[field])
    set_decimal_ticks(axes.yaxis)
    for gnb in evaluation.gnb_evaluations if evaluation.has_handovers else [evaluation.primary_gnb]:
        shade_invalid_intervals(axes, evaluation, gnb.link_statistics)


def plot_covariance_consistency(evaluation: Evaluation) -> Figure:
    """Plot the fraction of valid fixes in `evaluation` whose ellipse of probability p contains the ground truth.

    That ellipse is NEES ≤ -2 ln(1 - p), so consistent covariances follow the diagonal.
    """
    figure, panels = create_figure([["consistency"]], height_in=4.0)
    axes = panels["consistency"]
    probability = np.linspace(0, 0.999, 200)
    axes.plot([0, 1], [0, 1], ":", color="grey", label="ideal")
    for series in _compute_method_series(evaluation):
        sorted_nees = np.sort(series.errors.nees[series.errors.is_valid])
        if np.isfinite(sorted_nees).any():
            inside_count = np.searchsorted(sorted_nees, -2 * np.log1p(-probability), side="right")
            axes.plot(probability, inside_count / len(sorted_nees), color=series.colour, label=series.label)
    axes.text(0.03, 0.93, "conservative", color="grey")
    axes.text(0.97, 0.04, "overconfident", color="grey", horizontalalignment="right")
    axes.set(xlim=(0, 1), ylim=(0, 1.01), xlabel="probability of the ellipse", ylabel="fraction of valid fixes inside")
    axes.set_box_aspect(0.7)
    add_legend(figure)
    return figure


def _compute_method_series(evaluation: Evaluation) -> list[_MethodSeries]:
    """Compute the errors of each method of `evaluation`, with its legend label and colour."""
    return [
        _MethodSeries(
            label=escape_mathtext(name),
            colour=METHOD_COLOURS[index % len(METHOD_COLOURS)],
            errors=EstimationErrors.from_estimates(estimates, evaluation.ground_truth),
        )
        for index, (name, estimates) in enumerate(evaluation.estimates_by_method.items())
    ]


def _compute_cdf_points(errors: FloatArray) -> FloatArray:
    """Compute the [n, 2] points (error, cumulative fraction) of the empirical CDF of `errors`, decimated.

    Infinite errors count in the total but have no point. A last point extends the curve beyond the axis limit.
    """
    sorted_errors = np.sort(errors)
    fraction = np.arange(1, len(errors) + 1) / len(errors)
    points = np.column_stack([sorted_errors.clip(1 / CDF_ERROR_LIMIT, CDF_ERROR_LIMIT), fraction])
    points = points[np.isfinite(sorted_errors)]
    return np.concatenate([decimate_points(points), points[-1:] * [CDF_ERROR_LIMIT, 1]])
