"""Plots of one gNB's radio link. They need neither ground truth nor odometry."""

from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.core.se2 import wrap_angle
from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.link_statistics import ChannelSamples, LinkStatistics
from nr_positioning.evaluation.report.plots.common import (
    METHOD_COLOURS,
    REASON_STYLES,
    add_legend,
    create_figure,
    decimate_points,
    shade_invalid_intervals,
)

# The selection and the scaling of the plotted data. All are assumed.
MIN_PATH_LEVEL_DB = -30.0  # relative to the strongest path; weaker paths are not drawn
POWER_EPSILON = 1e-30  # keeps the level of an absent path finite
DELAY_LIMIT_PERCENTILES = (1, 99.5)  # the delay axis excludes the rest, because a noise peak can have any delay
DELAY_MARGIN_NS = 10

SPEED_OF_LIGHT_M_PER_NS = SPEED_OF_LIGHT_M_PER_S * 1e-9
RESIDUAL_AVERAGING_COUNT = 5  # Channel samples in each point of the phase residual. Assumed.
TIME_SERIES_HEIGHT_IN = 1.35


class _TimeSeries(NamedTuple):
    """The data of one panel over time."""

    label: str
    time_s: FloatArray  # [n]
    values: FloatArray  # [n], or [n, antennas]
    min_span: float  # of the y axis, in the unit of `values`


def plot_antenna_levels_and_paths(samples: ChannelSamples) -> Figure:
    """Plot each antenna's level in `samples`, and the AoA and excess delay of their paths."""
    figure, panels = create_figure([["levels", "paths"]], height_in=4.2, width_ratios=[2, 3])
    _draw_antenna_levels(panels["levels"], samples)
    _draw_paths(panels["paths"], samples)
    add_legend(figure)
    return figure


def plot_link_time_series(evaluation: Evaluation, link: LinkStatistics, samples: ChannelSamples) -> Figure:
    """Plot the SNR, AoA, phase residual and calibration correction of `link` and its `samples` over time.

    The time counts from the start of `evaluation`.
    """
    all_series = _compute_time_series(evaluation, link, samples)
    height_in = TIME_SERIES_HEIGHT_IN * len(all_series) + 0.9
    figure, panels = create_figure([[series.label] for series in all_series], height_in, sharex=True)
    antenna_count = samples.active_antenna_mask.shape[1]
    antenna_colours = colormaps["turbo"](np.linspace(0.08, 0.92, antenna_count))
    snapshot_time_s = evaluation.compute_elapsed_s(link.stamp_ns)
    for series in all_series:
        axes = panels[series.label]
        axes.set_prop_cycle(color=antenna_colours if series.values.ndim > 1 else [METHOD_COLOURS[0]])
        axes.plot(series.time_s, series.values, ".", markersize=3)
        axes.set_xlim(float(snapshot_time_s.min()) - 0.5, float(snapshot_time_s.max()) + 0.5)
        _widen_y_limits(axes, series.min_span)
        shade_invalid_intervals(axes, evaluation, link)
        axes.set_ylabel(series.label)
    panels[all_series[-1].label].set_xlabel("time (s)")

    per_antenna_axes = [panels[series.label] for series in all_series if series.values.ndim > 1]
    figure.colorbar(
        ScalarMappable(Normalize(-0.5, antenna_count - 0.5), ListedColormap(antenna_colours)),
        ax=per_antenna_axes,
        label="antenna",
        ticks=MaxNLocator(4, integer=True),
        aspect=8 * len(per_antenna_axes),
        pad=0.01,
    )
    add_legend(figure)
    return figure


