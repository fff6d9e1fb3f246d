"""The batch search: online, and through `recalibrate_model` and the `calibrate` command, which store its result."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from command_line import run_command
from monitored_sites import get_site_model, replay_recording, simulate_site

from nr_positioning import Refusal
from nr_positioning.core.fix import Reason
from nr_positioning.estimation.integrity.change_likelihood import ChangeType
from nr_positioning.estimation.integrity.recalibration import _find_peak
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.simulation.fault_injection import InjectedFault
from nr_positioning.training.recalibration import recalibrate_model

SAMPLE_PERIOD_S = 1 / 122.88e6  # the delay that InjectedFault.DELAY_STEP adds

# Prints the kernel signatures that exist after the warm-up and after a replay, and whether that corrected the array.
LIST_SIGNATURES_SCRIPT = """
import gc, json, pickle, sys
from pathlib import Path
from numba.core.registry import CPUDispatcher
from nr_positioning import Locator
from nr_positioning.estimation.warm_up import warm_up_kernels

def list_signatures():
    kernels = [instance for instance in gc.get_objects() if type(instance) is CPUDispatcher]
    return sorted(f"{kernel.__name__}{signature}" for kernel in kernels for signature in kernel.signatures)

locator = Locator.load(sys.argv[1])
warm_up_kernels(locator.model)
after_warm_up = list_signatures()
for snapshot in pickle.loads(Path(sys.argv[2]).read_bytes()):
    locator.locate(snapshot)
is_corrected = locator.calibration_monitors["gnb"].online_calibrator.correction is not None
print(json.dumps([after_warm_up, list_signatures(), is_corrected]))
"""


def test_search_needs_no_kernel_that_warm_up_omits(tmp_path):
    """Compiling would stall the node. This needs a new process, because training and other tests load kernels too."""
    model_path = tmp_path / "site.model"
    snapshots_path = tmp_path / "snapshots.pickle"
    save_model(get_site_model("unknown"), model_path)
    recording = simulate_site("unknown", restart_at_s=0, restart_seed=2, duration_s=25)
    snapshots_path.write_bytes(pickle.dumps(list(recording.iterate_snapshots())))

    output = subprocess.check_output([sys.executable, "-c", LIST_SIGNATURES_SCRIPT, model_path, snapshots_path])

    after_warm_up, after_search, is_corrected = json.loads(output)
    assert is_corrected
    assert after_warm_up
    assert after_search == after_warm_up


@pytest.mark.parametrize(("period", "expected_margin"), [(np.inf, 1.0), (2.0, 10.0)], ids=["bounded", "periodic"])
def test_opposite_end_of_grid_competes_unless_it_is_same_change(period, expected_margin):
    sizes = np.linspace(-1, 1, 201)
    log_likelihood = np.r_[10.0, np.zeros(199), 9.0]

    peak = _find_peak(ChangeType.PHASE_GRADIENT_Y, sizes, log_likelihood, period)

    assert peak.margin == expected_margin
    assert peak.size == pytest.approx(-1, abs=0.01)


def test_panel_is_not_corrected_without_multipath_map():
    """Only the map determines the vertical phase gradient."""
    gnb_model = get_site_model("panel").gnb_models["gnb"]
    (layer,) = gnb_model.height_layers
    unmapped_layer = replace(layer, fingerprints=None, anchor_map=None)
    model = Model.from_gnb_models([replace(gnb_model, height_layers=(unmapped_layer,))])

    replay = replay_recording(model, simulate_site("panel", restart_at_s=5, restart_seed=1, duration_s=20))

    assert replay.is_valid[10]
    assert replay.fixes[-1].reason is Reason.PHASES_CHANGED


def test_recalibrated_model_needs_no_correction_after_restart():
    recording = replace(simulate_site("one_way", restart_at_s=15), reference=None)

    model, correction = recalibrate_model(recording, get_site_model("one_way"))
    replay = replay_recording(model, simulate_site("one_way", restart_at_s=0, seed=5, duration_s=30))

    assert correction.yaw_offset_rad == 0
    assert 0 < model.gnb_models["gnb"].frame_uncertainty.rotation_std_rad < np.radians(1.5)
    assert replay.calibrator.correction is None
    assert np.median(replay.error_m) < 0.3


def test_recalibration_changes_only_recorded_gnb():
    first_model = get_site_model("one_way").gnb_models["gnb"]
    south_model = replace(first_model, gnb="south")
    recording = simulate_site("one_way", gnb="south", injected_fault=InjectedFault.DELAY_STEP, duration_s=25)

    model, correction = recalibrate_model(recording, Model.from_gnb_models([first_model, south_model]))

    south_calibration = model.gnb_models["south"].calibration
    delay_change_s = south_calibration.delay_offset_s - south_model.calibration.delay_offset_s
    assert delay_change_s == pytest.approx(correction.delay_offset_s)
    assert delay_change_s == pytest.approx(SAMPLE_PERIOD_S, abs=1e-9)
    assert model.gnb_models["gnb"] is first_model


def test_recalibration_rejects_parked_recording():
    recording = simulate_site("one_way", restart_at_s=0, park_at_s=0)

    with pytest.raises(Refusal, match="does not determine"):
        recalibrate_model(recording, get_site_model("one_way"))


def test_calibrate_command_reports_no_zero_frame_uncertainty(tmp_path):
    recording_path = tmp_path / "recording"
    input_path = tmp_path / "input.model"
    output_path = tmp_path / "output.model"
    gnb_model = get_site_model("one_way").gnb_models["gnb"]
    exact_frame = replace(gnb_model.frame_uncertainty, rotation_std_rad=0.0)
    save_model(Model.from_gnb_models([replace(gnb_model, frame_uncertainty=exact_frame)]), input_path)
    options = "--tones 408 --tone-spacing-hz 240e3 --rate-hz 5 --duration-s 25 --seed 3 --trouble delay_step --no-truth"
    run_command("simulate", recording_path, *options.split())

    output = run_command("calibrate", recording_path, "--model", input_path, "--out", output_path)

    assert "frame is unchanged from training" in output
    assert "±0.0" not in output
    calibration = load_model(output_path).gnb_models["gnb"].calibration
    delay_change_s = calibration.delay_offset_s - gnb_model.calibration.delay_offset_s
    assert delay_change_s == pytest.approx(8.1e-9, abs=1e-9)
