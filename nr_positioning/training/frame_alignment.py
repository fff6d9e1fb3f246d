"""Alignment of a new run's labels with the frame of an existing site model, by that model's multipath map.

Labels without ground truth have an error of rotation about the gNB, of scale, and of position along the boresight,
which differs from run to run. The building's reflections are the same in both runs, so their likelihood in the old map
determines all three.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import FitError
from nr_positioning.core.se2 import transform_points
from nr_positioning.estimation.model.multipath_map import REFLECTION_U, FingerprintSamples, MultipathMap


@dataclass(frozen=True)
class FrameAlignmentParameters:
    """The grid search, and the test of its result."""

    # The largest rotation. Assumed: three stds of an uncalibrated array's frame, and a gNB that was mounted again.
    max_rotation_rad: float = math.radians(15)
    # The largest relative error of scale. Assumed: several times that of a training run.
    max_scale_error: float = 0.1
    # The number of grid values of each. Derived: at 30 m their steps are 0.1 m, a third of the map's cell.
    rotation_count: int = 151
    scale_count: int = 61
    # The largest shift along the boresight, and its number of grid values. Assumed: twice the largest in simulation.
    max_shift_m: float = 1.5
    shift_count: int = 21
    # The shifts are searched within this many grid steps of the rotation and scale that fit best without one. Assumed.
    refined_step_count: int = 12
    # The most samples that are used. Assumed: bounds the run time.
    max_sample_count: int = 1500
    # The run is divided into this many segments, which the bootstrap resamples. Assumed: each is many metres long.
    segment_count: int = 20
    bootstrap_count: int = 50  # Of resamplings. Assumed.
    # The largest std of the labels' positions from the alignment. Assumed: the cell size of the multipath map.
    max_position_std_m: float = 0.3


PARAMETERS = FrameAlignmentParameters()


class FrameAlignment(NamedTuple):
    """The transform x_old = `scale` R(`rotation_rad`) (x_new + (`shift_m`, 0)) between two frames of one gNB.

    `scale_std` is the relative std of the positions' ranges, so it includes the error of the shift.
    """

    rotation_rad: float = 0.0
    scale: float = 1.0
    rotation_std_rad: float = 0.0
    scale_std: float = 0.0
    shift_m: float = 0.0

    def transform_positions(self, position_m: FloatArray) -> FloatArray:
        """Return `position_m`, [..., 2] in the new frame, in the old frame."""
        return self.scale * transform_points(np.array([0, 0, self.rotation_rad]), np.add(position_m, (self.shift_m, 0)))

    def add_distortion(self, distortion_std: float) -> Self:
        """Return the alignment with `distortion_std`, a fraction of the range, added in quadrature to both stds.

        A non-rigid error of the labels resembles a rotation and a scale over the area that two runs share. It is
        common to all segments of a run, so the bootstrap does not include it.
        """
        return self._replace(
            rotation_std_rad=math.hypot(self.rotation_std_rad, distortion_std),
            scale_std=math.hypot(self.scale_std, distortion_std),
        )


def align_with_multipath_map(samples: FingerprintSamples, multipath_map: MultipathMap, gnb: str) -> FrameAlignment:
    """Find the alignment under which `samples`, in time order, are most likely in the `multipath_map` of `gnb`.

    The result is the mean and the std over a block bootstrap. Raise `FitError` unless the samples fit the map better
    than clutter does, with one clear maximum inside the search range.
    """
    samples = samples[:: math.ceil(len(samples) / PARAMETERS.max_sample_count)]
    rotations_rad = np.linspace(-1, 1, PARAMETERS.rotation_count) * PARAMETERS.max_rotation_rad
    scales = 1 + np.linspace(-1, 1, PARAMETERS.scale_count) * PARAMETERS.max_scale_error
    shifts_m = np.linspace(-1, 1, PARAMETERS.shift_count) * PARAMETERS.max_shift_m

    unshifted_total = _score_grid(samples, multipath_map, rotations_rad, scales, np.zeros(1)).sum(0)
    rotation_index, scale_index, _ = np.unravel_index(unshifted_total.argmax(), unshifted_total.shape)
    is_inside_range = 0 < rotation_index < len(rotations_rad) - 1 and 0 < scale_index < len(scales) - 1
    rotations_rad = rotations_rad[abs(np.arange(len(rotations_rad)) - rotation_index) <= PARAMETERS.refined_step_count]
    scales = scales[abs(np.arange(len(scales)) - scale_index) <= PARAMETERS.refined_step_count]
    log_ratio = _score_grid(samples, multipath_map, rotations_rad, scales, shifts_m)

    segment_count = PARAMETERS.segment_count
    rng = np.random.default_rng(0)
    resampled_weights = rng.multinomial(
        segment_count, np.full(segment_count, 1 / segment_count), PARAMETERS.bootstrap_count
    )
    totals = np.tensordot(np.vstack([np.ones(segment_count), resampled_weights]), log_ratio, 1)  # row 0 has all samples
    best_indices = np.unravel_index(totals.reshape(len(totals), -1).argmax(1), totals.shape[1:])
    best_rotations_rad = rotations_rad[best_indices[0]]
    best_scales = scales[best_indices[1]]
    best_shifts_m = shifts_m[best_indices[2]]

    distance_m = float(np.median(np.linalg.norm(samples.position_m, axis=1)))
    x_m, y_m = samples.position_m.T
    ranges_m = best_scales[1:, None] * np.hypot(x_m + best_shifts_m[1:, None], y_m)  # [resamples, samples]
    alignment = FrameAlignment(
        rotation_rad=float(best_rotations_rad.mean()),
        scale=float(best_scales.mean()),
        rotation_std_rad=float(best_rotations_rad[1:].std()),
        scale_std=math.sqrt(ranges_m.var(0).mean()) / distance_m,
        shift_m=float(best_shifts_m.mean()),
    )
    position_std_m = distance_m * math.hypot(alignment.rotation_std_rad, alignment.scale_std)
    if not (totals[0].max() > 0 and is_inside_range and position_std_m < PARAMETERS.max_position_std_m):
        raise FitError(
            f"the reflections at gNB {gnb!r} do not tie this run to the model's frame. Drive through more of the area "
            "that has not changed. If the gNB has moved or all has changed, train a new model"
        )
    return alignment


def _score_grid(
    samples: FingerprintSamples,
    multipath_map: MultipathMap,
    rotations_rad: FloatArray,
    scales: FloatArray,
    shifts_m: FloatArray,
) -> FloatArray:
    """Sum the log-likelihood ratios of `samples` in `multipath_map`, [segments, `rotations_rad`, `scales`, `shifts_m`].

    The reflections' directions rotate with the frame. A position that the map does not cover has a ratio of one.
    """
    totals = np.empty((PARAMETERS.segment_count, len(rotations_rad), len(scales), len(shifts_m)))
    reflections = samples.reflections.astype(np.float32)
    angle_rad = np.arcsin(reflections[..., REFLECTION_U].clip(-1, 1))
    for rotation_index, shift_index in np.ndindex(len(rotations_rad), len(shifts_m)):
        alignment = FrameAlignment(float(rotations_rad[rotation_index]), shift_m=float(shifts_m[shift_index]))
        reflections[..., REFLECTION_U] = np.sin(angle_rad + alignment.rotation_rad)
        position_m = alignment.transform_positions(samples.position_m)[:, None] * scales[:, None]
        log_ratio = multipath_map.compute_table_log_likelihood(reflections, position_m)
        segments = np.array_split(np.nan_to_num(log_ratio), PARAMETERS.segment_count)
        totals[:, rotation_index, :, shift_index] = [segment.sum(0) for segment in segments]
    return totals
