"""Pretraining data: independent snapshots, each with its own random UE position and surroundings.

In the parameter classes, `*_limits` bound a uniform distribution, and U is uniform on [0, 1].
"""

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import MAX_ANTENNA_COUNT, SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.simulation import random_rooms, tr38901
from nr_positioning.simulation.array_errors import ArrayErrors
from nr_positioning.simulation.rays import Rays, add_noise
from nr_positioning.simulation.receiver_impairments import apply_receiver_impairments

type DiscreteDistribution = tuple[tuple[int, float], ...]  # pairs of a value and its probability


class PropagationEnvironment(Enum):
    """A channel model, with its fraction of the pretraining data and its NLOS probability at the reference range.

    Assumed: all of these probabilities.
    """

    ROOM = (0.29, 0.06)  # ray tracing in an open room
    CLUTTERED_ROOM = (0.22, 0.08)  # the same with dense multipath
    RACKS = (0.25, 0.35)  # ray tracing between metal racks
    OFFICE = (0.13, 0.06)  # the indoor office of TR 38.901
    FACTORY = (0.05, 0.10)  # the indoor factory of TR 38.901
    CHAMBER = (0.06, 0.0)  # ray tracing in an anechoic chamber

    def __init__(self, probability: float, nlos_probability: float) -> None:
        self.probability = probability
        self.nlos_probability = nlos_probability


@dataclass(frozen=True)
class RandomRadioParameters:
    """The distribution of the radios that the generic model is pretrained for."""

    # Assumed: the carriers of indoor NR cells in frequency range 1.
    carrier_limits_hz: tuple[float, float] = (1.8e9, 6e9)
    # Assumed: channel bandwidths in MHz, and the part of each MHz that carries pilots.
    bandwidths_mhz: DiscreteDistribution = (
        (4, 0.1),
        (10, 0.05),
        (20, 0.18),
        (40, 0.2),
        (50, 0.05),
        (80, 0.1),
        (100, 0.28),
        (200, 0.04),
    )
    occupied_hz_per_mhz: float = 0.97e6
    # Assumed: numbers of sub-bands, of antenna columns and of antenna rows.
    subband_counts: DiscreteDistribution = ((24, 0.04), (30, 0.12), (52, 0.18), (100, 0.14), (136, 0.52))
    column_counts: DiscreteDistribution = ((2, 0.26), (3, 0.16), (4, 0.43), (8, 0.12), (16, 0.03))
    row_counts: DiscreteDistribution = ((1, 0.53), (2, 0.37), (4, 0.08), (6, 0.02))
    # Assumed: fraction of the arrays with two polarisations.
    dual_polarisation_probability: float = 0.4
    # Assumed: fraction of the arrays with half-wavelength spacing, and the spacing of the others.
    half_wavelength_probability: float = 0.65
    spacing_limits_wavelengths: tuple[float, float] = (0.42, 1.0)


@dataclass(frozen=True)
class RandomChannelParameters:
    """The distribution of the UE's position, the gNB's mounting and the link, for each snapshot."""

    # Assumed: the AoAs that count as inside the sector extend to this multiple of its half width.
    sector_margin_factor: float = 1.03
    # Assumed: fraction of the UEs beyond that, up to this multiple of the largest unambiguous direction cosine.
    outside_sector_probability: float = 0.04
    max_direction_cosine_factor: float = 0.999
    # Assumed: fraction of the AoAs with a triangular density, since the boresight points at the work area.
    boresight_weighted_probability: float = 0.5
    # Assumed: log(range / 1 m) is triangular from 0 to log(range_limit_factor max_range_m), with the mode
    # range_mode_exponent log(max_range_m). Ranges are then clipped to range_clip_factor max_range_m.
    range_mode_exponent: float = 0.66
    range_limit_factor: float = 1.15
    range_clip_factor: float = 1.1
    # Assumed: the gNB's height above the UE is max_height_m U^height_exponent, and uniform over racks.
    max_height_m: float = 7
    height_exponent: float = 1.7
    rack_height_limits_m: tuple[float, float] = (2.5, 9)
    # Assumed: a close UE limits that height, to this fraction of its distance from the array's y axis.
    height_fraction_limits: tuple[float, float] = (0.3, 0.95)
    # Assumed: this fraction of the gNBs tilts down, by U min(height / height_per_tilt_m_per_rad, max_tilt_rad).
    tilt_probability: float = 0.7
    height_per_tilt_m_per_rad: float = 8
    max_tilt_rad: float = 0.8
    # Assumed: a longer path is blocked more often. The NLOS probability scales with √(range / reference range).
    nlos_reference_range_m: float = 12
    # Assumed: standard deviation of the slant of the UE's antenna, in the half of the snapshots that have one.
    ue_slant_std_rad: float = 0.25
    # Assumed: the element pattern, as in `Rays.transform_to_array_frame`.
    beamwidth_limits_deg: tuple[float, float] = (60, 130)
    front_to_back_limits_db: tuple[float, float] = (8, 30)
    # Assumed: the SNR of each antenna and tone, before tones are averaged into sub-bands.
    snr_limits_db: tuple[float, float] = (-10.0, 30.0)


