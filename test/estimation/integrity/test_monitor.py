"""The calibration monitor on unchanged arrays, on streams with gaps or several UEs, and without a site model."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from monitored_sites import (
    MAX_MISLEADING_TIME_S,
    SITES,
    get_site_model,
    replay_recording,
    replay_site,
    simulate_site,
    train_model,
)
from plane_waves import RADIO, create_snapshot

from nr_positioning import Locator
from nr_positioning.core.fix import Reason
from nr_positioning.estimation.locator import Method
from nr_positioning.simulation.fault_injection import InjectedFault
from nr_positioning.simulation.simulator import simulate_recording


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("scenario_fields", [{}, {"park_at_s": 0}], ids=["moving", "parked"])
def test_unchanged_array_is_confirmed_within_two_seconds(site, scenario_fields):
    replay = replay_site(site, **scenario_fields)

    assert replay.fixes[0].reason is Reason.UNCONFIRMED
    assert replay.is_valid[10]
    assert replay.is_valid[10:].mean() > 0.95
    assert replay.event_messages == ["confirmed"]


def test_strong_reflector_beside_gnb_raises_no_alarm():
    """At this site it deflects the first path by up to 6°, and gives it phases that fit no direction."""
    scenario = replace(SITES["unknown"], site_seed=13, seed=14, duration_s=400)
    model = train_model(replace(simulate_recording(scenario), reference=None))

    replay = replay_recording(model, simulate_recording(replace(scenario, seed=13, duration_s=200)))

    assert model.gnb_models["gnb"].first_path.residual_power > 0.03
    assert replay.event_messages == ["confirmed"]


def test_input_gap_restarts_confirmation():
    snapshots = list(simulate_site("one_way", duration_s=20).iterate_snapshots())

    fixes = list(Locator(get_site_model("one_way")).locate_all(snapshots[:30] + snapshots[60:]))

    assert fixes[29].valid
    assert fixes[30].reason is Reason.UNCONFIRMED
    assert fixes[40].valid


def test_blocked_ue_does_not_invalidate_other_ue():
    los_recording = simulate_site("one_way", duration_s=25)
    nlos_recording = simulate_site(
        "one_way", duration_s=25, seed=4, ue_id="blocked", injected_fault=InjectedFault.BLOCKED, fault_at_s=4
    )
    snapshot_pairs = zip(nlos_recording.iterate_snapshots(), los_recording.iterate_snapshots(), strict=True)

    fixes = Locator(get_site_model("one_way")).locate_all(chain.from_iterable(snapshot_pairs))

    assert np.mean([fix.valid for fix in fixes if fix.ue_id == "agv"][10:]) > 0.95


def test_correction_does_not_depend_on_batch_size():
    model = get_site_model("one_way")
    recording = simulate_site("one_way", restart_at_s=5, duration_s=25)
    locator = Locator(model)

    single_positions_m = [locator.locate(snapshot).position_m for snapshot in recording.iterate_snapshots()]
    batch_replay = replay_recording(model, recording)

    assert batch_replay.calibrator.correction is not None
    np.testing.assert_allclose(single_positions_m, [fix.position_m for fix in batch_replay.fixes], atol=2e-3)


@pytest.mark.parametrize("method", Method)
def test_uncalibrated_gnb_alone_is_invalid_without_site_model(method):
    rng = np.random.default_rng(0)
    locator = Locator.load(method=method)
    chain_response = np.exp([[0], [1.2j], [0], [1.2j]])

    for seed in range(60):
        snapshot = create_snapshot([8, rng.uniform(-8, 8), -1], RADIO, snr_db=0, seed=seed)
        uncalibrated_fix = locator.locate(replace(snapshot, csi=snapshot.csi * chain_response, gnb="uncalibrated"))
        calibrated_fix = locator.locate(replace(snapshot, gnb="calibrated"))

        assert uncalibrated_fix.reason is Reason.UNCALIBRATED
        assert calibrated_fix.valid


@pytest.mark.parametrize("fault_fields", [{"restart_at_s": 20}, {"injected_fault": InjectedFault.CHAIN_DELAYS}])
def test_chain_errors_at_standstill_invalidate_fixes(fault_fields):
    replay = replay_site("one_way", duration_s=30, park_at_s=10, fault_at_s=20, **fault_fields)

    assert replay.is_valid[50:100].all()
    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert not replay.is_valid[-15:].any()


def test_multipath_at_standstill_raises_no_alarm():
    """A reflection with half the direct path's amplitude merges with it while the robot stands from 10 s on."""
    snapshots = list(simulate_site("one_way", duration_s=25, park_at_s=10).iterate_snapshots())
    locator = Locator(get_site_model("one_way"))
    for index in range(65, len(snapshots)):
        amplitude = 0.5 * min((index - 65) / 20, 1)
        factor = 1 + amplitude * np.exp(1j * (np.pi / 2 + 2.5 * np.arange(4)))[:, None]
        snapshots[index] = replace(snapshots[index], csi=(snapshots[index].csi * factor).astype(np.complex64))

    fixes = list(locator.locate_all(snapshots))

    assert fixes[-1].reason is Reason.ARRAY_MISMATCH
    assert [event.message for event in locator.calibration_monitors["gnb"].events] == ["confirmed"]
