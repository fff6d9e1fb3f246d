"""The front end's first stage: validate the CSI, exclude unusable tones and antennas, and average into sub-bands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.fft
import scipy.fftpack
import scipy.special

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import MAX_TONE_COUNT, SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.estimation.frontend.csi_checks import CSI_CHECK_PARAMETERS, ErrorCode, ToneGrid
from nr_positioning.estimation.frontend.signal_detection import SignalDetector
from nr_positioning.estimation.frontend.subband_averaging import detect_and_average
from nr_positioning.estimation.frontend.usable_tones import ToneMapping, extract_usable_tones

# The limits of the sub-bands and of the FFT. All are assumed.
MIN_SUBBAND_COUNT = 128  # if the grid has that many points; up to twice as many, so that each has whole points
MAX_GRID_STEP_COUNT = 2 * MAX_TONE_COUNT  # bounds the FFT size for irregularly spaced tones
MIN_OVERSAMPLING_FACTOR = 1.25  # taps per bin in the search for the coarse delay
MAX_FFT_BATCH_SIZE = 16  # snapshots; bounds the memory of their spectra and CIRs, 128 kB each on the default radio
MIN_NORMALIZING_MAGNITUDE = 1e-300  # prevents a division by zero

REASON_BY_ERROR_CODE = tuple(None if code is ErrorCode.NONE else Reason[code.name] for code in ErrorCode)


@dataclass(eq=False)
class Subbands(ArrayBatch):
    """The CSI as all later stages see it, with antennas in `Radio.antenna_order`.

    The other fields of a snapshot are meaningless if its `error_code` is not zero.
    """

    # [snapshots, antennas, sub-bands] at unit mean power, with `coarse_delay_s` removed; zero where excluded.
    csi: ComplexArray
    # [snapshots, sub-bands] the fraction of a sub-band's grid points that hold a usable tone.
    weight: FloatArray
    # [snapshots, antennas] false for an antenna that does not receive the strongest path.
    active_antenna_mask: BoolArray
    # [snapshots] the approximate delay of the strongest path, from 0 to `SubbandExtractor.delay_period_s`.
    coarse_delay_s: FloatArray
    # [snapshots] per tone and antenna.
    snr_db: FloatArray
    # [snapshots] `ErrorCode` values, which index `REASON_BY_ERROR_CODE`.
    error_code: IntArray


class SubbandExtractor:
    """Converts the CSI of `radio` to `Subbands`.

    The tones are mapped to a uniform frequency grid, and a sub-band is a fixed number of consecutive grid points. A gap
    in the tones lowers the weight of its sub-bands.
    """

    def __init__(self, radio: Radio) -> None:
        self.radio = radio
        self._grid = _create_tone_grid(radio)
        self.subband_count = self._grid.subband_count
        self.subband_width_hz = self._grid.points_per_subband * self._grid.spacing_hz
        min_fft_size = math.ceil(MIN_OVERSAMPLING_FACTOR * self._grid.point_count)
        self._fft_size: int = scipy.fft.next_fast_len(min_fft_size, real=True)
        # Numba dispatches on plain tuples twice as fast as on named ones.
        self._grid_fields = tuple(self._grid)
        self._mapping_fields = tuple(_create_tone_mapping(radio, self._grid))
        self._detector_fields = tuple(_create_signal_detector(radio, self._grid, self._fft_size))

    @cached_property
    def range_resolution_m(self) -> float:
        """The resolution in path length, c / bandwidth."""
        return SPEED_OF_LIGHT_M_PER_S / (self.subband_count * self.subband_width_hz)

    @cached_property
    def delay_period_s(self) -> float:
        """The period of the delay ambiguity, 1 / (grid spacing)."""
        return 1 / self._grid.spacing_hz

    @property
    def subband_offset_hz(self) -> FloatArray:
        """The sub-bands' centre frequencies relative to their mean, [sub-bands]."""
        return (np.arange(self.subband_count) - (self.subband_count - 1) / 2) * self.subband_width_hz

    def create_decimated_front_end(self) -> SubbandExtractor:
        """Return the front end of a radio with one tone per sub-band, whose channels are much faster to simulate."""
        radio = self.radio
        return SubbandExtractor(
            Radio(radio.carrier_hz + self.subband_offset_hz, radio.antenna_position_m[radio.antenna_order])
        )

    def compute_subbands(self, snapshots: Sequence[ComplexArray] | ComplexArray) -> Subbands:
        """Validate and average the CSI arrays in `snapshots`, each [antennas, tones], of any precision and gain."""
        if len(snapshots) > MAX_FFT_BATCH_SIZE:
            starts = range(0, len(snapshots), MAX_FFT_BATCH_SIZE)
            return Subbands.concatenate(
                [self.compute_subbands(snapshots[start : start + MAX_FFT_BATCH_SIZE]) for start in starts]
            )
        snapshot_count = len(snapshots)
        spectra = np.zeros((snapshot_count, self.radio.shape[0], self._fft_size), np.complex64)
        weight = np.zeros((snapshot_count, self.subband_count), np.float32)
        snr_db = np.empty(snapshot_count)
        error_code = np.empty(snapshot_count, np.int64)
        for index, csi in enumerate(snapshots):
            error_code[index], snr_db[index] = extract_usable_tones(
                _convert_to_complex64(csi), self._mapping_fields, self._grid_fields, spectra[index], weight[index]
            )
        cir = scipy.fftpack.ifft(spectra)  # `scipy.fft` has the same transform, behind a dispatch that takes 10 µs
        subband_csi, is_active, coarse_delay_s = detect_and_average(
            spectra, cir, self._grid_fields, self._detector_fields, error_code
        )
        return Subbands(subband_csi, weight, is_active, coarse_delay_s, snr_db, error_code)


