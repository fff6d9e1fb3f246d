"""Reports the result of a training: as text, as the covered area, and as an updated site file."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nr_positioning.commissioning.occupancy_map import OccupancyMap
from nr_positioning.commissioning.survey_coverage import (
    GnbPoseAndMounting,
    SurveyCoverage,
    SurveyRoute,
    assess_survey_coverage,
)
from nr_positioning.core.messages import format_message
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.core.se2 import transform_points
from nr_positioning.core.site import Gnb, Site
from nr_positioning.core.snapshot import Timing
from nr_positioning.evaluation.degraded_poses import describe_degraded_fraction
from nr_positioning.training.calibration.monitor_fit import describe_undetectable_changes
from nr_positioning.training.gnb_training import has_multipath_map
from nr_positioning.training.held_out_replay import ScoredFixes
from nr_positioning.training.labelling.label_validation import has_clock_offset
from nr_positioning.training.site_training import Fallback, GnbTrainingResult, TrainingResult

IMPROVED_ERROR_RATIO = 0.95  # Assumed: a site model is an improvement if it reduces an error below this fraction
# The replayed tracker must meet these limits. Assumed: they allow for the sampling error of ten segments.
MIN_TRACKED_FRACTION = 0.9
MIN_INSIDE_95_FRACTION = 0.8
MAX_MISLEADING_FRACTION = 0.01
MAX_DEGRADED_FRACTION = 0.5  # Assumed: the replay has fewer fixes than operation, so it overstates this fraction
MIN_REPORTED_FRACTION = 0.005  # of the snapshots, for a reason to be listed. Assumed.
# Assumed: a route that the recorder barely accepted must still pass after its unlabelled parts are removed.
COVERAGE_TOLERANCE_FACTOR = 1.25
METRIC_LABELS = {
    "p50_m": "position p50 (m)",
    "p90_m": "position p90 (m)",
    "rmse_m": "position RMSE (m)",
    "angle_p50_deg": "angle p50 (°)",
    "angle_p90_deg": "angle p90 (°)",
    "available": "valid",
    "inside_50": "inside 50% ellipse",
    "inside_95": "inside 95% ellipse",
    "misleading": "misleading",
}
FALLBACK_DESCRIPTIONS = {
    Fallback.NO_MULTIPATH_MAP: "The model has no multipath map",
    Fallback.CALIBRATION_ONLY: "The model has only the array calibration, and no multipath map or fine-tuned networks",
}


def format_training_summary(training: TrainingResult) -> str:
    """Describe the labels, held-out errors and coverage of each gNB in `training`, and the tracker's errors."""
    lines = []
    for result in training.gnb_results.values():
        if len(training.gnb_results) + len(training.excluded_gnbs) > 1:
            lines.append(f"gNB {result.model.gnb}")
        lines += _format_smoothing_results(result)
        lines += _format_single_fixes(training, result)
        lines += _format_gnb_model(result)
        lines += describe_undetectable_changes(result.model)
    lines += _format_tracked_poses(training)
    lines += training.placement.format_lines()
    lines += [f"gNB {gnb} is left out: {format_message(cause)}." for gnb, cause in training.excluded_gnbs.items()]
    return "\n".join(lines)


def build_fitted_site(training: TrainingResult) -> Site | None:
    """Return the site with the gNB poses, clock offsets and antenna offsets that `training` estimated, or None.

    A measured pose counts even if it is unchanged, so that no site file of an earlier training stays beside the model.
    Among a gNB's clock offsets, those from a reference trajectory take precedence, and then the most recent.
    """
    results = training.gnb_results.values()
    smoothing_results = sorted(
        (smoothed for result in results for smoothed in result.smoothing_results),
        key=lambda smoothed: (smoothed.sequence.recording.reference is not None, smoothed.sequence.stamp_ns.max()),
    )
    changed_gnbs = {}
    for sequence, smoothing_result in smoothing_results:
        recording = sequence.recording
        gnb = recording.site.get_gnb(sequence.gnb)
        if fitted_gnb := training.placement.fitted_gnbs.get(sequence.gnb):
            gnb = replace(fitted_gnb, clock_offset_s=gnb.clock_offset_s)
        if has_clock_offset(smoothing_result.clock_offset_s, smoothing_result.clock_offset_std_s):
            gnb = replace(gnb, clock_offset_s=round(gnb.clock_offset_s + smoothing_result.clock_offset_s, 3))
        if gnb.pose_in_map or gnb != recording.site.get_gnb(sequence.gnb):
            changed_gnbs[sequence.gnb] = gnb
    if not changed_gnbs and not training.antenna_corrections:
        return None

    sequences = [sequence for result in results for sequence in result.sequences]
    configured_gnbs = {name: gnb for sequence in sequences for name, gnb in sequence.recording.site.gnbs.items()}
    latest_sequence = smoothing_results[-1].sequence if smoothing_results else sequences[-1]
    return replace(latest_sequence.recording.site, gnbs=configured_gnbs | changed_gnbs)


