"""Files that users stored with the first release still open completely. README.md says how each file was made."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from command_line import run_command
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from nr_positioning import Refusal, read_snapshots
from nr_positioning.recordings.reader import open_recording
from nr_positioning.site_file import read_site

DATA_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = DATA_DIRECTORY.parents[1]
RECORDING_NAMES = [pytest.param("recorded", id="bag"), pytest.param("recorded.npz", id="npz")]
RELEASED_P90_M = 0.3218  # of the first-path method on those recordings
NEES_95 = 5.991  # the 95% quantile of the χ² distribution with two degrees of freedom


def compute_fix_metrics(csv_path, true_position_m):
    """Return the availability and the errors of the fixes in `csv_path` against `true_position_m`, [fixes, 3]."""
    rows = np.genfromtxt(csv_path, delimiter=",", names=True)
    is_valid = rows["valid"] == 1
    rows = rows[is_valid]
    true_position_m = true_position_m[is_valid]
    error_m = np.column_stack([rows["x"], rows["y"]]) - true_position_m[:, :2]
    covariance_m2 = np.column_stack([rows[f"cov_{axes}"] for axes in ("xx", "xy", "xy", "yy")]).reshape(-1, 2, 2)
    nees = np.einsum("ni,nij,nj->n", error_m, np.linalg.inv(covariance_m2), error_m)
    true_angle_rad = np.arcsin(true_position_m[:, 1] / np.linalg.norm(true_position_m, axis=1))
    return {
        "valid_fraction": is_valid.mean(),
        "range_fraction": np.mean(rows["bearing_only"] == 0),
        "inside_95_fraction": np.mean(nees < NEES_95),
        "mean_m": np.mean(np.linalg.norm(error_m, axis=1)),
        "p90_m": np.quantile(np.linalg.norm(error_m, axis=1), 0.9),
        "angle_p90_rad": np.quantile(abs(rows["angle_rad"] - true_angle_rad), 0.9),
    }


def test_site_file_keeps_all_values():
    site = read_site(DATA_DIRECTORY / "site.yaml")

    north = site.gnbs["north"]
    assert (north.height_m, north.tilt_rad, north.roll_rad) == pytest.approx((3.2, math.radians(10), math.pi))
    assert (north.clock_offset_s, north.delay_offset_s) == pytest.approx((-0.25, 1e-7))
    assert north.pose_in_map == pytest.approx((12.5, -4, math.pi / 2))
    assert site.gnbs["south"].height_m is None
    tug = site.fleet["007"]
    assert (tug.antenna_height_m, tug.antenna_in_base, tug.namespace) == (1.5, (0.4, -0.1), "/tug")
    lift = site.fleet["008"]
    assert (lift.antenna_height_m, lift.antenna_in_base, lift.namespace) == (2.1, (0, 0.3), "/lift")
    assert (site.frames.map, site.frames.odom, site.frames.base) == ("world", "wheels", "base_footprint")


@pytest.mark.parametrize("recording_name", RECORDING_NAMES)
def test_recording_keeps_all_data(recording_name, caplog):
    expected = np.load(DATA_DIRECTORY / "recorded.npz")

    recording = open_recording(DATA_DIRECTORY / recording_name)
    snapshots = list(read_snapshots(DATA_DIRECTORY / recording_name))

    np.testing.assert_array_equal([snapshot.csi for snapshot in snapshots], expected["csi"])
    np.testing.assert_array_equal([snapshot.stamp_ns for snapshot in snapshots], expected["stamp_ns"])
    np.testing.assert_array_equal(snapshots[0].radio.frequency_hz, expected["frequency_hz"])
    assert (snapshots[0].ue_id, snapshots[0].timing) == ("agv", "one_way")
    np.testing.assert_allclose(recording.odometry.pose, expected["odometry_pose"], atol=1e-9)
    true_position_m = recording.compute_true_positions(expected["stamp_ns"])
    np.testing.assert_allclose(true_position_m, expected["position_m"][:, :2], atol=1e-9)
    assert not caplog.text


@pytest.mark.parametrize("recording_name", RECORDING_NAMES)
def test_recording_evaluates_to_released_accuracy(recording_name, tmp_path):
    run_command("evaluate", DATA_DIRECTORY / recording_name, "--method", "first-path", "--out", tmp_path / "report")

    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert (metrics["measure"], metrics["snapshots"]) == ("accuracy", 100)
    assert metrics["scored"] >= 95
    assert metrics["p90_m"] < RELEASED_P90_M * 1.2


@pytest.mark.parametrize("topic", ["/sim/pose", "/sim/tracked_pose"])
def test_released_output_topic_is_rejected_as_reference(topic, tmp_path):
    bag_path = DATA_DIRECTORY / "recorded"

    with pytest.raises(Refusal, match="the 5G fixes"):
        run_command("evaluate", bag_path, "--method", "first-path", "--reference", topic, "--out", tmp_path / "report")


@pytest.mark.parametrize(("bag_name", "message_name"), [("recorded", "Csi"), ("recorded", "Fix"), ("scores", "Score")])
def test_stored_message_has_current_type_hash(bag_name, message_name):
    """`ros2 bag play` matches message types by this hash."""
    message_type = f"nr_positioning_msgs/msg/{message_name}"
    typestore = get_typestore(Stores.ROS2_JAZZY)
    typestore.register(get_types_from_msg((REPOSITORY_ROOT / f"{message_type}.msg").read_text(), message_type))

    with AnyReader([DATA_DIRECTORY / bag_name]) as reader:
        (connection,) = (connection for connection in reader.connections if connection.msgtype == message_type)
        messages = [typestore.deserialize_cdr(data, message_type) for _, _, data in reader.messages([connection])]

    assert connection.digest == typestore.hash_rihs01(message_type)
    assert len(messages) == 100


def test_format_1_site_model_keeps_released_accuracy(tmp_path):
    """The model's timing is unknown, so its ranges come from the reflections."""
    recording_path = DATA_DIRECTORY / "hall_drive.npz"
    true_position_m = np.load(recording_path)["position_m"]
    released = compute_fix_metrics(DATA_DIRECTORY / "hall_fixes.csv", true_position_m)

    run_command("locate", recording_path, "--model", DATA_DIRECTORY / "hall.model", "--out", tmp_path / "fixes.csv")

    current = compute_fix_metrics(tmp_path / "fixes.csv", true_position_m)
    for name in ("valid_fraction", "range_fraction", "inside_95_fraction"):
        assert current[name] >= released[name] - 0.05, name
    for name in ("mean_m", "p90_m", "angle_p90_rad"):
        assert current[name] <= released[name] * 1.1, name
