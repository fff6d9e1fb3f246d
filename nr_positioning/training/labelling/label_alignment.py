"""Fits the clock offset and the gNB placement with which recorded labels best explain the first paths.

A label p(t) is in the gNB frame. If the gNB really has the pose g in that frame, the height h above the UE's antenna,
and a clock that is τ behind the labels', the first path has the direction cosine and the range

    u = (1 + a) u(q, h) + b,    r = r(q, h) + c,    q = g⁻¹ ∘ p(t + τ)

The array's scale error a, its phase gradient b and the range offset c are nuisance parameters. Correct labels give
τ = 0, g = 0 and the stated h.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import circmean

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX, Mounting
from nr_positioning.core.se2 import invert_pose, transform_points
from nr_positioning.core.statistics import compute_robust_std
from nr_positioning.localization.smoother.initial_alignment import MAX_CLOCK_OFFSET_S
from nr_positioning.training.labelling.blind_calibration import estimate_blind_calibration, estimate_boresight_std
from nr_positioning.training.sequences import TrainingSequence

MIN_RESIDUAL_STD = 1e-3  # of u, and of the range in metres. Assumed: keeps the weights finite for noise-free CSI
SOLVER_COST_TOLERANCE = 1e-5  # the relative change of the cost at which the fit ends. Assumed.


class LabelErrors(NamedTuple):
    """The parameters of the fit, or a statistic of each. All are zero for correct labels and an ideal array."""

    clock_offset_s: float = 0.0  # τ, to add to the CSI's stamps
    gnb_x_m: float = 0.0  # g
    gnb_y_m: float = 0.0
    gnb_yaw_rad: float = 0.0
    gnb_height_m: float = 0.0  # h minus its stated value
    u_scale: float = 0.0  # a
    u_offset: float = 0.0  # b
    range_offset_m: float = 0.0  # c

    @property
    def gnb_pose(self) -> FloatArray:
        """The gNB's x, y and yaw in the labels' frame, [3]."""
        return np.array([self.gnb_x_m, self.gnb_y_m, self.gnb_yaw_rad])


@dataclass(frozen=True)
class LabelAlignmentParameters:
    """Settings of `fit_label_alignments`."""

    max_sample_count: int = 1000  # Assumed: bounds the run time.
    sector_count: int = 10  # Of the jackknife. Assumed: a sector is wider than most multipath errors are correlated.
    clock_search_step_s: float = 0.5  # Assumed: the fit converges from half of it.
    # The search must reduce the median residual below this fraction, since a route can repeat itself. Assumed.
    clock_search_residual_ratio: float = 0.7
    reweighting_iteration_count: int = 3  # Assumed.
    # Keeps a parameter that the route does not determine at its initial value. Assumed: otherwise uninformative.
    prior_std: float = 1.0  # in each parameter's unit
    # The part of the residuals' standard deviation that imitates a parameter in all sectors, as does shadowing by a
    # body that depends on the heading. Measured: eight receivers of a hand-held UE gave clock offsets with this spread.
    systematic_error_fraction: float = 0.1
    # The rotation that an array's manifold error imitates if its phase gradient is unknown. Measured: 2° to 4° on
    # simulated arrays.
    uncalibrated_yaw_std_rad: float = math.radians(3)


PARAMETERS = LabelAlignmentParameters()


class LabelAlignment(NamedTuple):
    """The fit of one hypothesis. A parameter that it fixes has an estimate and a std of zero."""

    estimate: LabelErrors
    std: LabelErrors
    cost: float  # comparable between the hypotheses of one sequence
    corrected_sequence: TrainingSequence  # with the labels and the mounting that `estimate` implies


class _Solution(NamedTuple):
    """A minimum of the least-squares problem."""

    errors: LabelErrors
    covariance: FloatArray  # [free parameters, free parameters] (Jᵀ J)⁻¹, as if the residuals were independent


@dataclass(frozen=True, eq=False)
class _Samples(ArrayBatch):
    """Labelled first paths."""

    time_s: FloatArray  # [samples] since the first snapshot
    label_m: FloatArray  # [samples, 2]
    measurement: FloatArray  # [samples, 2] u, and the range in metres, which is NaN if the timing gives none


def fit_label_alignments(sequence: TrainingSequence) -> list[LabelAlignment]:
    """Fit the module's equation to the labelled `sequence`, once for a wrong pose and once for a wrong height.

    The two are not fitted together, because a greater height resembles a greater distance. The better fit is first.
    """
    calibration, is_calibrated = estimate_blind_calibration(sequence)
    paths = sequence.estimate_paths(calibration)
    measurement = np.c_[paths.direction_cosines[:, 0, U_INDEX], sequence.compute_first_path_ranges(paths, calibration)]
    # Only an array whose calibration the CSI confirms has a known phase gradient, which makes the yaw well observable.
    estimator = sequence.create_multipath_estimator(calibration)
    boresight_std = estimate_boresight_std(estimator, paths) if is_calibrated else None
    problem = _AlignmentProblem(sequence, measurement)

    pose_names = {"gnb_x_m", "gnb_y_m", "gnb_yaw_rad"}
    pose_fit = problem.fit_hypothesis(fixed_names={"gnb_height_m", "u_offset"} if boresight_std else {"gnb_height_m"})
    yaw_std_rad = math.hypot(pose_fit.std.gnb_yaw_rad, boresight_std or PARAMETERS.uncalibrated_yaw_std_rad)
    pose_fit = pose_fit._replace(std=pose_fit.std._replace(gnb_yaw_rad=yaw_std_rad))
    return sorted([pose_fit, problem.fit_hypothesis(fixed_names=pose_names)], key=lambda alignment: alignment.cost)


class _AlignmentProblem:
    """The least-squares problem for the labelled `sequence`, whose first paths have `measurement`, [snapshots, 2]."""

    def __init__(self, sequence: TrainingSequence, measurement: FloatArray) -> None:
        time_s = (sequence.stamp_ns - sequence.stamp_ns.min()) / 1e9
        label_m = np.asarray(sequence.position_m)
        self._sequence = sequence
        self._u_period = 2 * sequence.radio.max_unambiguous_u
        self._route_time_s, indices = np.unique(time_s, return_index=True)
        self._route_m = label_m[indices] @ [1, 1j]  # as complex numbers x + jy
        self._all_samples = _Samples(time_s, label_m, measurement)
        self._samples = self._all_samples[:: 1 + len(sequence) // PARAMETERS.max_sample_count]
        self._initial_errors = self._search_clock_offset()

    def fit_hypothesis(self, fixed_names: set[str]) -> LabelAlignment:
        """Fit the fields of `LabelErrors` other than `fixed_names`, which are zero.

        Errors from multipath and from the array's manifold are functions of the position, so they repeat on every pass,
        and the number of snapshots says little about the fit's uncertainty. Its variance has two terms instead:

            σ² = (K - 1) / K · Σₖ (θₖ - mean θ)² + ρ² n diag (Jᵀ J)⁻¹

        The first is a jackknife, whose fit θₖ leaves out the k-th of K sectors of the AoA. The second is for errors
        that all sectors share: ρ is `systematic_error_fraction`, and J the Jacobian of n samples' normalized residuals.
        """
        samples = self._samples
        is_free = np.array([name not in fixed_names for name in LabelErrors._fields])
        errors = self._initial_errors
        for _ in range(PARAMETERS.reweighting_iteration_count):
            residual_std = self._compute_residual_std(errors)
            solution = self._minimize_loss(samples, residual_std, errors, is_free)
            errors = solution.errors

        angle_order = np.argsort(self._sequence.mounting.predict_measurement(samples.label_m)[:, U_INDEX])
        jackknife_estimates = [
            self._minimize_loss(samples[np.setdiff1d(angle_order, sector)], residual_std, errors, is_free).errors
            for sector in np.array_split(angle_order, PARAMETERS.sector_count)
        ]
        variance = (PARAMETERS.sector_count - 1) * np.var(jackknife_estimates, axis=0)
        variance[is_free] += PARAMETERS.systematic_error_fraction**2 * len(samples) * np.diag(solution.covariance)

        cost = float(np.log(self._compute_residual_std(errors)).sum())  # a sample's negative log-likelihood
        position_m = self._correct_labels(self._all_samples, errors)
        corrected_sequence = replace(self._sequence, mounting=self._correct_mounting(errors), position_m=position_m)
        return LabelAlignment(errors, LabelErrors(*np.sqrt(variance).tolist()), cost, corrected_sequence)

    def _correct_mounting(self, errors: LabelErrors) -> Mounting:
        """Return the sequence's mounting at the height that `errors` imply."""
        mounting = self._sequence.mounting
        return replace(mounting, ue_z_m=mounting.ue_z_m - errors.gnb_height_m)

    def _correct_labels(self, samples: _Samples, errors: LabelErrors) -> FloatArray:
        """Return the positions q, [samples, 2], of `samples` if their labels have `errors`."""
        # The motion is added to each sample's own label, because static positions can share one stamp.
        start_m = np.interp(samples.time_s, self._route_time_s, self._route_m)
        motion_m = np.interp(samples.time_s + errors.clock_offset_s, self._route_time_s, self._route_m) - start_m
        return transform_points(invert_pose(errors.gnb_pose), samples.label_m + np.c_[motion_m.real, motion_m.imag])

    def _compute_residuals(self, samples: _Samples, errors: LabelErrors) -> FloatArray:
        """Return the measured minus the predicted u and range, [samples, 2], of `samples` for `errors`."""
        predicted = self._correct_mounting(errors).predict_measurement(self._correct_labels(samples, errors))
        scaled = predicted[:, [U_INDEX, RANGE_INDEX]] * [1 + errors.u_scale, 1]
        residuals: FloatArray = samples.measurement - scaled - [errors.u_offset, errors.range_offset_m]
        residuals[:, 0] = (residuals[:, 0] + self._u_period / 2) % self._u_period - self._u_period / 2
        return residuals

    def _compute_residual_std(self, errors: LabelErrors) -> FloatArray:
        """Return the robust standard deviations, [2], of the residuals for `errors`."""
        return np.fmax(compute_robust_std(self._compute_residuals(self._samples, errors)), MIN_RESIDUAL_STD)

    def _search_clock_offset(self) -> LabelErrors:
        """Return the fit's initial value: τ from a grid search, and the typical offsets b and c at that τ."""
        candidates = []
        for clock_offset_s in np.arange(-MAX_CLOCK_OFFSET_S, MAX_CLOCK_OFFSET_S, PARAMETERS.clock_search_step_s):
            u_residual, range_residual_m = self._compute_residuals(self._samples, LabelErrors(clock_offset_s)).T
            u_offset = circmean(u_residual, low=-self._u_period / 2, high=self._u_period / 2)
            range_offset_m = float(np.median(np.nan_to_num(range_residual_m)))
            candidates.append(LabelErrors(float(clock_offset_s), u_offset=u_offset, range_offset_m=range_offset_m))
        u_stds = {candidate: self._compute_residual_std(candidate)[0] for candidate in candidates}
        max_std = min(u_stds.values()) / PARAMETERS.clock_search_residual_ratio
        plausible_candidates = [candidate for candidate in candidates if u_stds[candidate] <= max_std]
        return min(plausible_candidates, key=lambda candidate: abs(candidate.clock_offset_s))

    def _minimize_loss(
        self, samples: _Samples, residual_std: FloatArray, start: LabelErrors, is_free: BoolArray
    ) -> _Solution:
        """Minimize the soft L1 loss of the residuals of `samples` over `residual_std`, [2], from `start`.

        The parameters outside the mask `is_free` are zero. A weak prior pulls the others towards their initial values.
        """
        prior_mean = np.array(self._initial_errors)[is_free]

        def expand_values(free_values: FloatArray) -> LabelErrors:
            """Return all parameters, given the `free_values`."""
            values = np.zeros(len(is_free))
            values[is_free] = free_values
            return LabelErrors(*values.tolist())

        def compute_normalized_residuals(free_values: FloatArray) -> FloatArray:
            """Return the residuals of the measurements and of the prior at `free_values`."""
            residuals = np.nan_to_num(self._compute_residuals(samples, expand_values(free_values)) / residual_std)
            return np.append(residuals, (free_values - prior_mean) / PARAMETERS.prior_std)

        free_start = np.array(start)[is_free]
        fit = least_squares(compute_normalized_residuals, free_start, loss="soft_l1", ftol=SOLVER_COST_TOLERANCE)
        return _Solution(expand_values(fit.x), np.linalg.inv(fit.jac.T @ fit.jac))
