"""The networks of model format 1, which estimate one Gaussian from the first path of a linear array.

Stored models were trained on these inputs, so every number in this module is specified by that format.
"""

import math
from collections.abc import Sequence

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import MIN_AVERAGED_TONE_COUNT, SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.estimation.direct_path.features import PATCH_COUNT
from nr_positioning.estimation.direct_path.inference import OnnxRunner
from nr_positioning.estimation.frontend.array_calibration import create_direction_grid
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths, compute_kaiser_taper
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import Subbands
from nr_positioning.estimation.model.model import Architecture, OnnxNetwork

SUBBAND_COUNT = 128  # of the paper architecture, if the tones are averaged
# Delays relative to the first path, in bins of 1 / bandwidth.
LOCAL_TAP_OFFSETS_BINS = np.arange(-5, 9) * 0.6
PROFILE_TAP_OFFSETS_BINS = np.arange(-10, 54) * 0.6
LOCAL_TAPER_BETA = 1.0  # of the Kaiser window for the local taps
PROFILE_BEAM_COUNT = 6  # directions of the angle-delay power profile
ANGLE_BASIS_COUNT = 25  # Gaussian radial basis functions of u
RANGE_BASIS_COUNT = 32  # likewise of the logarithm of the range
NOMINAL_RANGE_M = 8.0  # the reference of a range output that has no ToA to correct
MAX_LOG_RANGE_RATIO = 3.0  # limits the logarithm of such a range over `NOMINAL_RANGE_M`

# The columns of a network's output, whose two rows are the mean and the standard deviation.
U_OUTPUT = 0
PATH_LENGTH_OUTPUT = 1  # in metres
LOG_RANGE_OUTPUT = 2


