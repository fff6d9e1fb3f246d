"""The conventional (Bartlett) beamformer, and the search for the direction at which its output power peaks."""

from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.kernel_math import compute_power, find_max_index


class ArrayManifold(NamedTuple):
    """The array's response a(u, v) = a_u(u) a_v(v) on the direction grid. A first axis of length 2 selects u or v."""

    direction_grid: FloatArray  # [2, directions] direction cosines
    beam_weights: ComplexArray  # [2, directions, antennas] conj(a) / |a|
    magnitude: FloatArray  # [2, directions, antennas] |a|
    group_delay_taps: FloatArray  # [directions, antennas] by u
    coarse_grid_index: IntArray  # [2, coarse points] the points of the coarse search
    coarse_weights: FloatArray  # [antennas, 2, coarse points] I and Q of the beam weights at those points, float32
    coarse_step_u: int  # between those points
    coarse_step_v: int  # 0 for a linear array
    second_polarisation_index: int  # of the first antenna of the second polarisation, or the number of antennas


class Beamformer(NamedTuple):
    """One snapshot's active antennas, and the scratch space of its direction searches."""

    second_polarisation_index: int
    is_active: BoolArray  # [antennas]
    active_count: int
    inverse_count: tuple[np.float32, np.float32]  # 1 / (number of active antennas) for each polarisation
    coarse_outputs: FloatArray  # [2, 2, coarse points] I and Q of aᴴx for each polarisation
    coarse_power: FloatArray  # [coarse points]


@compile_kernel
def find_beamformer_peaks(vectors: ComplexArray, manifold: ArrayManifold) -> IntArray:
    """Return the indices of u and v in `manifold`, [n, 2], that maximize |aᴴx|² for `vectors` x, [n, antennas]."""
    beamformer = create_beamformer(manifold, np.ones(vectors.shape[1], np.bool_))
    grid_index = np.empty((len(vectors), 2), np.int64)
    for row in range(len(vectors)):
        grid_index[row, 0], grid_index[row, 1] = find_beam_peak(vectors[row], manifold, beamformer)
    return grid_index


@compile_subroutine
def create_beamformer(manifold: ArrayManifold, is_active: BoolArray) -> Beamformer:
    """Return the beamformer of `manifold` for a snapshot whose active antennas are `is_active`, [antennas]."""
    first_count = 0
    second_count = 0
    for antenna in range(len(is_active)):
        if is_active[antenna] and antenna < manifold.second_polarisation_index:
            first_count += 1
        elif is_active[antenna]:
            second_count += 1
    point_count = manifold.coarse_weights.shape[2]
    return Beamformer(
        second_polarisation_index=manifold.second_polarisation_index,
        is_active=is_active,
        active_count=first_count + second_count,
        inverse_count=(np.float32(1 / max(first_count, 1)), np.float32(1 / max(second_count, 1))),
        coarse_outputs=np.empty((2, 2, point_count), np.float32),
        coarse_power=np.empty(point_count, np.float32),
    )


@compile_subroutine
def compute_beam_outputs(
    vector: ComplexArray, weights: ComplexArray, u_index: int, v_index: int, second_polarisation_index: int
) -> tuple[np.complex64, np.complex64]:
    """Return aᴴx of each polarisation, for `vector` x, [antennas], and the `weights` at `u_index` and `v_index`."""
    first_output = np.complex64(0)
    second_output = np.complex64(0)
    for antenna in range(len(vector)):
        # Unsigned indices avoid Numba's test for negative ones.
        term = vector[antenna] * (weights[0, np.uint64(u_index), antenna] * weights[1, np.uint64(v_index), antenna])
        if antenna < second_polarisation_index:
            first_output += term
        else:
            second_output += term
    return first_output, second_output


@compile_subroutine
def compute_beam_power(
    outputs: tuple[np.complex64, np.complex64], inverse_count: tuple[np.float32, np.float32]
) -> np.float32:
    """Return Σ |aᴴx|² / N over the polarisations, from their `outputs` aᴴx and `inverse_count` 1 / N."""
    return compute_power(outputs[0]) * inverse_count[0] + compute_power(outputs[1]) * inverse_count[1]


@compile_subroutine
def find_beam_peak(vector: ComplexArray, manifold: ArrayManifold, beamformer: Beamformer) -> tuple[int, int]:
    """Return the indices of u and v in `manifold` that maximize the output of `beamformer` for `vector`, [antennas].

    The first pass covers the whole grid in coarse steps. Each further pass halves the steps and tests the neighbours
    of the best point, until the steps are 1.
    """
    _scan_coarse_grid(vector, manifold.coarse_weights, beamformer)
    best_point = find_max_index(beamformer.coarse_power)
    best_power = beamformer.coarse_power[best_point]
    best_u = manifold.coarse_grid_index[0, best_point]
    best_v = manifold.coarse_grid_index[1, best_point]

    weights = manifold.beam_weights
    last_index = weights.shape[1] - 1
    step_u = manifold.coarse_step_u
    step_v = manifold.coarse_step_v
    radius_v = min(step_v, 1)
    while step_u > 1 or step_v > 1:
        step_u = (step_u + 1) // 2
        step_v = (step_v + 1) // 2
        centre_u = best_u
        centre_v = best_v
        for row in range(-radius_v, radius_v + 1):
            for column in range(-1, 2):
                if row == 0 and column == 0:
                    continue
                u_index = min(max(centre_u + column * step_u, 0), last_index)
                v_index = min(max(centre_v + row * step_v, 0), last_index)
                outputs = compute_beam_outputs(vector, weights, u_index, v_index, beamformer.second_polarisation_index)
                power = compute_beam_power(outputs, beamformer.inverse_count)
                if power > best_power:
                    best_power = power
                    best_u = u_index
                    best_v = v_index
    return best_u, best_v


@compile_subroutine
def _scan_coarse_grid(vector: ComplexArray, weights: FloatArray, beamformer: Beamformer) -> None:
    """Write `compute_beam_power` of `vector` to `beamformer.coarse_power`, for `ArrayManifold.coarse_weights`."""
    outputs = beamformer.coarse_outputs
    power = beamformer.coarse_power
    outputs.fill(0)
    for antenna in range(len(vector)):
        polarisation = 0 if antenna < beamformer.second_polarisation_index else 1
        real = vector[antenna].real
        imag = vector[antenna].imag
        for point in range(len(power)):
            weight_real = weights[antenna, 0, point]
            weight_imag = weights[antenna, 1, point]
            outputs[polarisation, 0, point] += real * weight_real - imag * weight_imag
            outputs[polarisation, 1, point] += real * weight_imag + imag * weight_real
    for point in range(len(power)):
        first_output = np.complex64(complex(outputs[0, 0, point], outputs[0, 1, point]))
        second_output = np.complex64(complex(outputs[1, 0, point], outputs[1, 1, point]))
        power[point] = compute_beam_power((first_output, second_output), beamformer.inverse_count)
