"""`Locator` on an SRS that hops or changes its bandwidth: each snapshot is served, or rejected as `band_changed`."""

import math
from dataclasses import replace

import numpy as np
import pytest
from plane_waves import RADIO, create_snapshot

from nr_positioning import Locator
from nr_positioning.core.errors import ModelMismatchError
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.frontend.band_changes import HOP_REASONS
from nr_positioning.estimation.frontend.subbands import SubbandExtractor
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model

POSITION_M = np.array([6.0, 2.0, -1.5])
MODEL = load_model()
TRAINED_MODEL = Model(replace(MODEL.pretrained, radio=RADIO))
FULL_SNAPSHOT = create_snapshot(POSITION_M)


def list_hop_masks(hop_count):
    return [np.arange(RADIO.shape[1]) * hop_count // RADIO.shape[1] == hop for hop in range(hop_count)]


def create_hop_snapshot(mask):
    radio = Radio(RADIO.frequency_hz[mask], RADIO.antenna_position_m)
    return replace(FULL_SNAPSHOT, csi=FULL_SNAPSHOT.csi[:, mask], radio=radio)


@pytest.mark.parametrize(
    ("hop_count", "expected_reason"), [(2, None), (4, Reason.BAND_CHANGED), (17, Reason.BAND_CHANGED)]
)
def test_zero_filled_hops_are_served_or_rejected_by_name(hop_count, expected_reason):
    snapshots = [replace(FULL_SNAPSHOT, csi=FULL_SNAPSHOT.csi * mask) for mask in list_hop_masks(hop_count)]

    fixes = Locator(MODEL).locate_batch([FULL_SNAPSHOT, *snapshots])

    assert [fix.reason for fix in fixes] == [None] + [expected_reason] * hop_count


def add_noise(csi, snr_db, seed):
    noise = np.random.default_rng(seed).normal(size=(*csi.shape, 2)) @ [1, 1j]
    noise_std = np.sqrt(np.mean(abs(FULL_SNAPSHOT.csi) ** 2) / 2) * 10 ** (-snr_db / 20)
    return replace(FULL_SNAPSHOT, csi=csi + noise_std * noise)


@pytest.mark.parametrize("snr_db", [-3, 0, 5, 10, 20, 40])
@pytest.mark.parametrize("hop_count", [4, 8, 17])
def test_hops_between_noise_are_rejected_by_name(hop_count, snr_db):
    masks = list_hop_masks(hop_count)
    snapshots = [add_noise(FULL_SNAPSHOT.csi * mask, snr_db, seed) for seed, mask in enumerate(masks)]

    fixes = Locator(MODEL).locate_batch([FULL_SNAPSHOT, *snapshots])

    expected_reasons = {Reason.BAND_CHANGED} if snr_db > 0 else {Reason.BAND_CHANGED, *HOP_REASONS}
    assert {fix.reason for fix in fixes[1:]} <= expected_reasons


@pytest.mark.parametrize("snr_db", [-3, 5, 25])
@pytest.mark.parametrize("is_zero_filled", [True, False], ids=["between_zeros", "between_noise"])
@pytest.mark.parametrize("mask", [*list_hop_masks(3), list_hop_masks(2)[0]], ids=["low", "centre", "high", "half"])
def test_wide_band_is_located_from_its_own_tones(mask, is_zero_filled, snr_db):
    snapshots = [add_noise(FULL_SNAPSHOT.csi * mask, snr_db, seed) for seed in range(20)]
    if is_zero_filled:
        snapshots = [replace(snapshot, csi=snapshot.csi * mask) for snapshot in snapshots]

    errors_m = [math.dist(fix.position_m, POSITION_M) for fix in Locator(MODEL).locate_batch(snapshots) if fix.valid]

    assert len(errors_m) >= 18
    assert max(errors_m) < 0.5  # a twentieth of the resolution of a third of the band


@pytest.mark.parametrize(
    ("mask", "expected_reason"),
    [
        pytest.param(list_hop_masks(4)[1], Reason.MISSING_TONES, id="fixed_band"),
        pytest.param(0, Reason.NO_SIGNAL, id="noise"),
    ],
)
def test_band_that_does_not_change_is_no_hop(mask, expected_reason):
    fixes = Locator(MODEL).locate_batch([add_noise(FULL_SNAPSHOT.csi * mask, 20, seed) for seed in range(20)])

    assert {fix.reason for fix in fixes} == {expected_reason}


@pytest.mark.parametrize("snr_db", [-6, -3, 5])
def test_fade_with_a_detectable_signal_is_rarely_excluded(snr_db):
    """Two paths of equal power, a third of a delay bin apart, cancel at the band's lower edge."""
    fading = 1 - np.exp(2j * np.pi / 3 * np.linspace(0, 1, RADIO.shape[1]))
    csi = [add_noise(FULL_SNAPSHOT.csi * fading, snr_db, seed).csi for seed in range(50)]

    weight = SubbandExtractor(RADIO).compute_subbands(csi).weight

    assert weight.mean() > 0.95


def test_weak_signal_on_the_whole_band_is_no_hop():
    swapped_csi = np.fft.fftshift(FULL_SNAPSHOT.csi, axes=1) * np.linspace(0.5, 1.2, RADIO.shape[1])

    fixes = Locator(MODEL).locate_batch([FULL_SNAPSHOT, *(add_noise(swapped_csi, 0, seed) for seed in range(20))])

    assert Reason.BAND_CHANGED not in {fix.reason for fix in fixes}


def test_default_model_serves_hops_with_their_own_tones():
    fixes = Locator(MODEL).locate_batch([create_hop_snapshot(mask) for mask in list_hop_masks(4)])

    assert [fix.reason for fix in fixes] == [None] * 4
    assert [fix.angle_rad for fix in fixes] == pytest.approx([np.arcsin(2 / 6.5)] * 4, abs=np.radians(2))


def test_model_of_one_band_rejects_hops_by_name():
    hops = [create_hop_snapshot(mask) for mask in list_hop_masks(4)]
    other_carrier = create_snapshot(POSITION_M, Radio.create_uniform(carrier_hz=3.5e9, tone_count=408))

    fixes = Locator(TRAINED_MODEL).locate_batch([FULL_SNAPSHOT, *hops, other_carrier])

    assert [fix.reason for fix in fixes] == [None, *[Reason.BAND_CHANGED] * 4, Reason.WRONG_MODEL]
    with pytest.raises(ModelMismatchError, match=r"hops or has changed its bandwidth.*24\.5 MHz, not 97\.9 MHz"):
        list(Locator(TRAINED_MODEL).locate_all(hops))
    with pytest.raises(ModelMismatchError, match="hops"):
        Locator(TRAINED_MODEL).locate(hops[0])
