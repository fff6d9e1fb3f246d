"""The oai_bridge node against a mock OAI gNB on the loopback interface."""

import signal
import socket
import time
from dataclasses import replace

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from nr_positioning_msgs.msg import Csi, Fix
from nr_positioning_msgs.srv import BindUe
from oai_gnb import CELL_PARAMETERS, FIELDS_2025, MockGnb, OaiRelease, scale_to_int16

from nr_positioning.core.errors import Refusal
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.locator import Locator
from nr_positioning.recordings.csi_message import parse_csi_message
from nr_positioning.ros.common.conversions import create_pose_message, get_stamp_ns
from nr_positioning.ros.oai_bridge import OaiBridgeNode
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording

BRIDGE = "/oai_bridge"
FLEET_SITE_YAML = """
gnbs: {north: {height_m: 2.5, calibrated: true}}
robot: {antenna_height_m: 0.5}
fleet: {007: {namespace: /tug}, 008: {namespace: /lift}}
"""
HEIGHT_DIFFERENCE_M = 2.0  # between the gNB and the robot's antenna in FLEET_SITE_YAML
DRAIN_TIMEOUT_S = 60
RADIO = Radio.create_uniform()
# Plane waves from 30 degrees left and right of boresight.
LEFT_CSI = 1000 * RADIO.compute_steering_vector(np.full((1632, 2), (0.5, 0))).T
RIGHT_CSI = 1000 * RADIO.compute_steering_vector(np.full((1632, 2), (-0.5, 0))).T


@pytest.fixture
def gnb(monkeypatch):
    """Provide a mock gNB, and assert afterwards that the bridge kept to the tracer protocol."""
    monkeypatch.setattr("nr_positioning.sources.client.RECONNECT_DELAY_S", 0.05)
    monkeypatch.setattr("nr_positioning.sources.oai.connection.IDLE_TIMEOUT_S", 600)
    gnb = MockGnb()
    yield gnb
    gnb.close()
    assert gnb.protocol_violations == []


