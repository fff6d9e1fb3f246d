"""Files that commit 11079ea wrote must open without loss. README.md describes how each was made.

Expected values come from the stored files, read by NumPy, rosbags or `json`, and never from the product's own readers.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from command_line import run_command
from nr_positioning_msgs.msg import Paths
from rclpy.serialization import deserialize_message
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from nr_positioning.core.error_budget import RangeOrigin
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.evaluation.tracker_replay import track_fixes
from nr_positioning.localization.filter.tracker import Tracker
from nr_positioning.recordings.reader import open_recording
from nr_positioning.recordings.selection import SourceSelection
from nr_positioning.ros.common.conversions import parse_paths_message
from nr_positioning.ros.common.pose_store import PoseStore
from nr_positioning.site_file import read_site
from nr_positioning.training.networks.factory import build_network
from nr_positioning.training.networks.onnx_export import restore_network

FIXTURE_DIRECTORY = Path(__file__).parent
MODEL_PATH = FIXTURE_DIRECTORY / "warehouse.model"
BAG_PATH = FIXTURE_DIRECTORY / "warehouse_bag"
SITE_PATH = FIXTURE_DIRECTORY / "warehouse_site.yaml"
POSE_PATH = FIXTURE_DIRECTORY / "pose.json"
MESSAGE_DIRECTORY = FIXTURE_DIRECTORY.parents[1] / "nr_positioning_msgs/msg"

KEY_PREFIXES = {"west": "", "south": "other0/"}  # of each gNB's entries in the model file
SNAPSHOT_COUNT = 110  # for each gNB
PATHS_COUNT = 214
CHI2_95 = 5.991  # the 95% quantile of χ² with two degrees of freedom


def read_archive(path):
    """Return the entries of the model file at `path` by key, with each header parsed."""
    with np.load(path) as archive:
        return {key: json.loads(str(value)) if key.endswith("header") else value for key, value in archive.items()}


def read_upgraded_archive():
    """Return the entries of the released model as this release saves them: only the format's number differs."""
    entries = read_archive(MODEL_PATH)
    for prefix in KEY_PREFIXES.values():
        entries[f"{prefix}header"]["format_version"] = 3
    return entries


def write_archive(entries, path):
    encoded = {key: json.dumps(value) if key.endswith("header") else value for key, value in entries.items()}
    with path.open("wb") as file:
        np.savez(file, **encoded)


def find_changed_keys(actual, expected):
    """Return the keys that only one archive has, or whose values differ in type, shape or content."""

    def is_equal(key):
        if key.endswith("header"):
            return actual[key] == expected[key]
        return actual[key].dtype == expected[key].dtype and np.array_equal(actual[key], expected[key])

    return (actual.keys() ^ expected.keys()) | {key for key in actual.keys() & expected.keys() if not is_equal(key)}


def read_topic(topic):
    """Return (serialized bytes, message decoded by the bag's own definitions) for each message on `topic`."""
    with AnyReader([BAG_PATH]) as reader:
        (connection,) = reader.topics[topic].connections
        return [(data, reader.deserialize(data, connection.msgtype)) for _, _, data in reader.messages([connection])]


