"""Detection of two sources that publish in turn on one pose topic, from the poses alone.

The merged stream jumps by the sources' offset d and then by -d, so each jump cancels the one before it. Neither noise,
outliers nor the corrections of a localizer do that repeatedly.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter1d

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.trajectory import MAX_POSE_GAP_S, Trajectory


@dataclass(frozen=True)
class InterleavingParameters:
    """Thresholds of the detection. Distances are in the space of x, y and the heading's unit vector, in metres."""

    # The interval over which the velocity is averaged. Assumed: many poses, but little acceleration.
    velocity_window_s: float = 1.0
    # The smallest jump. Assumed: below the tracker's error.
    min_jump_m: float = 0.02
    # The fraction of the largest nearby jump below which a step is no jump. Derived: halfway between 0 and |d|.
    min_relative_jump: float = 0.5
    # The fraction of a jump that may remain after the next one. Assumed: the offset changes as the robot moves.
    max_remainder_fraction: float = 0.3
    # The number of consecutive jumps that are tested together. Assumed.
    jump_count: int = 30
    # The fraction of them that must cancel. Assumed: white noise along one axis gives under 0.5.
    min_cancelled_fraction: float = 0.9


PARAMETERS = InterleavingParameters()


def diagnose_interleaved_sources(trajectory: Trajectory) -> str | None:
    """Describe how `trajectory` alternates between two sources, or return None. The text follows the source's name."""
    if len(trajectory.pose) <= PARAMETERS.jump_count + 2:
        return None
    x_m, y_m, yaw_rad = trajectory.pose.T
    points_m = np.column_stack([x_m, y_m, np.cos(yaw_rad), np.sin(yaw_rad)])
    time_s = (trajectory.stamp_ns - trajectory.stamp_ns[0]) / 1e9
    residual_m = _compute_step_residuals(time_s, points_m)[:-1]  # the last step has no detour
    size_m = np.linalg.norm(residual_m, axis=1)
    nearby_step_count = 2 * round(MAX_POSE_GAP_S * len(time_s) / max(time_s[-1], MAX_POSE_GAP_S)) + 1
    min_size_m = PARAMETERS.min_relative_jump * maximum_filter1d(size_m, nearby_step_count)
    indices = np.flatnonzero(size_m > np.maximum(min_size_m, PARAMETERS.min_jump_m))
    if len(indices) <= PARAMETERS.jump_count:
        return None

    jump_m = residual_m[indices]
    remainder_m = np.linalg.norm(jump_m[:-1] + jump_m[1:], axis=1)
    is_cancelled = remainder_m < PARAMETERS.max_remainder_fraction * size_m[indices[1:]]
    cancelled_fraction = sliding_window_view(is_cancelled, PARAMETERS.jump_count).mean(axis=1)
    # Stamps that alternate between early and late also give residuals that cancel, but the path has no detours.
    mean_detour_m = sliding_window_view(_compute_detours(points_m)[indices[1:]], PARAMETERS.jump_count).mean(axis=1)
    is_interleaved = cancelled_fraction >= PARAMETERS.min_cancelled_fraction
    is_interleaved &= mean_detour_m > PARAMETERS.min_jump_m / 2
    if not is_interleaved.any():
        return None
    return (
        "alternates between two paths, so two nodes publish it, such as a driver and a filter: give each its own topic"
    )


def _compute_step_residuals(time_s: FloatArray, points_m: FloatArray) -> FloatArray:
    """Compute Δp - v Δt, [n - 1, axes], for `points_m` p, [n, axes], at `time_s`, with the local mean velocity v."""
    half_window_s = PARAMETERS.velocity_window_s / 2
    first = np.searchsorted(time_s, time_s[:-1] - half_window_s)
    last = np.searchsorted(time_s, time_s[1:] + half_window_s, side="right") - 1
    step_fraction = np.diff(time_s) / (time_s[last] - time_s[first])
    return np.asarray(np.diff(points_m, axis=0) - (points_m[last] - points_m[first]) * step_fraction[:, None])


def _compute_detours(points_m: FloatArray) -> FloatArray:
    """Compute the length, [n - 2], that each inner point of `points_m`, [n, axes], adds to the path."""
    step_m = np.linalg.norm(np.diff(points_m, axis=0), axis=1)
    return np.asarray(step_m[:-1] + step_m[1:] - np.linalg.norm(points_m[2:] - points_m[:-2], axis=1))
