"""The paragraphs and tables of an evaluation, for both the terminal and the HTML report."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nr_positioning.core.fix import Reason
from nr_positioning.core.messages import Message, MessagePart, Setting, format_message
from nr_positioning.evaluation.acceptance import AcceptanceResult
from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.link_statistics import LinkStatistics
from nr_positioning.evaluation.metrics import Estimates, EstimationErrors, GroundTruth, compute_metrics
from nr_positioning.evaluation.report.findings import format_summary

FRACTION_TOLERANCE = 1e-9  # Assumed: covers rounding errors, where a fraction equals its limit.

type Table = list[list[str]]  # rows of cells; the first row is the header


class _MetricColumn(NamedTuple):
    """How a table shows one metric."""

    heading: str
    format_spec: str
    # Derived: 1 - p for the quantile p, which is infinite if more of the fixes are invalid.
    max_invalid_fraction: float = 0.0


_METRIC_COLUMNS = {
    "available": _MetricColumn("available", ".1%"),
    "angle_p50_deg": _MetricColumn("AoA p50 (°)", ".2f", max_invalid_fraction=0.5),
    "angle_p90_deg": _MetricColumn("AoA p90 (°)", ".2f", max_invalid_fraction=0.1),
    "p50_m": _MetricColumn("p50 (m)", ".3f", max_invalid_fraction=0.5),
    "p90_m": _MetricColumn("p90 (m)", ".3f", max_invalid_fraction=0.1),
    "rmse_m": _MetricColumn("RMSE (m)", ".3f"),
    "inside_50": _MetricColumn("inside 50%", ".1%"),
    "inside_95": _MetricColumn("inside 95%", ".1%"),
    "misleading": _MetricColumn("misleading", ".2%"),
}


def format_text_report(evaluation: Evaluation, acceptance: AcceptanceResult | None = None) -> str:
    """Format `evaluation` for the terminal. The rating is never "Good" if the `acceptance` test has failed."""
    overview = "\n".join([format_overview(evaluation), *list_caveats(evaluation)])
    paragraphs = [format_summary(evaluation, acceptance), overview]
    if evaluation.ground_truth_source:
        paragraphs.append(_format_table(build_method_metrics_table(evaluation)))
    else:
        paragraphs.append(format_link_summary(evaluation.primary_gnb.link_statistics))
    if evaluation.has_multiple_gnbs:
        paragraphs.append(_format_table(build_gnb_metrics_table(evaluation)))
    counts = ", ".join(f"{count} {reason}" for reason, count in evaluation.primary_estimates.invalid_counts.items())
    paragraphs.append(f"Invalid fixes ({evaluation.primary_method}): {counts or 'none'}.")
    return "\n\n".join(paragraphs)


def format_overview(evaluation: Evaluation) -> str:
    """State the ground truth source, the duration, the timing and the model of `evaluation`."""
    sentences = []
    if source := evaluation.ground_truth_source:
        sentences.append(f"{source.metric_kind.capitalize()} against {source.value}.")
    scored_names = " and ".join(gnb.name for gnb in evaluation.scored_gnbs)
    of_gnb = f" of gNB {scored_names}" if evaluation.has_multiple_gnbs else ""
    sentences.append(
        f"{len(evaluation.stamp_ns)} snapshots{of_gnb} in {np.ptp(evaluation.stamp_ns) / 1e9:.0f} s, "
        f"{evaluation.primary_gnb.link_statistics.timing} timing, model {evaluation.model_id}."
    )
    if evaluation.has_multiple_gnbs and evaluation.is_tracked:
        gnb_names = " and ".join(gnb.name for gnb in evaluation.gnb_evaluations)
        sentences.append(f"The tracker received fixes from {gnb_names}.")
    return " ".join(sentences)


def list_caveats(evaluation: Evaluation) -> list[str]:
    """List the conditions of `evaluation` that limit what its metrics mean."""
    caveats: list[MessagePart] = []
    estimates = evaluation.primary_estimates
    has_true_positions = evaluation.ground_truth.has_positions
    if evaluation.has_fitted_ground_truth:
        caveats.append(
            "These metrics are consistency, not accuracy: an error that is common to all fixes, such as a wrong pose "
            "in the map, does not show, and the fit favours the method whose fixes it used."
        )
    if evaluation.primary_gnb.link_statistics.is_bearing_only and has_true_positions:
        remedy = Message(" ", Setting.USE_TRACKER, " or a site model gives measured positions.")
        caveat = "Untracked fixes are bearings only, so use their AoA errors: their positions lie in the middle of the "
        caveats.append(Message(caveat, "model's working range.", remedy if evaluation.is_bearing_only else ""))
    if estimates.reason[0] == Reason.NOT_TRACKED:
        caveat = "The tracker's initial search counts as invalid fixes: "
        caveats.append(Message(caveat, Setting.SKIP_S.with_value(30), " excludes it."))
    unscored_count = np.count_nonzero(~evaluation.ground_truth.is_known)
    if evaluation.ground_truth_source and unscored_count:
        caveats.append(f"Snapshots not scored, since the ground truth does not cover their stamps: {unscored_count}.")
    if has_true_positions and estimates.is_valid.any() and np.isnan(estimates.position_m[estimates.is_valid]).all():
        caveat = "The heights of gNB and antenna are unknown, so the fixes have no positions: give "
        caveats.append(Message(caveat, Setting.SITE, "."))
    return [format_message(Message(caveat)) for caveat in caveats]


def format_link_summary(link: LinkStatistics) -> str:
    """State the radio, the snapshot rate, the SNR and the median fix of `link`."""
    if not (link.radio and link.channel_samples):
        return "No snapshot could be read."
    sentences = [f"{link.radio}; {link.timing} timing."]
    if link.median_period_s:
        outages = f", and outages of {link.outage_duration_s:.0f} s in total" if link.outage_duration_s else ""
        sentences.append(f"Snapshots at {1 / link.median_period_s:.3g} Hz{outages}.")

    snr_db = link.channel_samples.snr_db[np.isfinite(link.channel_samples.snr_db)]
    if len(snr_db):
        p10_db, p50_db, p90_db = np.percentile(snr_db, [10, 50, 90])
        sentences.append(f"SNR {p50_db:.0f} dB (p10 {p10_db:.0f}, p90 {p90_db:.0f}).")

    valid_estimates = link.estimates[link.estimates.is_valid]
    if len(valid_estimates):
        angle_deg = math.degrees(np.median(valid_estimates.angle_rad))
        range_text = "" if link.is_bearing_only else f" and {np.median(valid_estimates.range_m):.1f} m"
        sentences.append(f"The median fix is at {angle_deg:+.1f}° (left is positive){range_text}.")
    return " ".join(sentences)


def build_method_metrics_table(evaluation: Evaluation) -> Table:
    """Tabulate the metrics of each method of `evaluation`."""
    inputs = {name: (estimates, evaluation.ground_truth) for name, estimates in evaluation.estimates_by_method.items()}
    return _build_metrics_table("method", inputs)


def build_gnb_metrics_table(evaluation: Evaluation) -> Table:
    """Tabulate the metrics of each gNB's untracked fixes in `evaluation`."""
    inputs = {gnb.name: (gnb.estimates, gnb.ground_truth) for gnb in evaluation.gnb_evaluations}
    return _build_metrics_table("gNB alone", inputs)