def get_stamp_ns(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def read_true_positions(gnb, stamps_ns):
    """Return the antenna's true positions in the frame of `gnb` at `stamps_ns`, [stamps, 2], in metres."""
    gnb_position, gnb_yaw_rad = {"west": (0.5 + 10j, 0.0), "south": (25 + 0.5j, math.pi / 2)}[gnb]
    antenna_in_base = 0.4 - 0.1j
    poses = {get_stamp_ns(message): message.pose for _, message in read_topic("/reference")}
    base = np.array([complex(poses[stamp].position.x, poses[stamp].position.y) for stamp in stamps_ns])
    heading = np.array([complex(poses[stamp].orientation.w, poses[stamp].orientation.z) ** 2 for stamp in stamps_ns])
    antenna = (base + heading * antenna_in_base - gnb_position) * np.exp(-1j * gnb_yaw_rad)
    return np.column_stack([antenna.real, antenna.imag])


def compute_metrics(fixes_path, gnb):
    rows = np.genfromtxt(fixes_path, delimiter=",", names=True, dtype=None, encoding="utf-8")
    assert len(rows) == SNAPSHOT_COUNT
    rows = rows[rows["valid"] == 1]
    error_m = np.column_stack([rows["x"], rows["y"]]) - read_true_positions(gnb, rows["stamp_ns"])
    covariance = np.column_stack([rows[f"cov_{axes}"] for axes in ("xx", "xy", "xy", "yy")]).reshape(-1, 2, 2)
    squared_distance = np.einsum("ni,nij,nj->n", error_m, np.linalg.inv(covariance), error_m)
    return {
        "valid_fraction": len(rows) / SNAPSHOT_COUNT,
        "inside_95_fraction": np.mean(squared_distance < CHI2_95),
        "median_error_m": np.median(np.linalg.norm(error_m, axis=1)),
        "p90_error_m": np.quantile(np.linalg.norm(error_m, axis=1), 0.9),
        "median_std_m": np.median(np.sqrt(rows["cov_xx"] + rows["cov_yy"])),
    }


def test_load_and_save_preserve_every_key(tmp_path):
    save_model(load_model(MODEL_PATH), tmp_path / "saved.model")

    assert find_changed_keys(read_archive(tmp_path / "saved.model"), read_upgraded_archive()) == set()


@pytest.mark.parametrize("gnb", KEY_PREFIXES)
def test_stored_scalars_load_into_their_fields(gnb):
    """A round trip cannot detect two keys that are swapped in both directions."""
    entries = read_archive(MODEL_PATH)
    prefix = KEY_PREFIXES[gnb]
    site_header = entries[f"{prefix}header"]["site"]

    model = load_model(MODEL_PATH).gnb_models[gnb]

    assert (model.gnb, model.timing, model.architecture, model.max_range_m) == (gnb, "one_way", "aligned", 72)
    mounting = model.height_layers[0].mounting
    assert mounting.ue_z_m == pytest.approx(-5.4)
    assert (mounting.tilt_rad, mounting.roll_rad) == pytest.approx((math.radians(8), math.radians(3)))
    assert model.calibration.delay_offset_s == entries[f"{prefix}calibration/delay_offset_s"]
    assert model.frame_uncertainty.rotation_std_rad == entries[f"{prefix}calibration/rotation_std_rad"]
    assert model.frame_uncertainty.scale_std == entries[f"{prefix}calibration/scale_std"]
    assert model.frame_uncertainty.distortion_std == entries[f"{prefix}calibration/bend_std"]
    assert model.std_scales.u == site_header["trust"]["sine_scale"]
    assert model.std_scales.v == site_header["trust"]["elevation_scale"]
    assert model.std_scales.range == site_header["trust"]["range_scale"]
    assert model.first_path.residual_power == site_header["trust"]["clutter"]
    assert model.first_path.power_fraction == site_header["trust"]["first_power"]
    assert model.first_path.u_error == site_header["trust"]["first_sine_error"]
    assert model.first_path.range_error_m == site_header["trust"]["first_range_error_m"]


def test_optional_keys_default_to_zero(tmp_path):
    calibration_keys = ["calibration/scale_std", "calibration/bend_std"]
    trust_keys = ["clutter", "first_power", "first_sine_error", "first_range_error_m"]
    entries = read_archive(MODEL_PATH)
    del entries["header"]["others"]
    for key in calibration_keys:
        del entries[key]
    for key in trust_keys:
        del entries["header"]["site"]["trust"][key]
    write_archive(entries, tmp_path / "early.model")

    save_model(load_model(tmp_path / "early.model"), tmp_path / "saved.model")

    saved = read_archive(tmp_path / "saved.model")
    assert saved["header"]["others"] == 0
    assert [saved[key] for key in calibration_keys] == [0, 0]
    assert [saved["header"]["site"]["trust"][key] for key in trust_keys] == [0, 0, 0, 0]


def test_format_1_values_survive_migration_to_format_2(tmp_path):
    original = read_archive(FIXTURE_DIRECTORY / "hall.model")
    original_site = original.pop("header")["site"]
    original["coverage0/widening"] = original.pop("coverage/widening")

    save_model(load_model(FIXTURE_DIRECTORY / "hall.model"), tmp_path / "migrated.model")
    save_model(load_model(tmp_path / "migrated.model"), tmp_path / "saved.model")

    saved = read_archive(tmp_path / "saved.model")
    header = saved["header"]
    assert find_changed_keys({key: saved[key] for key in original}, original) == set()
    assert (header["format_version"], header["experts_format"], header["reach_m"]) == (3, 1, 30)
    assert header["site"]["mountings"] == [[original_site["ue_z_m"], 0, 0]]
    for key in ("gnb", "timing", "architecture"):
        assert header["site"][key] == original_site[key], key
    for key in ("sine_scale", "range_scale", "max_sine_std", "max_range_std_m", "range_floor_m"):
        assert header["site"]["trust"][key] == original_site[key], key


@pytest.mark.parametrize("gnb", KEY_PREFIXES)
def test_locate_is_as_accurate_as_in_the_release(gnb, tmp_path):
    run_command("locate", BAG_PATH, "--model", MODEL_PATH, "--gnb", gnb, "--out", tmp_path / "fixes.csv")

    actual = compute_metrics(tmp_path / "fixes.csv", gnb)
    expected = compute_metrics(FIXTURE_DIRECTORY / f"warehouse_{gnb}_fixes.csv", gnb)
    assert expected["median_error_m"] < 0.5  # validates read_true_positions
    for name in ("valid_fraction", "inside_95_fraction"):
        assert actual[name] >= expected[name] - 0.05, name
    for name in ("median_error_m", "p90_error_m", "median_std_m"):
        assert actual[name] <= expected[name] * 1.1, name


@pytest.mark.parametrize("gnb", KEY_PREFIXES)
def test_weights_load_into_networks_that_match_the_onnx_graphs(gnb):
    """Further training starts from the weights, whose stored names are the attribute names of the PyTorch modules."""
    model = load_model(MODEL_PATH).gnb_models[gnb]
    rng = np.random.default_rng(0)

    for expert in (*model.pretrained_networks, *model.networks):
        session = onnxruntime.InferenceSession(expert.onnx_graph)
        feature_count = session.get_inputs()[0].shape[1]
        features = rng.normal(scale=0.3, size=(3, feature_count)).astype(np.float32)
        (expected,) = session.run(["answer"], {"features": features})

        network = restore_network(expert, build_network(model.architecture))

        actual = network(torch.from_numpy(features)).detach().numpy()
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("gnb", KEY_PREFIXES)
def test_calibrate_changes_only_the_calibration_of_the_selected_gnb(gnb, tmp_path):
    run_command("calibrate", BAG_PATH, "--model", MODEL_PATH, "--gnb", gnb, "--out", tmp_path / "calibrated.model")

    calibrated = read_archive(tmp_path / "calibrated.model")
    original = read_upgraded_archive()
    prefix = f"{KEY_PREFIXES[gnb]}calibration/"
    assert {key for key in find_changed_keys(calibrated, original) if not key.startswith(prefix)} == set()
    phase_change_rad = calibrated[f"{prefix}chain_phase_rad"] - original[f"{prefix}chain_phase_rad"]
    assert abs(phase_change_rad).max() < math.radians(3)  # the simulated array did not change


def test_model_id_matches_the_stored_fixes():
    """The tracker uses a model's multipath map only for fixes that carry the id of that model."""
    (stored_id,) = {message.model_id for _, message in read_topic("/nr_fix")}

    assert load_model(MODEL_PATH).matches_id(stored_id)
    assert not load_model(FIXTURE_DIRECTORY / "hall.model").matches_id(stored_id)


@pytest.mark.parametrize(("topic", "type_name"), [("/csi", "Csi"), ("/nr_fix", "Fix"), ("/nr_paths", "Paths")])
def test_stored_type_hash_matches_the_current_definition(topic, type_name):
    """`ros2 bag play` matches types by this hash."""
    typestore = get_typestore(Stores.ROS2_JAZZY)
    for path in MESSAGE_DIRECTORY.glob("*.msg"):
        typestore.register(get_types_from_msg(path.read_text(), f"nr_positioning_msgs/msg/{path.stem}"))

    with AnyReader([BAG_PATH]) as reader:
        (connection,) = reader.topics[topic].connections

    assert connection.digest == typestore.hash_rihs01(f"nr_positioning_msgs/msg/{type_name}")


def test_stored_paths_decode_to_their_values():
    messages = read_topic("/nr_paths")
    assert len(messages) == PATHS_COUNT

    for data, expected in messages:
        fix = parse_paths_message(deserialize_message(data, Paths))

        assert (fix.stamp_ns, fix.gnb) == (get_stamp_ns(expected.fix), expected.fix.header.frame_id)
        assert (fix.reason or "") == expected.fix.reason
        for name in (
            *("ue_id", "valid", "angle_rad", "angle_std_rad", "rotation_std_rad", "range_m", "range_std_m"),
            *("bearing_only", "site_trained", "region", "snr_db", "model_id"),
        ):
            np.testing.assert_equal(getattr(fix, name), getattr(expected.fix, name), name)
        position = expected.fix.position
        np.testing.assert_array_equal(fix.position_m, [position.x, position.y, position.z])
        np.testing.assert_array_equal(fix.covariance_m2.ravel(), expected.fix.covariance)
        assert (fix.error_budget.range_origin is RangeOrigin.TOA) == expected.timed
        assert fix.paths.direction_cosine_v == expected.elevation
        assert fix.paths.direction_cosine_v_std == expected.elevation_std
        assert fix.error_budget.calibration_rotation_std_rad == expected.check_std_rad
        np.testing.assert_array_equal(fix.paths.reflections.ravel(), expected.echoes)


def test_stored_paths_are_tracked():
    fixes = [parse_paths_message(deserialize_message(data, Paths)) for data, _ in read_topic("/nr_paths")]
    recording = open_recording(BAG_PATH, selection=SourceSelection(gnb="west"))

    tracked = track_fixes(fixes, recording.odometry, recording.site, load_model(MODEL_PATH))

    valid_fixes = [fix for fix in tracked if fix.valid and fix.gnb == "west"]
    true_positions_m = read_true_positions("west", [fix.stamp_ns for fix in valid_fixes])
    error_m = np.linalg.norm([fix.position_m[:2] for fix in valid_fixes] - true_positions_m, axis=1)
    assert len(valid_fixes) >= 0.9 * len(read_topic("/nr_tracked_pose"))
    assert np.quantile(error_m, 0.9) < 0.3


def test_pose_file_restores_the_pose_under_the_same_site_file():
    tracker = Tracker(read_site(SITE_PATH))

    restored = PoseStore(POSE_PATH, tracker.gnb_poses).load_pose()

    assert restored.pose.tolist() == json.loads(POSE_PATH.read_text())["pose"]


def test_pose_file_is_ignored_after_a_gnb_moved():
    site = read_site(SITE_PATH)
    moved_gnb = replace(site.gnbs["south"], pose_in_map=(24.0, 0.5, math.pi / 2))
    tracker = Tracker(replace(site, gnbs=site.gnbs | {"south": moved_gnb}))

    assert PoseStore(POSE_PATH, tracker.gnb_poses).load_pose() is None