RADIO_PARAMETERS = RandomRadioParameters()
PARAMETERS = RandomChannelParameters()
_ROOM_PARAMETERS = {
    PropagationEnvironment.ROOM: random_rooms.OPEN_ROOM,
    PropagationEnvironment.CLUTTERED_ROOM: random_rooms.CLUTTERED_ROOM,
    PropagationEnvironment.RACKS: random_rooms.RACKED_AISLE,
    PropagationEnvironment.CHAMBER: random_rooms.ANECHOIC_CHAMBER,
}
_CLUSTER_SCENARIOS = {
    PropagationEnvironment.OFFICE: tr38901.INDOOR_OFFICE,
    PropagationEnvironment.FACTORY: tr38901.INDOOR_FACTORY,
}


@dataclass(frozen=True, eq=False)
class ChannelBatch:
    """Simulated snapshots with their ground truth."""

    csi: ComplexArray  # [snapshots, antennas, tones] with one-way timing
    position_m: FloatArray  # [snapshots, 3] of the UE, in the gNB frame
    mountings: list[Mounting]  # one for each snapshot

    @property
    def axes(self) -> FloatArray:
        """Return `Mounting.axes` of each snapshot, [snapshots, 3, 3]."""
        return np.array([mounting.axes for mounting in self.mountings])

    @property
    def true_measurements(self) -> FloatArray:
        """Return the direct path's direction cosines u and v and its range in metres, [snapshots, 3]."""
        range_m = np.linalg.norm(self.position_m, axis=1, keepdims=True)
        direction_cosines = (self.axes[:, 1:] @ self.position_m[..., None])[..., 0] / range_m
        return np.hstack([direction_cosines, range_m])


def draw_environment(rng: np.random.Generator) -> PropagationEnvironment:
    """Draw a channel model according to its fraction of the pretraining data."""
    environments = list(PropagationEnvironment)
    return environments[rng.choice(len(environments), p=[environment.probability for environment in environments])]


def draw_radio(rng: np.random.Generator) -> Radio:
    """Draw a radio with a uniform array, whose tones are already averaged into sub-bands."""
    carrier_hz = rng.uniform(*RADIO_PARAMETERS.carrier_limits_hz)
    bandwidth_hz = _draw_discrete(rng, RADIO_PARAMETERS.bandwidths_mhz) * RADIO_PARAMETERS.occupied_hz_per_mhz
    subband_count = _draw_discrete(rng, RADIO_PARAMETERS.subband_counts)
    column_count = _draw_discrete(rng, RADIO_PARAMETERS.column_counts)
    max_row_count = MAX_ANTENNA_COUNT // 2 // column_count  # allows for two polarisations
    row_count = min(_draw_discrete(rng, RADIO_PARAMETERS.row_counts), max_row_count)
    polarisation_count = 2 if rng.random() < RADIO_PARAMETERS.dual_polarisation_probability else 1
    if rng.random() < RADIO_PARAMETERS.half_wavelength_probability:
        spacing_wavelengths = 0.5
    else:
        spacing_wavelengths = rng.uniform(*RADIO_PARAMETERS.spacing_limits_wavelengths)
    return Radio.create_uniform(
        carrier_hz=carrier_hz,
        column_count=column_count,
        tone_count=subband_count,
        tone_spacing_hz=bandwidth_hz / subband_count,
        antenna_spacing_m=spacing_wavelengths * SPEED_OF_LIGHT_M_PER_S / carrier_hz,
        row_count=row_count,
        polarisation_count=polarisation_count,
    )


def draw_channels(
    rng: np.random.Generator,
    radio: Radio,
    errors: ArrayErrors,
    snapshot_count: int,
    environment: PropagationEnvironment = PropagationEnvironment.ROOM,
    max_range_m: float = 60.0,
    snr_gain_db: float = 0.0,
) -> ChannelBatch:
    """Draw `snapshot_count` independent snapshots of `radio` in `environment`, received by the arrays in `errors`.

    The UEs are at ranges from 1 m to slightly beyond `max_range_m`. `snr_gain_db` is added to each random SNR: it is
    the averaging gain of a `radio` whose tones stand for sub-bands.
    """
    ue_m, mountings = _draw_geometry(rng, radio, snapshot_count, environment, max_range_m)
    range_factor = np.sqrt(np.linalg.norm(ue_m, axis=1) / PARAMETERS.nlos_reference_range_m)
    is_blocked: BoolArray = rng.random(snapshot_count) < environment.nlos_probability * range_factor
    if environment in _CLUSTER_SCENARIOS:
        rays = tr38901.draw_clustered_rays(rng, ue_m, _CLUSTER_SCENARIOS[environment], ~is_blocked)
    else:
        rays = random_rooms.draw_room_rays(rng, ue_m, is_blocked, _ROOM_PARAMETERS[environment], radio.wavelength_m)

    rays = _apply_random_ue_slant(rng, rays)
    beamwidth_rad = np.radians(rng.uniform(*PARAMETERS.beamwidth_limits_deg, (snapshot_count, 1)))
    front_to_back_db = rng.uniform(*PARAMETERS.front_to_back_limits_db, (snapshot_count, 1))
    axes = np.array([mounting.axes for mounting in mountings])
    rays = rays.transform_to_array_frame(axes, beamwidth_rad, front_to_back_db)
    csi = apply_receiver_impairments(rng, radio, rays.compute_csi(radio, errors))
    snr_db = rng.uniform(*PARAMETERS.snr_limits_db, snapshot_count) + snr_gain_db
    return ChannelBatch(add_noise(rng, csi, snr_db), ue_m, mountings)


