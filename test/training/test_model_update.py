"""`update` on a stored site model, with a simulated run that has handovers and no ground truth."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command_line import run_command

from nr_positioning.core.errors import Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.site import Gnb, Robot
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.estimation.model.multipath_map import REFLECTION_EXCESS_LENGTH
from nr_positioning.recordings.writer import write_recording
from nr_positioning.simulation.scenario import Environment, Scenario
from nr_positioning.simulation.simulator import simulate_gnb_recordings
from nr_positioning.site_file import read_site
from nr_positioning.training.frame_alignment import align_with_multipath_map
from nr_positioning.training.model_update import find_contradicted_samples, update_site_model

RELEASED_MODEL = load_model(Path(__file__).parents[1] / "released/warehouse.model")
WEST_MODEL = Model.from_gnb_models([RELEASED_MODEL.gnb_models["west"]])
SCENARIO = Scenario(  # the site of that model
    duration_s=200,
    rate_hz=3,
    seed=3,
    hall=Environment.LARGE_WAREHOUSE,
    handover=True,
    radio=Radio.create_uniform(tone_count=136, tone_spacing_hz=720e3, row_count=2),
    tilt_rad=math.radians(8),
    roll_rad=math.radians(3),
    snr_db=(10, 30),
    antenna_in_base=(0.4, -0.1),
    delay_offset_s=40e-9,
)


def test_new_gnb_is_registered_and_old_gnb_keeps_its_frame(tmp_path):
    west, south = simulate_gnb_recordings(SCENARIO)
    true_site = west.site
    unplaced_south = Gnb(6.0, SCENARIO.tilt_rad, SCENARIO.roll_rad)
    fleet = {"agv": true_site.robot, "lift": Robot(antenna_height_m=1.6)}  # west has both heights
    site = replace(true_site, gnbs=true_site.gnbs | {"south": unplaced_south}, fleet=fleet)
    write_recording(replace(west, site=site, reference=None), tmp_path / "run", [south])
    save_model(WEST_MODEL, tmp_path / "old.model")

    arguments = ["update", tmp_path / "run", "--model", tmp_path / "old.model", "--out", tmp_path / "new.model"]
    output = run_command(*arguments, "--effort", "0.005")

    assert "named here: 'south' was not trained for the antenna of 'lift' at 1.6 m." in output
    model = load_model(tmp_path / "new.model")
    new_site = read_site(tmp_path / "new.site.yaml")
    x_m, y_m, yaw_rad = new_site.gnbs["south"].pose_in_map
    assert math.dist((x_m, y_m), (25, 0.5)) < 0.6
    assert math.degrees(yaw_rad) == pytest.approx(90, abs=2)
    assert new_site.gnbs["west"].pose_in_map == true_site.gnbs["west"].pose_in_map
    assert model.origins["south"].pose_in_map == pytest.approx(new_site.gnbs["south"].pose_in_map)

    old_west = WEST_MODEL.gnb_models["west"]
    assert new_site.gnbs["south"].yaw_std_rad > old_west.frame_uncertainty.distortion_std
    new_west = model.gnb_models["west"]
    np.testing.assert_array_equal(new_west.calibration.chain_phase_rad, old_west.calibration.chain_phase_rad)
    old_positions_m = set(map(tuple, old_west.height_layers[0].fingerprints.position_m))
    new_positions_m = new_west.height_layers[0].fingerprints.position_m
    is_old = np.array([tuple(position_m) in old_positions_m for position_m in new_positions_m])
    assert is_old.sum() > 0.9 * len(old_positions_m)  # the site has not changed
    distance_m = np.linalg.norm(new_positions_m[~is_old, None] - west.compute_true_positions(west.stamp_ns), axis=2)
    assert np.quantile(distance_m.min(axis=1), 0.9) < 0.4


def test_alignment_recovers_a_shift_along_the_boresight():
    west = WEST_MODEL.gnb_models["west"]
    layer = west.height_layers[0]
    samples = layer.fingerprints[::4]
    misplaced_samples = replace(samples, position_m=samples.position_m * 1.02 + [0.75, 0])

    alignment = align_with_multipath_map(misplaced_samples, west.multipath_maps[layer], "west")

    errors_m = alignment.transform_positions(misplaced_samples.position_m) - samples.position_m
    assert np.linalg.norm(errors_m, axis=1).max() < 0.15


def test_old_samples_are_replaced_only_where_the_reflections_have_changed():
    west = WEST_MODEL.gnb_models["west"]
    layer = west.height_layers[0]
    old_samples = layer.fingerprints
    boundary_x_m = np.median(old_samples.position_m[:, 0])
    reflections = old_samples.reflections.copy()
    reflections[old_samples.position_m[:, 0] > boundary_x_m, :, REFLECTION_EXCESS_LENGTH] += 7
    new_samples = replace(old_samples, reflections=reflections)[::2]

    is_contradicted = find_contradicted_samples(old_samples, new_samples, west.multipath_maps[layer])

    old_x_m = old_samples.position_m[:, 0]
    retained_x_m = old_x_m[~is_contradicted]
    assert (retained_x_m < boundary_x_m - 1).sum() > 0.95 * (old_x_m < boundary_x_m - 1).sum()
    assert (retained_x_m > boundary_x_m + 1).sum() < 0.2 * (old_x_m > boundary_x_m + 1).sum()


@pytest.mark.parametrize(
    ("gnb_index", "model", "replaced_gnbs", "expected_message"),
    [
        pytest.param(1, WEST_MODEL, [], "too little CSI from the model's gNBs", id="only_new_gnb"),
        pytest.param(0, WEST_MODEL, ["east"], "'east' cannot be replaced", id="unknown_gnb"),
        pytest.param(0, Model(WEST_MODEL.pretrained), [], "only a site model", id="pretrained_model"),
    ],
)
def test_run_that_cannot_be_tied_to_the_model_is_rejected(gnb_index, model, replaced_gnbs, expected_message):
    recording = simulate_gnb_recordings(SCENARIO)[gnb_index]

    with pytest.raises(Refusal, match=expected_message):
        update_site_model([recording], model, replaced_gnbs, seed=0, training_scale=0.005)
