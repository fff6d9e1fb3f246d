"""The input of the aligned architecture: tokens that describe the extracted paths.

Stored models depend on every number here, so a change needs a new `NETWORK_FORMAT_VERSION`. The offsets and scales
bring each feature to about [-1, 1]. Directions and delays are in units of the radio's resolution, so that one network
supports any array and any band.

The input is `CANDIDATE_TOKEN_COUNT` candidate tokens followed by `PATH_TOKEN_COUNT` path
tokens. The token of an absent candidate or path is zero. A path token is `PathFeatures`. A candidate token has:

1. `CandidateFeatures`.
2. `ANGLE_KNOT_COUNT` linear spline weights of u over the unambiguous interval, and `RANGE_KNOT_COUNT` of the logarithm
   of the coarse range (zero if it is unknown). With them, a site's networks learn position-dependent errors.
3. The I/Q of the impulse response near the candidate that a single path does not explain: `_write_residual_taps`.
"""

import math
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.kernel_math import compute_power
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata, wrap_flight_time
from nr_positioning.estimation.frontend.subbands import Subbands


class CandidateFeatures(NamedTuple):
    """The scalar features of a candidate for the direct path, in their stored order.

    The coarse range r comes from the ToA, or else from the elevation, and is limited to `MIN_RANGE_M` to `MAX_RANGE_M`.
    Powers are per antenna and relative to the total power.
    """

    is_present: float  # 1
    inverse_rank: float  # 1 / (1 + the candidate's index); the first path has index 0
    normalized_u: float  # u / the largest unambiguous u
    log_range: float  # ln(r / 1 m) / 2.3 - 1, or -1 if r is unknown
    u: float  # the direction cosine along the array's y axis
    v: float  # the direction cosine along the array's z axis
    elevation_sine: float  # 2 × the direction's upward component; 0 without a mounting or a vertical aperture
    expected_elevation_sine: float  # 2 max(ue_z_m / r, -1.5); 0 without a mounting or r
    ue_height: float  # ue_z_m / 5 m; 0 without a mounting
    log_power: float  # log₁₀(power) + 0.5
    log_noise_ratio: float  # log₁₀(noise power / power + 10⁻⁴) + 3
    log_residual_ratio: float  # log₁₀(the fraction of the peak's power that a single path leaves + 10⁻⁴) + 2
    log_magnitude_residual_ratio: float  # likewise, of the antennas' magnitudes only
    excess_delay: float  # `_compress_value`(2 × the delay after the first path, in bins of 1 / bandwidth)
    has_toa_range: float  # ±1
    is_calibrated: float  # ±1: whether the array manifold was learned on site
    has_mounting: float  # ±1
    log_range_resolution: float  # ln(range resolution / 3 m)
    log_horizontal_aperture: float  # ln(`_compute_aperture` along y / 3.5)
    log_vertical_aperture: float  # ln(1 + `_compute_aperture` along z)
    is_dual_polarised: float  # 1 or 0
    inactive_antenna_fraction: float  # 4 × that fraction
    missing_band_fraction: float  # 4 (1 - the mean weight of the sub-bands)


class PathFeatures(NamedTuple):
    """The features of a propagation path, in their stored order."""

    log_power: float  # log₁₀(power + 10⁻⁴) + 4
    excess_delay: float  # half of the same feature of a candidate
    normalized_u: float
    v: float
    u_difference: float  # `_compress_value`((u - the first path's u) × `_compute_aperture` along y)
    first_path_proximity: float  # exp(-|the delay after the first path, in bins|)


# These repeat `core/mounting.py` and `frontend/clean.py`, because a cached kernel must not read another file's
# constants. A test checks that they agree.
U_INDEX, V_INDEX, RANGE_INDEX = range(3)
CANDIDATE_TOKEN_COUNT = 4
PATH_TOKEN_COUNT = 12
LOCAL_TAP_COUNT = 9  # of the impulse response around a candidate
PEAK_TAP_INDEX = 3  # the local tap at the candidate's delay

