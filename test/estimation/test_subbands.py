"""The sub-band kernels, against a NumPy reference."""

import numpy as np
import pytest
from plane_waves import RADIO, generate_complex_noise, generate_plane_wave

from nr_positioning.core.radio import Radio
from nr_positioning.estimation.frontend.csi_checks import ErrorCode
from nr_positioning.estimation.frontend.subbands import SubbandExtractor

# The default radio's grid.
TONE_SPACING_HZ = 60e3
TONES_PER_SUBBAND = 12
FFT_SIZE = 2048


def generate_csi(snr_db):
    channel = generate_plane_wave([9, 2, -1]) + 0.4 * generate_plane_wave([15, -12, -1])
    return channel + generate_complex_noise(RADIO.shape, snr_db)


def compute_reference_subbands(csi):
    """Return the sub-bands, the coarse delay and the SNR in dB of the default radio's `csi`.

    Tones and antennas that the kernels should exclude must be zero.
    """
    csi = csi.astype(complex)
    is_active = csi.any(axis=1)
    tap_power = abs(np.fft.ifft(csi[is_active], FFT_SIZE)) ** 2
    delay_s = (tap_power / tap_power.sum(1, keepdims=True)).sum(0).argmax() / FFT_SIZE / TONE_SPACING_HZ
    derotated = csi * np.exp(2j * np.pi * TONE_SPACING_HZ * delay_s * np.arange(csi.shape[1]))
    subband_csi = derotated.reshape(len(csi), -1, TONES_PER_SUBBAND).sum(-1)
    subband_csi /= np.sqrt(np.mean(abs(subband_csi[is_active]) ** 2))

    rotation = np.exp(1j * np.angle(np.vdot(csi[:, :-1], csi[:, 1:])))
    tone_noise = np.r_[(abs(csi[:, 1:] - rotation * csi[:, :-1]) ** 2).sum(0) / 2, 0]
    noise_power = np.median(tone_noise.reshape(-1, TONES_PER_SUBBAND).mean(1))
    snr_db = 10 * np.log10((abs(csi) ** 2).sum(0).mean() / noise_power - 1)
    return subband_csi, delay_s, snr_db


@pytest.mark.parametrize("snr_db", [0, 25])
@pytest.mark.parametrize("gain", [1e-60, 1, 1e60])
def test_subbands_match_the_numpy_reference(snr_db, gain):
    csi = generate_csi(snr_db)
    expected_csi, expected_delay_s, expected_snr_db = compute_reference_subbands(csi)

    subbands = SubbandExtractor(RADIO).compute_subbands([gain * csi])[0]

    assert subbands.error_code == ErrorCode.NONE
    np.testing.assert_allclose(subbands.csi, expected_csi, atol=1e-5)
    assert subbands.coarse_delay_s == pytest.approx(expected_delay_s, rel=1e-9, abs=0)
    assert subbands.snr_db == pytest.approx(expected_snr_db, abs=0.01)


def test_jammed_subbands_and_a_dead_antenna_are_excluded():
    jammed_tones = slice(10 * TONES_PER_SUBBAND, 15 * TONES_PER_SUBBAND)
    excluded_subbands = range(9, 15)  # the noise estimate of sub-band 9 includes the step to the first jammed tone
    usable_csi = generate_csi(snr_db=20)
    usable_csi[3] = 0
    csi = usable_csi.copy()
    usable_csi[:, excluded_subbands.start * TONES_PER_SUBBAND : excluded_subbands.stop * TONES_PER_SUBBAND] = 0
    csi[3] = generate_complex_noise(RADIO.shape[1:], snr_db=20, seed=1)
    csi[:, jammed_tones] = generate_complex_noise(csi[:, jammed_tones].shape, snr_db=-20, seed=2)
    expected_csi, _, _ = compute_reference_subbands(usable_csi)

    subbands = SubbandExtractor(RADIO).compute_subbands([csi])[0]

    assert subbands.active_antenna_mask.tolist() == [True, True, True, False]
    assert np.flatnonzero(subbands.weight == 0).tolist() == list(excluded_subbands)
    np.testing.assert_allclose(subbands.csi, expected_csi, atol=1e-5)


def test_order_of_tones_and_antennas_does_not_matter():
    csi = generate_csi(snr_db=20)
    antenna_order = [2, 0, 3, 1]
    tone_order = np.random.default_rng(0).permutation(RADIO.shape[1])
    shuffled_radio = Radio(RADIO.frequency_hz[tone_order], RADIO.antenna_position_m[antenna_order])
    expected_csi, _, _ = compute_reference_subbands(csi)

    subbands = SubbandExtractor(shuffled_radio).compute_subbands([csi[antenna_order][:, tone_order]])[0]

    np.testing.assert_allclose(subbands.csi, expected_csi, atol=1e-5)
