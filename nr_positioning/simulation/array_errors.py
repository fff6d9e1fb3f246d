"""Errors of a real antenna array: angle-dependent gain and phase, and the gain and delay of each RF chain."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import Radio

DIRECTION_COSINE_GRID = np.linspace(-1, 1, 401)  # Where the errors are tabulated. The step is assumed.
BAND_NODES = np.array([-1, 0, 1])  # The frequencies at which they are tabulated: lower edge, centre and upper edge.
# Assumed: receivers with less bandwidth are often separate radios, whose gains and sample times differ widely.
NARROWBAND_LIMIT_HZ = 20e6


@dataclass(frozen=True)
class ArrayErrorParameters:
    """The distribution of array errors at severity 1. In the comments, U is uniform on [0, 1]."""

    # Assumed: rms phase error of one antenna near boresight, which gives about 10° between two antennas.
    phase_std_rad: float = np.radians(6.5)
    # Assumed: at the AoA θ, that error is 1 + edge_growth min(|θ| / edge_angle_rad, max_edge_ratio)⁴ times as large.
    edge_growth: float = 2.0
    edge_angle_rad: float = np.radians(60)
    max_edge_ratio: float = 1.1
    # Assumed: the error is a Fourier series in θ with this many harmonics of this frequency (radians per radian).
    harmonic_count: int = 8
    fundamental_frequency: float = 1.5
    # Assumed: limits of the width of the series' Gaussian spectrum, in harmonics.
    spectrum_width_limits: tuple[float, float] = (2, 5)
    # Assumed: the phase error between the band's centre and its edges, relative to phase_std_rad.
    band_edge_fraction: float = 0.45
    # Assumed: the phase error over the elevation of a planar array, relative to phase_std_rad.
    elevation_fraction: float = 0.5
    # Assumed: this fraction of the arrays is calibrated at boresight. The correction decays as exp(-θ² / width).
    boresight_calibration_probability: float = 0.5
    boresight_calibration_width_rad2: float = 0.1
    # Assumed: standard deviation of the relative error in the spacing of the antennas' phase centres.
    spacing_error_std: float = 0.025
    # Assumed: the RF chains' log gains have the standard deviation max_chain_gain_std U^exponent.
    max_chain_gain_std: float = 0.4
    # Assumed: their delays have the standard deviation min_chain_delay_std_bins ratio^(U^exponent).
    min_chain_delay_std_bins: float = 0.01
    chain_delay_std_ratio: float = 40
    # Assumed: the exponents of U above. A high power of U is mostly near zero, so that large errors are rare.
    wideband_gain_exponent: float = 3
    wideband_delay_exponent: float = 4
    narrowband_exponent: float = 0.5
    # Assumed: the log gain at each band node, common to all chains, has this standard deviation times U².
    max_passband_gain_std: float = 0.12


PARAMETERS = ArrayErrorParameters()


@dataclass(frozen=True, eq=False)
class ArrayErrors:
    """The errors of one or more arrays. Snapshot n is received by array n modulo the number of arrays."""

    azimuth_gain_table: ComplexArray  # [arrays, directions, band nodes, antennas] by the direction cosine u
    elevation_gain_table: ComplexArray  # [arrays, directions, antennas] a further factor, by the direction cosine v
    chain_delay_bins: FloatArray  # [arrays, antennas] in units of 1 / bandwidth

    @classmethod
    def create_ideal(cls, radio: Radio) -> Self:
        """Create one array without errors, with the antennas of `radio`."""
        antenna_count = radio.shape[0]
        unit_gain = np.ones((1, len(DIRECTION_COSINE_GRID), len(BAND_NODES), antenna_count), np.complex64)
        return cls(unit_gain, unit_gain[:, :, 0], np.zeros((1, antenna_count)))

    @classmethod
    def draw_random(cls, rng: np.random.Generator, radio: Radio, severity: FloatArray) -> Self:
        """Draw one array of `radio` for each error scale in `severity` [arrays]; 1 stands for a commercial gNB.

        An antenna's gain at the AoA θ is

            Γ(θ, b) = exp(g(θ) + p(b) + j φ(θ) + j b band_edge_fraction φ_band(θ)),

        where b runs from -1 to 1 across the band, p is the passband's log gain, and g, φ and φ_band are random Fourier
        series in θ. In addition, g holds the RF chain's gain, and φ the error in the antenna spacing.
        """
        array_count = len(severity)
        antenna_count = radio.shape[0]
        is_narrowband = radio.bandwidth_hz < NARROWBAND_LIMIT_HZ
        gain_exponent = PARAMETERS.narrowband_exponent if is_narrowband else PARAMETERS.wideband_gain_exponent
        delay_exponent = PARAMETERS.narrowband_exponent if is_narrowband else PARAMETERS.wideband_delay_exponent

        phase_rad, band_phase_rad, log_gain = _draw_fourier_series(rng, severity, antenna_count)
        phase_rad -= _draw_boresight_correction(rng, phase_rad)
        spacing_error = rng.normal(0, PARAMETERS.spacing_error_std, array_count) * severity
        phase_rad += spacing_error[:, None, None] * np.outer(DIRECTION_COSINE_GRID, radio.electrical_position_rad[:, 0])
        band_edge_phase_rad = PARAMETERS.band_edge_fraction * band_phase_rad[:, :, None]
        node_phase_rad = phase_rad[:, :, None] + band_edge_phase_rad * BAND_NODES[:, None]

        log_gain *= rng.random((array_count, 1, 1))
        unit_chain_gain = rng.normal(size=(array_count, 1, antenna_count))
        chain_gain_std = PARAMETERS.max_chain_gain_std * severity * rng.random(array_count) ** gain_exponent
        log_gain += unit_chain_gain * chain_gain_std[:, None, None]

        delay_std_factor = PARAMETERS.chain_delay_std_ratio ** (rng.random(array_count) ** delay_exponent)
        delay_std_bins = severity * PARAMETERS.min_chain_delay_std_bins * delay_std_factor
        passband_log_gain = rng.normal(size=(array_count, 1, len(BAND_NODES), 1))
        passband_log_gain *= PARAMETERS.max_passband_gain_std * rng.random((array_count, 1, 1, 1)) ** 2
        node_log_gain = (log_gain[:, :, None] + passband_log_gain).astype(np.float32)

        # The series of the neighbouring antenna, reversed in angle, is reused to avoid a fourth draw.
        elevation_fraction = PARAMETERS.elevation_fraction if radio.is_planar else 0.0
        elevation_phase_rad = elevation_fraction * np.roll(band_phase_rad, 1, -1)[:, ::-1]
        return cls(
            azimuth_gain_table=np.exp(node_log_gain) * compute_phasor(node_phase_rad),
            elevation_gain_table=compute_phasor(elevation_phase_rad),
            chain_delay_bins=rng.normal(size=(array_count, antenna_count)) * delay_std_bins[:, None],
        )

    def randomize_chain_phases(self, rng: np.random.Generator, array_mask: BoolArray) -> Self:
        """Return a copy with random RF chain phases in the arrays in `array_mask` [arrays], as after a restart."""
        phase_rad = np.where(array_mask[:, None], rng.uniform(0, 2 * np.pi, self.chain_delay_bins.shape), 0.0)
        return replace(self, azimuth_gain_table=self.azimuth_gain_table * compute_phasor(phase_rad)[:, None, None])

    def synthesize_csi(
        self,
        spatial_response: ComplexArray,
        frequency_response: ComplexArray,
        direction_cosines: FloatArray,
        normalized_frequency: FloatArray,
    ) -> ComplexArray:
        """Sum paths into CSI [snapshots, antennas, tones], each path with the array error of its own direction.

            H[m, k] = exp(-j 2π chain_delay_bins[m] f[k]) Σ_p Γ_m(u_p, v_p, f[k]) a[p, m] s[p, k]

        `spatial_response` a is [snapshots, paths, antennas], `frequency_response` s is [snapshots, paths, tones],
        `direction_cosines` (u, v) is [snapshots, paths, 2], and `normalized_frequency` f is [tones], from -0.5 to 0.5.
        Γ is read at the nearest tabulated direction, and interpolated quadratically between the three band nodes.
        """
        snapshot_count, path_count, antenna_count = spatial_response.shape
        array_index = np.arange(snapshot_count) % len(self.azimuth_gain_table)
        grid_index = np.rint((direction_cosines + 1) / 2 * (len(DIRECTION_COSINE_GRID) - 1)).astype(int)
        spatial_response = spatial_response * self.elevation_gain_table[array_index[:, None], grid_index[..., 1]]
        node_response = self.azimuth_gain_table[array_index[:, None], grid_index[..., 0]] * spatial_response[:, :, None]
        node_csi = node_response.reshape(snapshot_count, path_count, -1).transpose(0, 2, 1) @ frequency_response
        node_csi = node_csi.reshape(snapshot_count, len(BAND_NODES), antenna_count, -1)

        # The Lagrange basis polynomials of the band nodes, which are at f = -0.5, 0 and 0.5: [band nodes, tones]
        lagrange_weights = np.stack(
            [
                normalized_frequency * (2 * normalized_frequency - 1),
                1 - 4 * normalized_frequency**2,
                normalized_frequency * (2 * normalized_frequency + 1),
            ]
        ).astype(np.float32)
        csi: ComplexArray = (node_csi * lagrange_weights[:, None]).sum(1)
        return csi * compute_phasor(-2 * np.pi * self.chain_delay_bins[..., None] * normalized_frequency)[array_index]


def _draw_fourier_series(rng: np.random.Generator, severity: FloatArray, antenna_count: int) -> FloatArray:
    """Draw three independent smooth functions of the AoA for each antenna: [3, arrays, directions, antennas].

    Their rms is `severity` [arrays] times phase_std_rad at boresight, and grows towards the sector's edge.
    """
    array_count = len(severity)
    aoa_rad = np.arcsin(DIRECTION_COSINE_GRID)
    edge_ratio = np.minimum(abs(aoa_rad) / PARAMETERS.edge_angle_rad, PARAMETERS.max_edge_ratio)
    envelope = 1 + PARAMETERS.edge_growth * edge_ratio**4
    harmonics = np.arange(1, PARAMETERS.harmonic_count + 1)
    harmonic_phase_rad = PARAMETERS.fundamental_frequency * np.outer(aoa_rad, harmonics)
    basis = np.hstack([np.cos(harmonic_phase_rad), np.sin(harmonic_phase_rad)])

    spectrum_width = rng.uniform(*PARAMETERS.spectrum_width_limits, (array_count, 1))
    spectrum = np.tile(np.exp(-0.5 * (harmonics / spectrum_width) ** 2), 2)
    spectrum *= np.sqrt(2 / (spectrum**2).sum(1, keepdims=True))  # gives each series unit variance
    coefficients = rng.normal(size=(3, array_count, basis.shape[1], antenna_count)) * spectrum[..., None]
    return np.asarray((basis * envelope[:, None]) @ coefficients * PARAMETERS.phase_std_rad * severity[:, None, None])


def _draw_boresight_correction(rng: np.random.Generator, phase_rad: FloatArray) -> FloatArray:
    """Return the part of `phase_rad` [arrays, directions, antennas] that a calibration at boresight removes.

    The calibrated arrays are chosen at random, and the result is zero for the others.
    """
    is_calibrated = rng.random((len(phase_rad), 1, 1)) < PARAMETERS.boresight_calibration_probability
    boresight_phase_rad = phase_rad[:, [len(DIRECTION_COSINE_GRID) // 2]]
    aoa_rad = np.arcsin(DIRECTION_COSINE_GRID)[:, None]
    decay = np.exp(-(aoa_rad**2) / PARAMETERS.boresight_calibration_width_rad2)
    return np.asarray(np.where(is_calibrated, boresight_phase_rad, 0.0) * decay)
