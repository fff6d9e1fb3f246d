"""The summary that opens a report: a rating of the fixes, and the most severe finding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nr_positioning.core.fix import Reason
from nr_positioning.core.messages import Message, MessagePart, Setting, format_message
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.integrity.online_calibrator import CalibrationEventKind
from nr_positioning.evaluation.acceptance import AcceptanceResult
from nr_positioning.evaluation.degraded_poses import MIN_REPORTED_DEGRADED_FRACTION, describe_degraded_fraction
from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.gnb_evaluation import GnbEvaluation
from nr_positioning.evaluation.ground_truth import GroundTruthSource
from nr_positioning.evaluation.metrics import MISLEADING_ERROR_M, EstimationErrors, compute_metrics, compute_quantile
from nr_positioning.evaluation.systematic_errors import fit_rigid_error, fit_sine_scale
from nr_positioning.localization.filter.map_staleness import describe_stale_areas


@dataclass(frozen=True)
class SummaryParameters:
    """Thresholds of the rating and of the findings."""

    # The fraction of misleading fixes above which the fixes are unreliable. Assumed.
    max_misleading_fraction: float = 0.01
    # The fraction inside the 95% ellipse below which the covariances are overconfident. Assumed.
    min_inside_95_fraction: float = 0.85
    # The p90 position error above which the rating is "Rough". Assumed.
    max_good_p90_m: float = 1.0
    # The fraction of invalid fixes, or of time without CSI, above which that is a finding. Assumed.
    max_unavailable_fraction: float = 0.05
    # The fraction of untracked snapshots above which that is a finding. Derived: p90 is infinite above it.
    max_untracked_fraction: float = 0.1


SUMMARY_PARAMETERS = SummaryParameters()


def format_summary(evaluation: Evaluation, acceptance: AcceptanceResult | None = None) -> str:
    """Format the rating of `evaluation`, its most severe finding if it has any, and the time with a degraded pose.

    The rating is never "Good" if the `acceptance` test has failed.
    """
    has_failed_test = acceptance is not None and not acceptance.has_passed
    finding = next(_generate_findings(evaluation), "")
    summary = format_message(Message(_format_rating(evaluation, has_failed_test), " ", finding)).strip()
    if evaluation.is_tracked and evaluation.is_degraded.mean() >= MIN_REPORTED_DEGRADED_FRACTION:
        return f"{summary} {describe_degraded_fraction(evaluation.is_degraded.mean())}"
    return summary


def format_percentage(fraction: float) -> str:
    """Format `fraction` in percent, such that only exactly 0 and 1 appear as 0% and 100%.

    Within 1% of either limit it has one decimal, and is clipped to the range from 0.1% to 99.9%.
    """
    if 0 < fraction < 0.01 or 0.99 < fraction < 1:
        return f"{min(max(fraction, 0.001), 0.999):.1%}"
    return f"{fraction:.0%}"


def _format_rating(evaluation: Evaluation, has_failed_test: bool) -> str:
    """Rate the primary method of `evaluation` in one sentence.

    The sentence starts with the first rating that applies: no valid fix, no ground truth, too small covariances, an
    infinite p90 from over 10% invalid fixes, AoA errors only, and else the p90 position error against `max_good_p90_m`.
    A run that `has_failed_test` is at best rough.
    """
    estimates = evaluation.primary_estimates
    metrics = compute_metrics(estimates, evaluation.ground_truth)
    of_gnb = _format_gnb_qualifier(evaluation)
    if not estimates.is_valid.any():
        return f"No position: every fix{of_gnb} is invalid."

    availability = f"{format_percentage(metrics['available'])} of the snapshots{of_gnb} have a fix"
    if not evaluation.ground_truth_source:
        return f"Not scored: {availability}, but there is neither ground truth nor odometry of a moving robot."
    errors = EstimationErrors.from_estimates(estimates, evaluation.ground_truth)
    if not errors.is_valid.any():
        return f"Not scored: {availability}, but none while the ground truth is known."

    is_scored_by_angle = evaluation.is_bearing_only or not np.isfinite(errors.position_m).any()
    p90 = compute_quantile(errors.angle_deg if is_scored_by_angle else errors.position_m, 0.9)
    is_rough = p90 > SUMMARY_PARAMETERS.max_good_p90_m
    accuracy = _describe_accuracy(evaluation, errors, is_scored_by_angle)
    if overconfidence := _describe_overconfidence(evaluation):
        if is_scored_by_angle or is_rough or metrics["misleading"] > SUMMARY_PARAMETERS.max_misleading_fraction:
            return f"Do not rely on these fixes{of_gnb}: {overconfidence}."
        return f"Overconfident: {accuracy}, but {overconfidence}."
    if math.isinf(p90):
        return f"Gaps: {accuracy}."
    if is_scored_by_angle:
        return f"{'Bearings only' if evaluation.is_bearing_only else 'Scored by AoA'}: {accuracy}."
    is_rough = is_rough or has_failed_test
    if evaluation.has_fitted_ground_truth:
        return f"{'Rough' if is_rough else 'Consistent'}: {accuracy}, though only ground truth can show their accuracy."
    inside_95 = format_percentage(metrics["inside_95"])
    return f"{'Rough' if is_rough else 'Good'}: {accuracy}, and the 95% ellipses contain {inside_95}."


def _describe_accuracy(evaluation: Evaluation, errors: EstimationErrors, is_scored_by_angle: bool) -> str:
    """State the p90 of `errors`, in AoA if `is_scored_by_angle`. If it is infinite, state that of the valid fixes."""
    magnitudes = errors.angle_deg if is_scored_by_angle else errors.position_m
    unit = "°" if is_scored_by_angle else " m"
    reference = "the fitted trajectory" if evaluation.has_fitted_ground_truth else "the ground truth"
    snapshots = f"the snapshots{_format_gnb_qualifier(evaluation)}"
    p90 = compute_quantile(magnitudes, 0.9)
    if not math.isinf(p90):
        return f"90% of {snapshots} have a fix within {p90:.2f}{unit} of {reference}"
    valid_p90 = compute_quantile(magnitudes[errors.is_valid], 0.9)
    return (
        f"only {format_percentage(errors.is_valid.mean())} of {snapshots} have a fix, "
        f"and 90% of those lie within {valid_p90:.2f}{unit} of {reference}"
    )


def _describe_overconfidence(evaluation: Evaluation) -> str:
    """State how the primary method's covariances in `evaluation` are too small; "" if they are not, or are unknown."""
    metrics = compute_metrics(evaluation.primary_estimates, evaluation.ground_truth)
    inside_95 = metrics.get("inside_95", math.nan)
    if math.isnan(inside_95):
        return ""
    if metrics["misleading"] > SUMMARY_PARAMETERS.max_misleading_fraction:
        return (
            f"{format_percentage(metrics['misleading'])} have an error over {MISLEADING_ERROR_M:g} m "
            "that is outside their 99.9% ellipse"
        )
    if inside_95 < SUMMARY_PARAMETERS.min_inside_95_fraction:
        return f"their 95% ellipses contain only {format_percentage(inside_95)} of the true positions"
    return ""