def compute_training_coverage(
    training: TrainingResult, occupancy_map: OccupancyMap | None = None
) -> list[SurveyCoverage]:
    """Return the area that the routes of `training` cover, with one entry for each frame.

    The gNBs with a pose in the map share the map frame's entry, which excludes the obstacles of `occupancy_map`. Any
    other gNB has an entry in its own frame. A gNB whose labels are only angles has none.
    """
    routes_by_frame: dict[str, SurveyRoute] = {}
    placements_by_frame: dict[str, dict[str, GnbPoseAndMounting]] = {}
    fitted_site = build_fitted_site(training)
    for result in training.gnb_results.values():
        if result.sequences[0].has_only_angles:
            continue
        gnb_model = result.model
        layers = gnb_model.height_layers
        site = fitted_site or result.sequences[0].recording.site
        pose_in_map = site.gnbs.get(gnb_model.gnb, Gnb()).pose_in_map
        frame = site.frames.map if pose_in_map else gnb_model.gnb
        pose = np.array(pose_in_map or (0.0, 0.0, 0.0))
        placements_by_frame.setdefault(frame, {})[gnb_model.gnb] = (pose, layers[0].mounting)

        route = routes_by_frame.setdefault(frame, SurveyRoute(frame))
        position_m = np.vstack([np.asarray(sequence.position_m) for sequence in result.sequences])
        for x, y in transform_points(pose, position_m).tolist():
            route.add_position(x, y, [gnb_model.gnb])
    coverages = [
        assess_survey_coverage(route, placements_by_frame[frame], tolerance_factor=COVERAGE_TOLERANCE_FACTOR)
        for frame, route in routes_by_frame.items()
    ]
    overlay = training.placement.build_overlay(occupancy_map)
    return [
        coverage if coverage.frame in training.gnb_results else coverage.add_overlay(overlay) for coverage in coverages
    ]


def format_training_assessment(training: TrainingResult, coverages: list[SurveyCoverage]) -> str:
    """Return a verdict for the user on whether the recordings were sufficient, with advice if they were not.

    They are if `coverages` recommend no further drive, and the replay in `training` shows an improvement for each gNB
    and a tracker that is available and consistent. The verdict also names each reason to doubt the site file.
    """
    tracked = training.site_replay.tracked
    recommendations = list(dict.fromkeys(map(format_message, training.odometry_problems)))
    recommendations += _find_tracking_problems(tracked) if tracked else []
    recommendations += [
        f"record a further drive, and train on both: {coverage.recommendation}"
        for coverage in coverages
        if coverage.recommendation and not _is_static_grid(training)
    ]
    recommendations += [
        f"for {gnb}, the site model is no better than the pretrained model: drive for longer, in line of sight of the "
        "gNB, and check that the labels are more accurate than the fixes"
        for gnb in training.gnb_results
        if not _has_improved(training, gnb)
    ]

    area_m2 = sum(coverage.covered_area_m2 for coverage in coverages)
    area = f"{area_m2:.0f} m² of floor" if coverages else "labelled angles"
    pose_problems = [format_message(problem) for problem in training.placement.list_problems()]
    pose_problems += [offset.format_problem() for offset in training.antenna_corrections]
    if not pose_problems and training.site_replay.degraded_fraction > MAX_DEGRADED_FRACTION:
        pose_problems.append(
            "the robot would mostly be degraded: add a gNB whose bearings cross these, or, if a pose_in_map has large "
            "standard deviations, reduce them with a map or with floor marks"
        )
    if recommendations:
        recommendations += pose_problems
        sentences = [f"Verdict: not enough yet. The model covers the {area}; {'; '.join(recommendations)}."]
    elif pose_problems:
        sentences = [f"Verdict: the route covers the {area}, but {'; '.join(pose_problems)}."]
    elif tracked:
        sentences = [f"Verdict: the drive is enough for the {area}. If robots will go elsewhere, drive there too."]
    else:
        sentences = [f"Verdict: the data is enough for single fixes in the {area}."]

    if tracked and (baseline := training.pretrained_replay.tracked):
        reference = "the fitted labels, which is not accuracy" if _has_fitted_labels(training) else "the labels"
        sentences.append(
            f"Tracked in held-out segments, against {reference}: {tracked.format_metrics()}. "
            f"With the pretrained model: {baseline.format_metrics()}."
        )
        sentences.append(describe_degraded_fraction(training.site_replay.degraded_fraction))
    else:
        sentences.append("Tracking is untested: that needs odometry, position labels and a minute of driving.")
    if training.excluded_gnbs:
        sentences.append(f"Left out: {', '.join(training.excluded_gnbs)}, whose fixes are invalid with this model.")
    return "\n".join(sentences)