@pytest.fixture
def fleet_site_path(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text(FLEET_SITE_YAML)
    return path


def start_bridge(ros, gnb, /, **parameters):
    """Start a bridge that connects to `gnb`, and return the list that receives its CSI messages."""
    csi_messages = ros.subscribe(Csi, "csi")
    ros.start_node(OaiBridgeNode, host="127.0.0.1", port=gnb.port, **CELL_PARAMETERS, **parameters)
    ros.wait_until(lambda: all(subscription.get_publisher_count() for subscription in ros.node.subscriptions))
    return csi_messages


def bind_ue(ros, rnti, ue_id):
    return ros.call_service(BindUe, f"{BRIDGE}/bind_ue", rnti=rnti, ue_id=ue_id)


def wait_for_values(ros, **expected_values):
    """Return the bridge's next status that contains all `expected_values`."""
    return ros.wait_for_status(BRIDGE, lambda status: expected_values.items() <= status.values.items())


def classify_message(message):
    """Return the UE id of the CSI `message`, and whether it holds LEFT_CSI ("left") or RIGHT_CSI ("right")."""
    csi = parse_csi_message(message).csi
    return message.ue_id, "left" if np.angle(csi[1, 0] / csi[0, 0]) > 0 else "right"


def compute_line_of_sight_csi(position_m):
    """Return the one-way CSI, [antennas, tones], of a UE at `position_m`, (x, y) in the gNB frame."""
    range_m = np.linalg.norm([*position_m, HEIGHT_DIFFERENCE_M])
    delay_response = np.exp(-2j * np.pi * (RADIO.frequency_hz - RADIO.carrier_hz) * range_m / SPEED_OF_LIGHT_M_PER_S)
    steering_vector = RADIO.compute_steering_vector(np.array([position_m[1] / range_m, 0]))
    return 1000 * np.outer(steering_vector, delay_response)


def test_bridge_and_positioning_processes_match_library(ros, gnb):
    scenario = Scenario(duration_s=20, rate_hz=2, snr_db=(10, 25), timing=Timing.UNKNOWN)
    snapshots = list(simulate_recording(scenario).read_raw_snapshots())
    expected_angles_rad = [fix.angle_rad if fix.valid else np.nan for fix in Locator.load().locate_all(snapshots)]
    fixes = ros.subscribe(Fix, "nr_fix")
    bridge = ros.spawn_node("oai_bridge", host="127.0.0.1", port=gnb.port, single_ue="agv", **CELL_PARAMETERS)
    positioning = ros.spawn_node("positioning", require_calibration=False)
    ros.wait_until(gnb.tracing_started.is_set)
    ros.publish_until(lambda: gnb.send_srs_occasion(LEFT_CSI), lambda: fixes)

    angles_rad = []
    for snapshot in snapshots:
        stamp_ns = time.time_ns()
        gnb.send_srs_occasion(scale_to_int16(snapshot.csi), stamp_ns=stamp_ns)
        ros.wait_until(lambda stamp_ns=stamp_ns: get_stamp_ns(fixes[-1]) == stamp_ns)
        angles_rad.append(fixes[-1].angle_rad if fixes[-1].valid else np.nan)

    assert np.isclose(angles_rad, expected_angles_rad, atol=np.radians(0.5), equal_nan=True).mean() >= 0.85
    assert np.isfinite(angles_rad).mean() >= 0.5
    assert {(fix.ue_id, fix.header.frame_id, fix.bearing_only) for fix in fixes if fix.valid} == {("agv", "gnb", True)}
    assert gnb.enabled_event_ids == [[gnb.release.event_id]]
    bridge.interrupt()
    positioning.interrupt()


def test_cell_launch_file_publishes_fixes_in_robot_namespaces(ros, gnb, fleet_site_path):
    pytest.importorskip("ros2launch")
    cell_arguments = CELL_PARAMETERS | {"host": "127.0.0.1", "port": gnb.port, "fleet": "true", "site": fleet_site_path}
    cell_arguments["antenna_order"] = "3,2,1,0"  # mirrors the angles
    robot_arguments = ["positioning:=false", "namespace:=tug", "static_tf:=false", f"site:={fleet_site_path}"]
    cell_launch = ros.run_launch_file("cell.launch.py", *(f"{name}:={value}" for name, value in cell_arguments.items()))
    robot_launch = ros.run_launch_file("agv.launch.py", *robot_arguments)
    tug_fixes = ros.subscribe(Fix, "/tug/nr_fix")
    lift_fixes = ros.subscribe(Fix, "/lift/nr_fix")
    bind_ue(ros, 1, "007")
    bind_ue(ros, 2, "008")

    def send_occasions():
        gnb.send_srs_occasion(LEFT_CSI, 1)
        gnb.send_srs_occasion(RIGHT_CSI, 2)

    ros.publish_until(send_occasions, lambda: tug_fixes and lift_fixes)

    assert (tug_fixes[0].ue_id, tug_fixes[0].angle_rad) == ("007", pytest.approx(np.arcsin(-0.5), abs=0.1))
    assert (lift_fixes[0].ue_id, lift_fixes[0].angle_rad) == ("008", pytest.approx(np.arcsin(0.5), abs=0.1))
    ros.wait_until(lambda: ros.node.count_subscribers("/tug/nr_fix") >= 2)
    assert ros.node.count_publishers("/tug/nr_fix") == 1
    for launch in (cell_launch, robot_launch):
        launch.send_signal(signal.SIGINT)
        assert launch.wait_for_exit() == 0, launch.read_log()


def test_csi_is_not_misassigned_when_ues_swap_rntis(ros, gnb):
    csi_messages = start_bridge(ros, gnb)
    start_ns = time.time_ns()

    def send_occasions(left_rnti, right_rnti, elapsed_s):
        stamp_ns = start_ns + round(elapsed_s * 1e9)
        gnb.send_srs_occasion(LEFT_CSI, left_rnti, stamp_ns)
        gnb.send_srs_occasion(RIGHT_CSI, right_rnti, stamp_ns)

    send_occasions(0x1111, 0x2222, elapsed_s=0)
    assert wait_for_values(ros, unknown_rntis="0x1111, 0x2222").level == DiagnosticStatus.WARN
    assert bind_ue(ros, 0x1111, "a").success
    assert bind_ue(ros, 0x2222, "b").success
    send_occasions(0x1111, 0x2222, elapsed_s=0.1)

    send_occasions(0x2222, 0x1111, elapsed_s=3)  # both UEs have reconnected
    wait_for_values(ros, unknown_rntis="0x1111, 0x2222", bindings="", dropped_unknown_rnti="4")
    bind_ue(ros, 0x2222, "a")
    bind_ue(ros, 0x1111, "b")
    send_occasions(0x2222, 0x1111, elapsed_s=3.1)
    wait_for_values(ros, published="4", bindings="0x1111=b, 0x2222=a")

    ros.wait_for_messages(csi_messages, 4)
    assert list(map(classify_message, csi_messages)) == [("a", "left"), ("b", "right")] * 2
    assert not bind_ue(ros, 0, "a").success


def test_restart_with_different_release_reconnects_and_clears_bindings(ros, gnb):
    csi_messages = start_bridge(ros, gnb, timing="round_trip", gnb="north")
    bind_ue(ros, 7, "a")
    gnb.send_srs_occasion(LEFT_CSI, 7)
    gnb.send_bytes(gnb.release.encode_occasion(LEFT_CSI, 7)[:40_000])
    ros.wait_for_messages(csi_messages)

    gnb.release = OaiRelease(fields=FIELDS_2025, bin_order="dc_first", event_id=27, event_count=500)
    gnb.event_database_bytes = gnb.release.encode_event_database()
    gnb.simulate_restart()
    gnb.send_srs_occasion(RIGHT_CSI, 7)
    wait_for_values(ros, connections="2", unknown_rntis="0x0007", bindings="", dropped_incomplete="1")
    bind_ue(ros, 7, "b")
    gnb.send_srs_occasion(RIGHT_CSI, 7)
    ros.wait_for_messages(csi_messages, 2)

    assert list(map(classify_message, csi_messages)) == [("a", "left"), ("b", "right")]
    assert (csi_messages[1].header.frame_id, csi_messages[1].timing) == ("north_array", Csi.TIMING_ROUND_TRIP)
    assert gnb.enabled_event_ids == [[33], [27]]


def test_idle_gnb_keeps_bindings_and_crashed_gnb_loses_them(ros, gnb, monkeypatch):
    monkeypatch.setattr("nr_positioning.sources.oai.connection.IDLE_TIMEOUT_S", 1.0)
    csi_messages = start_bridge(ros, gnb)
    bind_ue(ros, 7, "a")

    ros.wait_until(lambda: len(gnb.enabled_event_ids) >= 3)
    assert ros.wait_for_status_text(BRIDGE, "no SRS arrives").level == DiagnosticStatus.WARN
    ros.publish_until(lambda: gnb.send_srs_occasion(LEFT_CSI, 7), lambda: csi_messages)

    gnb.simulate_crash()
    gnb.send_srs_occasion(RIGHT_CSI, 7)
    assert wait_for_values(ros, dropped_unknown_rnti="1").values["bindings"] == ""
    assert set(map(classify_message, csi_messages)) == {("a", "left")}


def test_new_rnti_is_bound_to_robot_with_matching_trajectory(ros, gnb, fleet_site_path):
    parameters = {"site": fleet_site_path, "method": "first-path", "timing": "one_way", "binding_timeout_s": 60}
    csi_messages = start_bridge(ros, gnb, **parameters)
    wait_for_values(ros, missing_robots="007, 008", untracked_robots="007, 008")
    pose_publisher = ros.create_publisher(PoseWithCovarianceStamped, "/tug/nr_tracked_pose")
    start_ns = time.time_ns()

    for step in range(500):
        stamp_ns = start_ns + step * 2 * 10**8
        position_m = np.array([7 + 3 * np.cos(0.1 * step), 3 * np.sin(0.1 * step)])
        pose_publisher.publish(create_pose_message(stamp_ns, "north", position_m, 0.01 * np.eye(3)))
        gnb.send_srs_occasion(compute_line_of_sight_csi(position_m + np.array([3, 0])), 1, stamp_ns)
        gnb.send_srs_occasion(compute_line_of_sight_csi(position_m), 2, stamp_ns)
        ros.spin_for(0.05)
        if csi_messages:
            break

    status = wait_for_values(ros, bindings="0x0002=007", unknown_rntis="0x0001", missing_robots="008")
    assert status.values["bound_automatically"] == "1"
    assert {message.ue_id for message in csi_messages} == {"007"}
    ros.wait_until(lambda: pose_publisher.get_subscription_count() == 0)


def test_delayed_antennas_are_reported_with_remedy(ros, gnb):
    start_bridge(ros, gnb)
    delays_samples = [0, 36, 36, 36]

    gnb.send_srs_occasion(LEFT_CSI * np.exp(-2j * np.pi * np.outer(delays_samples, np.arange(1632) / 2048)))

    assert ros.wait_for_status_text(BRIDGE, "set nb_tx to nb_rx").level == DiagnosticStatus.ERROR


def test_socket_is_drained_while_executor_is_blocked(ros, gnb):
    start_bridge(ros, gnb)
    bind_ue(ros, 7, "a")
    occasion_bytes = gnb.release.encode_occasion(LEFT_CSI, 7, time.time_ns())
    occasion_count = 600  # 39 MB, more than the TCP buffers hold

    for _ in range(occasion_count):
        gnb.send_bytes(occasion_bytes)
    deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
    while gnb.pending_count:  # without spinning the executor
        assert time.monotonic() < deadline_s
        time.sleep(0.01)

    status = ros.wait_for_status(
        BRIDGE,
        lambda status: int(status.values["published"]) + int(status.values["dropped_overload"]) == occasion_count,
    )
    assert int(status.values["dropped_overload"]) > 0


def test_release_that_exports_one_antenna_is_reported(ros, gnb):
    start_bridge(ros, gnb)
    ros.wait_for_status_text(BRIDGE, "no SRS arrives")

    for _ in range(3):
        gnb.send_srs_occasion(LEFT_CSI[:1])

    assert ros.wait_for_status_text(BRIDGE, "exports antenna 0 only").level == DiagnosticStatus.ERROR


@pytest.mark.parametrize(("site_offset_s", "is_reported"), [(0, True), (37, False)], ids=["uncorrected", "corrected"])
def test_clock_offset_is_reported_unless_site_file_corrects_it(ros, gnb, tmp_path, site_offset_s, is_reported):
    site_path = tmp_path / "site.yaml"
    site_path.write_text(f"gnbs:\n  north:\n    clock_offset_s: {site_offset_s}\n")
    csi_messages = start_bridge(ros, gnb, site=site_path, max_clock_error_s=10.0)
    bind_ue(ros, 7, "a")
    stamp_ns = time.time_ns() - 37 * 10**9

    gnb.send_srs_occasion(LEFT_CSI, 7, stamp_ns)
    status = wait_for_values(ros, published="1")

    assert ("clock_offset_s of gNB 'north'" in status.message) == is_reported
    assert 37 <= float(status.values["measured_clock_offset_s"]) < 47
    assert get_stamp_ns(ros.wait_for_messages(csi_messages)[0]) == stamp_ns


def test_corrupt_stream_is_reported_and_bridge_reconnects(ros, gnb, monkeypatch):
    monkeypatch.setattr("nr_positioning.sources.client.RECONNECT_DELAY_S", 1.0)
    start_bridge(ros, gnb)

    gnb.send_bytes(b"\xff" * 100)
    gnb.simulate_restart()

    assert ros.wait_for_status_text(BRIDGE, "a length of -1 bytes")
    assert wait_for_values(ros, connections="2")


def test_gnb_without_srs_event_receives_empty_event_selection(ros, gnb):
    gnb.event_database_bytes = replace(gnb.release, event_name="OTHER").encode_event_database()

    start_bridge(ros, gnb)
    ros.wait_for_status_text(BRIDGE, "has no event")

    assert gnb.enabled_event_ids[0] == []


def test_interrupt_during_handshake_sends_empty_event_selection(ros, gnb):
    gnb.event_database_bytes = gnb.event_database_bytes[:100]
    bridge = ros.spawn_node("oai_bridge", host="127.0.0.1", port=gnb.port, **CELL_PARAMETERS)
    wait_for_values(ros, connections="1")

    bridge.interrupt()

    assert ros.wait_until(lambda: gnb.enabled_event_ids) == [[]]


def test_refused_connection_is_reported(ros):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        ros.start_node(OaiBridgeNode, host="127.0.0.1", port=unlistening_socket.getsockname()[1], **CELL_PARAMETERS)

        assert ros.wait_for_status_text(BRIDGE, "--T_stdout").level == DiagnosticStatus.ERROR


def test_malformed_host_is_reported(ros):
    ros.start_node(OaiBridgeNode, host="127.0..1", **CELL_PARAMETERS)

    assert ros.wait_for_status_text(BRIDGE, "no host name or address").level == DiagnosticStatus.ERROR


@pytest.mark.parametrize("parameters", [{}, {"host": " "}], ids=["missing", "blank"])
def test_host_is_required(ros, parameters):
    with pytest.raises(Refusal, match="host"):
        ros.start_node(OaiBridgeNode, **CELL_PARAMETERS, **parameters)
