"""The summary, the map markers and the link statistics of a report, on CSI computed from the signal model."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from plane_waves import RADIO, SPEED_OF_LIGHT_M_S, generate_complex_noise, generate_plane_wave
from typer.testing import CliRunner

from nr_positioning.cli.main import app
from nr_positioning.core.errors import Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.recording import Recording
from nr_positioning.core.site import Gnb, Robot, Site
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.integrity.online_calibrator import CalibrationEvent, CalibrationEventKind
from nr_positioning.estimation.locator import Method
from nr_positioning.evaluation.acceptance import AcceptanceResult
from nr_positioning.evaluation.evaluation import evaluate_recording, merge_evaluations
from nr_positioning.evaluation.ground_truth import GroundTruthSource
from nr_positioning.evaluation.report import summary
from nr_positioning.evaluation.report.findings import format_summary
from nr_positioning.evaluation.report.plots import errors, maps, radio
from nr_positioning.evaluation.report.plots.common import render_png
from nr_positioning.recordings.writer import write_recording

SNAPSHOT_COUNT = 100
INDICES = np.arange(SNAPSHOT_COUNT)
STAMP_NS = 10**9 + INDICES * 10**8
ROUTE_M = np.column_stack([np.linspace(6, 14, SNAPSHOT_COUNT), 3 * np.sin(np.linspace(0, 3, SNAPSHOT_COUNT))])
ROUTE_BY_GNB_M = {"west": ROUTE_M, "south": np.column_stack([ROUTE_M[:, 1] + 9, 10 - ROUTE_M[:, 0]])}
SITE = Site({"west": Gnb(2.5, pose_in_map=(0, 0, 0)), "south": Gnb(2.5, pose_in_map=(10, -9, np.pi / 2))}, Robot(0.5))


def create_recording(gnb="west", noise_only_indices=(), received_indices=INDICES, gain=1, timing=Timing.ONE_WAY):
    """Create a recording of `ROUTE_M` with a complete reference. `gain` broadcasts to [snapshots, antennas]."""
    gain = np.broadcast_to(gain, (SNAPSHOT_COUNT, RADIO.shape[0]))
    snapshots = []
    for index in map(int, received_indices):
        csi = generate_complex_noise(RADIO.shape, 20, index)
        if index not in noise_only_indices:
            csi = csi + gain[index, :, None] * generate_plane_wave([*ROUTE_BY_GNB_M[gnb][index], -2])
        snapshots.append(Snapshot(int(STAMP_NS[index]), csi, RADIO, timing, gnb=gnb))
    step_x_m, step_y_m = np.gradient(ROUTE_M, axis=0).T
    reference = Trajectory(STAMP_NS, np.column_stack([ROUTE_M, np.arctan2(step_y_m, step_x_m)]), "map")
    return Recording(lambda: iter(snapshots), len(snapshots), SITE, gnb, reference=reference)


def evaluate_first_path(recording, *other_gnb_recordings):
    return evaluate_recording(recording, method=Method.FIRST_PATH, other_gnb_recordings=other_gnb_recordings)


def replace_primary_estimates(evaluation, **changes):
    estimates = replace(evaluation.primary_estimates, **changes)
    return replace(evaluation, estimates_by_method={evaluation.primary_method: estimates})


def get_marker_positions(figure, label):
    """Return the points with `label` in the second panel of `figure`."""
    (line,) = (line for line in figure.axes[1].lines if line.get_label() == label)
    return line.get_xydata()


@pytest.fixture(scope="module")
def nominal_evaluation():
    return evaluate_first_path(create_recording())


@pytest.fixture(scope="module")
def signal_loss_evaluation():
    """Evaluate a recording whose last 30% has no signal."""
    return evaluate_first_path(create_recording(noise_only_indices=range(70, 100)))


def test_accurate_fixes_are_rated_good(nominal_evaluation):
    expected = r"Good: 90% of the snapshots have a fix within 0\.0\d m of the ground truth"

    assert re.match(expected, format_summary(nominal_evaluation))


def test_fixes_that_miss_their_target_are_not_rated_good(nominal_evaluation):
    acceptance = AcceptanceResult.from_evaluation(nominal_evaluation, target_m=0.001)

    assert format_summary(nominal_evaluation, acceptance).startswith("Rough: ")


def test_misleading_fixes_are_rated_unreliable(nominal_evaluation):
    position_m = nominal_evaluation.primary_estimates.position_m + np.array([3, 0])

    text = format_summary(replace_primary_estimates(nominal_evaluation, position_m=position_m))

    assert text.startswith("Do not rely on these fixes: 100% have an error over 1 m")


def test_small_errors_outside_ellipses_are_rated_overconfident(nominal_evaluation):
    evaluation = replace_primary_estimates(
        nominal_evaluation,
        position_m=ROUTE_M + np.array([0.2, 0]),
        covariance_m2=np.tile(np.eye(2) / 1e3, (SNAPSHOT_COUNT, 1, 1)),
    )

    assert re.match(r"Overconfident: .* within 0.20 m .* contain only 0%", format_summary(evaluation))


def test_unknown_timing_is_rated_by_angle():
    evaluation = evaluate_first_path(create_recording(timing=Timing.UNKNOWN))

    assert re.match(r"Bearings only: .* within 0\.\d\d° .* add `use_tracker`", format_summary(evaluation))


def test_infinite_percentile_is_explained(signal_loss_evaluation):
    text = format_summary(signal_loss_evaluation)
    header, primary_row, *_ = summary.build_method_metrics_table(signal_loss_evaluation)

    assert text.startswith("Gaps: only 70% of the snapshots have a fix")
    assert "30% are invalid, mostly as no_signal" in text
    assert primary_row[header.index("p90 (m)")] == "over 10% invalid"
    assert primary_row[header.index("p50 (m)")].startswith("0.0")
    assert not re.search(r"\b(inf|nan)\b", summary.format_text_report(signal_loss_evaluation))


def test_signal_loss_is_marked_although_tracker_is_exact(signal_loss_evaluation):
    all_valid = np.full(SNAPSHOT_COUNT, "", object)
    exact_estimates = replace(signal_loss_evaluation.primary_estimates, reason=all_valid, position_m=ROUTE_M)
    estimates_by_method = {"tracked": exact_estimates} | signal_loss_evaluation.estimates_by_method

    figure = maps.plot_trajectory(replace(signal_loss_evaluation, estimates_by_method=estimates_by_method))

    marker_x_m = get_marker_positions(figure, "no_signal")[:, 0]
    np.testing.assert_allclose([marker_x_m.min(), marker_x_m.max()], ROUTE_M[[70, -1], 0], atol=0.4)


def test_csi_outage_is_reported_and_marked():
    evaluation = evaluate_first_path(create_recording(received_indices=[*range(30), *range(70, 100)]))

    assert "No CSI came from the gNB for 4 s" in format_summary(evaluation)
    marker_x_m = get_marker_positions(maps.plot_trajectory(evaluation), "no CSI")[:, 0]
    assert ROUTE_M[30, 0] < marker_x_m.min() < marker_x_m.max() < ROUTE_M[70, 0]
    merged = merge_evaluations([evaluation, evaluation])
    assert merged.primary_gnb.link_statistics.outage_duration_s == pytest.approx(8.2)


@pytest.mark.parametrize("received_indices", [range(50), range(50, 100)], ids=["stops_early", "starts_late"])
def test_outage_at_either_end_ranks_above_invalid_fixes(received_indices):
    recording = create_recording(noise_only_indices=range(0, 100, 12), received_indices=received_indices)

    assert "No CSI came from the gNB for 5 s" in format_summary(evaluate_first_path(recording))


def test_summary_names_gnb_with_wrong_yaw():
    west = create_recording("west")
    south = create_recording("south")
    rotated_site = replace(SITE, gnbs=SITE.gnbs | {"south": Gnb(2.5, pose_in_map=(10, -9, np.pi / 2 + 0.1))})

    correct_text = format_summary(evaluate_first_path(west, south))
    rotated_text = format_summary(evaluate_first_path(west, replace(south, site=rotated_site)))

    assert "Do not rely" not in correct_text
    assert re.match(r"Good: 90% of the snapshots of gNB west .* Do not rely on gNB south", rotated_text)


@pytest.mark.parametrize("west_indices", [range(40), range(60, 100)], ids=["starts_west", "starts_south"])
def test_whole_run_is_scored_across_handover(tmp_path, west_indices):
    west = create_recording("west", received_indices=west_indices)
    south_indices = np.setdiff1d(INDICES, west_indices)
    south = create_recording("south", received_indices=south_indices, noise_only_indices=range(40, 60))
    write_recording(west, tmp_path / "bag", [south])

    arguments = ["evaluate", str(tmp_path / "bag"), "--method", "first-path", "--out", str(tmp_path / "out")]
    CliRunner().invoke(app, arguments, catch_exceptions=False)

    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["scored"], metrics["available"]) == (100, 0.8)
    assert metrics["p50_m"] < 0.1
    assert metrics["verdict"].startswith("Gaps: only 80% of the snapshots have")
    assert "No CSI" not in metrics["verdict"]
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out/truth.tum")[:, 1:3], ROUTE_M, atol=1e-5)


def test_wrong_antenna_spacing_is_named():
    stated_radio = Radio(RADIO.frequency_hz, RADIO.antenna_position_m * 1.25)
    recording = create_recording()
    snapshots = [replace(snapshot, radio=stated_radio) for snapshot in recording.read_raw_snapshots()]

    text = format_summary(evaluate_first_path(replace(recording, read_raw_snapshots=lambda: iter(snapshots))))

    assert "all sines of the AoA are 0.80 of the true ones" in text


def test_wrong_gnb_yaw_is_measured_but_within_its_stated_uncertainty():
    site = replace(SITE, gnbs={"west": Gnb(2.5, pose_in_map=(0, 0, 0.05), yaw_std_rad=0.05)})

    text = format_summary(evaluate_first_path(replace(create_recording(), site=site)))

    assert re.match(
        r"Good: .* ellipses contain 100%. The positions are off by -2.9° about the gNB and by 0.0\d m", text
    )


def test_cause_is_not_guessed_without_ground_truth(nominal_evaluation):
    evaluation = replace_primary_estimates(nominal_evaluation, position_m=ROUTE_M + np.array([3, 0]))
    evaluation = replace(evaluation, ground_truth_source=GroundTruthSource.FITTED_ODOMETRY)

    assert format_summary(evaluation).endswith("unknown without ground truth: give checkpoints with `reference`.")
    assert not AcceptanceResult.from_evaluation(evaluation, target_m=100).has_passed


def test_csi_outage_fails_acceptance_test(nominal_evaluation):
    evaluation = evaluate_first_path(create_recording(received_indices=range(60)))

    assert AcceptanceResult.from_evaluation(nominal_evaluation, target_m=0.1).has_passed
    assert not AcceptanceResult.from_evaluation(evaluation, target_m=0.1).has_passed


def test_map_marks_only_positions_without_fix_from_any_gnb():
    west = create_recording("west", noise_only_indices=range(70, 100))
    south = create_recording("south", noise_only_indices=[*range(20), *range(85, 100)])

    evaluation = evaluate_first_path(west, south)

    availability = [row[:2] for row in summary.build_gnb_metrics_table(evaluation)[1:]]
    assert availability == [["west", "70.0%"], ["south", "65.0%"]]
    assert get_marker_positions(maps.plot_trajectory(evaluation), "no_signal")[:, 0].min() > ROUTE_M[85, 0]
    south_valid_m = get_marker_positions(maps.plot_gnb_availability(evaluation), "valid")
    np.testing.assert_allclose(south_valid_m, ROUTE_M[20:85], atol=1e-9)


def test_channel_samples_give_levels_in_recording_order_and_paths():
    gain_db = np.array([0, -3, 0, 0])
    permuted_radio = Radio(RADIO.frequency_hz, RADIO.antenna_position_m[[2, 0, 3, 1]])
    csi = generate_plane_wave([8, 6, 0], permuted_radio) + 0.3 * generate_plane_wave([24, -7, 0], permuted_radio)
    csi = csi / np.linalg.norm(csi, axis=1, keepdims=True) * 40 * 10 ** (gain_db[:, None] / 20)
    snapshots = [
        Snapshot(index * 10**8, csi + generate_complex_noise(RADIO.shape, 30, index), permuted_radio)
        for index in range(10)
    ]

    evaluation = evaluate_recording(Recording(lambda: iter(snapshots), len(snapshots)))

    samples = evaluation.primary_gnb.link_statistics.channel_samples
    np.testing.assert_allclose(samples.compute_level_percentiles_db()[1], gain_db, atol=0.05)
    np.testing.assert_allclose(np.sin(samples.angle_rad[:, :2]), [[0.6, -0.28]] * 10, atol=0.02)
    np.testing.assert_allclose(samples.delay_s[:, 1] * SPEED_OF_LIGHT_M_S, 15, atol=0.2)


def test_chain_phase_step_appears_in_phase_residual():
    phase_rad = np.zeros((SNAPSHOT_COUNT, 4))
    phase_rad[50:] = [0.6, -0.6, -0.6, 0.6]  # orthogonal to a linear gradient, so no AoA explains any of it

    evaluation = evaluate_recording(replace(create_recording(gain=np.exp(1j * phase_rad)), reference=None))

    samples = evaluation.primary_gnb.link_statistics.channel_samples
    np.testing.assert_allclose(np.angle(samples.first_path_residual), phase_rad, atol=0.05)
    assert "all fixes of the gNB are invalid as uncalibrated" in format_summary(evaluation)


def test_summary_gives_time_of_last_calibration_correction(signal_loss_evaluation):
    gnb = signal_loss_evaluation.primary_gnb
    reason = np.full(SNAPSHOT_COUNT, "", object)
    reason[10] = "phases_changed"  # a false alarm
    reason[50:80] = "phases_changed"
    kind_by_index = {
        60: CalibrationEventKind.RECALIBRATION,
        80: CalibrationEventKind.RECALIBRATION,
        90: CalibrationEventKind.DRIFT,
    }
    events = [CalibrationEvent(STAMP_NS[index], "any text", kind) for index, kind in kind_by_index.items()]
    link = replace(gnb.link_statistics, estimates=replace(gnb.estimates, reason=reason), calibration_events=events)

    text = format_summary(replace(signal_loss_evaluation, gnb_evaluations=[replace(gnb, link_statistics=link)]))

    assert re.search(r"corrected online at 8 s; .* for 3 s in total", text)


def test_parked_robot_without_ground_truth_gives_link_report(tmp_path):
    parked_odometry = Trajectory(STAMP_NS, np.tile([1.0, 2.0, 0.3], (SNAPSHOT_COUNT, 1)), "odom")
    recording = replace(create_recording(gain=[1, 1, 1, 0]), reference=None, odometry=parked_odometry, site=Site())
    write_recording(recording, tmp_path / "parked.npz")

    arguments = ["evaluate", str(tmp_path / "parked.npz"), "--out", str(tmp_path / "out")]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output

    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert re.match(r"Not scored: .* the signal is missing on antenna 3,", output)
    assert metrics["verdict"] in output
    assert metrics["measure"] is None
    assert metrics["gnbs"]["west"]["dead_antennas"] == [3]
    assert {"p90_m", "angle_p90_deg"}.isdisjoint(metrics)
    image_titles = re.findall(r'<img alt="(.*?)"', (tmp_path / "out/report.html").read_text())
    assert image_titles == ["Antennas and paths", "Signal and calibration over time"]


def test_scoring_error_suggests_link_report():
    with pytest.raises(Refusal, match=r"needs the heights.*`reference='none'` `odometry='none'`"):
        evaluate_recording(replace(create_recording(), site=Site()))


def test_scoring_error_of_secondary_gnb_is_warning_without_suggestion(caplog):
    evaluation = evaluate_first_path(create_recording("west"), replace(create_recording("south"), site=Site()))

    (message,) = (message for message in caplog.messages if "not scored" in message)
    assert re.fullmatch(r"gNB south is not scored: scoring needs the heights .* with `site`", message)
    assert [gnb.ground_truth.has_positions for gnb in evaluation.gnb_evaluations] == [True, False]


def test_all_artists_are_inside_their_figures(signal_loss_evaluation):
    link = signal_loss_evaluation.primary_gnb.link_statistics
    figures = [
        maps.plot_trajectory(signal_loss_evaluation),
        maps.plot_gnb_availability(signal_loss_evaluation),
        errors.plot_error_distributions(signal_loss_evaluation),
        errors.plot_covariance_consistency(signal_loss_evaluation),
        radio.plot_antenna_levels_and_paths(link.channel_samples),
        radio.plot_link_time_series(signal_loss_evaluation, link, link.channel_samples),
    ]

    for figure in figures:
        render_png(figure)
        bounding_box = figure.get_tightbbox()
        assert (bounding_box.min >= 0).all()
        assert (bounding_box.max <= figure.get_size_inches()).all()
