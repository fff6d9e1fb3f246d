"""The front end's second stage: the strongest paths of a snapshot, with their ToA, AoA and power.

An inverse FFT turns each antenna's sub-bands H(f) into its channel impulse response (CIR),

    x(t) = Σ w(f) H(f) / c(f) exp(j 2π f t)

where c is the response of the RF chain and w is a taper. The `clean` module finds the paths in x.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.fft
import scipy.fftpack

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.kernel_math import multiply_complex
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.estimation.frontend.array_calibration import (
    DIRECTION_GRID_SIZE,
    ArrayCalibration,
    create_direction_grid,
    find_direction_grid_index,
)
from nr_positioning.estimation.frontend.beamformer import ArrayManifold, find_beamformer_peaks
from nr_positioning.estimation.frontend.clean import CLEAN_PARAMETERS, extract_paths
from nr_positioning.estimation.frontend.impulse_response import DelayWindow
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands

POWER_EPSILON = 1e-9  # Assumed: prevents a division by zero, and a logarithm of zero.

# A reflection's strength rises linearly in dB between these powers, relative to the strongest path. Both are assumed.
# Stored multipath maps and the `Paths` message hold strengths on this scale.
MIN_REFLECTION_POWER_DB = -30.0
FULL_STRENGTH_POWER_DB = -15.0


@dataclass(eq=False)
class Paths(ArrayBatch):
    """The `MAX_PATH_COUNT` paths of each snapshot, and details of the `CANDIDATE_COUNT` candidates for the direct one.

    Path 0 is the earliest significant peak. The others follow roughly in order of power, and unused ones have zero
    power. The *local taps* are at `LOCAL_TAP_OFFSETS_BINS` from a path. Antennas are in `Radio.antenna_order`.
    """

    # [snapshots, paths] ToA, including any timing offset.
    delay_s: FloatArray
    # [snapshots, paths, 2] AoA as (u, v).
    direction_cosines: FloatArray
    # [snapshots, paths] per antenna, relative to the mean power of the CSI.
    power: FloatArray
    # [snapshots, antennas] the CIR at the delay of path 0, with the calibrated RF chain response removed.
    first_path_response: ComplexArray
    # [snapshots, candidates] indices of the paths that may be the direct one, starting with 0; -1 if unused.
    candidate_path_index: IntArray
    # [snapshots, candidates, local taps, antennas] the CIR divided by the array's response to the candidate.
    local_cir_taps: ComplexArray
    # [snapshots, candidates, 2] the complex amplitude in each polarisation.
    jones_vector: ComplexArray
    # [snapshots, candidates, 2] the fraction of the power at the candidate's delay that a plane wave does not explain:
    # first in complex values, then in magnitudes alone.
    residual_power_ratio: FloatArray
    # [snapshots, local taps] the CIR of a single path of unit amplitude.
    pulse_shape: ComplexArray
    # [snapshots] in one tap of one antenna, including diffuse multipath at long delays.
    noise_power: FloatArray
    # [snapshots, 3] u and v by single-source MUSIC, and the delay of the strongest peak in seconds.
    music_estimate: FloatArray

    @property
    def first_path_noise_ratio(self) -> FloatArray:
        """The noise power divided by the power of path 0, [snapshots]."""
        return self.noise_power / (self.power[:, 0] + POWER_EPSILON)


class MultipathEstimator:
    """Extracts `Paths` from the sub-bands of `front_end`, for one `calibration` (by default, an ideal array)."""

    def __init__(self, front_end: SubbandExtractor, calibration: ArrayCalibration | None = None) -> None:
        radio = front_end.radio
        self.front_end = front_end
        self.calibration = calibration or ArrayCalibration.create_ideal(radio)
        self.manifold_tables = self.calibration.compute_manifold_tables(radio)
        # In `Radio.antenna_order`, the antennas from this index on have the second polarisation.
        self.second_polarisation_index = int(np.count_nonzero(radio.polarisation_index == 0))

        bandwidth_hz = front_end.subband_count * front_end.subband_width_hz
        self._taper = compute_kaiser_taper(front_end.subband_offset_hz / bandwidth_hz)
        self._equalizer = self.calibration.compute_chain_response(front_end.subband_offset_hz).conj() * self._taper
        min_fft_size = CLEAN_PARAMETERS.oversampling_factor * front_end.subband_count
        self._fft_size: int = scipy.fft.next_fast_len(min_fft_size, real=True)
        self._delay_window = self._create_delay_window()
        self._manifold = self._create_manifold()
        # Numba dispatches on plain tuples twice as fast as on named ones.
        self._kernel_constants = (tuple(self._manifold), tuple(self._delay_window))

    @cached_property
    def electrical_position_rad(self) -> FloatArray:
        """`Radio.electrical_position_rad`, [antennas, 2], in `Radio.antenna_order`."""
        return self.front_end.radio.electrical_position_rad[self.front_end.radio.antenna_order]

    @cached_property
    def off_manifold_projector(self) -> FloatArray:
        """The projector, [antennas, antennas], onto the small phase errors that no plane wave explains.

        It removes a linear phase along y and z (a change of direction) and a constant phase in each polarisation.
        """
        is_second_polarisation = np.arange(len(self.electrical_position_rad)) >= self.second_polarisation_index
        basis = np.column_stack([self.electrical_position_rad, is_second_polarisation, ~is_second_polarisation])
        return np.asarray(np.eye(len(basis)) - basis @ np.linalg.pinv(basis))

    @cached_property
    def mirrored_chain_ratio(self) -> ComplexArray:
        """For each antenna, the RF chain phasor of its mirror image along y divided by its own, [antennas]."""
        phase_rad = self.calibration.chain_phase_rad
        return compute_phasor(phase_rad[self.front_end.radio.mirrored_antenna_order] - phase_rad)

    def replace_calibration(self, calibration: ArrayCalibration) -> MultipathEstimator:
        """Return a new estimator for the same front end with `calibration`."""
        return MultipathEstimator(self.front_end, calibration)

    def compute_array_response(self, direction: FloatArray) -> ComplexArray:
        """Return the calibrated response, [..., antennas], without the RF chains, to `direction` (u, v), [..., 2]."""
        grid_index = find_direction_grid_index(self.front_end.radio, direction)
        return np.asarray(self.manifold_tables[0, grid_index[..., 0]] * self.manifold_tables[1, grid_index[..., 1]])

    def estimate_direction_cosines(self, received: ComplexArray) -> FloatArray:
        """Return the (u, v), [snapshots, 2], that maximize |aᴴx|² for the `received` x, [snapshots, antennas]."""
        grid_index = find_beamformer_peaks(np.ascontiguousarray(received, np.complex64), self._manifold)
        return np.asarray(self._manifold.direction_grid[[0, 1], grid_index])

    def estimate_paths(self, subbands: Subbands) -> Paths:
        """Return the paths of each snapshot in `subbands`."""
        spectrum = _compute_spectrum(
            np.ascontiguousarray(subbands.csi, np.complex64),
            subbands.weight,
            self._equalizer,
            self._taper,
            self._fft_size,
        )
        cir = scipy.fftpack.ifft(spectrum, overwrite_x=True)  # without the dispatch of `scipy.fft`
        return Paths(
            *extract_paths(cir, subbands.active_antenna_mask, subbands.coarse_delay_s, *self._kernel_constants)
        )

    def _create_delay_window(self) -> DelayWindow:
        """Return the window that holds the searched delays and, on each side, the pulse's radius plus one bin."""
        subband_count = self.front_end.subband_count
        taps_per_bin = self._fft_size / subband_count
        search_radius = min(round(CLEAN_PARAMETERS.search_radius_bins * taps_per_bin), self._fft_size // 2 - 1)
        window_radius = search_radius + round((CLEAN_PARAMETERS.pulse_radius_bins + 1) * taps_per_bin)
        tap_offsets = np.arange(-window_radius, window_radius + 1)
        noise_step_bins = 2 if self._fft_size > CLEAN_PARAMETERS.max_dense_noise_fft_size else 1
        return DelayWindow(
            centring_phasor=compute_phasor(-np.pi * (subband_count - 1) / self._fft_size * tap_offsets),
            search_start=window_radius - search_radius,
            search_stop=window_radius + search_radius + 1,
            taps_per_bin=taps_per_bin,
            tap_spacing_s=1 / (self._fft_size * self.front_end.subband_width_hz),
            noise_sample_count=int(self._fft_size / taps_per_bin) // noise_step_bins,
        )

    def _create_manifold(self) -> ArrayManifold:
        """Return the calibrated array response in the form that the CLEAN kernels use."""
        radio = self.front_end.radio
        if radio.is_planar:
            points_per_beam = [CLEAN_PARAMETERS.planar_points_per_beam] * 2
        else:
            points_per_beam = [CLEAN_PARAMETERS.linear_points_per_beam, 0]
        coarse_point_count = radio.beam_count_uv * points_per_beam + 0.5
        coarse_step = np.where(radio.max_unambiguous_uv > 0, np.maximum(DIRECTION_GRID_SIZE / coarse_point_count, 1), 0)
        step_u, step_v = coarse_step.astype(int).tolist()
        coarse_grid_index = np.reshape(np.meshgrid(_create_coarse_axis(step_u), _create_coarse_axis(step_v)), (2, -1))
        magnitude = np.abs(self.manifold_tables)
        beam_weights = self.manifold_tables.conj() / magnitude
        coarse_weights = (beam_weights[0, coarse_grid_index[0]] * beam_weights[1, coarse_grid_index[1]]).T
        group_delay_taps = self.calibration.phase_slope_rad * (-self._delay_window.taps_per_bin / (2 * np.pi))
        max_delay_taps = CLEAN_PARAMETERS.max_group_delay_taps
        return ArrayManifold(
            direction_grid=create_direction_grid(radio),
            beam_weights=beam_weights,
            magnitude=magnitude,
            group_delay_taps=group_delay_taps.clip(-max_delay_taps, max_delay_taps).astype(np.float32),
            coarse_grid_index=coarse_grid_index,
            coarse_weights=np.ascontiguousarray(np.stack([coarse_weights.real, coarse_weights.imag], axis=1)),
            coarse_step_u=step_u,
            coarse_step_v=step_v,
            second_polarisation_index=self.second_polarisation_index,
        )


def _create_coarse_axis(step: int) -> IntArray:
    """Return the indices of the direction grid that are multiples of `step` from its centre; for 0, the centre."""
    centre = DIRECTION_GRID_SIZE // 2
    return np.arange(centre % step, DIRECTION_GRID_SIZE, step) if step else np.array([centre])


def compute_kaiser_taper(normalized_frequency: FloatArray, beta: float = CLEAN_PARAMETERS.taper_beta) -> FloatArray:
    """Return Kaiser weights w ∝ I₀(`beta` √(1 - 4 f²)) that sum to 1, at `normalized_frequency` f in [-0.5, 0.5]."""
    weights = np.i0(beta * np.sqrt(np.maximum(1 - 4 * normalized_frequency**2, 0)))
    return np.asarray(weights / weights.sum(), np.float32)


def extract_reflections(paths: Paths) -> FloatArray:
    """Return all of `paths` except path 0 as `Multipath.reflections`, [snapshots, reflections, 3].

    The columns are the excess path length over path 0 in metres, the direction cosine u, and a strength in [0, 1].
    """
    return _compute_reflections(paths.delay_s, paths.direction_cosines, paths.power, SPEED_OF_LIGHT_M_PER_S)


@compile_kernel
def _compute_spectrum(
    csi: ComplexArray, weight: FloatArray, equalizer: ComplexArray, taper: FloatArray, fft_size: int
) -> ComplexArray:
    """Return the input of the inverse FFT, [snapshots, antennas + 1, fft_size], padded with zeros.

    An antenna's row is `csi`, [snapshots, antennas, sub-bands], times `equalizer` w / c, [antennas, sub-bands]. The
    last row is the spectrum of the pulse: `weight`, [snapshots, sub-bands], times `taper` w.
    """
    snapshot_count, antenna_count, subband_count = csi.shape
    spectrum = np.zeros((snapshot_count, antenna_count + 1, fft_size), np.complex64)
    for snapshot in range(snapshot_count):
        for antenna in range(antenna_count):
            multiply_complex(csi[snapshot, antenna], equalizer[antenna], spectrum[snapshot, antenna, :subband_count])
        for subband in range(subband_count):
            spectrum[snapshot, antenna_count, subband] = weight[snapshot, subband] * taper[subband]
    return spectrum


@compile_kernel
def _compute_reflections(
    delay_s: FloatArray, direction_cosines: FloatArray, power: FloatArray, speed_m_per_s: float
) -> FloatArray:
    """Compute `extract_reflections` from the fields `delay_s`, `direction_cosines` and `power` of `Paths`."""
    snapshot_count, path_count = power.shape
    reflections = np.empty((snapshot_count, path_count - 1, 3), np.float32)
    for snapshot in range(snapshot_count):
        max_power = power[snapshot].max() + POWER_EPSILON
        for path in range(1, path_count):
            power_db = 10 * math.log10(power[snapshot, path] / max_power + POWER_EPSILON)
            strength = (power_db - MIN_REFLECTION_POWER_DB) / (FULL_STRENGTH_POWER_DB - MIN_REFLECTION_POWER_DB)
            reflections[snapshot, path - 1, 0] = (delay_s[snapshot, path] - delay_s[snapshot, 0]) * speed_m_per_s
            reflections[snapshot, path - 1, 1] = direction_cosines[snapshot, path, 0]
            reflections[snapshot, path - 1, 2] = min(max(strength, 0.0), 1.0)
    return reflections
