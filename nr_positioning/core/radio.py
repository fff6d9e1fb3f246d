"""The radio: the tones and the antenna array on which a gNB measures CSI."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.phasor import compute_phasor

SPEED_OF_LIGHT_M_PER_S = 299_792_458.0  # specified by the SI

# The default radio. The carrier and the tone count are those of the reference paper. The tone spacing is assumed: an
# SRS with comb 2 at a subcarrier spacing of 30 kHz.
DEFAULT_CARRIER_HZ = 2.565e9
DEFAULT_TONE_COUNT = 1632
DEFAULT_TONE_SPACING_HZ = 60e3

# The limits of a supported radio. All are assumed.
MIN_ANTENNA_COUNT = 2
MAX_ANTENNA_COUNT = 64
MIN_TONE_COUNT = 8
MAX_TONE_COUNT = 8192
MIN_FREQUENCY_HZ = 1e8
MAX_FREQUENCY_HZ = 1e12
MIN_TONE_SPACING_HZ = 1.0  # closer tones are duplicates
MAX_ANTENNA_COORDINATE_M = 100.0
MAX_ANTENNA_GAP_WAVELENGTHS = 4.0  # between neighbouring columns or rows
MAX_YZ_CORRELATION = 0.99  # of the antennas' coordinates; above it, they form a slanted line
MAX_BEAM_COUNT = 1024  # of resolvable directions
MAX_SECTOR_HALF_WIDTH_RAD = math.radians(60)

SAME_COORDINATE_WAVELENGTHS = 0.05  # antennas that are closer along an axis are in one column or row. Assumed.
# From this count on, tones are averaged into sub-bands, so their number may vary. Derived: two tones for each of the
# front end's `MIN_SUBBAND_COUNT` of 128.
MIN_AVERAGED_TONE_COUNT = 256
NON_WRAPPING_PERIOD = 4  # assumed: a grating lobe period above 2 wraps no direction cosine in [-1, 1]

# Two radios are equivalent within these tolerances. All are assumed.
POSITION_TOLERANCE_WAVELENGTHS = 1 / 200
MIN_FREQUENCY_TOLERANCE_HZ = 0.8e6  # two resource blocks at a subcarrier spacing of 30 kHz
BAND_TOLERANCE_FRACTION = 0.02  # of the bandwidth, if that gives more
MAX_BAND_TOLERANCE_FRACTION = 0.1  # of the bandwidth; limits the tolerance of a narrow band
TONE_COUNT_TOLERANCE_FRACTION = 0.1  # only if tones are averaged
TONE_QUANTILE_COUNT = 33  # at which the distributions of the tones are compared


@dataclass(frozen=True, eq=False)
class Radio:
    """An antenna array in the y–z plane of its frame, and its tones. Both may be listed in any order.

    Antennas at the same position are its polarisations, listed in the same order at every position. A direction is
    given by its direction cosines (u, v): the y and z components of its unit vector. The constructor raises
    `ConfigurationError` for a radio that is not supported.
    """

    frequency_hz: FloatArray  # [tones] absolute
    antenna_position_m: FloatArray  # [antennas, 3]

    def __post_init__(self) -> None:
        self._validate_shapes()
        self._validate_tones()
        self._validate_array()

    @classmethod
    def create_uniform(
        cls,
        carrier_hz: float = DEFAULT_CARRIER_HZ,
        column_count: int = 4,
        tone_count: int = DEFAULT_TONE_COUNT,
        tone_spacing_hz: float = DEFAULT_TONE_SPACING_HZ,
        antenna_spacing_m: float | None = None,
        row_count: int = 1,
        polarisation_count: int = 1,
    ) -> Self:
        """Return a radio with evenly spaced tones and antennas. Without arguments, that is the default radio.

        It has `tone_count` tones, `tone_spacing_hz` apart and centred on `carrier_hz`. Its `row_count` × `column_count`
        positions are `antenna_spacing_m` apart (by default, λ / 2), with `polarisation_count` antennas each.
        """
        if antenna_spacing_m is None:
            antenna_spacing_m = SPEED_OF_LIGHT_M_PER_S / carrier_hz / 2
        _, row, column = np.indices((polarisation_count, row_count, column_count)).reshape(3, -1)
        position_m = np.column_stack([np.zeros(len(row)), column - column.mean(), row - row.mean()]) * antenna_spacing_m
        tone_offset_hz = (np.arange(tone_count) - (tone_count - 1) / 2) * tone_spacing_hz
        return cls(carrier_hz + tone_offset_hz, position_m)

    def __str__(self) -> str:
        antenna_count, tone_count = self.shape
        layout = "panel" if self.is_planar else "line"
        if self.polarisation_index.any():
            layout += " of two polarisations"
        return (
            f"{antenna_count} antennas in a {layout} and {tone_count} tones over {self.bandwidth_hz / 1e6:.1f} MHz "
            f"at {self.carrier_hz / 1e9:.3f} GHz, in a sector of ±{math.degrees(self.sector_half_width_rad):.0f}°"
        )

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The numbers of antennas and of tones: the shape of one snapshot's CSI."""
        return len(self.antenna_position_m), len(self.frequency_hz)

    @cached_property
    def cache_key(self) -> bytes:
        """A key that is equal for radios that list the same tones and antennas in the same order."""
        return self.frequency_hz.tobytes() + self.antenna_position_m.tobytes()

    @cached_property
    def carrier_hz(self) -> float:
        """The frequency midway between the lowest tone and the highest."""
        return float(self.frequency_hz.min() + self.frequency_hz.max()) / 2

    @cached_property
    def bandwidth_hz(self) -> float:
        """The span of the tones plus one mean tone spacing."""
        tone_count = len(self.frequency_hz)
        return float(np.ptp(self.frequency_hz)) * tone_count / (tone_count - 1)

    @property
    def band_tolerance_hz(self) -> float:
        """The change of the bandwidth up to which another radio is equivalent."""
        return min(
            max(BAND_TOLERANCE_FRACTION * self.bandwidth_hz, MIN_FREQUENCY_TOLERANCE_HZ),
            MAX_BAND_TOLERANCE_FRACTION * self.bandwidth_hz,
        )

    @property
    def wavelength_m(self) -> float:
        """The wavelength λ at the carrier."""
        return SPEED_OF_LIGHT_M_PER_S / self.carrier_hz

    @cached_property
    def _column_and_row(self) -> IntArray:
        """Each antenna's column and row index, [antennas, 2], counted from the lowest y and the lowest z.

        In the sorted coordinates of an axis, each step above `SAME_COORDINATE_WAVELENGTHS` starts a new column or row.
        """
        position_m = self.antenna_position_m[:, 1:]
        sort_order = np.argsort(position_m, axis=0)
        step_m = np.diff(np.take_along_axis(position_m, sort_order, 0), axis=0, prepend=np.nan)
        sorted_index = np.cumsum(step_m > SAME_COORDINATE_WAVELENGTHS * self.wavelength_m, axis=0)
        inverse_order = np.argsort(sort_order, axis=0)
        return np.take_along_axis(sorted_index, inverse_order, 0)

    @cached_property
    def polarisation_index(self) -> IntArray:
        """Each antenna's polarisation, 0 or 1, [antennas]: the number of earlier antennas at its position."""
        is_same_position = (self._column_and_row[:, None] == self._column_and_row).all(-1)
        return np.asarray(np.count_nonzero(np.tril(is_same_position, -1), axis=1))

    @cached_property
    def antenna_order(self) -> IntArray:
        """The indices, [antennas], that sort the antennas by polarisation, then row, then column."""
        column, row = self._column_and_row.T
        return np.lexsort((column, row, self.polarisation_index))

    @cached_property
    def mirrored_antenna_order(self) -> IntArray:
        """For each antenna in `antenna_order`, the index in that order of its mirror image along y, [antennas]."""
        y_rad, z_rad = self.electrical_position_rad[self.antenna_order].T
        row_key = z_rad.round(3)  # so that rounding errors do not split a row
        return np.lexsort((-y_rad, row_key, self.polarisation_index[self.antenna_order]))

    @cached_property
    def spacing_yz_m(self) -> FloatArray:
        """The smallest distance between columns and between rows, [2]; infinite if there is only one."""
        position_m = self.antenna_position_m[:, 1:]
        has_higher_index = self._column_and_row[:, None] > self._column_and_row
        distance_m = np.where(has_higher_index, position_m[:, None] - position_m, np.inf)
        return np.asarray(distance_m.min((0, 1)))

    @property
    def antenna_spacing_m(self) -> float:
        """The smallest distance between columns."""
        return float(self.spacing_yz_m[0])

    @cached_property
    def is_planar(self) -> bool:
        """Whether the array has several rows, and so measures elevation."""
        return math.isfinite(self.spacing_yz_m[1])

    @cached_property
    def electrical_position_rad(self) -> FloatArray:
        """The phase per unit of u and of v, [antennas, 2]: 2π (y, z) / λ from the centre, with z = 0 for one row."""
        position_m = self.antenna_position_m[:, 1:] - self.antenna_position_m[:, 1:].mean(0)
        if not self.is_planar:
            position_m[:, 1] = 0
        return np.asarray(2 * np.pi / self.wavelength_m * position_m, float)

    @cached_property
    def max_unambiguous_uv(self) -> FloatArray:
        """The largest |u| and |v| without grating lobe ambiguity, min(1, λ / (2 spacing)), [2]; v is 0 for one row."""
        return np.asarray(np.minimum(1.0, self.wavelength_m / 2 / self.spacing_yz_m))

    @property
    def max_unambiguous_u(self) -> float:
        """The largest |u| without grating lobe ambiguity: the first element of `max_unambiguous_uv`."""
        return float(self.max_unambiguous_uv[0])

    @cached_property
    def grating_lobe_period_uv(self) -> FloatArray:
        """The period λ / spacing of the response in u and v, [2]; `NON_WRAPPING_PERIOD` in v for one row."""
        return np.where(self.max_unambiguous_uv > 0, self.wavelength_m / self.spacing_yz_m, NON_WRAPPING_PERIOD)

    @cached_property
    def beam_count_uv(self) -> FloatArray:
        """The number of resolvable directions along u and v, [2]: 2 aperture × `max_unambiguous_uv` / λ + 1."""
        return np.asarray(np.ptp(self.electrical_position_rad, axis=0) * self.max_unambiguous_uv / np.pi + 1)

    @cached_property
    def sector_half_width_rad(self) -> float:
        """The largest |AoA| of a valid fix: `MAX_SECTOR_HALF_WIDTH_RAD`, or less if grating lobes are ambiguous."""
        return min(MAX_SECTOR_HALF_WIDTH_RAD, math.asin(self.max_unambiguous_u))

    def check_mounting(self, mounting: Mounting | None) -> None:
        """Raise `ConfigurationError` if the array is linear and `mounting` makes it too steep to measure a bearing."""
        if mounting and not self.is_planar and not mounting.is_bearing_observable:
            raise ConfigurationError(
                "a line of antennas that is nearly upright measures no bearing: mount it within 60° of level"
            )

    def wrap_direction_cosines(self, direction: FloatArray) -> FloatArray:
        """Wrap `direction` (u, v), [..., 2], by whole grating lobe periods to the alias nearest to the boresight."""
        return np.asarray(direction - self.grating_lobe_period_uv * np.rint(direction / self.grating_lobe_period_uv))

    def compute_steering_vector(self, direction: FloatArray) -> ComplexArray:
        """Return the ideal response exp(+j 2π (y u + z v) / λ), [..., antennas], to `direction` (u, v), [..., 2]."""
        return compute_phasor(direction.astype(np.float32) @ self.electrical_position_rad.T.astype(np.float32))

    def to_canonical_order(self) -> Radio:
        """Return the same radio with its tones ascending and its antennas in `antenna_order`."""
        return Radio(np.sort(self.frequency_hz), self.antenna_position_m[self.antenna_order])

    def describe_differences(self, radio: Radio) -> list[str]:
        """Return a phrase for each way in which `radio` differs from this one, such as "8 antennas, not 4".

        The order of tones and antennas is ignored, and so is a band that has moved by a resource block or two.
        """
        differences = self.describe_array_differences(radio)
        tolerance_hz = self.band_tolerance_hz
        if abs(radio.carrier_hz - self.carrier_hz) > max(tolerance_hz, MIN_FREQUENCY_TOLERANCE_HZ):
            differences.append(f"a carrier of {radio.carrier_hz / 1e6:.1f} MHz, not {self.carrier_hz / 1e6:.1f} MHz")
        if abs(radio.bandwidth_hz - self.bandwidth_hz) > tolerance_hz:
            differences.append(
                f"a bandwidth of {radio.bandwidth_hz / 1e6:.1f} MHz, not {self.bandwidth_hz / 1e6:.1f} MHz"
            )

        tone_count = len(radio.frequency_hz)
        expected_tone_count = len(self.frequency_hz)
        is_averaged = min(tone_count, expected_tone_count) >= MIN_AVERAGED_TONE_COUNT
        tone_count_tolerance = TONE_COUNT_TOLERANCE_FRACTION * expected_tone_count if is_averaged else 0
        if abs(tone_count - expected_tone_count) > tone_count_tolerance:
            differences.append(f"{tone_count} tones, not {expected_tone_count}")

        # A moved band shifts all quantiles of the tones equally, so unequal shifts mean that its gaps differ.
        fractions = np.linspace(0, 1, TONE_QUANTILE_COUNT)
        quantile_shift_hz = np.quantile(radio.frequency_hz, fractions) - np.quantile(self.frequency_hz, fractions)
        if not differences and np.ptp(quantile_shift_hz) > 2 * tolerance_hz:
            differences.append("other gaps in its band")
        return differences

    def describe_array_differences(self, radio: Radio) -> list[str]:
        """Return a list of one phrase if `radio` has another antenna count or other antenna positions, or else []."""
        if radio.shape[0] != self.shape[0]:
            return [f"{radio.shape[0]} antennas, not {self.shape[0]}"]
        actual_m = radio._compute_sorted_positions()
        expected_m = self._compute_sorted_positions()
        if abs(actual_m - expected_m).max() > POSITION_TOLERANCE_WAVELENGTHS * self.wavelength_m:
            return [f"antenna spacing: y, z = {actual_m.round(4).tolist()} m, not {expected_m.round(4).tolist()} m"]
        return []

    def _compute_sorted_positions(self) -> FloatArray:
        """Return (y, z) in metres from the array's centre, [antennas, 2], in `antenna_order`."""
        return self.electrical_position_rad[self.antenna_order] * self.wavelength_m / (2 * np.pi)

    def _validate_shapes(self) -> None:
        """Raise `ConfigurationError` unless `frequency_hz` is [tones] and `antenna_position_m` [antennas, 3].

        The numbers of tones and of antennas must also be within the limits of a supported radio.
        """
        if self.frequency_hz.ndim != 1 or not MIN_TONE_COUNT <= len(self.frequency_hz) <= MAX_TONE_COUNT:
            raise ConfigurationError(
                f"frequency_hz must list {MIN_TONE_COUNT} to {MAX_TONE_COUNT} tones, "
                f"but its shape is {self.frequency_hz.shape}"
            )
        position_shape = self.antenna_position_m.shape
        if position_shape[1:] != (3,) or not MIN_ANTENNA_COUNT <= position_shape[0] <= MAX_ANTENNA_COUNT:
            raise ConfigurationError(
                f"antenna_position_m must give x, y, z for {MIN_ANTENNA_COUNT} to {MAX_ANTENNA_COUNT} antennas, "
                f"but its shape is {position_shape}"
            )

    def _validate_tones(self) -> None:
        """Raise `ConfigurationError` unless the tones are distinct absolute frequencies."""
        if not ((self.frequency_hz > MIN_FREQUENCY_HZ) & (self.frequency_hz < MAX_FREQUENCY_HZ)).all():
            raise ConfigurationError(
                "frequency_hz must be absolute and in Hz (0.1 to 1000 GHz): add the carrier to offsets"
            )
        if np.diff(np.sort(self.frequency_hz)).min() < MIN_TONE_SPACING_HZ:
            raise ConfigurationError("frequency_hz lists a tone twice: give each tone once")

    def _validate_array(self) -> None:
        """Raise `ConfigurationError` unless the antennas form one compact y–z array that can measure a bearing."""
        position_m = self.antenna_position_m
        if not (abs(position_m) < MAX_ANTENNA_COORDINATE_M).all():
            raise ConfigurationError("give antenna_position_m in metres, about the array's centre")
        if np.ptp(position_m[:, 0]) > SAME_COORDINATE_WAVELENGTHS * self.wavelength_m:
            raise ConfigurationError(
                "the antennas differ in x, which is the boresight: list them in one plane, along the y and z axes"
            )
        if not math.isfinite(self.antenna_spacing_m):
            raise ConfigurationError(
                "the antennas must lie apart along the y axis, or they measure no bearing: x is the boresight, z is up"
            )
        if self.polarisation_index.max() > 1:
            raise ConfigurationError("three antennas share one position, but a position has at most two polarisations")

        max_gap_m = MAX_ANTENNA_GAP_WAVELENGTHS * self.wavelength_m
        if self.antenna_spacing_m > max_gap_m:
            raise ConfigurationError(
                f"the antennas are over {MAX_ANTENNA_GAP_WAVELENGTHS:.0f} wavelengths apart: "
                "give antenna_position_m in metres"
            )
        largest_gap_m = float(np.diff(np.sort(position_m[:, 1:], axis=0), axis=0).max())
        if largest_gap_m > max_gap_m:
            raise ConfigurationError(
                f"the antennas form groups {largest_gap_m:.1f} m apart, which see a UE at different angles and ranges: "
                "give each unit its own CSI and its own gNB in the site file"
            )
        if self.is_planar and abs(np.asarray(np.corrcoef(self.electrical_position_rad.T))[0, 1]) > MAX_YZ_CORRELATION:
            raise ConfigurationError(
                "the antennas form one slanted line: list them along the y axis, and give roll_deg in the site file"
            )
        if self.beam_count_uv.prod() > MAX_BEAM_COUNT:
            raise ConfigurationError(
                "the array is too wide for its number of antennas, so many directions are ambiguous"
            )
