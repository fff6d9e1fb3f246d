"""The `locate` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nr_positioning.cli import options
from nr_positioning.estimation.locator import Method


class OutputFrame(StrEnum):
    """The frame of the positions that `locate` writes."""

    GNB = "gnb"
    MAP = "map"


def locate_snapshots(
    recordings: options.RecordingsArgument,
    out: Annotated[Path, typer.Option(help="The CSV file to write, with one row for each snapshot.")],
    model: options.ModelOption = None,
    method: options.MethodOption = Method.TRANSFORMER,
    track: options.TrackOption = False,
    frame: Annotated[
        OutputFrame,
        typer.Option(help="The frame of x, y and their covariance. map covers all gNBs, and needs their pose_in_map."),
    ] = OutputFrame.GNB,
    site: options.SiteOption = None,
    ue: options.UeOption = None,
    gnb: options.GnbOption = None,
    csi_topic: options.CsiTopicOption = None,
    odometry: options.OdometryOption = None,
) -> None:
    """Compute position fixes from the CSI of recordings."""
    from tqdm import tqdm

    from nr_positioning.estimation.locator import Locator
    from nr_positioning.evaluation.replay import locate_recordings
    from nr_positioning.recordings.formats.fixes_csv import format_reason_counts, write_fixes_csv
    from nr_positioning.recordings.selection import NO_SOURCE, SourceSelection

    selection = SourceSelection(ue, gnb, csi_topic, odometry, reference=NO_SOURCE)
    fixes = locate_recordings(recordings, Locator.load(model, method), site, selection, track, frame.value)
    fixes_with_progress = tqdm(fixes, unit=" fixes", disable=None, leave=False)  # None: shown only on a terminal
    reason_counts = write_fixes_csv(fixes_with_progress, out, has_gnb_column=frame is OutputFrame.MAP)
    typer.echo(format_reason_counts(reason_counts), err=True)