def _compute_time_series(evaluation: Evaluation, link: LinkStatistics, samples: ChannelSamples) -> list[_TimeSeries]:
    """Compute the panels for `link` and `samples` in `evaluation`. A correction that is always zero has none."""
    time_s = evaluation.compute_elapsed_s(samples.stamp_ns)
    is_valid = link.estimates.is_valid
    fix_time_s = decimate_points(evaluation.compute_elapsed_s(link.stamp_ns[is_valid]))
    fix_angle_deg = np.degrees(decimate_points(link.estimates.angle_rad[is_valid]))
    # The phase of a sum over RESIDUAL_AVERAGING_COUNT samples is their weighted mean phase. Zero means no signal.
    residual_sum = np.add.reduceat(samples.first_path_residual, np.arange(0, len(time_s), RESIDUAL_AVERAGING_COUNT))
    residual_deg = np.where(residual_sum == 0, np.nan, np.angle(residual_sum, deg=True))
    relative_phase_rad = wrap_angle(samples.correction_phase_rad - samples.correction_phase_rad[:, :1])  # to antenna 0
    correction_series = [
        _TimeSeries("correction:\nphase (°)", time_s, np.degrees(relative_phase_rad), min_span=20),
        _TimeSeries("correction:\ndelay (ns)", time_s, samples.correction_delay_s * 1e9, min_span=2),
        _TimeSeries("correction:\ngNB yaw (°)", time_s, np.degrees(samples.correction_yaw_rad), min_span=2),
    ]
    return [
        _TimeSeries("SNR (dB)", time_s, samples.snr_db, min_span=10),
        _TimeSeries("AoA of fix (°)", fix_time_s, fix_angle_deg, min_span=10),
        _TimeSeries("phase\nresidual (°)", time_s[::RESIDUAL_AVERAGING_COUNT], residual_deg, min_span=60),
        *(series for series in correction_series if series.values.any()),
    ]


def _draw_antenna_levels(axes: Axes, samples: ChannelSamples) -> None:
    """Draw on `axes` the percentiles of each antenna's level in `samples`, and mark the inactive antennas."""
    p10_db, p50_db, p90_db = samples.compute_level_percentiles_db()
    antenna_count = len(p50_db)
    spread_db = [p50_db - p10_db, p90_db - p50_db]
    axes.errorbar(np.arange(antenna_count), p50_db, spread_db, fmt="o", color=METHOD_COLOURS[0])
    if indices := samples.find_inactive_antennas():
        colour = REASON_STYLES[0].colour
        axes.plot(indices, p50_db[indices], "X", color=colour, markersize=11, zorder=5, label="inactive antenna")
    _widen_y_limits(axes, min_span=12)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="level: median, p10 to p90", xlim=(-0.5, antenna_count - 0.5))
    axes.set(xlabel="antenna, in the recording's order", ylabel="relative to the median antenna (dB)")


def _draw_paths(axes: Axes, samples: ChannelSamples) -> None:
    """Draw on `axes` the AoA and excess delay of the paths in `samples`, coloured by level, the strongest on top."""
    relative_power = samples.power / (samples.power.max(axis=1, keepdims=True) + POWER_EPSILON)
    level_db = 10 * np.log10(relative_power + POWER_EPSILON).ravel()
    indices = decimate_points(np.flatnonzero(level_db > MIN_PATH_LEVEL_DB))
    indices = indices[level_db[indices].argsort()]
    angle_deg = np.degrees(samples.angle_rad.ravel()[indices])
    delay_ns = samples.delay_s.ravel()[indices] * 1e9

    scatter = axes.scatter(
        angle_deg, delay_ns, s=9, c=level_db[indices], cmap="viridis_r", vmin=MIN_PATH_LEVEL_DB, vmax=0, linewidths=0
    )
    axes.figure.colorbar(scatter, ax=axes, label="relative to the strongest path (dB)", pad=0.02)
    if len(indices):
        min_delay_ns, max_delay_ns = np.percentile(delay_ns, DELAY_LIMIT_PERCENTILES)
        axes.set_ylim(min_delay_ns - DELAY_MARGIN_NS, max_delay_ns + DELAY_MARGIN_NS)
    convert_ns_to_m = partial(np.multiply, SPEED_OF_LIGHT_M_PER_NS)
    convert_m_to_ns = partial(np.multiply, 1 / SPEED_OF_LIGHT_M_PER_NS)
    axes.secondary_yaxis("right", functions=(convert_ns_to_m, convert_m_to_ns)).set_ylabel("excess path length (m)")
    axes.set(title="paths" if len(indices) else "no paths", xlim=(90, -90), xticks=range(-90, 91, 30))
    axes.set(xlabel="AoA (°), as seen from the gNB", ylabel="excess delay over the first path (ns)")


def _widen_y_limits(axes: Axes, min_span: float) -> None:
    """Widen the y limits of `axes` symmetrically to at least `min_span`, so that noise does not fill the panel."""
    low, high = axes.get_ylim()
    margin = max(min_span - (high - low), 0) / 2
    axes.set_ylim(low - margin, high + margin)