def _create_tone_grid(radio: Radio) -> ToneGrid:
    """Return the grid whose spacing is about the smallest step between the tones of `radio`."""
    offset_hz = radio.frequency_hz - radio.frequency_hz.min()
    steps_hz = np.diff(np.sort(offset_hz))
    step_count = min(int(np.rint(steps_hz / steps_hz.min()).sum()), MAX_GRID_STEP_COUNT)
    point_count = step_count + 1
    points_per_subband = max(point_count // MIN_SUBBAND_COUNT, 1)
    return ToneGrid(
        point_count=point_count,
        spacing_hz=float(offset_hz.max()) / step_count,
        points_per_subband=points_per_subband,
        subband_count=math.ceil(point_count / points_per_subband),
    )


def _create_tone_mapping(radio: Radio, grid: ToneGrid) -> ToneMapping:
    """Assign each tone of `radio` to the nearest point of `grid`, and group the tones into runs."""
    point_index = np.rint((radio.frequency_hz - radio.frequency_hz.min()) / grid.spacing_hz).astype(np.int64)
    is_run_start = np.r_[True, np.diff(point_index) != 1]
    run_first_tone = np.flatnonzero(is_run_start)
    return ToneMapping(
        antenna_order=radio.antenna_order,
        run_first_tone=run_first_tone,
        run_first_point=point_index[run_first_tone],
        run_length=np.diff(run_first_tone, append=len(point_index)),
    )


def _create_signal_detector(radio: Radio, grid: ToneGrid, fft_size: int) -> SignalDetector:
    """Return the detection thresholds for `radio`, whose CIR on `grid` has `fft_size` taps.

    For white noise on N antennas and K tones, the fraction of the energy in one bin follows Beta(N, N (K - 1)).
    """
    parameters = CSI_CHECK_PARAMETERS
    antenna_count, tone_count = radio.shape
    bin_probability = parameters.signal_false_alarm_probability / grid.point_count

    def compute_threshold(count: int) -> float:
        """Return the energy fraction in one bin that noise on `count` antennas exceeds with `bin_probability`."""
        return float(1 - scipy.special.betaincinv(count * (tone_count - 1), count, bin_probability))

    radius_fraction = max(  # of the delay period
        parameters.noise_radius_s * grid.spacing_hz, parameters.min_noise_radius_bins / grid.point_count
    )
    return SignalDetector(
        array_threshold=compute_threshold(antenna_count),
        antenna_threshold=compute_threshold(1),
        noise_radius_taps=math.ceil(fft_size * min(radius_fraction, 0.5)),
        max_centre_step_ratio=_compute_max_centre_step_ratio(antenna_count),
        polarisation_index=radio.polarisation_index[radio.antenna_order],
        is_neighbour=_find_neighbour_antennas(radio),
    )


def _compute_max_centre_step_ratio(antenna_count: int) -> float:
    """Return the ratio of the step at the band's centre to the median step above which the tone order is wrong.

    A step is |H[b+1] - H[b]|² between adjacent sub-bands, summed over the antennas. For noise it follows
    Gamma(`antenna_count`), and exceeds this ratio with `tone_order_false_alarm_probability`.
    """
    upper_quantile = scipy.special.gammainccinv(antenna_count, CSI_CHECK_PARAMETERS.tone_order_false_alarm_probability)
    return float(upper_quantile / scipy.special.gammaincinv(antenna_count, 0.5))


def _find_neighbour_antennas(radio: Radio) -> BoolArray:
    """Return which antennas of `radio` have the same polarisation and are one spacing apart along an axis.

    The result is [axes, antennas, antennas], in `Radio.antenna_order`. The axes are y and, for a planar array, z.
    """
    axis_count = 2 if radio.is_planar else 1
    position_m = radio.antenna_position_m[radio.antenna_order, 1:].T  # [2, antennas]
    offset_m = position_m[:, None, :] - position_m[:, :, None]
    spacing_error_m = abs(offset_m - radio.spacing_yz_m[:, None, None])[:axis_count]
    is_adjacent = spacing_error_m < CSI_CHECK_PARAMETERS.neighbour_tolerance_wavelengths * radio.wavelength_m
    polarisation_index = radio.polarisation_index[radio.antenna_order]
    return np.ascontiguousarray(is_adjacent & (polarisation_index[:, None] == polarisation_index))


def _convert_to_complex64(csi: ComplexArray) -> ComplexArray:
    """Return `csi` as contiguous complex64. Other types are first scaled to a peak of 1, to fit float32's range."""
    if csi.dtype.char != "F":  # the code of complex64; faster than comparing dtypes
        with np.errstate(all="ignore"):
            csi = csi / max(float(abs(csi).max()), MIN_NORMALIZING_MAGNITUDE)
    return np.ascontiguousarray(csi, np.complex64)
