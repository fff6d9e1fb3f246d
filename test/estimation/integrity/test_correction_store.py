"""Corrections that are saved, restored after a restart, and checked again."""

import json

import numpy as np
import pytest
from monitored_sites import MAX_MISLEADING_TIME_S, get_site_model, replay_recording, simulate_site

from nr_positioning import Locator
from nr_positioning.core.fix import Reason
from nr_positioning.estimation.integrity.correction_store import CorrectionStore


@pytest.fixture(scope="module")
def stored_path(tmp_path_factory):
    """Return the file of a node that has corrected a gNB restart."""
    path = tmp_path_factory.mktemp("store") / "calibration.json"
    locator = Locator(get_site_model("one_way"))
    list(locator.locate_all(simulate_site("one_way", restart_at_s=5, duration_s=35).iterate_snapshots()))
    CorrectionStore(path, locator.model).save_corrections(locator.calibration_monitors)
    return path


def replay_with_store(path, **scenario_fields):
    model = get_site_model("one_way")
    recording = simulate_site("one_way", **scenario_fields)
    return replay_recording(model, recording, CorrectionStore(path, model).corrections)


def test_restored_correction_needs_no_search(stored_path):
    replay = replay_with_store(stored_path, seed=5, restart_at_s=0, duration_s=20)

    assert replay.fixes[0].reason is Reason.UNCONFIRMED
    assert replay.is_valid[10:].mean() > 0.95
    assert np.median(replay.error_m) < 0.3


def test_outdated_correction_is_replaced(stored_path):
    replay = replay_with_store(stored_path, restart_at_s=0, restart_seed=4, duration_s=40)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert np.median(replay.error_m[-50:]) < 0.3


def test_correction_of_other_model_is_ignored(stored_path):
    assert CorrectionStore(stored_path, get_site_model("one_way")).corrections.keys() == {"gnb"}
    assert CorrectionStore(stored_path, get_site_model("unknown")).corrections == {}


@pytest.mark.parametrize(
    "changes",
    [{"chain_phase_rad": [0, 0, 0]}, {"chain_delay_s": [np.nan] * 4}, {"yaw_offset_rad": 3}, {"delay_offset_s": None}],
    ids=["antenna_count", "nan", "out_of_range", "wrong_type"],
)
def test_corrupt_correction_is_ignored(stored_path, tmp_path, changes):
    content = json.loads(stored_path.read_text())
    content["corrections"]["gnb"] |= changes
    (tmp_path / "corrupt.json").write_text(json.dumps(content))

    assert CorrectionStore(tmp_path / "corrupt.json", get_site_model("one_way")).corrections == {}


def test_unchanged_array_causes_no_write(tmp_path):
    locator = Locator(get_site_model("one_way"))
    list(locator.locate_all(simulate_site("one_way", duration_s=3).iterate_snapshots()))

    CorrectionStore(tmp_path / "calibration.json", locator.model).save_corrections(locator.calibration_monitors)

    assert list(tmp_path.iterdir()) == []