def _generate_findings(evaluation: Evaluation) -> Iterator[MessagePart]:
    """Yield the findings of `evaluation` as sentences, the most severe first."""
    for gnb in evaluation.gnb_evaluations:
        yield from _generate_fault_findings(evaluation, gnb)
    if evaluation.ground_truth_source and not evaluation.has_fitted_ground_truth:
        yield from _generate_systematic_error_findings(evaluation)
        yield from _generate_overconfidence_findings(evaluation)
    elif _describe_overconfidence(evaluation):
        yield Message("The cause is unknown without ground truth: give checkpoints with ", Setting.REFERENCE, ".")

    # An outage ranks above invalid fixes, because the tables do not show it.
    run_duration_s = evaluation.primary_gnb.link_statistics.median_period_s * len(evaluation.stamp_ns)
    has_long_outage = evaluation.outage_duration_s > SUMMARY_PARAMETERS.max_unavailable_fraction * run_duration_s
    if evaluation.has_handovers and has_long_outage:
        yield f"No CSI came from any gNB for {evaluation.outage_duration_s:.0f} s, and the metrics exclude that time."
    for gnb in [] if evaluation.has_handovers else evaluation.gnb_evaluations:
        link = gnb.link_statistics
        csi_duration_s = link.median_period_s * len(link.stamp_ns)
        if link.outage_duration_s > SUMMARY_PARAMETERS.max_unavailable_fraction * csi_duration_s:
            yield (
                f"No CSI came from {_format_gnb_name(evaluation, gnb)} for {link.outage_duration_s:.0f} s in total, "
                "and its metrics exclude that time."
            )

    if np.mean(evaluation.primary_estimates.reason == Reason.NOT_TRACKED) > SUMMARY_PARAMETERS.max_untracked_fraction:
        cause = "The tracker needs odometry and a few metres with a turn to localize the robot: "
        yield Message(cause, Setting.SKIP_S, " excludes those.")
    evaluated_gnbs = [gnb for gnb in evaluation.gnb_evaluations if gnb.is_evaluated.any()]
    for gnb in sorted(evaluated_gnbs, key=lambda gnb: gnb.estimates.is_valid.mean()):
        yield from _generate_availability_findings(evaluation, gnb)

    if evaluation.ground_truth_source:
        primary_link = evaluation.primary_gnb.link_statistics
        if not evaluation.is_tracked and primary_link.timing is Timing.UNKNOWN:
            cause = "A commercial UE's timing gives no ToA range, so add "
            yield Message(cause, Setting.USE_TRACKER, " for the positions that the robot uses.")
        if not primary_link.has_site_model:
            yield "A site model, from nr-positioning train, would learn this array's errors and this site's multipath."