def _find_tracking_problems(tracked: ScoredFixes) -> Iterator[str]:
    """Yield a clause with advice for each limit that the `tracked` poses miss."""
    metrics = tracked.metrics
    if metrics["available"] < MIN_TRACKED_FRACTION:
        yield (
            f"the tracker had a pose for only {metrics['available']:.0%} of the time: check the odometry with "
            "nr-positioning evaluate --track, and drive with turns in line of sight of a gNB"
        )
    if metrics["misleading"] > MAX_MISLEADING_FRACTION or metrics["inside_95"] < MIN_INSIDE_95_FRACTION:
        yield (
            "the tracker's errors exceed its covariance: check the odometry, the robot's antenna_in_base, the gNBs' "
            "poses and the accuracy of the labels"
        )


def _has_improved(training: TrainingResult, gnb: str) -> bool:
    """Return whether `training` reduced a quantile of the errors of the single fixes of `gnb`, or of the tracker."""
    before = training.pretrained_replay
    after = training.site_replay
    pairs = [(before.single_by_gnb[gnb].metrics, after.single_by_gnb[gnb].metrics)]
    if before.tracked and after.tracked:
        pairs.append((before.tracked.metrics, after.tracked.metrics))
    return any(
        metrics_after[name] < IMPROVED_ERROR_RATIO * metrics_before[name]
        for metrics_before, metrics_after in pairs
        for name in metrics_after.keys() & {"p50_m", "p90_m", "angle_p50_deg"}
    )


def _is_static_grid(training: TrainingResult) -> bool:
    """Return whether all data of `training` is from static positions, to which advice on a route does not apply."""
    return all(sequence.is_static_grid for result in training.gnb_results.values() for sequence in result.sequences)


def _has_fitted_labels(training: TrainingResult) -> bool:
    """Return whether any labels of `training` were fitted to the fixes, and so share their errors."""
    return any(result.smoothing_results for result in training.gnb_results.values())


def _format_smoothing_results(result: GnbTrainingResult) -> Iterator[str]:
    """Yield a line for each sequence of `result` that the smoother labelled: its pose source and fitted parameters."""
    for sequence, smoothing in result.smoothing_results:
        if sequence.recording.reference:
            source = "reference"
        else:
            gyro_bias_deg_s = math.degrees(smoothing.gyro_bias_rad_s)
            source = f"odometry: scale {smoothing.odometry_scale:.3f}, gyro bias {gyro_bias_deg_s:+.3f}°/s"
        yield (
            f"Labels from the fixes and the {source}; clock offset {smoothing.clock_offset_s:+.2f} s; "
            f"the frame's rotation is known to ±{math.degrees(smoothing.rotation_std_rad):.1f}°."
        )


