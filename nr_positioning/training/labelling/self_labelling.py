"""Labels sequences without ground truth, by fitting the robot's trajectory to the radio's fixes and reflections."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.commissioning.occupancy_map import OccupancyMap
from nr_positioning.core.errors import FitError, RecordingError, attribute_errors_to_gnb
from nr_positioning.core.fix import Fix
from nr_positioning.core.messages import Setting
from nr_positioning.core.mounting import U_INDEX
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.core.site import Gnb, Site
from nr_positioning.core.snapshot import Timing
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.frontend.multipath import Paths, extract_reflections
from nr_positioning.estimation.model.model import PretrainedModel
from nr_positioning.localization.models.measurements import RangeSource
from nr_positioning.localization.smoother.factor_graph import FactorGraph
from nr_positioning.localization.smoother.factors import DIRECT_PATH_RANGE_COLUMN, GnbParameter
from nr_positioning.localization.smoother.multi_gnb import merge_gnb_graphs
from nr_positioning.localization.smoother.trajectory_smoother import (
    SmoothingResult,
    compute_offset_chi_squared,
    extract_smoothing_result,
    smooth_trajectory,
)
from nr_positioning.localization.smoother.virtual_anchors import MultipathObservations
from nr_positioning.training.labelling.blind_calibration import (
    can_verify_calibration,
    estimate_blind_calibration,
    estimate_boresight_std,
)
from nr_positioning.training.labelling.gnb_placement import Placement, register_graph
from nr_positioning.training.sequences import TrainingSequence


@dataclass(frozen=True)
class SelfLabellingParameters:
    """Settings of the labelling without ground truth."""

    min_reference_coverage: float = 0.25  # The fraction of the snapshots that a reference must cover. Assumed.
    # With one-way timing the range offset is taken to be zero, unless its estimate exceeds both of these.
    negligible_range_offset_m: float = 0.5  # Assumed.
    range_offset_sigma: float = 2.5  # In standard deviations of the estimate. Assumed.
    posterior_sample_count: int = 32  # For that standard deviation. Assumed.
    common_delay_std_m: float = 0.06  # Of the RF chains; it then stays undetected and scales the frame. Assumed.
    # The factor by which the smoother underestimates the rotation error of an uncalibrated array. Assumed: set from
    # simulated arrays.
    uncalibrated_std_factor: float = 2.0
    # An array that appears calibrated is also fitted as uncalibrated if a free offset of u gains this χ². Assumed: 2σ.
    min_suspect_chi_squared: float = 4.0
    # It is uncalibrated if the two frames' rotations differ by this many stds. Assumed: simulated runs of calibrated
    # arrays gave up to 1.8.
    max_rotation_difference_sigma: float = 2.0
    max_same_path_difference_u: float = 0.03  # Within this, a fix and the first path are the same path. Assumed.


PARAMETERS = SelfLabellingParameters()


@dataclass(frozen=True, eq=False)
class GnbFit:
    """A trajectory that was fitted to the fixes of one gNB."""

    sequence: TrainingSequence
    graph: FactorGraph
    multipath_observations: MultipathObservations
    is_calibrated: bool  # whether the array was already phase-calibrated

    def extract_result(self, graph: FactorGraph | None = None) -> SmoothingResult:
        """Read the sequence's labels from a `graph` that includes this gNB, by default from this fit's graph.

        The frame's uncertainty is increased for the errors that the graph does not model: its scale for an undetected
        common delay with one-way timing, and its rotation for an uncalibrated array.
        """
        result = extract_smoothing_result(graph or self.graph, self.sequence.gnb, self.sequence.stamp_ns)
        if self.sequence.timing is Timing.ONE_WAY:
            distance_m = float(np.nanmedian(np.linalg.norm(result.position_m, axis=1)))
            result = replace(result, scale_std=math.hypot(result.scale_std, PARAMETERS.common_delay_std_m / distance_m))
        if not self.is_calibrated:
            result = replace(result, rotation_std_rad=PARAMETERS.uncalibrated_std_factor * result.rotation_std_rad)
        return result


def label_sequences(
    sequences: list[TrainingSequence],
    model: PretrainedModel,
    gnbs: Mapping[str, Gnb],
    marks: Trajectory | None = None,
    occupancy_map: OccupancyMap | None = None,
) -> tuple[list[SmoothingResult], Placement]:
    """Label `sequences`, which different gNBs recorded of one trajectory, from the fixes of the pretrained `model`.

    Return a result for each sequence, and the gNBs' poses in the map. With odometry, those come from
    `register_graph`, which describes `gnbs`, `marks` and `occupancy_map`. A sequence with a reference trajectory must
    be the only one in `sequences`, and that reference alone determines its gNB's pose.
    """
    first_sequence = sequences[0]
    trajectory = _select_input_trajectory(first_sequence)
    has_drift = first_sequence.recording.reference is None
    fits = []
    for sequence in sequences:
        with attribute_errors_to_gnb(sequence.gnb):
            fits.append(fit_trajectory_to_gnb(sequence, model, trajectory, has_drift))
    graph = merge_gnb_graphs([fit.graph for fit in fits])
    placement = Placement(measured_gnbs=dict(gnbs))
    if has_drift:
        observations = [fit.multipath_observations for fit in fits]
        needs_scale = all(sequence.timing is Timing.UNKNOWN for sequence in sequences)  # no range gives it
        graph, placement = register_graph(graph, observations, gnbs, needs_scale, marks, occupancy_map)
    results = []
    for fit in fits:
        with attribute_errors_to_gnb(fit.sequence.gnb):
            results.append(fit.extract_result(graph))
    if not has_drift:
        (result,) = results
        fitted_gnb = replace(
            gnbs[first_sequence.gnb],
            pose_in_map=result.gnb_pose,
            position_in_map=None,
            position_std_m=result.gnb_position_std_m,
            yaw_std_rad=result.rotation_std_rad,
        )
        placement = replace(placement, fitted_gnbs={first_sequence.gnb: fitted_gnb})
    return results, placement


def fit_trajectory_to_gnb(
    sequence: TrainingSequence, model: PretrainedModel, trajectory: Trajectory, has_drift: bool
) -> GnbFit:
    """Fit `trajectory` to the fixes that `model` gives for `sequence`, without any prior calibration of the array.

    Random RF chain phases that are nearly linear appear calibrated, and would rotate the frame. An array therefore
    counts as calibrated only if the trajectory shows no phase gradient, and a small one only if the site declares it.
    `has_drift` is true for odometry.
    """
    is_declared = sequence.recording.site.get_gnb(sequence.gnb).is_calibrated
    fit = _fit_trajectory(sequence, model, trajectory, has_drift, is_declared or can_verify_calibration(sequence))
    if not fit.is_calibrated:
        return fit
    if compute_offset_chi_squared(fit.graph, sequence.gnb) < PARAMETERS.min_suspect_chi_squared:
        return fit
    try:
        uncalibrated_fit = _fit_trajectory(sequence, model, trajectory, has_drift, may_be_calibrated=False)
        is_rotated = _is_frame_rotated(fit.extract_result(), uncalibrated_fit.extract_result())
    except FitError:  # only the calibrated array explains the run
        return fit
    return uncalibrated_fit if is_rotated else fit


def _is_frame_rotated(result: SmoothingResult, other_result: SmoothingResult) -> bool:
    """Return whether the labels of `result` are significantly rotated about the gNB from those of `other_result`."""
    products_m2 = (result.position_m @ [1, 1j]) * (other_result.position_m @ [1, -1j])
    std_rad = math.hypot(result.rotation_std_rad, other_result.rotation_std_rad)
    return bool(abs(np.angle(np.nansum(products_m2))) > PARAMETERS.max_rotation_difference_sigma * std_rad)


def _fit_trajectory(
    sequence: TrainingSequence, model: PretrainedModel, trajectory: Trajectory, has_drift: bool, may_be_calibrated: bool
) -> GnbFit:
    """Implement `fit_trajectory_to_gnb`. The array is treated as uncalibrated unless it `may_be_calibrated`.

    A first pass estimates the offsets of u and of the range. The fixes are then computed again without those offsets,
    so that the networks see each path near its true direction and range, and a second pass fits them. A calibrated
    array with unknown timing has neither offset, and needs only the first pass.
    """
    radio = sequence.radio.to_canonical_order()
    site = build_smoother_site(sequence)
    calibration, is_calibrated = estimate_blind_calibration(sequence, may_be_calibrated)
    fixes, paths = _compute_preliminary_fixes(sequence, model, calibration)
    grating_lobe_period = 2 * radio.max_unambiguous_u
    # An uncalibrated array leaves an unknown offset of u, which the smoother estimates only if it gets this period.
    offset_period = None if is_calibrated else grating_lobe_period
    estimator = sequence.create_multipath_estimator(calibration)
    boresight_std = estimate_boresight_std(estimator, paths) if is_calibrated else None

    range_source = RangeSource.NONE if sequence.timing is Timing.UNKNOWN else RangeSource.OFFSET
    graph = smooth_trajectory(fixes, trajectory, site, range_source, offset_period, has_drift, boresight_std)
    direction_offset, range_offset_m = graph.static_parameters[sequence.gnb, GnbParameter.MEASUREMENT_OFFSETS]
    if sequence.timing is Timing.ONE_WAY and _is_range_offset_negligible(graph, sequence.gnb):
        range_source = RangeSource.MEASURED
        range_offset_m = 0.0

    if not is_calibrated or range_offset_m != 0:
        # Move the offsets into the calibration: that of u as a linear phase gradient, and that of the range as a delay.
        phase_gradient_rad = np.angle(radio.compute_steering_vector(np.array([direction_offset, 0])))
        added_delay_s = range_offset_m * sequence.timing.path_length_factor / SPEED_OF_LIGHT_M_PER_S
        calibration = replace(
            calibration,
            chain_phase_rad=calibration.chain_phase_rad + phase_gradient_rad,
            delay_offset_s=calibration.delay_offset_s + added_delay_s,
        )
        fixes, paths = _compute_preliminary_fixes(sequence, model, calibration)
    if not is_calibrated or range_source is not RangeSource.NONE:
        graph = smooth_trajectory(fixes, trajectory, site, range_source, offset_period, has_drift, boresight_std)

    observations = MultipathObservations(
        gnb=sequence.gnb,
        mounting=sequence.mounting,
        range_resolution_m=sequence.front_end.range_resolution_m,
        grating_lobe_period=grating_lobe_period,
        stamp_ns=sequence.stamp_ns,
        multipath_components=extract_reflections(paths),
    )
    return GnbFit(sequence, graph, observations, is_calibrated)


def build_smoother_site(sequence: TrainingSequence) -> Site:
    """Return a site with only the gNB and the robot of `sequence`, in the gNB frame and with its mounting."""
    mounting = sequence.mounting
    # Only the difference of the heights matters, so they are measured from the robot's antenna.
    gnb = Gnb(height_m=-mounting.ue_z_m, tilt_rad=mounting.tilt_rad, roll_rad=mounting.roll_rad)
    robot = sequence.recording.site.get_robot(sequence.template_snapshot.ue_id)
    return Site({sequence.gnb: gnb}, replace(robot, antenna_height_m=0.0))


def has_sparse_reference(sequence: TrainingSequence) -> bool:
    """Return whether `sequence` has a reference that covers too few of its snapshots to serve as their labels."""
    reference = sequence.recording.reference
    if reference is None:
        return False
    coverage = np.isfinite(reference.interpolate_pose(sequence.stamp_ns)[:, 0]).mean()
    return bool(coverage < PARAMETERS.min_reference_coverage)


def _select_input_trajectory(sequence: TrainingSequence) -> Trajectory:
    """Return the reference trajectory of `sequence`, or else its odometry. Raise `Refusal` if that is unusable."""
    recording = sequence.recording
    if recording.reference is not None:
        if has_sparse_reference(sequence):
            raise RecordingError(
                "the reference has gaps over most of the recording, and nothing is interpolated across them. It needs "
                "a pose at least once a second (for AMCL, lower update_min_d), or odometry to bridge the gaps: "
                "name its topic with ",
                Setting.ODOMETRY,
            )
        return recording.reference
    if recording.odometry is None:
        raise RecordingError(
            "the recording has no positions, no reference pose and no odometry: "
            "record one of them, or name its topic with ",
            Setting.REFERENCE,
            " or ",
            Setting.ODOMETRY,
        )
    return recording.odometry


def _is_range_offset_negligible(graph: FactorGraph, gnb: str) -> bool:
    """Return whether the range offset of `gnb` in the solved `graph` is small, or statistically insignificant."""
    key = (gnb, GnbParameter.MEASUREMENT_OFFSETS)
    samples = graph.sample_posterior(PARAMETERS.posterior_sample_count)
    std_m = float(np.std([sample.static_parameters[key][DIRECT_PATH_RANGE_COLUMN] for sample in samples]))
    limit_m = max(PARAMETERS.negligible_range_offset_m, PARAMETERS.range_offset_sigma * std_m)
    return bool(abs(graph.static_parameters[key][DIRECT_PATH_RANGE_COLUMN]) < limit_m)


def _compute_preliminary_fixes(
    sequence: TrainingSequence, model: PretrainedModel, calibration: ArrayCalibration
) -> tuple[list[Fix], Paths]:
    """Return the fixes and paths of `sequence`, from the pretrained networks of `model` with `calibration`.

    The networks' median bias in u, relative to the first path, is removed from the fixes' angles.
    """
    if sequence.radio.is_planar:  # its elevation is not calibrated yet; without a mounting it gives no range
        sequence = replace(sequence, template_snapshot=replace(sequence.template_snapshot, mounting=None))
    fixes = sequence.compute_fixes(model, calibration)
    paths = sequence.estimate_paths(calibration)

    fix_u = np.sin([fix.angle_rad for fix in fixes])
    difference_u = paths.direction_cosines[:, 0, U_INDEX] - fix_u
    is_same_path = abs(difference_u) < PARAMETERS.max_same_path_difference_u
    correction_u = np.median(np.append(difference_u[is_same_path], 0))  # the zero keeps the array from being empty
    angles_rad = np.arcsin((fix_u + correction_u).clip(-1, 1))
    return [replace(fix, angle_rad=angle_rad) for fix, angle_rad in zip(fixes, angles_rad, strict=True)], paths
