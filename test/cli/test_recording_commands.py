"""Tests of `simulate`, `convert`, `locate` and `evaluate`, from the command line to their output files."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import user_bags
from command_line import run_command

from nr_positioning.core.errors import Refusal
from nr_positioning.recordings import msg
from nr_positioning.recordings.reader import open_recording
from nr_positioning.recordings.rosbag.bag_reader import BagReader
from nr_positioning.site_file import dump_site

NUMERIC_COLUMNS = "stamp_ns,x,y,cov_xx,cov_xy,cov_yy,angle_rad,range_m,valid"


def run_locate(output_directory, *arguments):
    """Run `locate` with `arguments`, and return the numeric columns of its CSV file."""
    run_command("locate", "--out", output_directory / "fixes.csv", *arguments)
    return np.genfromtxt(output_directory / "fixes.csv", delimiter=",", names=True, usecols=range(9))


def run_evaluate(output_directory, *arguments):
    """Run `evaluate` with `arguments` and return its metrics. The plots are not rendered, since that is slow."""
    with patch("matplotlib.backends.backend_agg.FigureCanvasAgg.print_png", lambda _, file, **__: file.write(b"png")):
        run_command("evaluate", "--out", output_directory, *arguments)
    return json.loads((output_directory / "metrics.json").read_text(), parse_constant=pytest.fail)


def read_bag_entries(bag_path, message_types=None):
    """Return the messages in `bag_path` as entries for `user_bags.write_bag`, optionally only `message_types`."""
    entries = [(*topic, log_ns, data) for topic, log_ns, data in BagReader(bag_path).read_messages(lambda _: True)]
    return entries if message_types is None else [entry for entry in entries if entry[1] in message_types]


def assert_consistency_report(metrics, output_directory):
    assert metrics["measure"] == "consistency"
    assert metrics["p50_m"] < 0.5
    assert "consistency, not accuracy" in (output_directory / "report.html").read_text()
    assert not (output_directory / "truth.tum").exists()


@pytest.fixture(scope="module")
def bag_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "bag"
    run_command("simulate", path, "--duration-s", 80, "--rate-hz", 4, "--antenna-in-base", 0.4, -0.1)
    return path


@pytest.fixture(scope="module")
def npz_path(bag_path):
    path = bag_path.with_name("recording.npz")
    run_command("convert", bag_path, path)
    return path


@pytest.fixture(scope="module")
def arrays(npz_path):
    """Return the recording's arrays as a user would supply them: with true positions, and without a site file."""
    names = ("csi", "frequency_hz", "antenna_position_m", "stamp_ns", "timing", "ue_z_m", "position_m")
    with np.load(npz_path) as npz_file:
        return {name: npz_file[name] for name in names}


@pytest.fixture(scope="module")
def minimal_arrays(arrays):
    """Return the radio's description and five timestamps."""
    return {name: arrays[name] for name in ("frequency_hz", "antenna_position_m")} | {"stamp_ns": np.arange(5)}


@pytest.fixture(scope="module")
def bag_fixes(bag_path, tmp_path_factory):
    return run_locate(tmp_path_factory.mktemp("fixes"), bag_path)


@pytest.fixture(scope="module")
def tracked_fixes(bag_path, tmp_path_factory):
    return run_locate(tmp_path_factory.mktemp("tracked_fixes"), bag_path, "--track")


@pytest.fixture(scope="module")
def bag_metrics(bag_path, tmp_path_factory):
    return run_evaluate(tmp_path_factory.mktemp("report"), bag_path)


@pytest.fixture(scope="module")
def gnb_bag_path(bag_path):
    """Return a bag with only what the gNB's host records."""
    return user_bags.write_bag(bag_path.with_name("gnb"), read_bag_entries(bag_path, (msg.CSI, msg.STRING)))


def test_bag_and_npz_give_same_fixes(bag_fixes, npz_path, arrays, tmp_path):
    npz_fixes = run_locate(tmp_path, npz_path)

    assert ",".join(bag_fixes.dtype.names) == NUMERIC_COLUMNS
    np.testing.assert_array_equal(bag_fixes["stamp_ns"], arrays["stamp_ns"])
    np.testing.assert_array_equal(npz_fixes.tolist(), bag_fixes.tolist())


def test_fixes_do_not_depend_on_antenna_or_tone_order(bag_fixes, arrays, tmp_path):
    antenna_order = [2, 0, 3, 1]
    shuffled_arrays = {
        "csi": arrays["csi"][:, antenna_order, ::-1].astype(complex),
        "frequency_hz": arrays["frequency_hz"][::-1],
        "antenna_position_m": arrays["antenna_position_m"][antenna_order],
    }
    np.savez(tmp_path / "shuffled.npz", **arrays | shuffled_arrays)

    fixes = run_locate(tmp_path, tmp_path / "shuffled.npz")

    np.testing.assert_allclose(fixes.tolist(), bag_fixes.tolist(), atol=1e-4)


