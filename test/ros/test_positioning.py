"""The positioning node: its outputs, diagnostics, UE selection and robustness to malformed CSI."""

import math
import time
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import Point, PolygonStamped, PoseWithCovarianceStamped
from monitored_sites import get_site_model, simulate_site
from nr_positioning_msgs.msg import Csi, Fix, Measurement
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import serialize_message
from rosgraph_msgs.msg import Clock
from tf_messages import LATCHED_QOS

from nr_positioning.core.errors import Refusal
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.locator import Locator
from nr_positioning.estimation.model.model_file import save_model
from nr_positioning.ros.common.conversions import (
    create_csi_message,
    create_header,
    get_stamp_ns,
    parse_fix_message,
    parse_measurement_message,
)
from nr_positioning.ros.positioning.node import MAX_BATCH_SIZE, PositioningNode
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording

# With these, results depend neither on the default model's weights nor on the CPU load.
DETERMINISTIC_PARAMETERS = {"method": "first-path", "max_age_s": 600}
FLEET_SITE_YAML = """
gnbs: {north: {height_m: 2.5, calibrated: true}, south: {height_m: 2.5, calibrated: true}}
robot: {antenna_height_m: 0.6}
fleet: {tug: {namespace: /tug}, lift: {namespace: lift, antenna_height_m: 1.0}}
"""
EXTREME_VALUES = [0.0, -1.0, np.nan, np.inf, 1e-300, 1e300, 3e38, 2.565e9, 1e3]


class PositioningHarness:
    """A positioning node, a CSI publisher, and the fixes and poses received from the node."""

    def __init__(self, ros, site_path, namespace="", qos=5000, **parameters):
        self._ros = ros
        self.node = ros.start_node(PositioningNode, namespace, site=site_path, **DETERMINISTIC_PARAMETERS | parameters)
        self.poses = ros.subscribe(PoseWithCovarianceStamped, f"{namespace}/nr_pose")
        self.fixes = ros.subscribe(Fix, f"{namespace}/nr_fix")
        self.csi_publisher = ros.create_publisher(Csi, f"{namespace}/csi", qos)

    def publish_snapshots(self, snapshots, **field_overrides):
        """Publish `snapshots`, each with `field_overrides` applied."""
        for snapshot in snapshots:
            self.csi_publisher.publish(create_csi_message(replace(snapshot, **field_overrides)))

    def locate_snapshots(self, snapshots, **field_overrides):
        """Publish `snapshots` and return the Fix message of each."""
        previous_count = len(self.fixes)
        self.publish_snapshots(snapshots, **field_overrides)
        self._ros.wait_until(lambda: len(self.fixes) == previous_count + len(snapshots))
        return self.fixes[previous_count:]

    def wait_for_status(self, text=""):
        """Return the node's next status whose message contains `text`."""
        return self._ros.wait_for_status_text(self.node.get_fully_qualified_name(), text)


@pytest.fixture
def harness(ros, sim_site_path):
    return PositioningHarness(ros, sim_site_path)


@pytest.fixture
def fleet_site_path(tmp_path):
    path = tmp_path / "fleet.yaml"
    path.write_text(FLEET_SITE_YAML)
    return path


def assert_valid_pose(message):
    """Assert that the pose `message` is finite, with a symmetric positive definite covariance."""
    position = message.pose.pose.position
    covariance = message.pose.covariance.reshape(6, 6)
    assert np.isfinite([position.x, position.y, position.z, *covariance.flat]).all()
    assert (covariance == covariance.T).all()
    assert np.linalg.eigvalsh(covariance).min() > 0


def test_measurements_carry_library_error_budget(ros, sim_site_path, recording, snapshots):
    messages = ros.subscribe(Measurement, "nr_measurement")
    harness = PositioningHarness(ros, sim_site_path, method="transformer")
    expected_fixes = [fix for fix in Locator.load().locate_all(recording.iterate_snapshots()) if fix.paths]
    assert len(expected_fixes) > 40

    harness.locate_snapshots(snapshots)
    fixes = [parse_measurement_message(message) for message in ros.wait_for_messages(messages, len(expected_fixes))]

    for fix, expected_fix in zip(fixes, expected_fixes, strict=True):
        np.testing.assert_equal(vars(fix.error_budget), vars(expected_fix.error_budget))
        np.testing.assert_equal(vars(fix.paths), vars(expected_fix.paths))


