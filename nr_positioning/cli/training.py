"""The `pretrain`, `train`, `update` and `calibrate` commands, which write model files."""

import math
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nr_positioning.cli import options
from nr_positioning.cli.setting_names import format_cli_option
from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.errors import RecordingError, Refusal
from nr_positioning.core.messages import use_setting_formatter
from nr_positioning.core.site import Site
from nr_positioning.estimation.model.model import DEFAULT_MAX_RANGE_M, MAX_SUPPORTED_RANGE_M, Architecture
from nr_positioning.estimation.model.model_file import check_model_path, load_model, save_model

if TYPE_CHECKING:
    from nr_positioning.commissioning.occupancy_map import OccupancyMap
    from nr_positioning.recordings.selection import SourceSelection
    from nr_positioning.training.site_training import TrainingResult

_MIN_REACH_M = 5  # The lowest maximum range that --reach-m accepts. Assumed.

OutputModelOption = Annotated[Path, typer.Option(help="The model file to write. Only an earlier model is replaced.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed and data give the same model.")]
EffortOption = Annotated[  # The limits are assumed.
    float,
    typer.Option(
        min=0.001, max=4, help="Scales the amount of training data and the training time. 0.1 gives a usable draft."
    ),
]


@dataclass(frozen=True)
class SiteTrainingOptions:
    """The options that `train` and `update` share."""

    seed: SeedOption = 0
    effort: EffortOption = 1.0
    site: options.SiteOption = None
    ue: options.UeOption = None
    gnb: options.GnbOption = None
    csi_topic: options.CsiTopicOption = None
    odometry: options.OdometryOption = None

    def build_selection(self, reference: str | None) -> "SourceSelection":
        """Return the sources that these options select, with `reference` as that of the ground truth."""
        from nr_positioning.recordings.selection import SourceSelection

        return SourceSelection(self.ue, self.gnb, self.csi_topic, self.odometry, reference)


def pretrain_model(
    recording: Annotated[
        Path | None, typer.Argument(help="A recording of the target radio. Without one, the model is generic.")
    ] = None,
    *,
    out: OutputModelOption,
    seed: SeedOption = 0,
    effort: EffortOption = 1.0,
    reach_m: Annotated[
        float, typer.Option(min=_MIN_REACH_M, max=MAX_SUPPORTED_RANGE_M, help="The maximum range between gNB and UE.")
    ] = DEFAULT_MAX_RANGE_M,
    ue: options.UeOption = None,
    gnb: options.GnbOption = None,
    csi_topic: options.CsiTopicOption = None,
) -> None:
    """Adapt the default model to one radio and maximum range, with simulated data alone."""
    _require_torch()
    from nr_positioning.recordings.reader import read_snapshots
    from nr_positioning.recordings.selection import SourceSelection
    from nr_positioning.training.networks import pretraining

    check_model_path(out)
    if recording is None:
        save_model(pretraining.pretrain_generic_model(seed, effort, reach_m), out)
        typer.echo(f"Wrote {out}, for any radio.")
        return
    snapshots = read_snapshots(recording, selection=SourceSelection(ue, gnb, csi_topic))
    radio = next((snapshot.radio for snapshot in snapshots if snapshot.radio), None)
    if radio is None:
        raise RecordingError(f"no message in {recording} describes usable tones and antennas")
    save_model(pretraining.pretrain_radio_model(radio, seed, effort, reach_m), out)
    typer.echo(f"Wrote {out}, for {radio}.")


@options.expand_option_group
def train_model(
    recordings: options.RecordingsArgument,
    out: OutputModelOption,
    model: Annotated[Path | None, typer.Option(help="A pretrained model to use instead of the default model.")] = None,
    architecture: Annotated[
        Architecture, typer.Option(help="The network architecture. paper is that of the source paper.")
    ] = Architecture.ALIGNED,
    reference: options.ReferenceOption = None,
    map_file: Annotated[
        Path | None, typer.Option("--map", metavar="MAP.yaml", help="A Nav2 map, to whose walls the site is fitted.")
    ] = None,
    *,
    group_options: SiteTrainingOptions,
) -> None:
    """Train a site model on recordings with true positions or angles, with a reference pose, or with odometry alone."""
    _require_torch()
    from nr_positioning.commissioning.occupancy_map import read_occupancy_map
    from nr_positioning.evaluation.replay import open_other_gnb_recordings, open_recording_for_evaluation
    from nr_positioning.recordings.reader import open_recording_groups
    from nr_positioning.training import site_training
    from nr_positioning.training.model_origin import add_origins, add_registration
    from nr_positioning.training.summary import build_fitted_site, format_training_summary

    check_model_path(out)
    occupancy_map = read_occupancy_map(map_file) if map_file else None
    selection = group_options.build_selection(reference)
    training_recordings = []
    for group in open_recording_groups(recordings, group_options.site, selection):
        training_recordings.append(open_recording_for_evaluation(group, selection))
        training_recordings.extend(open_other_gnb_recordings(group, selection))
    result = site_training.train_site_model(
        training_recordings, load_model(model), architecture, group_options.seed, group_options.effort, occupancy_map
    )
    fitted_site = build_fitted_site(result)
    site_model = add_origins(result.model, training_recordings, recordings, fitted_site)
    save_model(add_registration(site_model, result.placement), out)
    with use_setting_formatter(format_cli_option):
        typer.echo(f"{format_training_summary(result)}\nWrote {out}.")
    if fitted_site:
        _write_site_file(fitted_site, out)
    _report_coverage(result, out.with_name(f"{out.stem}.coverage.png"), occupancy_map)


