"""The checks of recorded labels: they accept exact labels, and following their advice removes each error."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from plane_waves import SPEED_OF_LIGHT_M_S
from training_runs import replace_gnb, replace_snapshots, simulate_in_memory

from nr_positioning import Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.se2 import invert_pose, transform_points
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import DEFAULT_GNB_IN_MAP, simulate_recording
from nr_positioning.training.labelling.label_validation import validate_labels
from nr_positioning.training.sequences import read_training_sequences

NUMBER = r"([-+]?\d+\.\d+)"
RATE_HZ = 3
PRETRAINED = load_model().pretrained
SCENARIO = Scenario(150, RATE_HZ, radio=Radio.create_uniform(tone_count=136, tone_spacing_hz=720e3))
NARROW_RADIO = Radio.create_uniform(5.3e9, column_count=3, tone_count=30, tone_spacing_hz=1.2e6)
CROSSED_RADIO = Radio.create_uniform(3.7e9, 2, 136, 720e3, polarisation_count=2)


def store_positions(recording, position_m):
    """Return `recording` with the labels `position_m`, [snapshots, 2], in place of its reference."""
    ue_z_m = np.full(len(position_m), recording.site.get_mounting("gnb").ue_z_m)
    return replace(recording, reference=None, position_m=np.c_[position_m, ue_z_m])


def shift_positions(recording, offset_s):
    """Return `recording` with each stored position replaced by the one `offset_s` later."""
    time_s = (recording.stamp_ns - recording.stamp_ns[0]) / 1e9
    shifted_m = [np.interp(time_s + offset_s, time_s, values) for values in recording.position_m.T[:2]]
    return store_positions(recording, np.column_stack(shifted_m))


def validate_recording(recording):
    """Raise `Refusal`, which fails a test that does not expect it, unless the labels of `recording` are accepted."""
    validate_labels(*read_training_sequences([recording], PRETRAINED))


def read_advised_values(recording, pattern):
    """Return the numbers that `pattern` captures from the message that rejects `recording`."""
    with pytest.raises(Refusal, match=pattern) as error:
        validate_recording(recording)
    return [float(value) for value in re.search(pattern, str(error.value)).groups()]


@pytest.fixture(scope="module", params=[Timing.ONE_WAY, Timing.UNKNOWN])
def recording(request):
    return simulate_in_memory(replace(SCENARIO, timing=request.param))


@pytest.fixture(scope="module")
def one_way_recording():
    return simulate_in_memory(replace(SCENARIO, rate_hz=5))


@pytest.fixture(scope="module")
def position_recording(recording):
    return store_positions(recording, recording.compute_true_positions(recording.stamp_ns))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"radio": CROSSED_RADIO, "tilt_rad": 0.2}, id="crossed_pair"),
        pytest.param({"radio": NARROW_RADIO, "has_dense_multipath": True}, id="narrow_radio_in_dense_multipath"),
        pytest.param({"restart_at_s": 0}, id="uncalibrated"),
    ],
)
def test_exact_labels_are_accepted(changes, seed):
    validate_recording(
        simulate_recording(replace(SCENARIO, timing=Timing.UNKNOWN, seed=seed, site_seed=seed, **changes))
    )


@pytest.mark.parametrize("wrong_offset_s", [0.4, -6.0])
def test_advised_clock_offset_is_accepted(recording, wrong_offset_s):
    (offset_s,) = read_advised_values(
        replace_gnb(recording, clock_offset_s=wrong_offset_s), f"clock_offset_s: {NUMBER}"
    )

    assert offset_s == pytest.approx(0, abs=0.05)
    validate_recording(replace_gnb(recording, clock_offset_s=offset_s))


def test_advised_shift_of_stored_positions_is_accepted(position_recording):
    late_recording = shift_positions(position_recording, -0.6)

    (offset_s,) = read_advised_values(late_recording, f"position_m .* at its stamp {NUMBER} s")

    assert offset_s == pytest.approx(0.6, abs=0.05)
    validate_recording(shift_positions(late_recording, offset_s))


def test_clock_offset_is_found_for_a_narrow_radio_in_dense_multipath():
    scenario = replace(SCENARIO, radio=NARROW_RADIO, has_dense_multipath=True, timing=Timing.UNKNOWN, clock_offset_s=2)

    (offset_s,) = read_advised_values(simulate_recording(scenario), f"clock_offset_s: {NUMBER}")

    assert offset_s == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("pose_error", [(0, 1.2, 0), (0, 0, 0.4), (-1, -1, -0.2)], ids=["position", "yaw", "both"])
def test_advised_gnb_pose_is_accepted(recording, pose_error):
    wrong_recording = replace_gnb(recording, pose_in_map=tuple(np.add(DEFAULT_GNB_IN_MAP, pose_error)))

    x_m, y_m, yaw_deg = read_advised_values(wrong_recording, f"x_m: {NUMBER}, y_m: {NUMBER}, yaw_deg: {NUMBER}")

    assert math.dist((x_m, y_m), DEFAULT_GNB_IN_MAP[:2]) < 0.5
    validate_recording(replace_gnb(recording, pose_in_map=(x_m, y_m, math.radians(yaw_deg))))


def test_advised_transform_of_stored_positions_is_accepted(position_recording):
    wrong_position_m = transform_points(np.array([0.5, -1.5, 0.1]), position_recording.position_m[:, :2])
    pattern = f"{NUMBER} m ahead and {NUMBER} m left .* by {NUMBER}°. Give position_m"

    x_m, y_m, yaw_deg = read_advised_values(store_positions(position_recording, wrong_position_m), pattern)

    position_m = transform_points(invert_pose(np.array([x_m, y_m, math.radians(yaw_deg)])), wrong_position_m)
    validate_recording(store_positions(position_recording, position_m))


def test_advised_height_is_accepted(one_way_recording):
    (difference_m,) = read_advised_values(replace_gnb(one_way_recording, height_m=4.5), f"{NUMBER} m above or below")

    height_m = one_way_recording.site.robot.antenna_height_m + difference_m
    assert height_m == pytest.approx(one_way_recording.site.get_gnb("gnb").height_m, abs=0.6)
    validate_recording(replace_gnb(one_way_recording, height_m=height_m))


def test_unknown_timing_is_advised_for_a_commercial_ue(one_way_recording):
    rng = np.random.default_rng(0)
    phase_per_m = -2j * np.pi * SCENARIO.radio.frequency_hz / SPEED_OF_LIGHT_M_S
    snapshots = [
        replace(snapshot, csi=snapshot.csi * np.exp(phase_per_m * rng.uniform(0, 20)).astype(np.complex64))
        for snapshot in one_way_recording.read_raw_snapshots()
    ]

    with pytest.raises(Refusal, match="a commercial UE's is unknown"):
        validate_recording(replace_snapshots(one_way_recording, snapshots))
    corrected_snapshots = (replace(snapshot, timing=Timing.UNKNOWN) for snapshot in snapshots)
    validate_recording(replace_snapshots(one_way_recording, corrected_snapshots))


def test_reversed_antenna_order_is_accepted_for_a_mirrored_array(one_way_recording):
    radio = Radio(SCENARIO.radio.frequency_hz, -SCENARIO.radio.antenna_position_m)
    snapshots = [replace(snapshot, radio=radio) for snapshot in one_way_recording.read_raw_snapshots()]

    with pytest.raises(Refusal, match="Reverse the order of the antennas"):
        validate_recording(replace_snapshots(one_way_recording, snapshots))
    reversed_snapshots = (replace(snapshot, csi=snapshot.csi[::-1]) for snapshot in snapshots)
    validate_recording(replace_snapshots(one_way_recording, reversed_snapshots))


def test_recordings_before_and_after_a_restart_are_accepted():
    recording = simulate_in_memory(replace(SCENARIO, restart_at_s=75))
    snapshots = list(recording.read_raw_snapshots())

    with pytest.raises(Refusal, match="make separate recordings before and after the restart"):
        validate_recording(recording)
    for part in (slice(75 * RATE_HZ), slice(75 * RATE_HZ, None)):
        validate_recording(replace_snapshots(recording, snapshots[part]))


def test_unstable_chain_phases_are_named_and_no_correction_is_advised(one_way_recording):
    rng = np.random.default_rng(0)
    snapshots = (
        replace(snapshot, csi=snapshot.csi * np.exp(1j * rng.normal(0, 1, (4, 1))).astype(np.complex64))
        for snapshot in one_way_recording.read_raw_snapshots()
    )

    with pytest.raises(Refusal, match="RF chain phases are unstable"):
        validate_recording(replace_snapshots(one_way_recording, snapshots))