def test_node_output_equals_library_output(ros, sim_site_path, recording, snapshots):
    harness = PositioningHarness(ros, sim_site_path, "/agv1", method="transformer")
    expected_fixes = list(Locator.load().locate_all(recording.iterate_snapshots()))
    valid_fixes = [fix for fix in expected_fixes if fix.valid]
    assert len(valid_fixes) > 40

    messages = harness.locate_snapshots(snapshots)
    poses = ros.wait_for_messages(harness.poses, len(valid_fixes))

    for message, fix in zip(messages, expected_fixes, strict=True):
        np.testing.assert_equal(vars(parse_fix_message(message)), vars(fix) | {"paths": None, "error_budget": None})
    for pose, fix in zip(poses, valid_fixes, strict=True):
        assert (get_stamp_ns(pose), pose.header.frame_id) == (fix.stamp_ns, "gnb")
        assert pose.pose.pose.position.y == fix.position_m[1]
        np.testing.assert_array_equal(pose.pose.covariance.reshape(6, 6)[:2, :2], fix.covariance_m2)
        assert_valid_pose(pose)


def test_best_effort_publisher_is_supported(ros, sim_site_path, snapshots):
    harness = PositioningHarness(ros, sim_site_path, qos=qos_profile_sensor_data)
    assert harness.locate_snapshots(snapshots[:1])[0].valid


def test_sector_polygon_is_latched(ros, harness, snapshots):
    harness.locate_snapshots(snapshots[:1])

    (sector,) = ros.wait_for_messages(ros.subscribe(PolygonStamped, "sector", LATCHED_QOS))

    last_vertex = sector.polygon.points[-1]
    assert sector.header.frame_id == "gnb"
    assert math.atan2(last_vertex.y, last_vertex.x) == pytest.approx(math.radians(60), abs=0.02)


def test_faulty_csi_gives_invalid_fix_with_reason(ros, harness, snapshots):
    valid_csi = snapshots[0].csi
    csi_by_reason = {
        Reason.NOT_FINITE: valid_csi * np.nan,
        Reason.ALL_ZERO: valid_csi * 0,
        Reason.NO_SIGNAL: np.random.default_rng(0).normal(size=(*valid_csi.shape, 2)).view(complex)[..., 0],
        Reason.DEAD_ANTENNA: valid_csi * [[1], [0], [0], [0]],
        Reason.DUPLICATED_ANTENNA: valid_csi[[0, 1, 1, 3]],
        Reason.WRONG_LENGTH: valid_csi[:, 1:],
        "": valid_csi,
    }

    fixes = harness.locate_snapshots([replace(snapshots[0], csi=csi) for csi in csi_by_reason.values()])

    assert [fix.reason for fix in fixes] == list(csi_by_reason)
    assert harness.wait_for_status("fixes are invalid").values["withheld_dead_antenna"] == "1"
    assert len(ros.wait_for_messages(harness.poses)) == 1


def test_diagnostics_report_missing_publisher(ros, sim_site_path):
    ros.start_node(PositioningNode, site=sim_site_path, csi_timeout_s=0.1)

    message = ros.wait_for_status("/positioning").message

    assert message.startswith("no CSI on /csi: nothing publishes it")
    assert "sim:=true" in message


