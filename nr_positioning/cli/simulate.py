"""The `simulate` command."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from nr_positioning.cli import options
from nr_positioning.core.radio import (
    DEFAULT_TONE_SPACING_HZ,
    MAX_ANTENNA_COUNT,
    MAX_TONE_COUNT,
    MIN_ANTENNA_COUNT,
    MIN_TONE_COUNT,
    Radio,
)
from nr_positioning.core.snapshot import Timing
from nr_positioning.simulation.fault_injection import InjectedFault
from nr_positioning.simulation.scenario import Environment, Scenario

# The options take their defaults from this. Their limits are assumed.
_DEFAULTS = Scenario()
_DEFAULT_ANTENNA_COUNT, _DEFAULT_TONE_COUNT = _DEFAULTS.radio.shape


def _create_radio_option(description: str, **settings: Any) -> Any:
    """Create an option in the Radio help panel, with the help text `description` and typer's `settings`."""
    return typer.Option(help=description, rich_help_panel="Radio", **settings)


def _create_fault_option(description: str, **settings: Any) -> Any:
    """Create an option in the Fault injection help panel, with the help text `description` and typer's `settings`."""
    return typer.Option(help=description, rich_help_panel="Fault injection", **settings)


def write_simulated_recording(
    out: options.OutputRecordingArgument,
    duration_s: Annotated[float, typer.Option(help="The length of the recording.")] = _DEFAULTS.duration_s,
    rate_hz: Annotated[float, typer.Option(help="The rate of CSI, odometry and ground truth.")] = _DEFAULTS.rate_hz,
    seed: Annotated[int, typer.Option(help="Seeds the route, the odometry errors and the noise.")] = _DEFAULTS.seed,
    site_seed: Annotated[int, typer.Option(help="Seeds the array errors and the scatterers.")] = _DEFAULTS.site_seed,
    hall: Annotated[
        Environment,
        typer.Option(help="The building. warehouse has racks and a 60 s outage; large_warehouse has two gNBs."),
    ] = _DEFAULTS.hall,
    dense: Annotated[
        bool, typer.Option(help="Add dense multipath and weaken the walls' reflections, as in a furnished room.")
    ] = _DEFAULTS.has_dense_multipath,
    moved_fraction: Annotated[
        float, typer.Option(help="Move this fraction of the site's scatterers, as after racks have moved.")
    ] = _DEFAULTS.moved_fraction,
    handover: Annotated[bool, typer.Option(help="Of several gNBs, only the UE's serving cell receives it.")] = False,
    antenna_in_base: Annotated[
        tuple[float, float],
        typer.Option(metavar="X Y", min=-5, max=5, help="The UE antenna's position in the base frame, in metres."),
    ] = _DEFAULTS.antenna_in_base,
    antenna_height_m: Annotated[
        float, typer.Option(help="The UE antenna's height above the floor.")
    ] = _DEFAULTS.antenna_height_m,
    truth: Annotated[bool, typer.Option(help="Record the ground truth as well as the odometry.")] = True,
    gnb_pose: Annotated[bool, typer.Option(help="Write the gNB's pose_in_map to the site file.")] = True,
    pose_errors: Annotated[
        bool,
        typer.Option(help="Give that pose the errors of a tape measure and a compass: 0.2 m in x and y, and 2.5°."),
    ] = False,
    map_out: Annotated[
        Path | None, typer.Option(metavar="MAP.yaml", help="Also write a Nav2 map of the building to this new file.")
    ] = None,
    ue: Annotated[str, typer.Option(help="The UE's id.")] = _DEFAULTS.ue_id,
    gnb: Annotated[str, typer.Option(help="The gNB's name.")] = _DEFAULTS.gnb,
    timing: Annotated[Timing, _create_radio_option("What the absolute delay means.")] = _DEFAULTS.timing,
    snr_db: Annotated[
        tuple[float, float], _create_radio_option("Limits of each snapshot's random SNR.", metavar="LOW HIGH")
    ] = _DEFAULTS.snr_db,
    carrier_hz: Annotated[float, _create_radio_option("The centre frequency.", min=1e8)] = _DEFAULTS.radio.carrier_hz,
    antennas: Annotated[
        int, _create_radio_option("Antenna positions in each row.", min=MIN_ANTENNA_COUNT, max=MAX_ANTENNA_COUNT)
    ] = _DEFAULT_ANTENNA_COUNT,
    rows: Annotated[int, _create_radio_option("Rows of antennas.", min=1, max=MAX_ANTENNA_COUNT // 2)] = 1,
    polarisations: Annotated[int, _create_radio_option("1: vertical; 2: slanted by ±45°.", min=1, max=2)] = 1,
    tilt_deg: Annotated[float, _create_radio_option("The array's downtilt.", min=-90, max=90)] = 0.0,
    roll_deg: Annotated[float, _create_radio_option("The array's roll about its boresight.", min=-180, max=180)] = 0.0,
    antenna_spacing_m: Annotated[
        float | None, _create_radio_option("The distance between adjacent antennas. Default: half a wavelength.")
    ] = None,
    tones: Annotated[
        int, _create_radio_option("The number of pilot tones.", min=MIN_TONE_COUNT, max=MAX_TONE_COUNT)
    ] = _DEFAULT_TONE_COUNT,
    tone_spacing_hz: Annotated[
        float, _create_radio_option("The spacing of the pilot tones.")
    ] = DEFAULT_TONE_SPACING_HZ,
    delay_offset_ns: Annotated[
        float, _create_fault_option("Added to every delay, and not stated in the site file.")
    ] = 0.0,
    clock_offset_s: Annotated[
        float, _create_fault_option("The lag of the gNB's clock, not stated in the site file.")
    ] = 0.0,
    restart_at_s: Annotated[
        float | None, _create_fault_option("When the RF chains get random phases; 0 gives an uncalibrated array.")
    ] = None,
    restart_seed: Annotated[int, _create_fault_option("Seeds the phases after the restart.")] = _DEFAULTS.restart_seed,
    trouble: Annotated[
        InjectedFault, _create_fault_option("A fault to inject into the gNB or the channel.")
    ] = _DEFAULTS.injected_fault,
    trouble_at_s: Annotated[float, _create_fault_option("When that fault begins.")] = _DEFAULTS.fault_at_s,
    park_at_s: Annotated[float | None, _create_fault_option("When the robot stops permanently.")] = None,
    carry_at_s: Annotated[
        float | None, _create_fault_option("When the robot is kidnapped: moved without odometry.")
    ] = None,
    odometry_reset_at_s: Annotated[float | None, _create_fault_option("When the odometry restarts from zero.")] = None,
) -> None:
    """Write a simulated recording of a robot in a building."""
    from nr_positioning.recordings.writer import write_recording
    from nr_positioning.simulation import simulator, site_survey

    if not all(map(math.isfinite, (*snr_db, *antenna_in_base, delay_offset_ns, clock_offset_s, tilt_deg, roll_deg))):
        raise typer.BadParameter("SNRs, angles and offsets must be finite numbers")
    if map_out:
        site_survey.check_map_path(map_out)
    scenario = Scenario(
        duration_s=duration_s,
        rate_hz=rate_hz,
        seed=seed,
        site_seed=site_seed,
        hall=hall,
        handover=handover,
        has_dense_multipath=dense,
        moved_fraction=moved_fraction,
        timing=timing,
        radio=Radio.create_uniform(
            carrier_hz, antennas, tones, tone_spacing_hz, antenna_spacing_m, rows, polarisations
        ),
        tilt_rad=math.radians(tilt_deg),
        roll_rad=math.radians(roll_deg),
        snr_db=(min(snr_db), max(snr_db)),
        antenna_in_base=antenna_in_base,
        antenna_height_m=antenna_height_m,
        delay_offset_s=delay_offset_ns * 1e-9,
        clock_offset_s=clock_offset_s,
        restart_at_s=restart_at_s,
        restart_seed=restart_seed,
        injected_fault=trouble,
        fault_at_s=trouble_at_s,
        park_at_s=park_at_s,
        carry_at_s=carry_at_s,
        odometry_reset_at_s=odometry_reset_at_s,
        gnb=gnb,
        ue_id=ue,
    )
    recording, *other_gnb_recordings = simulator.simulate_gnb_recordings(scenario)
    if not truth:
        recording = replace(recording, reference=None)
    if pose_errors:
        recording = replace(recording, site=site_survey.add_pose_errors(recording.site))
    if not gnb_pose:
        gnbs_without_pose = {
            name: replace(settings, pose_in_map=None) for name, settings in recording.site.gnbs.items()
        }
        recording = replace(recording, site=replace(recording.site, gnbs=gnbs_without_pose))
    write_recording(recording, out, other_gnb_recordings)
    snapshot_count = sum(source.snapshot_count for source in (recording, *other_gnb_recordings))
    typer.echo(f"Wrote {snapshot_count} simulated snapshots to {out}")
    if map_out:
        site_survey.write_nav2_map(hall, map_out)
        typer.echo(f"Wrote the map {map_out}")