def _generate_fault_findings(evaluation: Evaluation, gnb: GnbEvaluation) -> Iterator[str]:
    """Yield the faults of `gnb` in `evaluation` that persist until an operator acts."""
    link = gnb.link_statistics
    name = _format_gnb_name(evaluation, gnb)
    if link.final_reason not in (None, Reason.UNCONFIRMED):
        yield f"At the end, all fixes of {name} are invalid as {_format_reason(link.final_reason)}."
    if gnb.name in evaluation.stale_areas_m:
        yield f"At the end, {describe_stale_areas(gnb.name, evaluation.stale_areas_m[gnb.name], gnb.pose_in_map)}."
    inactive_antennas = link.channel_samples.find_inactive_antennas() if link.channel_samples else []
    if inactive_antennas:
        noun = "antennas" if len(inactive_antennas) > 1 else "antenna"
        indices = ", ".join(map(str, inactive_antennas))
        yield f"At {name}, the signal is missing on {noun} {indices}, counted from 0: check the cable and the RF chain."


def _generate_systematic_error_findings(evaluation: Evaluation) -> Iterator[str]:
    """Yield the simple systematic errors that explain the errors of `evaluation` against independent ground truth."""
    for gnb in evaluation.gnb_evaluations:
        if scale := fit_sine_scale(gnb.estimates, gnb.ground_truth):
            yield (
                f"At {_format_gnb_name(evaluation, gnb)}, all sines of the AoA are {scale:.2f} of the true ones, "
                "so the antenna spacing (antenna_position_m) or the carrier frequency is wrong."
            )
    error = fit_rigid_error(evaluation.primary_estimates, evaluation.ground_truth)
    if error and not evaluation.is_bearing_only:
        remedy = "train a site model with this ground truth"
        if evaluation.ground_truth_source is GroundTruthSource.REFERENCE:
            remedy = "measure pose_in_map again, or train with a map or checkpoints"
        yield (
            f"The positions are off by {math.degrees(error.rotation_rad):+.1f}° about "
            f"{_format_gnb_name(evaluation, evaluation.primary_gnb)} and by {error.shift_m:.2f} m, without which the "
            f"median error would be {error.remaining_median_m:.2f} m: {remedy}."
        )