def test_diagnostics_report_silent_publisher_and_stale_stamps(ros, sim_site_path, snapshots):
    harness = PositioningHarness(ros, sim_site_path, csi_timeout_s=600)
    harness.wait_for_status("its publisher sends no messages")

    harness.locate_snapshots(snapshots[:3], stamp_ns=time.time_ns() + 10**9 // 2)
    assert harness.wait_for_status().values["valid"] == "3"

    harness.locate_snapshots(snapshots[3:12])
    assert harness.wait_for_status("stamps are behind").level == DiagnosticStatus.WARN


def test_site_without_heights_gives_aoa_but_no_pose(ros, snapshots):
    harness = PositioningHarness(ros, site_path="", require_calibration=False, csi_timeout_s=600)

    (fix,) = harness.locate_snapshots(snapshots[:1])
    harness.wait_for_status("give the heights")

    assert fix.valid
    assert np.isfinite(fix.angle_rad)
    assert np.isnan(fix.position.x)
    assert not harness.poses


def test_publisher_can_restart_with_different_radio(ros, sim_site_path, snapshots):
    scenario = Scenario(radio=Radio.create_uniform(column_count=8), start_ns=10**18)
    eight_antenna_snapshot = next(simulate_recording(scenario).read_raw_snapshots())
    harness = PositioningHarness(ros, sim_site_path, method="transformer", csi_timeout_s=600)
    assert any(fix.valid for fix in harness.locate_snapshots(snapshots[:9]))

    ros.node.destroy_publisher(harness.csi_publisher)
    harness.csi_publisher = ros.create_publisher(Csi, "csi")

    assert harness.locate_snapshots([eight_antenna_snapshot])[0].valid
    assert any(fix.valid for fix in harness.locate_snapshots(snapshots[:9]))


def test_rf_chain_phase_errors_are_reported(ros, sim_site_path, snapshots):
    harness = PositioningHarness(ros, sim_site_path, method="transformer", csi_timeout_s=600)
    chain_gains = np.exp([[0], [2j], [0], [-1j]])

    fixes = harness.locate_snapshots([replace(snapshot, csi=snapshot.csi * chain_gains) for snapshot in snapshots])

    assert fixes[-1].reason == Reason.UNCALIBRATED
    status = harness.wait_for_status("uncalibrated")
    assert (status.level, status.values["calibration_gnb"]) == (DiagnosticStatus.ERROR, "uncalibrated")


def test_model_mismatch_is_reported_although_later_csi_matches(ros, sim_site_path, snapshots):
    harness = PositioningHarness(ros, sim_site_path, csi_timeout_s=600)
    sparse_radio = Radio.create_uniform(tone_count=16, tone_spacing_hz=5.76e6)  # its ranges repeat every 52 m
    mismatched = replace(snapshots[0], radio=sparse_radio, csi=snapshots[0].csi[:, :16])

    fixes = harness.locate_snapshots([mismatched, snapshots[1]])

    assert [fix.reason for fix in fixes] == [Reason.WRONG_MODEL, ""]
    assert harness.wait_for_status("ranges repeat every 52 m").level == DiagnosticStatus.ERROR


def test_repeated_csi_is_invalid_and_reported(ros, sim_site_path, snapshots):
    harness = PositioningHarness(ros, sim_site_path, csi_timeout_s=600)

    fixes = harness.locate_snapshots(snapshots[:4], csi=snapshots[0].csi)

    assert [fix.reason for fix in fixes] == [""] + [Reason.REPEATED_CSI] * 3
    status = harness.wait_for_status("repeats earlier CSI")
    assert (status.level, status.values["withheld_repeated_csi"]) == (DiagnosticStatus.ERROR, "3")
    assert len(ros.wait_for_messages(harness.poses)) == 1


def test_fixes_of_undeclared_array_are_invalid_by_default(ros, tmp_path, snapshots):
    site_path = tmp_path / "site.yaml"
    site_path.write_text("gnbs: {gnb: {height_m: 2.5}}\nrobot: {antenna_height_m: 0.6}\n")
    harness = PositioningHarness(ros, site_path, csi_timeout_s=600)

    fixes = harness.locate_snapshots(snapshots[:3])

    assert {fix.reason for fix in fixes} == {Reason.UNDECLARED}
    assert all(fix.snr_db > 10 and np.isnan(fix.position.x) and np.isnan(fix.angle_rad) for fix in fixes)
    assert harness.wait_for_status("calibrated: true").level == DiagnosticStatus.ERROR


@pytest.mark.parametrize("clock_offset_s", [0, 3e6], ids=["same_clock", "clock_far_ahead"])
def test_outlier_stamps_do_not_block_later_fixes(ros, harness, snapshots, clock_offset_s):
    offsets_s = [0, 0, -100, 3600, 0.1, -1e9, 1e8, 0.2]
    stamps_ns = [time.time_ns() + round((clock_offset_s + offset_s) * 1e9) for offset_s in offsets_s]
    restamped = [replace(snapshots[index], stamp_ns=stamp_ns) for index, stamp_ns in enumerate(stamps_ns)]

    fixes = harness.locate_snapshots(restamped)

    assert [fix.reason for fix in fixes] == ["", "", "", Reason.BAD_STAMP, "", "", Reason.BAD_STAMP, ""]
    assert len(ros.wait_for_messages(harness.poses, 6)) == 6
    assert max(map(get_stamp_ns, harness.poses)) == stamps_ns[-1]


def test_looped_bag_gives_identical_fixes(ros, sim_site_path, snapshots):
    harness = PositioningHarness(ros, sim_site_path, use_sim_time=True)
    clock_publisher = ros.create_publisher(Clock, "/clock")

    def locate_at_stamp(snapshot):
        clock_publisher.publish(Clock(clock=create_header(snapshot.stamp_ns, "").stamp))
        ros.wait_until(lambda: harness.node.get_time_ns() == snapshot.stamp_ns)
        return harness.locate_snapshots([snapshot])[0]

    first_pass_fixes = [locate_at_stamp(snapshot) for snapshot in snapshots[::29]]
    second_pass_fixes = [locate_at_stamp(snapshot) for snapshot in snapshots[::29]]

    assert second_pass_fixes == first_pass_fixes
    assert [fix.valid for fix in second_pass_fixes] == [True] * 3


def test_only_configured_ue_is_located(ros, sim_site_path, snapshots):
    harness = PositioningHarness(ros, sim_site_path, ue_id="b")

    harness.publish_snapshots(snapshots[:3], ue_id="a")
    assert harness.wait_for_status("check ue_id").values["other_ues"] == "a"

    harness.locate_snapshots(snapshots[:2], ue_id="b")
    assert [fix.ue_id for fix in harness.fixes] == ["b", "b"]


def test_ambiguous_ues_are_ignored(ros, harness, snapshots, monkeypatch):
    monkeypatch.setattr("nr_positioning.ros.common.ue_selection.AMBIGUITY_TIMEOUT_S", 600)
    harness.locate_snapshots(snapshots[:1], ue_id="a")

    for ue_id in ("b", "a", "b", "a"):
        harness.publish_snapshots(snapshots[:1], ue_id=ue_id)
    status = ros.wait_for_status("/positioning", lambda status: status.values.get("ignored") == "4")

    assert status.message == "several UEs are received ('a', 'b'): set ue_id"
    assert len(harness.fixes) == 1


def test_one_node_per_gnb_locates_each_robot_of_fleet(ros, fleet_site_path, snapshots):
    gnb_ids = ("north", "south")
    parameters = DETERMINISTIC_PARAMETERS | {"site": fleet_site_path, "fleet": True}
    for gnb_id in gnb_ids:
        ros.start_node(PositioningNode, namespace=gnb_id, remappings={"csi": "/csi"}, gnb=gnb_id, **parameters)
    tug_poses = ros.subscribe(PoseWithCovarianceStamped, "/tug/nr_pose")
    lift_poses = ros.subscribe(PoseWithCovarianceStamped, "/lift/nr_pose")
    csi_publisher = ros.create_publisher(Csi, "csi", subscriber_count=2)

    for stamp_ns, ue_id in enumerate(["unknown", "tug", "lift"]):
        for gnb_id in gnb_ids:
            csi_publisher.publish(create_csi_message(replace(snapshots[0], ue_id=ue_id, gnb=gnb_id, stamp_ns=stamp_ns)))
    ros.wait_until(lambda: len(tug_poses) == len(lift_poses) == 2)

    for poses, stamp_ns, z_m in [(tug_poses, 1, -1.9), (lift_poses, 2, -1.5)]:
        actual = {(pose.header.frame_id, get_stamp_ns(pose), pose.pose.pose.position.z) for pose in poses}
        assert actual == {("north", stamp_ns, z_m), ("south", stamp_ns, z_m)}


@pytest.mark.parametrize("namespace", ["", "north"])
def test_fleet_topics_follow_remappings(ros, fleet_site_path, namespace):
    node = ros.start_node(PositioningNode, namespace, {"nr_pose": "radio/pose"}, site=fleet_site_path, fleet=True)

    topics = {publisher.topic_name for publisher in node.publishers}
    assert {"/tug/radio/pose", "/lift/radio/pose", "/tug/nr_fix"} <= topics


def test_namespace_selects_ue_of_fleet(ros, fleet_site_path, snapshots):
    harness = PositioningHarness(ros, fleet_site_path, "/lift", csi_timeout_s=600)

    harness.publish_snapshots(snapshots[:1], ue_id="tug", gnb="north")

    assert harness.locate_snapshots(snapshots[:1], ue_id="lift", gnb="north")[0].ue_id == "lift"
    assert not harness.locate_snapshots(snapshots[:1], ue_id="lift", gnb="west")[0].valid
    assert harness.wait_for_status("lists only north, south")


def test_overload_starves_no_ue_and_counts_drops(ros, fleet_site_path, snapshots, monkeypatch):
    locate_batch = Locator.locate_batch

    def locate_batch_slowly(locator, batch, *arguments):
        time.sleep(0.1 * len(batch))
        return locate_batch(locator, batch, *arguments)

    monkeypatch.setattr(Locator, "locate_batch", locate_batch_slowly)
    ros.start_node(PositioningNode, site=fleet_site_path, fleet=True, max_age_s=2.0)
    tug_fixes = ros.subscribe(Fix, "/tug/nr_fix")
    lift_fixes = ros.subscribe(Fix, "/lift/nr_fix")
    csi_publisher = ros.create_publisher(Csi, "csi")

    def is_processing_complete(status):
        return int(status.values["dropped"]) + len(tug_fixes) + len(lift_fixes) == len(snapshots) + 1

    for snapshot in snapshots:
        csi_publisher.publish(create_csi_message(replace(snapshot, ue_id="tug", gnb="north")))
    csi_publisher.publish(create_csi_message(replace(snapshots[0], ue_id="lift", gnb="north")))
    ros.wait_for_status("/positioning", is_processing_complete)

    assert len(lift_fixes) == 1
    assert 0 < len(tug_fixes) <= 2 * MAX_BATCH_SIZE


@pytest.mark.parametrize(
    ("parameters", "expected_pattern"),
    [
        pytest.param({"fleet": True}, "lists no fleet", id="no_fleet"),
        pytest.param({"method": "magic"}, "one of", id="unknown_method"),
        pytest.param({"site": "absent.yaml"}, "absent.yaml", id="missing_site"),
    ],
)
def test_invalid_parameters_are_rejected_at_startup(ros, parameters, expected_pattern):
    with pytest.raises(Refusal, match=expected_pattern):
        ros.start_node(PositioningNode, **parameters)


def corrupt_csi_message(rng, message):
    """Corrupt one randomly chosen part of the CSI `message` in place."""
    value = float(rng.choice(EXTREME_VALUES))
    iq = np.array(message.iq)
    with np.errstate(all="ignore"):
        match rng.integers(10):
            case 0:
                setattr(message, rng.choice(["carrier_hz", "tone_spacing_hz"]), value)
            case 1:
                message.run_offset_hz = [value] * rng.integers(3)
            case 2:
                message.run_length = [int(rng.choice([0, 1, 816, 2**32 - 1]))] * rng.integers(3)
            case 3:
                message.antenna_positions = [*message.antenna_positions[: rng.integers(5)], Point(y=value)]
            case 4:
                message.timing = int(rng.choice([0, 2, 3, 255]))
            case 5:
                message.header.stamp.sec = int(rng.choice([-(2**31), 2**31 - 1]))
                message.header.stamp.nanosec = 2**32 - 1
            case 6:
                iq = iq[: rng.integers(len(iq) + 1)]
            case 7:
                iq[rng.random(len(iq)) < rng.choice([1e-3, 0.5, 1])] = value
            case 8:
                iq = iq * np.float32(10.0 ** rng.uniform(-46, 39))
            case 9:
                iq = rng.integers(2**32, size=len(iq), dtype=np.uint32).view(np.float32)
    message.iq = array("f", iq.tobytes())


@pytest.mark.parametrize("method", ["transformer", "first-path", "music"])
def test_fuzzed_csi_produces_only_valid_poses(ros, sim_site_path, snapshots, method):
    rng = np.random.default_rng(0)
    harness = PositioningHarness(ros, sim_site_path, method=method, ue_id="agv")
    harness.locate_snapshots(snapshots[:1])

    for expected_fix_count in range(2, 300):
        message = create_csi_message(snapshots[expected_fix_count % len(snapshots)])
        for _ in range(rng.integers(1, 3)):
            corrupt_csi_message(rng, message)
        harness.csi_publisher.publish(serialize_message(message)[: rng.integers(8, 200)])
        harness.csi_publisher.publish(message)
        ros.wait_for_messages(harness.fixes, expected_fix_count)

    assert all(fix.valid == (fix.reason == "") for fix in harness.fixes)
    assert len(harness.poses) > 10
    for pose in harness.poses:
        assert_valid_pose(pose)
    assert any(fix.valid for fix in harness.locate_snapshots(snapshots))


def test_executable_runs_without_torch_and_exits_cleanly(ros, sim_site_path, snapshots):
    process = ros.spawn_node(
        "positioning", "agv1", {"csi": "/cell/csi"}, site=sim_site_path, max_age_s=600, mdoel="typo"
    )
    fixes = ros.subscribe(Fix, "/agv1/nr_fix")
    csi_publisher = ros.create_publisher(Csi, "/cell/csi")

    ros.publish_until(lambda: csi_publisher.publish(create_csi_message(snapshots[0])), lambda: fixes)

    assert np.isfinite(fixes[0].angle_rad)
    assert "torch" not in Path(f"/proc/{process.pid}/maps").read_text()
    process.interrupt()
    assert "unknown parameters: mdoel" in process.read_log()


def test_executable_rejects_corrupt_model_by_name(ros, tmp_path):
    model_path = tmp_path / "corrupt.model"
    model_path.write_bytes(b"PK\x03\x04 truncated")

    process = ros.spawn_node("positioning", model=model_path)

    assert process.wait_for_exit() == 1
    assert "corrupt.model" in process.read_log()
    assert "Traceback" not in process.read_log()


def test_calibration_correction_survives_restart_of_node(ros, sim_site_path, tmp_path):
    save_model(get_site_model("one_way"), tmp_path / "site.model")
    snapshots = list(simulate_site("one_way", restart_at_s=0, duration_s=30).iterate_snapshots())
    parameters = {"method": "transformer", "model": str(tmp_path / "site.model")}
    parameters["calibration_file"] = str(tmp_path / "calibration.json")
    first_harness = PositioningHarness(ros, sim_site_path, "/first", **parameters)
    first_fixes = first_harness.locate_snapshots(snapshots)

    first_harness.node.close()
    second_fixes = PositioningHarness(ros, sim_site_path, "/second", **parameters).locate_snapshots(snapshots[:15])

    assert first_fixes[14].reason == Reason.PHASES_CHANGED
    assert second_fixes[0].reason == Reason.UNCONFIRMED
    assert second_fixes[14].valid
