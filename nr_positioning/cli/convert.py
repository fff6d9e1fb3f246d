"""The `convert` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nr_positioning.cli import options
from nr_positioning.core.errors import RecordingError
from nr_positioning.core.snapshot import Timing
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType, FftBinOrder


def _create_cell_option(description: str) -> Any:
    """Create an option with the help text `description`, listed in the panel for the captures of all gNBs."""
    return typer.Option(help=description, rich_help_panel="For a gNB's capture, which requires the first five")


def _create_source_option(description: str) -> Any:
    """Create an option with the help text `description`, listed in the panel for particular gNBs."""
    return typer.Option(help=description, rich_help_panel="For the captures of particular gNBs")


def convert_recording(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="IN", help="The parts of one recording: bags, .npz files or a gNB's captures."),
    ],
    out: options.OutputRecordingArgument,
    site: options.SiteOption = None,
    ue: options.UeOption = None,
    gnb: options.GnbOption = None,
    csi_topic: options.CsiTopicOption = None,
    odometry: options.OdometryOption = None,
    reference: options.ReferenceOption = None,
    carrier_hz: Annotated[float | None, _create_cell_option("The centre frequency of the uplink carrier.")] = None,
    subcarrier_spacing_hz: Annotated[float | None, _create_cell_option("The uplink subcarrier spacing.")] = None,
    resource_blocks: Annotated[int | None, _create_cell_option("The uplink bandwidth in resource blocks.")] = None,
    antennas: Annotated[int | None, _create_cell_option("Antenna positions in each row.")] = None,
    antenna_spacing_m: Annotated[float | None, _create_cell_option("The distance between adjacent antennas.")] = None,
    rows: Annotated[int | None, _create_cell_option("Rows of antennas. Default: 1.")] = None,
    row_spacing_m: Annotated[
        float | None, _create_cell_option("The distance between adjacent rows. Default: the antenna spacing.")
    ] = None,
    polarisations: Annotated[int | None, _create_cell_option("Antennas at each position. Default: 1.")] = None,
    antenna_order: Annotated[
        str | None, _create_cell_option("The antenna indices, sorted by y, row and polarisation. Default: 0,1,2…")
    ] = None,
    rnti: Annotated[
        list[str] | None, _create_cell_option("The UE's RNTI in hexadecimal; repeat it if the UE reconnected.")
    ] = None,
    timing: Annotated[Timing | None, _create_cell_option("What the absolute delay means. Default: unknown.")] = None,
    ue_port: Annotated[int | None, _create_cell_option("The UE's SRS port. Default: 0.")] = None,
    comb: Annotated[int | None, _create_source_option("OAI: the SRS comb size. Default: 2.")] = None,
    bin_order: Annotated[
        FftBinOrder | None, _create_source_option("OAI: the order of the FFT bins. Default: detected.")
    ] = None,
    estimate: Annotated[
        ChannelEstimateType | None, _create_source_option("OAI: the channel estimate. Default: the smoothed one.")
    ] = None,
    log: Annotated[Path | None, _create_source_option("OCUDU: the log that describes the dump. Required.")] = None,
    cell_id: Annotated[
        int | None, _create_source_option("Aerial and OCUDU: the physical cell id or the sector, if there are several.")
    ] = None,
    imsi: Annotated[
        str | None,
        _create_source_option("Aerial: the UE's IMSI in the ue_map.csv beside the trace, in place of --rnti."),
    ] = None,
    tai_offset_s: Annotated[
        float | None, _create_source_option("Aerial: the seconds to subtract from its TAI stamps. Default: 37.")
    ] = None,
) -> None:
    """Save the CSI, odometry, ground truth and site file of a recording as an .npz file or a bag."""
    from nr_positioning.cli.captures import CaptureOptions, create_capture_opener
    from nr_positioning.recordings.reader import open_recording_groups
    from nr_positioning.recordings.selection import SourceSelection
    from nr_positioning.recordings.writer import write_recording
    from nr_positioning.sources.cell import parse_antenna_order

    cell_options = {
        "carrier_hz": carrier_hz,
        "subcarrier_spacing_hz": subcarrier_spacing_hz,
        "resource_blocks": resource_blocks,
        "antennas": antennas,
        "antenna_spacing_m": antenna_spacing_m,
        "rows": rows,
        "row_spacing_m": row_spacing_m,
        "polarisations": polarisations,
        "antenna_order": parse_antenna_order(antenna_order) if antenna_order else None,
        "timing": timing,
        "comb": comb,
        "ue_port": ue_port,
        "bin_order": bin_order,
        "estimate": estimate,
        "cell_id": cell_id,
        "tai_offset_s": tai_offset_s,
    }
    cell_parameters = {name: value for name, value in cell_options.items() if value is not None}
    selection = SourceSelection(ue, gnb, csi_topic, odometry, reference)
    capture_options = CaptureOptions(cell_parameters, rnti or (), imsi, log)
    open_if_capture = create_capture_opener(sources, capture_options, site, selection, out)
    groups = open_recording_groups(sources, site, selection, open_if_capture, require_single_gnb=True)
    if len(groups) > 1:
        raise RecordingError(
            f"{groups[0].segments[0].path} and {groups[1].segments[0].path} are separate recordings: "
            "convert them one at a time"
        )
    recording = groups[0].build_recording(selection)
    write_recording(recording, out)
    typer.echo(f"Wrote {recording.snapshot_count} snapshots to {out}")