class LegacyV1Networks:
    """The counterpart of `RegionNetworks` for format 1. A snapshot with an inactive antenna gets the weight zero."""

    def __init__(
        self,
        networks: Sequence[OnnxNetwork],
        architecture: Architecture,
        multipath_estimator: MultipathEstimator,
        is_calibrated: bool,
    ) -> None:
        front_end = multipath_estimator.front_end
        radio = front_end.radio.to_canonical_order()
        self._small_angle_runner, self._large_angle_runner = map(OnnxRunner, networks)
        self._architecture = architecture
        self._is_calibrated = is_calibrated
        self._calibration = multipath_estimator.calibration
        self._delay_period_s = front_end.delay_period_s
        self._max_unambiguous_u = radio.max_unambiguous_u
        self._subband_offset_hz = front_end.subband_offset_hz
        self._normalized_frequency = (self._subband_offset_hz / radio.bandwidth_hz).astype(np.float32)

        self._u_grid = create_direction_grid(radio)[U_INDEX]
        self._manifold = self._calibration.compute_manifold_tables(radio)[U_INDEX]  # [directions, antennas]
        self._matched_filter = self._manifold.conj() / np.linalg.norm(self._manifold, axis=1, keepdims=True)
        self._taper = compute_kaiser_taper(self._normalized_frequency)
        local_taper = compute_kaiser_taper(self._normalized_frequency, LOCAL_TAPER_BETA)
        self._local_transform = self._create_delay_transform(LOCAL_TAP_OFFSETS_BINS, local_taper)
        self._profile_transform = self._create_delay_transform(PROFILE_TAP_OFFSETS_BINS, self._taper)
        beam_u = 2 * radio.max_unambiguous_u * (np.arange(PROFILE_BEAM_COUNT) / PROFILE_BEAM_COUNT - 0.5)
        steering_vectors = radio.compute_steering_vector(np.outer(beam_u, [1, 0]))
        self._beamformer = steering_vectors.conj().T / np.float32(radio.shape[0])  # [antennas, beams]

        self._legacy_offset_hz = _compute_legacy_subband_offsets_hz(radio)
        offset_difference_hz = self._subband_offset_hz[:, None] - self._legacy_offset_hz
        self._resampling_matrix = np.sinc(offset_difference_hz / front_end.subband_width_hz)

    def predict_mixture(
        self, subbands: Subbands, paths: Paths, metadata: SnapshotMetadata, is_large_angle: list[bool]
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the `weight`, `mean` and `std` of one component for each row of `subbands`, `paths` and `metadata`.

        `is_large_angle` selects the network for each snapshot.
        """
        # Remove the RF chains' response, and shift the first path to zero delay.
        remaining_delay_s = paths.delay_s[:, :1] - subbands.coarse_delay_s[:, None]
        delay_shift = compute_phasor(2 * np.pi * remaining_delay_s * self._subband_offset_hz)
        chain_response = self._calibration.compute_chain_response(self._subband_offset_hz)
        aligned_csi = subbands.csi * delay_shift[:, None] * chain_response.conj()
        first_path_range_m = metadata.compute_range_m(paths.delay_s[:, :1], self._delay_period_s)[:, 0]

        mean = np.zeros((len(is_large_angle), 3))
        std = np.full(mean.shape, np.inf)
        for index, range_m in enumerate(first_path_range_m):
            has_toa_range = metadata.has_toa_range[index]
            path_length_factor = metadata.path_length_factor[index]
            if self._architecture is Architecture.PAPER:
                flight_time_s = range_m * path_length_factor / SPEED_OF_LIGHT_M_PER_S
                delay_s = flight_time_s if has_toa_range else paths.delay_s[index, 0]
                features = self._compute_paper_features(aligned_csi[index], delay_s)
                anchor_u = 0.0
                anchor_range_m = NOMINAL_RANGE_M
            else:
                features, anchor_u = self._compute_aligned_features(
                    aligned_csi[index], paths.noise_power[index], range_m if has_toa_range else None
                )
                anchor_range_m = range_m
            runner = self._large_angle_runner if is_large_angle[index] else self._small_angle_runner
            output_mean, output_std = runner.run_inference(features.astype(np.float32)[None])[0]

            mean[index, U_INDEX] = anchor_u + output_mean[U_OUTPUT]
            std[index, U_INDEX] = output_std[U_OUTPUT]
            if has_toa_range:
                mean[index, RANGE_INDEX] = anchor_range_m + output_mean[PATH_LENGTH_OUTPUT] / path_length_factor
                std[index, RANGE_INDEX] = output_std[PATH_LENGTH_OUTPUT] / path_length_factor
            elif self._is_calibrated:  # a site's networks have learned the range from the reflections
                log_range_ratio = min(output_mean[LOG_RANGE_OUTPUT], MAX_LOG_RANGE_RATIO)
                mean[index, RANGE_INDEX] = NOMINAL_RANGE_M * math.exp(log_range_ratio)
                std[index, RANGE_INDEX] = mean[index, RANGE_INDEX] * output_std[LOG_RANGE_OUTPUT]
            else:
                mean[index, RANGE_INDEX] = range_m
        weight = np.where(subbands.active_antenna_mask.all(1, keepdims=True), 1.0, 0.0)
        return weight, mean[:, None], std[:, None]

    def _create_delay_transform(self, offsets_bins: FloatArray, taper: FloatArray) -> ComplexArray:
        """Return the [sub-bands, taps] inverse Fourier transform to the delays `offsets_bins`, with `taper`."""
        phasor = compute_phasor(2 * np.pi * np.outer(self._normalized_frequency, offsets_bins))
        return np.asarray(phasor * taper[:, None])

    def _compute_aligned_features(
        self, csi: ComplexArray, noise_power: float, range_m: float | None
    ) -> tuple[FloatArray, float]:
        """Return the features of the aligned architecture, and the first path's u, which the network corrects.

        `csi` is [antennas, sub-bands], with the first path at zero delay. `noise_power` is that of one tap, and
        `range_m` is None without a ToA range. The features are six scalars, radial basis functions of u and of the
        range, the I/Q of the local taps minus those of a single path, and the angle-delay power profile.
        """
        first_path_response = csi @ self._taper
        correlation = abs(self._matched_filter @ first_path_response)
        direction_index = int(correlation.argmax())
        u = float(self._u_grid[direction_index])
        array_response = self._manifold[direction_index]
        gain = complex(np.vdot(array_response, first_path_response) / np.vdot(array_response, array_response)) or 1e-9
        first_path_power = np.vdot(first_path_response, first_path_response).real + 1e-30
        residual_power_ratio = max(1 - correlation[direction_index] ** 2 / first_path_power, 0)
        scalars = [
            u,
            0 if range_m is None else math.log(min(max(range_m, 0.5), 50)) - 2,
            1 if range_m is None else 0,
            1 if self._is_calibrated else 0,
            math.log10(max(noise_power / abs(gain) ** 2, 1e-4)) + 3,
            math.log10(residual_power_ratio + 1e-4) + 2,
        ]

        # Both fractions run from zero to one. Without a range, -1 is far from every basis function.
        u_fraction = (u / self._max_unambiguous_u + 1) / 2
        range_fraction = -1 if range_m is None else math.log(min(max(range_m, 1), 35)) / 3.5
        basis_distance = np.r_[
            np.arange(ANGLE_BASIS_COUNT) - u_fraction * (ANGLE_BASIS_COUNT - 1),
            np.arange(RANGE_BASIS_COUNT) - range_fraction * (RANGE_BASIS_COUNT - 1),
        ]
        basis_values = np.exp(np.maximum(-0.5 * basis_distance**2, -12))

        # After this normalization, a single path has the value one at every antenna and sub-band.
        phase_slope_rad = np.outer(self._calibration.phase_slope_rad[direction_index], self._normalized_frequency)
        normalized_csi = csi / (array_response * gain)[:, None] * compute_phasor(-phase_slope_rad)
        residual_taps = normalized_csi @ self._local_transform - self._local_transform.sum(0)
        residual_iq = np.ascontiguousarray(residual_taps, np.complex64).view(np.float32)
        power_profile = abs((normalized_csi @ self._profile_transform).T @ self._beamformer) ** 2
        compressed_iq = np.arcsinh(8 * residual_iq)
        compressed_profile = 0.7 * np.log10(1e3 * power_profile + 0.1)
        return np.r_[scalars, basis_values, compressed_iq.ravel(), compressed_profile.ravel()], u

    def _compute_paper_features(self, csi: ComplexArray, delay_s: float) -> FloatArray:
        """Return the I/Q of `csi`, [antennas, sub-bands], on format 1's sub-bands and with its first path at `delay_s`.

        Format 1 did not remove the RF chains' phases, so they are restored. The overall gain and phase are normalized.
        """
        resampled = csi * compute_phasor(self._calibration.chain_phase_rad)[:, None] @ self._resampling_matrix
        common_phase_rad = np.angle(resampled[0].sum())
        delayed = resampled * np.exp(-2j * np.pi * self._legacy_offset_hz * delay_s - 1j * common_phase_rad)
        antenna_count, subband_count = delayed.shape
        padded = np.zeros((math.ceil(subband_count / PATCH_COUNT) * PATCH_COUNT, antenna_count), np.complex64)
        padded[:subband_count] = delayed.T / math.sqrt(np.mean(abs(delayed) ** 2) + 1e-30)
        return padded.view(np.float32).ravel()


def _compute_legacy_subband_offsets_hz(radio: Radio) -> FloatArray:
    """Return the centres of format 1's sub-bands relative to the carrier of `radio`, whose tones must be ascending."""
    tone_count = radio.shape[1]
    if tone_count >= MIN_AVERAGED_TONE_COUNT:
        groups = np.split(radio.frequency_hz, np.arange(1, SUBBAND_COUNT) * tone_count // SUBBAND_COUNT)
    else:
        groups = np.split(radio.frequency_hz, tone_count)
    return np.array([group.mean() for group in groups]) - radio.carrier_hz