def _format_single_fixes(training: TrainingResult, result: GnbTrainingResult) -> Iterator[str]:
    """Yield the lines on the held-out single fixes in `training` for the gNB of `result`."""
    before = training.pretrained_replay.single_by_gnb[result.model.gnb]
    after = training.site_replay.single_by_gnb[result.model.gnb]
    subject = "Consistency with those labels, which is not accuracy," if result.smoothing_results else "Error"
    yield f"{subject} of {len(after.segment_index)} single fixes in held-out segments of the route:"
    yield from _format_error_table(before, after)
    for sequence in result.sequences:
        if reasons := _format_reasons(sequence.unusable_fractions):
            yield f"Unusable CSI, which the table does not count: {reasons}."


def _format_tracked_poses(training: TrainingResult) -> Iterator[str]:
    """Yield the lines on the held-out tracked poses in `training`, if it has any, and on what the model omits."""
    before = training.pretrained_replay.tracked
    after = training.site_replay.tracked
    if before and after:
        subject = "Consistency with the labels, which is not accuracy," if _has_fitted_labels(training) else "Error"
        yield f"{subject} of the tracker in held-out segments of the route:"
        yield from _format_error_table(before, after)
    if training.fallback is not Fallback.NONE:
        yield f"{FALLBACK_DESCRIPTIONS[training.fallback]}: the whole model tracked worse than the pretrained model."


def _format_error_table(before: ScoredFixes, after: ScoredFixes) -> Iterator[str]:
    """Yield the lines of a table of the metrics `before` and `after` training, and the reasons for invalid fixes."""
    yield f"  {'':20}{'before':>8}{'after':>8}"
    for name, label in METRIC_LABELS.items():
        if name in after.metrics:
            yield f"  {label:20}{before.metrics[name]:8.3f}{after.metrics[name]:8.3f}"
    for label, scored in (("before", before), ("after", after)):
        counts = scored.estimates.invalid_counts
        if reasons := _format_reasons({reason: count / len(scored.estimates) for reason, count in counts.items()}):
            yield f"  invalid {label}: {reasons}"


def _format_reasons[T: str](fractions: dict[T, float]) -> str:
    """Return a list of the reasons in `fractions` that concern at least `MIN_REPORTED_FRACTION` of the snapshots."""
    return ", ".join(
        f"{fraction:.1%} {reason}" for reason, fraction in fractions.items() if fraction >= MIN_REPORTED_FRACTION
    )


def _format_gnb_model(result: GnbTrainingResult) -> Iterator[str]:
    """Yield lines on the angles and ranges that the model of `result` covers at each height, and on its ranges."""
    model = result.model
    if result.sequences[0].has_only_angles:
        yield "The labels are only angles, so the ranges are as the pretrained model's, and there is no multipath map."
        return
    half_width_deg = round(math.degrees(model.radio.sector_half_width_rad))
    for layer in model.height_layers:
        if not layer.coverage.std_inflation.any():
            continue
        angles_deg = np.degrees(layer.coverage.covered_angles_rad)  # whole degrees, up to rounding
        ranges_m = layer.coverage.covered_ranges_m
        is_in_sector = abs(angles_deg) <= half_width_deg + 0.5  # half a degree allows for that rounding
        sector_angle_count = 2 * half_width_deg + 1
        covered_fraction = np.count_nonzero(is_in_sector) / sector_angle_count
        yield (
            f"Covered, {-layer.mounting.ue_z_m:z.1f} m below the gNB: {covered_fraction:.0%} of the ±{half_width_deg}° "
            f"sector, between {angles_deg.min():+.0f}° and {angles_deg.max():+.0f}°, "
            f"from {ranges_m.min():.0f} to {ranges_m.max():.0f} m."
        )
    yield f"Elsewhere the pretrained networks are used, with a larger uncertainty, up to {model.max_range_m:.0f} m."
    if model.timing is not Timing.UNKNOWN:
        offset_s = model.calibration.delay_offset_s
        offset_m = offset_s * SPEED_OF_LIGHT_M_PER_S / model.timing.path_length_factor
        yield f"Delay offset: {offset_s * 1e9:z.1f} ns ({offset_m:z.2f} m of range)."
    elif has_multipath_map(model) and any(model.map_weights) and not model.radio.is_planar:
        yield "Ranges come from reflections, and can be far wrong off the training route: use the tracker or fusion."