def test_report_agrees_with_fixes_and_trajectories(npz_path, arrays, bag_fixes, bag_metrics, tmp_path):
    recording_path = shutil.copy(npz_path, tmp_path / "<script>$x.npz")  # a name that HTML must escape
    output_directory = tmp_path / "out"

    metrics = run_evaluate(output_directory, recording_path)

    assert metrics == bag_metrics
    assert metrics["measure"] == "accuracy"
    assert list(metrics["methods"]) == ["transformer", "first-path", "music"]
    assert metrics["p50_m"] < 0.5
    error_m = np.hypot(bag_fixes["x"] - arrays["position_m"][:, 0], bag_fixes["y"] - arrays["position_m"][:, 1])
    assert metrics["rmse_m"] == round(np.sqrt(np.mean(error_m[bag_fixes["valid"] == 1] ** 2)), 4)

    true_tum = np.loadtxt(output_directory / "truth.tum")
    estimated_tum = np.loadtxt(output_directory / "transformer.tum")
    difference_m = estimated_tum[:, 1:4] - true_tum[np.searchsorted(true_tum[:, 0], estimated_tum[:, 0]), 1:4]
    assert np.sqrt(np.mean(np.sum(difference_m**2, axis=1))) == pytest.approx(metrics["rmse_m"], abs=1e-4)

    html = (output_directory / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', html) == ["data:"] * 5
    assert "<script>" not in html


def test_tracked_evaluation_agrees_with_tracked_fixes(bag_path, tracked_fixes, tmp_path):
    metrics = run_evaluate(tmp_path, bag_path, "--track", "--skip-s", 30)

    assert (metrics["method"], metrics["snapshots"]) == ("tracked", 200)
    assert metrics["p90_m"] < 1
    assert 0 < metrics["degraded"] <= metrics["available"]
    assert f"degraded for {metrics['degraded']:.0%} of the time" in metrics["verdict"]
    assert tracked_fixes["valid"][120:].mean() == pytest.approx(metrics["available"])


def test_consistency_report_replaces_earlier_report_without_ground_truth(bag_path, tmp_path):
    run_evaluate(tmp_path, bag_path)

    metrics = run_evaluate(tmp_path, bag_path, "--reference", "none")

    assert_consistency_report(metrics, tmp_path)


def test_consistency_is_reported_without_gnb_pose(bag_path, tmp_path):
    site = open_recording(bag_path).site
    site_without_pose = replace(site, gnbs={"gnb": replace(site.get_gnb("gnb"), pose_in_map=None)})
    (tmp_path / "site.yaml").write_text(dump_site(site_without_pose))

    metrics = run_evaluate(tmp_path / "out", bag_path, "--site", tmp_path / "site.yaml")

    assert_consistency_report(metrics, tmp_path / "out")


def test_comparison_topic_is_scored(bag_path, tmp_path):
    reference = open_recording(bag_path).reference
    fused_entries = user_bags.create_pose_entries(
        "/odometry/fused",
        "map",
        msg.POSE_WITH_COVARIANCE,
        reference.stamp_ns[16:].tolist(),
        lambda stamp_ns: reference.interpolate_pose(np.array([stamp_ns]))[0] + [0.12, 0.16, 0],
    )
    # With ground truth, a second odometry topic must not require --odometry.
    wheel_entries = user_bags.create_pose_entries("/wheels", "odom", msg.ODOMETRY)
    extended_bag_path = user_bags.write_bag(tmp_path / "bag", read_bag_entries(bag_path), fused_entries, wheel_entries)

    metrics = run_evaluate(tmp_path / "out", extended_bag_path, "--compare", "/odometry/fused")

    topic_metrics = metrics["methods"]["/odometry/fused"]
    assert [topic_metrics[key] for key in ("available", "rmse_m", "inside_50", "inside_95")] == [0.95, 0.2, 0, 1]


def test_bags_from_two_hosts_are_merged(bag_path, gnb_bag_path, bag_metrics, tracked_fixes, tmp_path):
    robot_bag_path = user_bags.write_bag(tmp_path / "robot", read_bag_entries(bag_path, (msg.ODOMETRY, msg.POSE)))

    run_command("convert", robot_bag_path, gnb_bag_path, tmp_path / "merged.npz")
    fixes = run_locate(tmp_path, gnb_bag_path, robot_bag_path, "--track")

    assert run_evaluate(tmp_path / "out", robot_bag_path, gnb_bag_path) == bag_metrics
    assert run_evaluate(tmp_path / "out", tmp_path / "merged.npz") == bag_metrics
    np.testing.assert_array_equal(fixes.tolist(), tracked_fixes.tolist())


def test_tum_file_provides_ground_truth(bag_path, gnb_bag_path, bag_metrics, tmp_path):
    reference = open_recording(bag_path).reference
    x_m, y_m, yaw_rad = reference.pose.T
    z_qx_qy = np.zeros((len(yaw_rad), 3))
    tum_columns = [reference.stamp_ns / 1e9, x_m, y_m, z_qx_qy, np.sin(yaw_rad / 2), np.cos(yaw_rad / 2)]
    np.savetxt(tmp_path / "reference.tum", np.column_stack(tum_columns))

    metrics = run_evaluate(tmp_path / "out", gnb_bag_path, "--reference", tmp_path / "reference.tum")

    assert metrics == bag_metrics


def test_separate_recordings_are_scored_together_but_not_converted(arrays, bag_metrics, tmp_path):
    paths = [tmp_path / "early.npz", tmp_path / "late.npz"]
    for path, rows in zip(paths, (slice(None, 160), slice(160, None)), strict=True):
        np.savez(path, **arrays | {name: arrays[name][rows] for name in ("csi", "stamp_ns", "position_m")})

    metrics = run_evaluate(tmp_path / "out", *paths)
    fixes = run_locate(tmp_path, *paths)

    assert metrics["scored"] == 320
    assert metrics["p50_m"] == pytest.approx(bag_metrics["p50_m"], rel=0.1)
    np.testing.assert_array_equal(fixes["stamp_ns"], arrays["stamp_ns"])
    with pytest.raises(Refusal, match="separate recordings"):
        run_command("convert", *paths, tmp_path / "merged.npz")


def test_conjugated_csi_is_rejected_without_report(arrays, tmp_path):
    np.savez(tmp_path / "conjugated.npz", **arrays | {"csi": arrays["csi"].conj(), "timing": "unknown"})

    with pytest.raises(Refusal, match=r"mirror image.*conjugated"):
        run_evaluate(tmp_path / "out", tmp_path / "conjugated.npz")

    assert not (tmp_path / "out").exists()


def test_true_angles_give_only_angle_metrics(arrays, minimal_arrays, tmp_path):
    position_m = arrays["position_m"][:5]
    biased_aoa_rad = np.arcsin(position_m[:, 1] / np.linalg.norm(position_m, axis=1)) + np.radians(20)
    np.savez(tmp_path / "angles.npz", **minimal_arrays, csi=arrays["csi"][:5], angle_rad=biased_aoa_rad)

    metrics = run_evaluate(tmp_path / "out", tmp_path / "angles.npz")

    assert "p90_m" not in metrics
    assert metrics["angle_p50_deg"] == pytest.approx(20, abs=4)


def test_invalid_fixes_give_zero_availability(arrays, minimal_arrays, tmp_path):
    zero_csi = np.zeros_like(arrays["csi"][:5])
    np.savez(tmp_path / "zeros.npz", **minimal_arrays, csi=zero_csi, position_m=np.ones((5, 3)), ue_z_m=1)

    metrics = run_evaluate(tmp_path / "out", tmp_path / "zeros.npz")

    assert (metrics["available"], metrics["p90_m"], metrics["rmse_m"]) == (0, np.inf, None)
    assert metrics["methods"]["music"]["withheld"] == {"all_zero": 5}


def test_simulate_omits_ground_truth_and_gnb_pose(tmp_path):
    path = tmp_path / "recording.npz"

    run_command("simulate", path, "--duration-s", 1, "--no-truth", "--no-gnb-pose", "--antennas", 8)

    recording = open_recording(path)
    assert recording.reference is None
    assert recording.position_m is None
    assert recording.site.get_gnb("gnb").pose_in_map is None
    assert len(recording.odometry.pose) == 10
    assert next(recording.read_raw_snapshots()).csi.shape == (8, 1632)


def test_model_mismatch_preserves_earlier_fixes(tmp_path):
    run_command("simulate", tmp_path / "recording.npz", "--duration-s", 1, "--antennas", 8)
    earlier_text = f"{NUMERIC_COLUMNS}\n"
    (tmp_path / "fixes.csv").write_text(earlier_text)

    with pytest.raises(Refusal, match="site model was trained for"):
        run_locate(tmp_path, tmp_path / "recording.npz", "--model", Path(__file__).parents[1] / "released/hall.model")

    assert (tmp_path / "fixes.csv").read_text() == earlier_text


def test_evaluate_does_not_replace_unrelated_file(bag_path, tmp_path):
    (tmp_path / "report.html").write_text("unrelated")

    with pytest.raises(Refusal, match="not from an earlier evaluation"):
        run_evaluate(tmp_path, bag_path)

    assert (tmp_path / "report.html").read_text() == "unrelated"


def test_locate_in_map_frame_moves_positions_and_widens_covariance(bag_path, bag_fixes, tmp_path):
    site = open_recording(bag_path).site
    gnb = replace(site.get_gnb("gnb"), pose_in_map=(100.0, 50.0, np.pi), position_std_m=0.5)
    (tmp_path / "site.yaml").write_text(dump_site(replace(site, gnbs={"gnb": gnb})))

    fixes = run_locate(tmp_path, bag_path, "--frame", "map", "--site", tmp_path / "site.yaml")

    expected = np.array(bag_fixes.tolist()) * [1, -1, -1, 1, 1, 1, 1, 1, 1] + [0, 100, 50, 0.25, 0, 0.25, 0, 0, 0]
    np.testing.assert_allclose(fixes.tolist(), expected, atol=1e-3)


def test_locate_onto_its_input_exits_with_one_line_error(npz_path):
    command = [sys.executable, "-m", "nr_positioning.cli", "locate", npz_path, "--out", npz_path]

    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert result.returncode == 1
    assert re.fullmatch("nr-positioning: .* choose another name\n", result.stderr)