# The splines, and the limits on the features. All are assumed.
ANGLE_KNOT_COUNT = 21
RANGE_KNOT_COUNT = 43
MIN_RANGE_M = 1.5  # the range of the first knot; a shorter one is clipped to it
MAX_RANGE_M = 100.0  # likewise for the last knot and a longer range
MAX_SPLINE_FRACTION = 0.9999  # keeps the upper of the two knots inside the spline
MAX_COMPRESSED_VALUE = 6  # the largest magnitude of a result of `_compress_value`
POWER_EPSILON = 1e-12  # prevents a division by zero
MAGNITUDE_EPSILON = 1e-30  # likewise

# Spatial modes are orthonormal polynomials of the antenna positions: 1, y, z, y², y³ and y z in the candidate's
# polarisation, followed by 1 and y in the orthogonal polarisation. All five values are assumed.
MODE_COUNT = 8
WIDE_MODE_COUNT = 3  # the first modes have all local taps
NARROW_TAP_COUNT = 4  # the others have this many, starting one tap before the peak
MIN_MODE_RMS = 1e-3  # below this, a polynomial is linearly dependent on the earlier ones
RESIDUAL_GAIN = 8  # the factor on the residual taps before they are compressed

ANGLE_SPLINE_START = len(CandidateFeatures._fields)
RANGE_SPLINE_START = ANGLE_SPLINE_START + ANGLE_KNOT_COUNT
RESIDUAL_TAPS_START = RANGE_SPLINE_START + RANGE_KNOT_COUNT
RESIDUAL_TAP_COUNT = WIDE_MODE_COUNT * LOCAL_TAP_COUNT + (MODE_COUNT - WIDE_MODE_COUNT) * NARROW_TAP_COUNT
CANDIDATE_TOKEN_SIZE = RESIDUAL_TAPS_START + 2 * RESIDUAL_TAP_COUNT
PATH_TOKEN_SIZE = len(PathFeatures._fields)
PATH_TOKENS_START = CANDIDATE_TOKEN_COUNT * CANDIDATE_TOKEN_SIZE
FEATURE_COUNT = PATH_TOKENS_START + PATH_TOKEN_COUNT * PATH_TOKEN_SIZE

OUTPUT_RESOLUTION_FRACTION = 0.1  # the unit of the network's output, relative to the radio's resolution. Assumed.


class _PathArrays(NamedTuple):
    """The fields of `Paths` that the token kernel reads. Numba accepts no dataclass."""

    delay_s: FloatArray
    direction_cosines: FloatArray
    power: FloatArray
    candidate_path_index: IntArray
    local_cir_taps: ComplexArray
    jones_vector: ComplexArray
    residual_power_ratio: FloatArray
    pulse_shape: ComplexArray
    noise_power: FloatArray


class _SnapshotArrays(NamedTuple):
    """The fields of `SnapshotMetadata` and `Subbands` that the token kernel reads."""

    has_toa_range: BoolArray
    delay_offset_s: FloatArray
    path_length_factor: FloatArray
    ue_z_m: FloatArray
    axes: FloatArray
    active_antenna_mask: BoolArray
    subband_weight: FloatArray


class _RadioConstants(NamedTuple):
    """The properties of a radio that the token kernel reads. Antennas are in `Radio.antenna_order`."""

    electrical_position_rad: FloatArray  # [antennas, 2]
    spatial_modes: FloatArray  # [6, antennas]
    second_polarisation_index: int  # the first antenna of the second polarisation, or the number of antennas
    max_unambiguous_u: float
    range_resolution_m: float
    delay_resolution_s: float
    delay_period_s: float


# The records enter the kernel as plain tuples, because Numba dispatches on named tuples more slowly.
type _PathFields = tuple[
    FloatArray,
    FloatArray,
    FloatArray,
    IntArray,
    ComplexArray,
    ComplexArray,
    FloatArray,
    ComplexArray,
    FloatArray,
]
type _SnapshotFields = tuple[BoolArray, FloatArray, FloatArray, FloatArray, FloatArray, BoolArray, FloatArray]
type _RadioFields = tuple[FloatArray, FloatArray, int, float, float, float, float]


