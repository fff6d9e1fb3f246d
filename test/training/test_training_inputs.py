"""Training on a grid of static positions and on angles alone, and inputs that cannot be trained."""

import numpy as np
import pytest
from command_line import run_command
from plane_waves import generate_complex_noise, generate_plane_wave
from training_runs import skip_fine_tuning

from nr_positioning import Locator, Refusal, read_snapshots
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.site_training import train_site_model

RADIO = Radio.create_uniform(tone_count=68, tone_spacing_hz=1.44e6)
CHAIN_PHASE_RAD = np.array([0.0, 2.0, -1.0, 0.7])  # the default model cannot locate with these
UE_Z_M = -1.5
SNAPSHOTS_PER_POSITION = 6


def create_grid(offset_m):
    """Return positions, [snapshots, 3], that are 1.5 m apart and repeat."""
    x_m, y_m = np.meshgrid(np.arange(5, 14, 1.5) + offset_m, np.arange(-6, 6, 1.5) + offset_m)
    return np.repeat(np.c_[x_m.ravel(), y_m.ravel(), np.full(x_m.size, UE_Z_M)], SNAPSHOTS_PER_POSITION, axis=0)


def compute_angle_rad(position_m):
    return np.arcsin(position_m[:, 1] / np.linalg.norm(position_m, axis=1))


def write_exchange_file(path, true_position_m, radio=RADIO, **arrays):
    """Write the CSI of a direct path and of a wall's reflection from `true_position_m`, without stamps."""
    csi = np.array(
        [
            generate_plane_wave(position, radio) + 0.3 * generate_plane_wave(position * [1, -1, 1] + [0, 24, 0], radio)
            for position in true_position_m
        ]
    )
    csi = csi * np.exp(1j * np.resize(CHAIN_PHASE_RAD, radio.shape[0]))[:, None] + generate_complex_noise(csi.shape, 10)
    np.savez(path, csi=csi, frequency_hz=radio.frequency_hz, antenna_position_m=radio.antenna_position_m, **arrays)
    return path


def train_model(*paths, model_path):
    return run_command("train", *paths, "--out", model_path, "--effort", 0.01)


def locate_between_grid_points(tmp_path, model_path, **arrays):
    position_m = create_grid(offset_m=0.75)
    path = write_exchange_file(tmp_path / "test.npz", position_m, ue_z_m=UE_Z_M, **arrays)
    return list(Locator.load(model_path).locate_all(read_snapshots(path))), position_m


def compute_angle_errors_deg(fixes, position_m):
    error_deg = np.degrees(abs([fix.angle_rad for fix in fixes] - compute_angle_rad(position_m)))
    return np.where([fix.valid for fix in fixes], error_deg, np.inf)


@skip_fine_tuning()
def test_grid_of_static_positions_is_trained(tmp_path):
    position_m = create_grid(offset_m=0)
    path = write_exchange_file(tmp_path / "survey.npz", position_m, position_m=position_m)

    output = train_model(path, model_path=tmp_path / "site.model")

    fixes, test_position_m = locate_between_grid_points(tmp_path, tmp_path / "site.model")
    assert np.quantile(compute_angle_errors_deg(fixes, test_position_m), 0.9, method="higher") < 1.5
    assert np.mean([fix.site_trained for fix in fixes]) > 0.9
    assert "enough for single fixes" in output
    assert "Tracking is untested" in output


@pytest.mark.parametrize("timing", ["unknown", "one_way"])
def test_angles_alone_calibrate_the_array_and_invent_no_range(tmp_path, timing):
    position_m = create_grid(offset_m=0)
    arrays = {"timing": timing, "ue_z_m": UE_Z_M} if timing == "one_way" else {}
    path = write_exchange_file(tmp_path / "survey.npz", position_m, angle_rad=compute_angle_rad(position_m), **arrays)

    output = train_model(path, model_path=tmp_path / "site.model")

    fixes, test_position_m = locate_between_grid_points(tmp_path, tmp_path / "site.model", timing=timing)
    assert np.quantile(compute_angle_errors_deg(fixes, test_position_m), 0.9, method="higher") < 1.5
    assert {fix.bearing_only for fix in fixes if fix.valid} == {timing == "unknown"}
    range_error_m = abs([fix.range_m for fix in fixes] - np.linalg.norm(test_position_m, axis=1))
    assert np.mean(range_error_m < 3 * np.array([fix.range_std_m for fix in fixes])) > 0.95
    assert "position p50" not in output


@skip_fine_tuning()
def test_angles_alone_are_rejected_for_a_panel_and_accepted_for_one_row(tmp_path):
    position_m = create_grid(offset_m=0)
    panel = Radio.create_uniform(tone_count=68, tone_spacing_hz=1.44e6, row_count=2)
    path = write_exchange_file(tmp_path / "survey.npz", position_m, panel, angle_rad=compute_angle_rad(position_m))

    with pytest.raises(Refusal, match="keep only one row"):
        train_model(path, model_path=tmp_path / "site.model")

    arrays = dict(np.load(path))
    is_in_row = panel.antenna_position_m[:, 2] == panel.antenna_position_m[0, 2]
    np.savez(
        path, **arrays | {"csi": arrays["csi"][:, is_in_row], "antenna_position_m": panel.antenna_position_m[is_in_row]}
    )
    assert "Verdict" in train_model(path, model_path=tmp_path / "site.model")


def test_panel_whose_rows_are_upright_is_rejected():
    panel = Radio.create_uniform(column_count=2, row_count=4, tone_count=68, tone_spacing_hz=1.44e6)
    recording = simulate_recording(Scenario(20, radio=panel, roll_rad=np.pi / 2))

    with pytest.raises(Refusal, match="exchange the rows and columns"):
        train_site_model([recording], load_model())