@options.expand_option_group
def update_model(
    recordings: options.RecordingsArgument,
    model: Annotated[Path, typer.Option(help="The site model to update.")],
    out: OutputModelOption,
    replace: Annotated[
        list[str] | None,
        typer.Option(metavar="GNB", help="A gNB with new hardware on its old mounting; may be repeated."),
    ] = None,
    *,
    group_options: SiteTrainingOptions,
) -> None:
    """Add a changed area, an antenna height, or a new or replaced gNB to a site model, and keep its frame."""
    _require_torch()
    from nr_positioning.evaluation.replay import open_other_gnb_recordings
    from nr_positioning.recordings.reader import open_recording_groups
    from nr_positioning.recordings.selection import NO_SOURCE
    from nr_positioning.training.model_origin import add_origins
    from nr_positioning.training.model_update import update_site_model

    check_model_path(out)
    old_model = load_model(model)
    selection = group_options.build_selection(reference=NO_SOURCE)
    group, *further_groups = open_recording_groups(recordings, group_options.site, selection)
    if further_groups:
        raise RecordingError("the recordings are separate runs: update the model with one at a time")
    run = [group.build_recording(selection), *open_other_gnb_recordings(group, selection)]
    result = update_site_model(run, old_model, replace or (), group_options.seed, group_options.effort)
    save_model(add_origins(result.model, result.recordings, recordings, result.site), out)
    typer.echo("\n".join([*result.summary_lines, f"Wrote {out}."]))
    if result.site != run[0].site:
        _write_site_file(result.site, out)


def calibrate_model(
    recording: options.RecordingArgument,
    model: Annotated[Path, typer.Option(help="The site model from before the gNB's calibration changed.")],
    out: OutputModelOption,
    site: options.SiteOption = None,
    ue: options.UeOption = None,
    gnb: options.GnbOption = None,
    csi_topic: options.CsiTopicOption = None,
    odometry: options.OdometryOption = None,
    reference: options.ReferenceOption = None,
) -> None:
    """Store a calibration correction in a site model. Otherwise the locator estimates it again at each start."""
    from nr_positioning.recordings.reader import open_recording
    from nr_positioning.recordings.selection import SourceSelection
    from nr_positioning.training.recalibration import recalibrate_model

    check_model_path(out)
    calibration_recording = open_recording(recording, site, SourceSelection(ue, gnb, csi_topic, odometry, reference))
    corrected_model, correction = recalibrate_model(calibration_recording, load_model(model))
    gnb_model = corrected_model.gnb_models[calibration_recording.gnb]
    save_model(corrected_model, out)
    rotation_std_deg = math.degrees(gnb_model.frame_uncertainty.rotation_std_rad)
    # The standard deviation is zero if no direction was fitted, which must not be reported as a perfect measurement.
    uncertainty_text = f", to ±{rotation_std_deg:.1f}°" if rotation_std_deg else ""
    typer.echo(f"Found {correction}.\nThe gNB frame is unchanged from training{uncertainty_text}.\nWrote {out}.")


def _write_site_file(fitted_site: Site, model_path: Path) -> None:
    """Write `fitted_site` to NAME.site.yaml, beside the model file NAME.model at `model_path`.

    An existing file is first copied to an unused backup name, such as NAME.site.old.yaml, so that the path always
    holds a complete site file.
    """
    from nr_positioning.recordings.output_paths import find_unused_path
    from nr_positioning.site_file import dump_site

    site_path = model_path.with_name(f"{model_path.stem}.site.yaml")
    if site_path.exists():
        backup_path = find_unused_path(site_path.with_suffix(".old.yaml"))
        with write_atomically(backup_path) as temporary_path:
            shutil.copy2(site_path, temporary_path)
        typer.echo(f"Moved the earlier site file to {backup_path}.")
    with write_atomically(site_path) as temporary_path:
        temporary_path.write_text(dump_site(fitted_site), encoding="utf-8")
    typer.echo(f"Wrote {site_path}: use it as the site file from now on.")


def _report_coverage(result: "TrainingResult", plot_path: Path, occupancy_map: "OccupancyMap | None") -> None:
    """Plot the area that the training data of `result` covers on `occupancy_map`, and print the assessment.

    If `plot_path` exists and is not an earlier plot, the plot gets an unused name beside it.
    """
    from nr_positioning.commissioning.plots import is_replaceable_plot, write_survey_coverage_plot
    from nr_positioning.recordings.output_paths import find_unused_path
    from nr_positioning.training.summary import compute_training_coverage, format_training_assessment

    coverage = compute_training_coverage(result, occupancy_map)
    if coverage:
        if not is_replaceable_plot(plot_path):
            plot_path = find_unused_path(plot_path)
        write_survey_coverage_plot(coverage, plot_path)
        typer.echo(f"Wrote {plot_path}, which shows the covered area.")
    with use_setting_formatter(format_cli_option):
        typer.echo(format_training_assessment(result, coverage))


def _require_torch() -> None:
    """Raise a `Refusal` unless the optional training dependencies are installed."""
    if not (find_spec("torch") and find_spec("onnx")):
        raise Refusal("training needs PyTorch and ONNX: in the project's directory, run pip install '.[train]'")
