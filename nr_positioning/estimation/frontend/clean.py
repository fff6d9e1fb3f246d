"""The CLEAN algorithm (successive cancellation in delay and direction): the kernel of `MultipathEstimator`.

The channel impulse response (CIR) of the array is modelled as

    x(t) = Σₖ gₖ a(uₖ, vₖ) p(t - τₖ) + noise

where a is the array's response to the direction cosines (u, v), p is the pulse (the CIR of a single path at zero
delay) and g is a complex amplitude for each polarisation. Each iteration takes τ at a peak of the power delay profile
‖x(t)‖², the (u, v) that maximize |aᴴ x(τ)|², and g = aᴴ x(τ) / aᴴa. It then subtracts g a p(t - τ) from x.

A *bin* is the delay resolution, 1 / bandwidth. A *tap* is one sample of the oversampled CIR.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.kernel_math import compute_power, find_max_index
from nr_positioning.estimation.frontend.beamformer import (
    ArrayManifold,
    Beamformer,
    compute_beam_outputs,
    compute_beam_power,
    create_beamformer,
    find_beam_peak,
)
from nr_positioning.estimation.frontend.impulse_response import (
    DelayWindow,
    WindowedCir,
    extract_window,
    interpolate_peak,
    interpolate_tap,
    shift_pulse,
)

# These sizes are assumed, and fixed by the networks' input format.
MAX_PATH_COUNT = 12
CANDIDATE_COUNT = 4  # paths that are examined as the possible direct path
LOCAL_TAP_OFFSETS_BINS = np.arange(-3, 6) * 0.6  # delays, relative to a candidate, at which the CIR is sampled
PEAK_TAP_INDEX = 3  # of the zero in LOCAL_TAP_OFFSETS_BINS

ENERGY_EPSILON = 1e-12  # Assumed: prevents a division by zero.


class CleanParameters(NamedTuple):
    """The parameters of the path extraction. Stored networks were trained on its output with the default values."""

    # β of the Kaiser taper across the band. Assumed: gives sidelobes at -24 dB.
    taper_beta: float = 3.0
    # Minimum number of taps per bin. Assumed: enough for parabolic interpolation.
    oversampling_factor: int = 4
    # Delays searched on each side of the coarse delay. Assumed: 98 m of path length on the default radio.
    search_radius_bins: int = 32
    # Length of the subtracted pulse on each side of a path. Assumed.
    pulse_radius_bins: int = 10
    # Limit on the calibrated group delay of one antenna. Assumed: about one bin, the margin of the delay window.
    max_group_delay_taps: int = 4
    # Points per beamwidth in the coarse direction search of a linear array. Assumed.
    linear_points_per_beam: int = 8
    # The same along each axis of a planar array. Assumed: fewer, because the search is two-dimensional.
    planar_points_per_beam: int = 4

    # FFT size above which the noise is estimated from every second bin. Assumed: halves the cost of the median.
    max_dense_noise_fft_size: int = 256

    # Minimum power of the first path, relative to the strongest peak. Assumed: -14 dB.
    min_first_path_power_ratio: float = 10**-1.4
    # Distance from the pulse's peak at which its sidelobes begin. Assumed: just outside the taper's main lobe.
    main_lobe_radius_bins: float = 1.5
    # Minimum power of the first path, relative to the highest sidelobe of the strongest peak. Assumed: 4 dB.
    sidelobe_margin: float = 2.5
    # The noise summed over N antennas has mean N and standard deviation √N, in units of one antenna's noise power.
    # The first path must exceed N + noise_std_count √N + noise_tail_offset. Assumed, both.
    noise_std_count: int = 5
    noise_tail_offset: int = 7

    # CLEAN stops at a path below this power, relative to the strongest peak. Assumed: -33 dB.
    min_path_power_ratio: float = 10**-3.3
    # It also stops at a path whose SNR after beamforming is below this. Assumed: 8.5 dB.
    min_path_snr: float = 7.0

    # A path that is d bins later masks a candidate with weight 1 / (1 + later_masking_decay d²). Assumed.
    later_masking_decay: int = 8
    # A path that is d bins earlier masks it with weight 1 + earlier_masking_slope d. Assumed.
    earlier_masking_slope: int = 4

    # Power ratio below the strongest peak down to which taps enter MUSIC's covariance. Assumed: 23 dB.
    music_dynamic_range: int = 200
    # Step between those taps. Assumed: adjacent taps are almost equal, because of the oversampling.
    music_tap_stride: int = 2
    # Number of power iterations for the covariance's principal eigenvector. Assumed.
    music_iteration_count: int = 10


CLEAN_PARAMETERS = CleanParameters()


class CleanResult(NamedTuple):
    """The fields of `Paths`, which documents them, in the same order. A kernel cannot return a dataclass."""

    delay_s: FloatArray
    direction_cosines: FloatArray
    power: FloatArray
    first_path_response: ComplexArray
    candidate_path_index: IntArray
    local_cir_taps: ComplexArray
    jones_vector: ComplexArray
    residual_power_ratio: FloatArray
    pulse_shape: ComplexArray
    noise_power: FloatArray
    music_estimate: FloatArray


@compile_kernel
def extract_paths(
    cir: ComplexArray,
    active_antenna_mask: BoolArray,
    coarse_delay_s: FloatArray,
    manifold_fields: tuple[Any, ...],
    window_fields: tuple[Any, ...],
) -> tuple[Any, ...]:
    """Run CLEAN and MUSIC on each snapshot of `cir`, [snapshots, antennas + 1, taps], whose last row is the pulse.

    Tap 0 of `cir` is at `coarse_delay_s`, [snapshots]. A snapshot with no antenna in `active_antenna_mask`,
    [snapshots, antennas], or with no usable sub-band yields zeros and no candidates. `manifold_fields`, `window_fields`
    and the result are the fields of an `ArrayManifold`, a `DelayWindow` and a `CleanResult`.
    """
    manifold = ArrayManifold(*manifold_fields)
    window = DelayWindow(*window_fields)
    snapshot_count, antenna_count = active_antenna_mask.shape
    result = _allocate_result(snapshot_count, antenna_count)
    centre_tap = len(window.centring_phasor) // 2
    for snapshot in range(snapshot_count):
        beamformer = create_beamformer(manifold, active_antenna_mask[snapshot])
        if beamformer.active_count == 0 or cir[snapshot, antenna_count, 0] == 0:
            continue
        windowed = extract_window(cir[snapshot], window, beamformer.active_count)
        result.noise_power[snapshot] = windowed.noise_power

        strongest_tap = window.search_start + find_max_index(
            windowed.power_profile[window.search_start : window.search_stop]
        )
        u_index, v_index = find_beam_peak(_compute_principal_eigenvector(windowed, strongest_tap), manifold, beamformer)
        strongest_offset_taps = interpolate_peak(windowed.power_profile, strongest_tap) - centre_tap
        result.music_estimate[snapshot, 0] = manifold.direction_grid[0, u_index]
        result.music_estimate[snapshot, 1] = manifold.direction_grid[1, v_index]
        result.music_estimate[snapshot, 2] = coarse_delay_s[snapshot] + strongest_offset_taps * window.tap_spacing_s

        power = result.power[snapshot]
        first_tap = _find_first_peak(windowed, window, strongest_tap, beamformer.active_count)
        delay_taps, grid_index = _cancel_paths(windowed, window, manifold, beamformer, first_tap, power)
        for path in range(MAX_PATH_COUNT):
            offset_s = (delay_taps[path] - centre_tap) * window.tap_spacing_s
            result.delay_s[snapshot, path] = coarse_delay_s[snapshot] + offset_s
            for axis in range(2):
                result.direction_cosines[snapshot, path, axis] = manifold.direction_grid[axis, grid_index[path, axis]]

        for antenna in range(antenna_count):
            result.first_path_response[snapshot, antenna] = interpolate_tap(windowed.response, antenna, delay_taps[0])
        for tap, offset_bins in enumerate(LOCAL_TAP_OFFSETS_BINS):
            pulse_tap = centre_tap + offset_bins * window.taps_per_bin
            result.pulse_shape[snapshot, tap] = interpolate_tap(windowed.pulse, 0, pulse_tap)

        path_indices = result.candidate_path_index[snapshot]
        beam_noise_power = windowed.noise_power / beamformer.active_count
        _select_candidates(delay_taps, window.taps_per_bin, power, beam_noise_power, path_indices)
        for candidate, path in enumerate(path_indices):
            if path < 0:
                continue
            local_taps = result.local_cir_taps[snapshot, candidate]
            _sample_local_cir(windowed.response, manifold, window, delay_taps[path], grid_index[path], local_taps)
            _fit_jones_vector(
                local_taps[PEAK_TAP_INDEX],
                beamformer,
                result.jones_vector[snapshot, candidate],
                result.residual_power_ratio[snapshot, candidate],
            )
    return result[:]


@compile_subroutine
def _allocate_result(snapshot_count: int, antenna_count: int) -> CleanResult:
    """Return a result without paths, for `snapshot_count` snapshots of `antenna_count` antennas."""
    local_tap_count = len(LOCAL_TAP_OFFSETS_BINS)
    return CleanResult(
        delay_s=np.zeros((snapshot_count, MAX_PATH_COUNT)),
        direction_cosines=np.zeros((snapshot_count, MAX_PATH_COUNT, 2)),
        power=np.zeros((snapshot_count, MAX_PATH_COUNT)),
        first_path_response=np.zeros((snapshot_count, antenna_count), np.complex64),
        candidate_path_index=np.full((snapshot_count, CANDIDATE_COUNT), -1),
        local_cir_taps=np.zeros((snapshot_count, CANDIDATE_COUNT, local_tap_count, antenna_count), np.complex64),
        jones_vector=np.zeros((snapshot_count, CANDIDATE_COUNT, 2), np.complex64),
        residual_power_ratio=np.zeros((snapshot_count, CANDIDATE_COUNT, 2)),
        pulse_shape=np.zeros((snapshot_count, local_tap_count), np.complex64),
        noise_power=np.zeros(snapshot_count),
        music_estimate=np.zeros((snapshot_count, 3)),
    )


@compile_subroutine
def _find_first_peak(windowed: WindowedCir, window: DelayWindow, strongest_tap: int, active_count: int) -> int:
    """Return the tap of the earliest peak of `windowed` in `window` that can be a path, or else `strongest_tap`.

    The peak must exceed the noise of `active_count` antennas, the sidelobes of the strongest peak, and a fixed
    fraction of that peak.
    """
    parameters = CLEAN_PARAMETERS
    pulse = windowed.pulse
    power_profile = windowed.power_profile
    sidelobe_start = len(power_profile) // 2 + math.ceil(parameters.main_lobe_radius_bins * window.taps_per_bin)
    sidelobe_ratio = 0.0
    for tap in range(sidelobe_start, window.search_stop - 1):
        sidelobe_ratio = max(sidelobe_ratio, pulse[0, 0, tap] ** 2 + pulse[0, 1, tap] ** 2)
    min_power_ratio = max(parameters.min_first_path_power_ratio, parameters.sidelobe_margin * sidelobe_ratio)
    noise_factor = active_count + parameters.noise_std_count * math.sqrt(active_count) + parameters.noise_tail_offset
    threshold = max(min_power_ratio * power_profile[strongest_tap], windowed.noise_power * noise_factor)

    tap = window.search_start
    while tap < strongest_tap and (power_profile[tap] < threshold or power_profile[tap + 1] > power_profile[tap]):
        tap += 1
    return tap


@compile_subroutine
def _compute_principal_eigenvector(windowed: WindowedCir, strongest_tap: int) -> ComplexArray:
    """Return the principal eigenvector e, [antennas], of the spatial covariance of `windowed`, at an arbitrary scale.

    The power iteration starts from the response at `strongest_tap`. Single-source MUSIC maximizes 1 / ‖Eₙᴴa‖². Its
    noise subspace Eₙ is the complement of e, so ‖Eₙᴴa‖² = 1 - |eᴴa|² for unit vectors: beamforming e finds the peak.
    """
    response = windowed.response
    power_profile = windowed.power_profile
    antenna_count = len(response)
    covariance = np.zeros((antenna_count, antenna_count), np.complex64)
    min_power = power_profile[strongest_tap] / CLEAN_PARAMETERS.music_dynamic_range
    vector = np.empty(antenna_count, np.complex64)
    for tap in range(0, len(power_profile), CLEAN_PARAMETERS.music_tap_stride):
        if power_profile[tap] > min_power:
            for row in range(antenna_count):
                vector[row] = complex(response[row, 0, tap], response[row, 1, tap])
                for column in range(row + 1):
                    covariance[row, column] += vector[row] * vector[column].conjugate()
    for row in range(antenna_count):
        vector[row] = complex(response[row, 0, strongest_tap], response[row, 1, strongest_tap])
        for column in range(row):
            covariance[column, row] = covariance[row, column].conjugate()

    # The eigenvalue is a few times the peak power, so this scale keeps the vector within float32's range.
    scale = np.float32(1 / 4 / power_profile[strongest_tap])
    product = np.empty(antenna_count, np.complex64)
    for _ in range(CLEAN_PARAMETERS.music_iteration_count):
        for row in range(antenna_count):
            product[row] = 0
            for column in range(antenna_count):
                product[row] += covariance[row, column] * vector[column]
        for row in range(antenna_count):
            vector[row] = product[row] * scale
    return vector


# Successive cancellation


@compile_subroutine
def _cancel_paths(
    windowed: WindowedCir,
    window: DelayWindow,
    manifold: ArrayManifold,
    beamformer: Beamformer,
    first_tap: int,
    power_out: FloatArray,
) -> tuple[FloatArray, IntArray]:
    """Subtract paths from a copy of `windowed`: the one at `first_tap`, then always the strongest in `window`.

    Return their delays in taps, [paths], and their grid indices in `manifold`, [paths, 2]. Write each path's power per
    active antenna of `beamformer` to `power_out`, [paths]. Unused entries have the delay of the rejected peak and the
    boresight direction. The power profile of `windowed` is overwritten.
    """
    weights = manifold.beam_weights
    second_index = beamformer.second_polarisation_index
    residual = windowed.response.copy()
    power_profile = windowed.power_profile
    searched_profile = power_profile[window.search_start : window.search_stop]
    peak_power = searched_profile[find_max_index(searched_profile)]
    min_beam_power = max(
        CLEAN_PARAMETERS.min_path_power_ratio * peak_power, CLEAN_PARAMETERS.min_path_snr * windowed.noise_power
    )
    radius = min(round(CLEAN_PARAMETERS.pulse_radius_bins * window.taps_per_bin), len(searched_profile) // 2)

    delay_taps = np.zeros(MAX_PATH_COUNT)
    grid_index = np.full((MAX_PATH_COUNT, 2), weights.shape[1] // 2)
    vector = np.empty(len(residual), np.complex64)
    shifted_pulse = np.empty((2, 2 * radius + 1), np.float32)
    tap = first_tap
    for path in range(MAX_PATH_COUNT):
        delay_taps[path:] = interpolate_peak(power_profile, tap)
        for antenna in range(len(residual)):
            vector[antenna] = interpolate_tap(residual, antenna, delay_taps[path])
        u_index, v_index = find_beam_peak(vector, manifold, beamformer)
        outputs = compute_beam_outputs(vector, weights, u_index, v_index, second_index)
        beam_power = compute_beam_power(outputs, beamformer.inverse_count)
        if path > 0 and beam_power < min_beam_power:
            break
        grid_index[path, 0] = u_index
        grid_index[path, 1] = v_index
        power_out[path] = beam_power / beamformer.active_count

        shift_pulse(windowed.pulse, tap - delay_taps[path], shifted_pulse)
        local_profile = power_profile[tap - radius : tap + radius + 1]
        local_profile[:] = 0
        for antenna in range(len(residual)):
            if not beamformer.is_active[antenna]:
                continue
            polarisation = 0 if antenna < second_index else 1
            amplitude = outputs[polarisation] * beamformer.inverse_count[polarisation]  # g
            steering = (weights[0, u_index, antenna] * weights[1, v_index, antenna]).conjugate()  # a
            gain = np.complex64(amplitude * steering)
            residual_real = residual[antenna, 0, tap - radius :]
            residual_imag = residual[antenna, 1, tap - radius :]
            for offset in range(len(local_profile)):
                pulse_real = shifted_pulse[0, offset]
                pulse_imag = shifted_pulse[1, offset]
                real = residual_real[offset] - (gain.real * pulse_real - gain.imag * pulse_imag)
                imag = residual_imag[offset] - (gain.real * pulse_imag + gain.imag * pulse_real)
                residual_real[offset] = real
                residual_imag[offset] = imag
                local_profile[offset] += real * real + imag * imag
        tap = window.search_start + find_max_index(searched_profile)
    return delay_taps, grid_index


# Candidates for the direct path


@compile_subroutine
def _select_candidates(
    delay_taps: FloatArray, taps_per_bin: float, power: FloatArray, noise_power: float, indices_out: IntArray
) -> None:
    """Write the candidates' path indices to `indices_out`: path 0, then those with the highest positive score.

    With `power` P, [paths], the delays d = `delay_taps` / `taps_per_bin`, and the `noise_power` σ² after beamforming:

        scoreᵢ = Pᵢ / (min_path_snr σ² + Σₖ Pₖ m(dₖ - dᵢ)),  k ≠ i

    The masking weight m falls for later paths and rises for earlier ones, since no path precedes the direct one.
    """
    score = np.zeros(MAX_PATH_COUNT, np.float32)
    for path in range(1, MAX_PATH_COUNT):
        masking_power = noise_power * CLEAN_PARAMETERS.min_path_snr
        for masking_path in range(MAX_PATH_COUNT):
            if masking_path == path:
                continue
            lag_bins = (delay_taps[masking_path] - delay_taps[path]) / taps_per_bin
            if lag_bins > 0:
                masking_weight = 1 / (1 + CLEAN_PARAMETERS.later_masking_decay * lag_bins**2)
            else:
                masking_weight = 1 - CLEAN_PARAMETERS.earlier_masking_slope * lag_bins
            masking_power += power[masking_path] * masking_weight
        score[path] = power[path] / masking_power
    indices_out[0] = 0
    for candidate in range(1, CANDIDATE_COUNT):
        path = find_max_index(score)
        if score[path] > 0:
            indices_out[candidate] = path
            score[path] = 0


@compile_subroutine
def _sample_local_cir(
    response: FloatArray,
    manifold: ArrayManifold,
    window: DelayWindow,
    delay_taps: float,
    grid_index: IntArray,
    taps_out: ComplexArray,
) -> None:
    """Write x(t) / a at `LOCAL_TAP_OFFSETS_BINS` around one path to `taps_out`, [local taps, antennas].

    x is `WindowedCir.response`. The path is at `delay_taps`, plus each antenna's group delay, and its response
    a is that of `manifold` at `grid_index`, [2].
    """
    u_index = grid_index[0]
    v_index = grid_index[1]
    for antenna in range(len(response)):
        weight = manifold.beam_weights[0, u_index, antenna] * manifold.beam_weights[1, v_index, antenna]
        magnitude = manifold.magnitude[0, u_index, antenna] * manifold.magnitude[1, v_index, antenna]
        inverse_response = weight / magnitude
        peak_tap = delay_taps + manifold.group_delay_taps[u_index, antenna]
        for tap, offset_bins in enumerate(LOCAL_TAP_OFFSETS_BINS):
            value = interpolate_tap(response, antenna, peak_tap + offset_bins * window.taps_per_bin)
            taps_out[tap, antenna] = value * inverse_response


@compile_subroutine
def _fit_jones_vector(
    aligned: ComplexArray, beamformer: Beamformer, jones_out: ComplexArray, residual_out: FloatArray
) -> None:
    """Fit one amplitude per polarisation to `aligned` y = x / a, [antennas], over the active antennas of `beamformer`.

    Write the means g of y to `jones_out`, and Σ |y - g|² / Σ |y|² and Σ (|y| - |g|)² / Σ |y|² to `residual_out`. Both
    are [2], and must be zero on entry.
    """
    for antenna in range(len(aligned)):
        polarisation = 0 if antenna < beamformer.second_polarisation_index else 1
        jones_out[polarisation] += aligned[antenna] * beamformer.inverse_count[polarisation]
    energy = ENERGY_EPSILON
    for antenna in range(len(aligned)):
        polarisation = 0 if antenna < beamformer.second_polarisation_index else 1
        fitted = jones_out[polarisation] if beamformer.is_active[antenna] else np.complex64(0)
        measured_power = compute_power(aligned[antenna])
        residual_out[0] += compute_power(aligned[antenna] - fitted)
        residual_out[1] += (math.sqrt(measured_power) - math.sqrt(compute_power(fitted))) ** 2
        energy += float(measured_power)
    residual_out[0] /= energy
    residual_out[1] /= energy