class TokenEncoder:
    """Computes the tokens for the radio of `multipath_estimator`."""

    def __init__(self, multipath_estimator: MultipathEstimator) -> None:
        front_end = multipath_estimator.front_end
        radio_constants = _RadioConstants(
            electrical_position_rad=multipath_estimator.electrical_position_rad,
            spatial_modes=_compute_spatial_modes(front_end.radio),
            second_polarisation_index=multipath_estimator.second_polarisation_index,
            max_unambiguous_u=front_end.radio.max_unambiguous_u,
            range_resolution_m=front_end.range_resolution_m,
            delay_resolution_s=front_end.range_resolution_m / SPEED_OF_LIGHT_M_PER_S,
            delay_period_s=front_end.delay_period_s,
        )
        self._radio_fields = radio_constants[:]

    def encode_paths(
        self, subbands: Subbands, paths: Paths, metadata: SnapshotMetadata, is_calibrated: bool
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the fields of `NetworkInputs` for the snapshots of `subbands`, `paths` and `metadata`.

        `is_calibrated` becomes the feature of that name.
        """
        path_fields = (
            paths.delay_s,
            paths.direction_cosines,
            paths.power,
            paths.candidate_path_index,
            paths.local_cir_taps,
            paths.jones_vector,
            paths.residual_power_ratio,
            paths.pulse_shape,
            paths.noise_power,
        )
        snapshot_fields = (
            metadata.has_toa_range,
            metadata.delay_offset_s,
            metadata.path_length_factor,
            metadata.ue_z_m,
            metadata.axes,
            subbands.active_antenna_mask,
            subbands.weight,
        )
        return _compute_tokens(path_fields, snapshot_fields, self._radio_fields, is_calibrated)


def _compute_spatial_modes(radio: Radio) -> FloatArray:
    """Return 1, y, z, y², y³ and y z over the antennas of `radio`, [6, antennas], orthogonalized by Gram-Schmidt.

    Each mode has a mean square of one, or is zero if the array has too few distinct positions for it.
    """
    y, z = (radio.electrical_position_rad[radio.antenna_order] / abs(radio.electrical_position_rad).max()).T
    modes: list[FloatArray] = []
    for polynomial in (np.ones_like(y), y, z, y**2, y**3, y * z):
        residual = polynomial - sum(np.mean(polynomial * mode) * mode for mode in modes)
        rms = np.sqrt(np.mean(residual**2))
        modes.append(residual / rms if rms > MIN_MODE_RMS else np.zeros_like(residual))
    return np.array(modes, np.float32)


@compile_kernel
def _compute_tokens(
    path_fields: _PathFields, snapshot_fields: _SnapshotFields, radio_fields: _RadioFields, is_calibrated: bool
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Implement `TokenEncoder.encode_paths`.

    `path_fields`, `snapshot_fields` and `radio_fields` are the fields of `_PathArrays`, `_SnapshotArrays` and
    `_RadioConstants`, in their order. `is_calibrated` is a feature.
    """
    paths = _PathArrays(*path_fields)
    snapshots = _SnapshotArrays(*snapshot_fields)
    radio = _RadioConstants(*radio_fields)
    snapshot_count = len(paths.power)
    features = np.zeros((snapshot_count, FEATURE_COUNT), np.float32)
    anchor = np.zeros((snapshot_count, CANDIDATE_TOKEN_COUNT, 3))
    output_scale = np.full((snapshot_count, 3), np.inf)
    for snapshot in range(snapshot_count):
        is_active = snapshots.active_antenna_mask[snapshot]
        aperture_u = _compute_aperture(radio.electrical_position_rad[:, U_INDEX], is_active)
        aperture_v = _compute_aperture(radio.electrical_position_rad[:, V_INDEX], is_active)
        output_scale[snapshot, U_INDEX] = OUTPUT_RESOLUTION_FRACTION / aperture_u
        output_scale[snapshot, V_INDEX] = OUTPUT_RESOLUTION_FRACTION / aperture_v  # infinite for a linear array
        range_resolution_m = radio.range_resolution_m / snapshots.path_length_factor[snapshot]
        if snapshots.has_toa_range[snapshot]:
            output_scale[snapshot, RANGE_INDEX] = OUTPUT_RESOLUTION_FRACTION * range_resolution_m

        for candidate in range(CANDIDATE_TOKEN_COUNT):
            path = paths.candidate_path_index[snapshot, candidate]
            if path < 0:
                continue
            anchor[snapshot, candidate, U_INDEX] = paths.direction_cosines[snapshot, path, U_INDEX]
            anchor[snapshot, candidate, V_INDEX] = paths.direction_cosines[snapshot, path, V_INDEX]
            delay_s = paths.delay_s[snapshot, path] - snapshots.delay_offset_s[snapshot]
            toa_range_m = (
                wrap_flight_time(delay_s, radio.delay_period_s) / radio.delay_resolution_s * range_resolution_m
            )
            anchor[snapshot, candidate, RANGE_INDEX] = toa_range_m

            token = features[snapshot, candidate * CANDIDATE_TOKEN_SIZE : (candidate + 1) * CANDIDATE_TOKEN_SIZE]
            scalars, log_range = _compute_candidate_features(
                paths, snapshots, radio, snapshot, candidate, toa_range_m, (aperture_u, aperture_v), is_calibrated
            )
            for index in range(len(scalars)):
                token[index] = scalars[index]
            _write_spline_weights((scalars.normalized_u + 1) / 2, token[ANGLE_SPLINE_START:RANGE_SPLINE_START])
            if log_range > 0:
                range_fraction = (log_range - math.log(MIN_RANGE_M)) / math.log(MAX_RANGE_M / MIN_RANGE_M)
                _write_spline_weights(range_fraction, token[RANGE_SPLINE_START:RESIDUAL_TAPS_START])
            _write_residual_taps(
                paths.local_cir_taps[snapshot, candidate],
                paths.jones_vector[snapshot, candidate],
                paths.pulse_shape[snapshot],
                is_active,
                radio,
                token[RESIDUAL_TAPS_START:],
            )
        _write_path_tokens(paths, radio, snapshot, aperture_u, features[snapshot, PATH_TOKENS_START:])
    return features, anchor, output_scale


@compile_subroutine
def _compute_candidate_features(
    paths: _PathArrays,
    snapshots: _SnapshotArrays,
    radio: _RadioConstants,
    snapshot: int,
    candidate: int,
    toa_range_m: float,
    aperture_uv: tuple[float, float],
    is_calibrated: bool,
) -> tuple[CandidateFeatures, float]:
    """Return the features of one candidate, and the logarithm of its coarse range in metres (zero if unknown).

    `snapshot` and `candidate` are indices into `paths` and `snapshots`. `toa_range_m` is the range that the
    candidate's delay gives, and `aperture_uv` is from `_compute_aperture`.
    """
    aperture_u, aperture_v = aperture_uv
    path = paths.candidate_path_index[snapshot, candidate]
    u = paths.direction_cosines[snapshot, path, U_INDEX]
    v = paths.direction_cosines[snapshot, path, V_INDEX]
    power = paths.power[snapshot, path] + 1e-9
    excess_delay_bins = (paths.delay_s[snapshot, path] - paths.delay_s[snapshot, 0]) / radio.delay_resolution_s
    ue_z_m = snapshots.ue_z_m[snapshot]
    has_mounting = not math.isnan(ue_z_m)
    has_toa_range = snapshots.has_toa_range[snapshot]
    antenna_count = snapshots.active_antenna_mask.shape[1]
    active_count = 0
    for antenna in range(antenna_count):
        active_count += 1 if snapshots.active_antenna_mask[snapshot, antenna] else 0
    subband_count = snapshots.subband_weight.shape[1]
    weight_sum = np.float32(0)
    for subband in range(subband_count):
        weight_sum += snapshots.subband_weight[snapshot, subband]

    # The elevation identifies a ceiling reflection, and gives a coarse range where the timing does not.
    elevation_sine = 0.0
    if has_mounting and aperture_v > 0:
        boresight_cosine = math.sqrt(max(1 - u * u - v * v, 0))
        axes_z = snapshots.axes[snapshot, :, 2]  # the upward components of the boresight, the y axis and the z axis
        elevation_sine = boresight_cosine * axes_z[0] + u * axes_z[1] + v * axes_z[2]
    range_m = math.nan
    if has_toa_range:
        range_m = toa_range_m
    elif elevation_sine * ue_z_m > 0:
        range_m = ue_z_m / elevation_sine
    has_range = not math.isnan(range_m)
    log_range = math.log(min(max(range_m, MIN_RANGE_M), MAX_RANGE_M)) if has_range else 0.0
    expected_elevation_sine = max(ue_z_m * math.exp(-log_range), -1.5) if has_mounting and has_range else 0.0
    ue_height = ue_z_m / 5 if has_mounting else 0.0
    is_dual_polarised = 1.0 if radio.second_polarisation_index < antenna_count else 0.0

    # `CandidateFeatures` documents each offset and scale.
    # Numba does not support conditional expressions in a call with this many keywords.
    features = CandidateFeatures(
        is_present=1.0,
        inverse_rank=1.0 / (1 + candidate),
        normalized_u=u / radio.max_unambiguous_u,
        log_range=log_range / 2.3 - 1,
        u=u,
        v=v,
        elevation_sine=2 * elevation_sine,
        expected_elevation_sine=2 * expected_elevation_sine,
        ue_height=ue_height,
        log_power=math.log10(power) + 0.5,
        log_noise_ratio=math.log10(paths.noise_power[snapshot] / power + 1e-4) + 3,
        log_residual_ratio=math.log10(paths.residual_power_ratio[snapshot, candidate, 0] + 1e-4) + 2,
        log_magnitude_residual_ratio=math.log10(paths.residual_power_ratio[snapshot, candidate, 1] + 1e-4) + 2,
        excess_delay=_compress_value(2 * excess_delay_bins),
        has_toa_range=_encode_flag(has_toa_range),
        is_calibrated=_encode_flag(is_calibrated),
        has_mounting=_encode_flag(has_mounting),
        log_range_resolution=math.log(radio.range_resolution_m / 3),
        log_horizontal_aperture=math.log(aperture_u / 3.5),
        log_vertical_aperture=math.log1p(aperture_v),
        is_dual_polarised=is_dual_polarised,
        inactive_antenna_fraction=4 * (1 - active_count / antenna_count),
        missing_band_fraction=4 * (1 - weight_sum / subband_count),
    )
    return features, log_range


@compile_subroutine
def _write_path_tokens(
    paths: _PathArrays, radio: _RadioConstants, snapshot: int, aperture_u: float, tokens: FloatArray
) -> None:
    """Write the `PathFeatures` of the `paths` of the snapshot with index `snapshot` to `tokens`, consecutively."""
    first_path_u = paths.direction_cosines[snapshot, 0, U_INDEX]
    for path in range(PATH_TOKEN_COUNT):
        if paths.power[snapshot, path] > 0:
            u = paths.direction_cosines[snapshot, path, U_INDEX]
            excess_delay_bins = (paths.delay_s[snapshot, path] - paths.delay_s[snapshot, 0]) / radio.delay_resolution_s
            features = PathFeatures(
                log_power=math.log10(paths.power[snapshot, path] + 1e-4) + 4,
                excess_delay=_compress_value(2 * excess_delay_bins) / 2,
                normalized_u=u / radio.max_unambiguous_u,
                v=paths.direction_cosines[snapshot, path, V_INDEX],
                u_difference=_compress_value((u - first_path_u) * aperture_u),
                first_path_proximity=math.exp(-abs(excess_delay_bins)),
            )
            for index in range(PATH_TOKEN_SIZE):
                tokens[path * PATH_TOKEN_SIZE + index] = features[index]


@compile_subroutine
def _encode_flag(flag: bool) -> float:
    """Return `flag` as a network input: 1 for true, and -1 for false."""
    return 1.0 if flag else -1.0


@compile_subroutine
def _compress_value(value: float) -> float:
    """Return `value` / √(1 + |`value`|), clipped: linear near zero, and like a square root beyond one."""
    return min(max(value / math.sqrt(1 + abs(value)), -MAX_COMPRESSED_VALUE), MAX_COMPRESSED_VALUE)


@compile_subroutine
def _write_spline_weights(fraction: float, knot_weights: FloatArray) -> None:
    """Write the linear interpolation weights of the two knots that enclose `fraction` to `knot_weights`, [knots].

    The knots are evenly spaced from 0 to 1. The other elements of `knot_weights` must already be zero.
    """
    position = min(max(fraction, 0), MAX_SPLINE_FRACTION) * (len(knot_weights) - 1)
    lower_index = int(position)
    upper_weight = position % 1
    knot_weights[lower_index] = 1 - upper_weight
    knot_weights[lower_index + 1] = upper_weight


@compile_subroutine
def _compute_aperture(electrical_position_rad: FloatArray, is_active: BoolArray) -> float:
    """Return √(Σ (k - mean k)² / antennas), whose inverse is the resolution of a direction cosine.

    k is `electrical_position_rad`, [antennas]. The sum and the mean cover only the antennas with `is_active`.
    """
    position_sum = 0.0
    square_sum = 0.0
    active_count = 0
    for antenna in range(len(is_active)):
        if is_active[antenna]:
            position_sum += electrical_position_rad[antenna]
            square_sum += electrical_position_rad[antenna] ** 2
            active_count += 1
    return math.sqrt(max(square_sum - position_sum**2 / max(active_count, 1), 0) / len(is_active))


@compile_subroutine
def _write_residual_taps(
    taps: ComplexArray,
    jones_vector: ComplexArray,
    pulse: ComplexArray,
    is_active: BoolArray,
    radio: _RadioConstants,
    output: FloatArray,
) -> None:
    """Subtract a single path from `taps`, and write the compressed I/Q of the residual's spatial modes to `output`.

    With `taps` y, [taps, antennas], `pulse` p, [taps], and the amplitude gₐ of antenna a's polarisation in
    `jones_vector`, [2], mode m of `radio` at tap t is a sum over the antennas with `is_active`:

        RESIDUAL_GAIN Σₐ mₐ (yₐ(t) - gₐ p(t)) gₐ* / Σₐ |gₐ|²

    The last two modes replace gₐ* by the conjugate of the orthogonal Jones vector. `output` must be zero on entry.
    """
    modes = radio.spatial_modes
    power = POWER_EPSILON
    for antenna in range(len(is_active)):
        if is_active[antenna]:
            amplitude = jones_vector[0] if antenna < radio.second_polarisation_index else jones_vector[1]
            power += float(compute_power(amplitude))
    jones_product = jones_vector[0] * jones_vector[1]
    # The factor that removes the path's common phase.
    phase_reference = jones_product.conjugate() / (abs(jones_product) + MAGNITUDE_EPSILON)

    for antenna in range(len(is_active)):
        if not is_active[antenna]:
            continue
        is_first_polarisation = antenna < radio.second_polarisation_index
        amplitude = jones_vector[0] if is_first_polarisation else jones_vector[1]
        orthogonal_amplitude = -jones_vector[1] if is_first_polarisation else jones_vector[0]
        copolar_weight = np.complex64(amplitude.conjugate() * (RESIDUAL_GAIN / power))
        crosspolar_weight = np.complex64(orthogonal_amplitude * phase_reference * (RESIDUAL_GAIN / power))
        index = 0
        for mode in range(MODE_COUNT):
            is_copolar = mode < len(modes)
            weight = (copolar_weight if is_copolar else crosspolar_weight) * modes[mode % len(modes), antenna]
            first_tap = 0 if mode < WIDE_MODE_COUNT else PEAK_TAP_INDEX - 1
            tap_count = LOCAL_TAP_COUNT if mode < WIDE_MODE_COUNT else NARROW_TAP_COUNT
            if weight != 0:  # a small array lacks some modes, and most lack the second polarisation
                for offset in range(tap_count):
                    tap = np.uint64(first_tap + offset)
                    term = (taps[tap, antenna] - amplitude * pulse[tap]) * weight
                    output[np.uint64(index + 2 * offset)] += term.real
                    output[np.uint64(index + 2 * offset + 1)] += term.imag
            index += 2 * tap_count
    for index in range(len(output)):
        output[index] = _compress_value(output[index])
