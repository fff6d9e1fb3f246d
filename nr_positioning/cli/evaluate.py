"""The `evaluate` command."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from nr_positioning.cli import options
from nr_positioning.cli.setting_names import format_cli_option
from nr_positioning.core.messages import use_setting_formatter
from nr_positioning.estimation.locator import Method

if TYPE_CHECKING:
    from nr_positioning.evaluation.report.plots.maps import FloorPlan

FAILED_TEST_EXIT_STATUS = 3  # Assumed: the next free status; 1 is for rejected input, and 2 for wrong usage.


def evaluate_recordings(
    recordings: options.RecordingsArgument,
    out: Annotated[
        Path, typer.Option(help="The output directory for report.html, metrics.json and the TUM trajectories.")
    ],
    model: options.ModelOption = None,
    method: options.MethodOption = Method.TRANSFORMER,
    track: options.TrackOption = False,
    skip_s: Annotated[
        float, typer.Option(min=0, help="Exclude this initial time, in which a tracker converges.")
    ] = 0.0,
    compare: Annotated[
        list[str] | None, typer.Option(metavar="TOPIC", help="Score this recorded pose topic too; may be repeated.")
    ] = None,
    map_file: Annotated[
        Path | None, typer.Option("--map", metavar="MAP.yaml", help="A Nav2 map on which to draw the trajectory.")
    ] = None,
    target_m: Annotated[
        float | None, typer.Option(min=0, help="Exit with status 3 unless the p90 position error is at most this.")
    ] = None,
    site: options.SiteOption = None,
    ue: options.UeOption = None,
    gnb: options.GnbOption = None,
    csi_topic: options.CsiTopicOption = None,
    odometry: options.OdometryOption = None,
    reference: options.ReferenceOption = None,
) -> None:
    """Report on the radio link and, with ground truth or odometry, on the errors of a model and the baselines."""
    from nr_positioning.evaluation import evaluation, replay
    from nr_positioning.evaluation.acceptance import AcceptanceResult
    from nr_positioning.evaluation.report import files, summary
    from nr_positioning.recordings.reader import open_recording_groups
    from nr_positioning.recordings.selection import SourceSelection

    if target_m is not None and not math.isfinite(target_m):
        raise typer.BadParameter("--target-m must be a finite number")
    floor_plan = _read_floor_plan(map_file) if map_file else None
    files.find_previous_report_files(out)  # rejects an unsuitable output directory before the slow evaluation
    selection = SourceSelection(ue, gnb, csi_topic, odometry, reference)
    evaluations = []
    with files.capture_warnings() as warnings:
        groups = open_recording_groups(recordings, site, selection)
        primary_recordings = [replay.open_recording_for_evaluation(group, selection, track) for group in groups]
        replay.require_same_ue_and_gnb(primary_recordings)
        for group, recording in zip(groups, primary_recordings, strict=True):
            evaluations.append(
                evaluation.evaluate_recording(
                    recording,
                    model,
                    method,
                    use_tracker=track,
                    skip_s=skip_s,
                    comparison_topics=[group.read_pose_topic(topic, recording) for topic in compare or ()],
                    other_gnb_recordings=replay.open_other_gnb_recordings(group, selection),
                )
            )
    merged_evaluation = evaluation.merge_evaluations(evaluations)
    title = ", ".join(path.resolve().name for path in recordings)
    acceptance = None if target_m is None else AcceptanceResult.from_evaluation(merged_evaluation, target_m)
    if floor_plan and not all(gnb.pose_in_map for gnb in merged_evaluation.gnb_evaluations):
        warnings.append("The map is not drawn, since that needs each gNB's pose_in_map in the site file.")
        typer.echo(warnings[-1], err=True)
    with use_setting_formatter(format_cli_option):
        files.write_report(merged_evaluation, title, out, warnings, acceptance, floor_plan)
        typer.echo(summary.format_text_report(merged_evaluation, acceptance))
        typer.echo(f"The report is {out / files.REPORT_FILENAME}")
    if acceptance:
        typer.echo(f"\n{acceptance.format_text()}")
        if not acceptance.has_passed:
            raise typer.Exit(FAILED_TEST_EXIT_STATUS)


def _read_floor_plan(path: Path) -> "FloorPlan":
    """Read the Nav2 map at `path` for drawing."""
    from nr_positioning.commissioning.occupancy_map import OCCUPIED, UNKNOWN, read_occupancy_map
    from nr_positioning.evaluation.report.plots.maps import FloorPlan

    occupancy_map = read_occupancy_map(path)
    occupancy = occupancy_map.occupancy
    max_corner_m = occupancy_map.convert_to_position(np.array(occupancy.shape) - 0.5)
    return FloorPlan(occupancy == OCCUPIED, occupancy == UNKNOWN, occupancy_map.origin[:2], max_corner_m)