def _generate_overconfidence_findings(evaluation: Evaluation) -> Iterator[str]:
    """Yield the remedy if the primary method of `evaluation`, or any one of several gNBs, is overconfident."""
    if _describe_overconfidence(evaluation):
        retraining_suffix = " again" if evaluation.primary_gnb.link_statistics.has_site_model else ""
        yield f"Check the site file's heights, tilt and gNB pose, then train a site model{retraining_suffix}."
    if not evaluation.has_multiple_gnbs:
        return
    for gnb in evaluation.gnb_evaluations:  # a good rating can result from the other gNBs alone
        inside_95 = compute_metrics(gnb.estimates, gnb.ground_truth).get("inside_95", math.nan)
        if inside_95 < SUMMARY_PARAMETERS.min_inside_95_fraction:
            yield (
                f"Do not rely on gNB {gnb.name}, whose 95% ellipses contain only {format_percentage(inside_95)}: "
                "check its height, tilt and pose in the site file, then train a site model."
            )


def _generate_availability_findings(evaluation: Evaluation, gnb: GnbEvaluation) -> Iterator[str]:
    """Yield why `gnb` in `evaluation` has many invalid fixes, and when its calibration was corrected."""
    link = gnb.link_statistics
    name = _format_gnb_name(evaluation, gnb)
    changed_phase_count = np.count_nonzero(link.estimates.reason == Reason.PHASES_CHANGED)
    correction_stamps_ns = [
        event.stamp_ns for event in link.calibration_events if event.kind is CalibrationEventKind.RECALIBRATION
    ]
    was_corrected = changed_phase_count > 0 and len(correction_stamps_ns) > 0

    invalid_fraction = 1 - gnb.estimates.is_valid.mean()
    if invalid_fraction > SUMMARY_PARAMETERS.max_unavailable_fraction:
        most_frequent_reason = Reason(next(iter(gnb.estimates.invalid_counts)))  # sorted by decreasing count
        if not (was_corrected and most_frequent_reason is Reason.PHASES_CHANGED):
            yield (
                f"Of the untracked fixes of {name}, {format_percentage(invalid_fraction)} are invalid, "
                f"mostly as {_format_reason(most_frequent_reason)}."
            )
    if was_corrected:
        # The time is that of the last correction, because an earlier alarm may have cleared without one.
        correction_time_s = evaluation.compute_elapsed_s(np.array(correction_stamps_ns))[-1]
        yield (
            f"The calibration of {name} changed, and was corrected online at {correction_time_s:.0f} s; "
            f"its untracked fixes were invalid for {changed_phase_count * link.median_period_s:.0f} s in total."
        )


def _format_gnb_qualifier(evaluation: Evaluation) -> str:
    """Return " of gNB <name>" if the primary method of `evaluation` uses only one of several gNBs, and else ""."""
    if evaluation.has_multiple_gnbs and not evaluation.is_tracked and len(evaluation.scored_gnbs) == 1:
        return f" of gNB {evaluation.scored_gnbs[0].name}"
    return ""


def _format_gnb_name(evaluation: Evaluation, gnb: GnbEvaluation) -> str:
    """Refer to `gnb` in a sentence, by its name only if `evaluation` has several gNBs."""
    return f"gNB {gnb.name}" if evaluation.has_multiple_gnbs else "the gNB"


def _format_reason(reason: Reason) -> str:
    return f"{reason} ({reason.explanation})"