def build_invalid_fix_table(evaluation: Evaluation) -> Table:
    """Tabulate the invalid fixes of `evaluation` by reason, for each method and each secondary gNB."""
    secondary_estimates = {f"gNB {gnb.name} alone": gnb.estimates for gnb in evaluation.gnb_evaluations[1:]}
    estimates_by_heading = evaluation.estimates_by_method | secondary_estimates
    columns = [estimates.invalid_counts for estimates in estimates_by_heading.values()]
    explanations = {reason.value: reason.explanation for reason in Reason}

    table = [["reason", *estimates_by_heading]]
    for reason in dict.fromkeys(reason for counts in columns for reason in counts):
        explanation = explanations.get(reason, "the topic has a gap")  # only a compared topic has another reason
        table.append([f"{reason}: {explanation}", *(str(counts.get(reason, 0)) for counts in columns)])
    table.append(["total", *(str(sum(counts.values())) for counts in columns)])
    return table


def build_calibration_event_table(evaluation: Evaluation, link: LinkStatistics) -> Table:
    """Tabulate the calibration events of `link`, with their times since the start of `evaluation`."""
    times_s = evaluation.compute_elapsed_s(np.array([event.stamp_ns for event in link.calibration_events]))
    rows = [[event.message, f"{time_s:.1f}"] for event, time_s in zip(link.calibration_events, times_s, strict=True)]
    return [["calibration event", "time (s)"], *rows]


def _build_metrics_table(name_heading: str, inputs: Mapping[str, tuple[Estimates, GroundTruth]]) -> Table:
    """Tabulate each metric that any of `inputs` has, with a row for each and its name under `name_heading`."""
    metrics_by_name = {name: compute_metrics(*pair) for name, pair in inputs.items()}
    keys = [key for key in _METRIC_COLUMNS if any(key in metrics for metrics in metrics_by_name.values())]
    table = [[name_heading, *(_METRIC_COLUMNS[key].heading for key in keys)]]
    for name, metrics in metrics_by_name.items():
        cells = [_format_metric(metrics.get(key, math.nan), _METRIC_COLUMNS[key], *inputs[name]) for key in keys]
        table.append([name, *cells])
    return table


def _format_metric(value: float, column: _MetricColumn, estimates: Estimates, ground_truth: GroundTruth) -> str:
    """Format `value` for `column`, with a dash for NaN.

    An infinite value is replaced by its cause, from `estimates` and `ground_truth`: too many invalid fixes, or else
    valid fixes that lack the quantity, such as positions without known heights.
    """
    if math.isnan(value):
        return "-"
    if not math.isinf(value):
        return format(value, column.format_spec)
    invalid_fraction = np.mean(~EstimationErrors.from_estimates(estimates, ground_truth).is_valid)
    if invalid_fraction >= column.max_invalid_fraction - FRACTION_TOLERANCE:
        return f"over {column.max_invalid_fraction:.0%} invalid"
    return "not measured"


def _format_table(table: Table) -> str:
    """Format `table` as plain text, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table)