def _draw_discrete(rng: np.random.Generator, distribution: DiscreteDistribution) -> int:
    values, probabilities = zip(*distribution, strict=True)
    return int(rng.choice(values, p=probabilities))


def _draw_geometry(
    rng: np.random.Generator, radio: Radio, snapshot_count: int, environment: PropagationEnvironment, max_range_m: float
) -> tuple[FloatArray, list[Mounting]]:
    """Draw UE positions [snapshots, 3] in the gNB frame, and a gNB mounting for each.

    The positions are denser near the gNB. A gNB over racks is mounted high, and higher gNBs are tilted further down.
    """
    abs_aoa_rad = _draw_absolute_aoa(rng, radio, snapshot_count)
    mode_log_range = np.log(max_range_m) * PARAMETERS.range_mode_exponent
    max_log_range = np.log(max_range_m * PARAMETERS.range_limit_factor)
    range_m = np.exp(rng.triangular(0, mode_log_range, max_log_range, snapshot_count))
    range_m = range_m.clip(max=max_range_m * PARAMETERS.range_clip_factor)

    if environment is PropagationEnvironment.RACKS:
        height_m = rng.uniform(*PARAMETERS.rack_height_limits_m, snapshot_count)
    else:
        height_m = PARAMETERS.max_height_m * rng.random(snapshot_count) ** PARAMETERS.height_exponent
    y_axis_distance_m = range_m * np.cos(abs_aoa_rad)
    z_m = -np.minimum(height_m, y_axis_distance_m * rng.uniform(*PARAMETERS.height_fraction_limits, snapshot_count))
    x_m = np.sqrt(y_axis_distance_m**2 - z_m**2)
    y_m = range_m * np.sin(abs_aoa_rad) * rng.choice([-1, 1], snapshot_count)

    max_tilt_rad = np.minimum(height_m / PARAMETERS.height_per_tilt_m_per_rad, PARAMETERS.max_tilt_rad)
    tilts_rad = rng.random(snapshot_count) * max_tilt_rad
    tilts_rad = np.where(rng.random(snapshot_count) < PARAMETERS.tilt_probability, tilts_rad, 0.0)
    mountings = [Mounting(ue_z_m, tilt_rad) for ue_z_m, tilt_rad in zip(z_m.tolist(), tilts_rad.tolist(), strict=True)]
    return np.column_stack([x_m, y_m, z_m]), mountings


def _draw_absolute_aoa(rng: np.random.Generator, radio: Radio, snapshot_count: int) -> FloatArray:
    """Draw |AoA| in radians, [snapshots], within the range in which `radio` has no grating lobe ambiguity.

    Where grating lobes limit the sector, it is taken to cover the work area and no more, so the AoAs are uniform in it.
    Otherwise they are denser near boresight, and a few lie outside the sector.
    """
    unambiguous_limit_rad = np.arcsin(radio.max_unambiguous_u)
    sector_limit_rad = min(radio.sector_half_width_rad * PARAMETERS.sector_margin_factor, unambiguous_limit_rad)
    max_aoa_rad = np.arcsin(radio.max_unambiguous_u * PARAMETERS.max_direction_cosine_factor)
    has_full_sector = radio.sector_half_width_rad < max_aoa_rad

    is_outside = has_full_sector & (rng.random(snapshot_count) < PARAMETERS.outside_sector_probability)
    is_weighted = has_full_sector & (rng.random(snapshot_count) <= PARAMETERS.boresight_weighted_probability)
    uniform_fraction = rng.random(snapshot_count)
    fraction = np.where(is_weighted, rng.triangular(0, 0, 1, snapshot_count), uniform_fraction)
    outside_aoa_rad = sector_limit_rad + (max_aoa_rad - sector_limit_rad) * fraction
    return np.where(is_outside, outside_aoa_rad, sector_limit_rad * fraction)


def _apply_random_ue_slant(rng: np.random.Generator, rays: Rays) -> Rays:
    """Rotate the polarisation of `rays` by a random slant ψ of the UE's antenna, in about half of the snapshots.

    The vertical and horizontal fields (V, H) become (V cos ψ - H sin ψ, H cos ψ + V sin ψ).
    """
    shape = (len(rays.gain), 1, 1)
    slant_rad = rng.normal(0, PARAMETERS.ue_slant_std_rad, shape)
    has_slant = rng.integers(2, size=shape) == 1
    slant_rad = np.where(has_slant, slant_rad, 0.0)
    orthogonal_gain = rays.gain[..., ::-1] * [-1, 1]  # (-H, V)
    return replace(rays, gain=rays.gain * np.cos(slant_rad) + orthogonal_gain * np.sin(slant_rad))
