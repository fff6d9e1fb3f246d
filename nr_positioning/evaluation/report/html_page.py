"""Rendering of report.html. All text is escaped, because names come from the recording."""

import base64
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from nr_positioning.evaluation.acceptance import AcceptanceResult
from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.link_statistics import LinkStatistics
from nr_positioning.evaluation.report import summary
from nr_positioning.evaluation.report.findings import format_summary
from nr_positioning.evaluation.report.plots import errors, maps, radio
from nr_positioning.evaluation.report.plots.common import render_png

_METRICS_CAPTION = (
    "A percentile counts an invalid (withheld) fix as an infinite error, so p90 has no value if over 10% are invalid. "
    "The RMSE and the columns after it cover valid fixes only, and a dash means that there is no data. "
    "A misleading fix has an error over 1 m that is outside its 99.9% ellipse."
)
_TRAJECTORY_CAPTION = (
    "The markers show where no valid untracked fix was available, and why. There the tracker relies on odometry "
    "alone, however small its error was in this recording."
)
_ANTENNA_CAPTION = (
    "The levels of working antennas lie within a few dB of each other. The first path should point at the UE; the "
    "later paths are reflections from the building."
)
_CALIBRATION_CAPTION = (
    "The phase residual is the part of the first path's phases that no AoA explains. It stays near zero while the "
    "calibration is valid, and steps when a restart changes the RF chains. A correction is what online recalibration "
    "removes from the CSI."
)


def render_html_report(
    evaluation: Evaluation,
    title: str,
    trajectory_png: bytes | None,
    warnings: Sequence[str],
    acceptance: AcceptanceResult | None,
    floor_plan: maps.FloorPlan | None,
) -> str:
    """Render `evaluation` as a self-contained HTML page that shows `title`, `warnings` and any `acceptance` test.

    `trajectory_png` is the image of `maps.plot_trajectory`, or None if the ground truth has no positions. Further
    top views are drawn on `floor_plan`.
    """
    source = evaluation.ground_truth_source
    elements = [
        _render_text("p", format_summary(evaluation, acceptance), "summary"),
        _render_text("p", summary.format_overview(evaluation)),
        *(_render_text("p", text, "warning") for text in (*summary.list_caveats(evaluation), *warnings)),
    ]
    if acceptance:
        elements.insert(0, _render_text("p", acceptance.format_text(), "summary"))
    if source:
        elements += _render_error_section(evaluation, trajectory_png, floor_plan)
    elements.append(_render_text("h2", "Invalid fixes by reason"))
    elements.append(_render_table(summary.build_invalid_fix_table(evaluation)))
    for gnb in evaluation.gnb_evaluations:
        elements += _render_link_section(evaluation, gnb.link_statistics)

    subject = f"Positioning {source.metric_kind}" if source else "Radio link"
    template = Template(files("nr_positioning.evaluation.report").joinpath("report.html").read_text("utf-8"))
    return template.substitute(title=escape(f"{subject}: {title}"), body="\n".join(elements))


def _render_error_section(
    evaluation: Evaluation, trajectory_png: bytes | None, floor_plan: maps.FloorPlan | None
) -> Iterator[str]:
    """Yield the metric tables and error plots of `evaluation`. Position plots are omitted without `trajectory_png`."""
    yield _render_table(summary.build_method_metrics_table(evaluation), "method-metrics")
    if evaluation.has_multiple_gnbs:
        yield _render_table(summary.build_gnb_metrics_table(evaluation))
    yield _render_text("p", _METRICS_CAPTION, "note")
    if trajectory_png:
        yield _render_image("h2", "Trajectory", trajectory_png, _TRAJECTORY_CAPTION)
        if evaluation.has_multiple_gnbs:
            availability_png = render_png(maps.plot_gnb_availability(evaluation, floor_plan))
            yield _render_image("h2", "Availability of each gNB", availability_png)
    else:
        yield _render_image("h2", "Error over time", render_png(errors.plot_error_time_series(evaluation)))
    yield _render_image("h2", "Error distributions", render_png(errors.plot_error_distributions(evaluation)))
    if trajectory_png:
        yield _render_image("h2", "Covariance consistency", render_png(errors.plot_covariance_consistency(evaluation)))


def _render_link_section(evaluation: Evaluation, link: LinkStatistics) -> Iterator[str]:
    """Yield the summary, plots and calibration events of `link`, which is one gNB's in `evaluation`."""
    yield _render_text("h2", f"Radio link of gNB {link.gnb}" if evaluation.has_multiple_gnbs else "Radio link")
    yield _render_text("p", summary.format_link_summary(link))
    if samples := link.channel_samples:
        antenna_png = render_png(radio.plot_antenna_levels_and_paths(samples))
        yield _render_image("h3", "Antennas and paths", antenna_png, _ANTENNA_CAPTION)
        time_series_png = render_png(radio.plot_link_time_series(evaluation, link, samples))
        yield _render_image("h3", "Signal and calibration over time", time_series_png, _CALIBRATION_CAPTION)
        yield _render_table(summary.build_calibration_event_table(evaluation, link))


def _render_text(tag: str, text: str, css_class: str = "") -> str:
    """Render the escaped `text` as an HTML element `tag`, with `css_class` if there is one."""
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def _render_table(table: summary.Table, css_class: str = "") -> str:
    """Render `table` inside a scrollable element that also has `css_class`."""
    header = "".join(_render_text("th", cell) for cell in table[0])
    body = "".join(f"<tr>{''.join(_render_text('td', cell) for cell in row)}</tr>\n" for row in table[1:])
    return (
        f'<div class="table {css_class}"><table><thead><tr>{header}</tr></thead>\n<tbody>{body}</tbody></table></div>'
    )


def _render_image(heading_tag: str, heading: str, png: bytes, caption: str = "") -> str:
    """Render `heading` as a `heading_tag` element, then the embedded image `png` and its `caption`."""
    elements = [
        _render_text(heading_tag, heading),
        f'<img alt="{escape(heading)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">',
    ]
    if caption:
        elements.append(_render_text("p", caption, "note"))
    return "\n".join(elements)
