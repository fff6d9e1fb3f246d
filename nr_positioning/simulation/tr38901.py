"""The clustered channel model of 3GPP TR 38.901, section 7.5, for indoor offices and factories.

It is simplified: all scenarios have 16 clusters, a cluster has 4 rays in place of 20, and the large-scale parameters
are drawn independently. The standard describes the downlink, so its angles of departure are the angles at the gNB.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.simulation.rays import Rays, compute_unit_vectors


class Normal(NamedTuple):
    """A normal distribution."""

    mean: float
    std: float


@dataclass(frozen=True)
class LinkParameters:
    """The large-scale parameters of a scenario, with or without a line of sight (LOS).

    Derived: from table 7.5-6 and the zenith spread tables that follow it, for a carrier near 3 GHz.
    """

    log_delay_spread: Normal  # log10 of seconds
    log_azimuth_spread: Normal  # log10 of degrees, at the gNB
    log_zenith_spread: Normal  # log10 of degrees, at the gNB
    k_factor_db: Normal  # Ricean K-factor
    cross_polarisation_ratio_db: Normal
    delay_scaling: float  # r_τ
    cluster_shadowing_std_db: float  # ζ


class ClusterScenario(NamedTuple):
    """The large-scale parameters of one scenario of the standard."""

    los: LinkParameters
    nlos: LinkParameters


_NO_DIRECT_PATH_DB = Normal(-99, 0)  # The K-factor without LOS. Assumed: makes the direct path negligible.
INDOOR_OFFICE = ClusterScenario(
    los=LinkParameters(
        log_delay_spread=Normal(-7.70, 0.18),
        log_azimuth_spread=Normal(1.60, 0.18),
        log_zenith_spread=Normal(1.37, 0.38),
        k_factor_db=Normal(7, 4),
        cross_polarisation_ratio_db=Normal(11, 4),
        delay_scaling=3.6,
        cluster_shadowing_std_db=6,
    ),
    nlos=LinkParameters(
        log_delay_spread=Normal(-7.34, 0.12),
        log_azimuth_spread=Normal(1.62, 0.25),
        log_zenith_spread=Normal(1.08, 0.36),
        k_factor_db=_NO_DIRECT_PATH_DB,
        cross_polarisation_ratio_db=Normal(10, 4),
        delay_scaling=3.0,
        cluster_shadowing_std_db=3,
    ),
)
INDOOR_FACTORY = ClusterScenario(  # for a hall whose volume over its surface is 4 m
    los=LinkParameters(
        log_delay_spread=Normal(-7.28, 0.15),
        log_azimuth_spread=Normal(1.56, 0.25),
        log_zenith_spread=Normal(1.35, 0.35),
        k_factor_db=Normal(7, 8),
        cross_polarisation_ratio_db=Normal(12, 6),
        delay_scaling=2.7,
        cluster_shadowing_std_db=4,
    ),
    nlos=LinkParameters(
        log_delay_spread=Normal(-7.26, 0.19),
        log_azimuth_spread=Normal(1.57, 0.20),
        log_zenith_spread=Normal(1.20, 0.55),
        k_factor_db=_NO_DIRECT_PATH_DB,
        cross_polarisation_ratio_db=Normal(11, 6),
        delay_scaling=3.0,
        cluster_shadowing_std_db=3,
    ),
)


@dataclass(frozen=True)
class ClusterParameters:
    """The parameters that all scenarios share."""

    # Assumed: one number for all scenarios, so that LOS and NLOS snapshots share a batch.
    cluster_count: int = 16
    # Assumed: the angles of a cluster's rays, in units of cluster_spread_rad.
    ray_offsets: tuple[float, ...] = (-1.3, -0.35, 0.35, 1.3)
    # Specified by table 7.5-6: the cluster azimuth spread at the gNB. It is assumed for the elevation too.
    cluster_spread_rad: float = np.radians(5)
    # Specified by section 7.5: the scaling factors C_φ and C_θ for 16 clusters; C_θ is interpolated.
    azimuth_scaling: float = 1.226
    zenith_scaling: float = 1.13
    # Specified by section 7.5: the limits of the angular spreads.
    max_azimuth_spread_deg: float = 104
    max_zenith_spread_deg: float = 52
    # Specified by section 7.5: polynomials in the K-factor (dB), which keep the spreads as drawn despite a direct path.
    los_delay_polynomial: tuple[float, ...] = (0.000017, 0.0002, -0.0433, 0.7705)
    los_azimuth_polynomial: tuple[float, ...] = (1e-4, -2e-3, -0.028, 1.1035)
    los_zenith_polynomial: tuple[float, ...] = (2e-4, -0.0077, 0.0339, 1.3086)
    # Assumed: the K-factor is clipped to these limits in the polynomials.
    polynomial_limits_db: tuple[float, float] = (-10, 20)
    # Assumed: the lowest cluster power, relative to the strongest, that moves a cluster further from the direct path.
    min_relative_power: float = 1e-6
    # Specified by section 7.6.9: log10 of the first cluster's excess delay in seconds without LOS.
    log_nlos_excess_delay_mean: float = -7.5
    log_nlos_excess_delay_std: float = 0.4


PARAMETERS = ClusterParameters()


def draw_clustered_rays(
    rng: np.random.Generator, ue_m: FloatArray, scenario: ClusterScenario, has_los: BoolArray
) -> Rays:
    """Draw the rays of `scenario` from the UE positions `ue_m` [snapshots, 3]. The first ray is the direct path.

    With the Ricean factor K, that ray has the power K / (1 + K), which is negligible unless `has_los` [snapshots].
    The clusters share the rest as P ∝ exp(-τ (r - 1) / (r DS)) 10^(Z / 10), for the delay spread DS, its scaling r and
    each cluster's shadowing Z.
    """
    los, nlos = scenario
    snapshot_count = len(ue_m)
    shape = (snapshot_count, PARAMETERS.cluster_count)
    rays_per_cluster = len(PARAMETERS.ray_offsets)
    is_los = has_los[:, None]

    def draw_parameter(los_distribution: Normal, nlos_distribution: Normal) -> FloatArray:
        """Draw a large-scale parameter [snapshots, 1] from the distribution that applies to each snapshot."""
        mean = np.where(is_los, los_distribution.mean, nlos_distribution.mean)
        std = np.where(is_los, los_distribution.std, nlos_distribution.std)
        return np.asarray(rng.normal(mean, std))

    def compute_los_correction(polynomial: tuple[float, ...]) -> FloatArray:
        """Evaluate `polynomial` at each K-factor, [snapshots, 1]. The result is 1 without LOS."""
        return np.where(is_los, np.polyval(polynomial, k_factor_db.clip(*PARAMETERS.polynomial_limits_db)), 1)

    # Cluster delays and powers
    k_factor_db = draw_parameter(los.k_factor_db, nlos.k_factor_db)
    k_factor = 10 ** (k_factor_db / 10)
    direct_power = k_factor / (1 + k_factor)
    delay_scaling = np.where(is_los, los.delay_scaling, nlos.delay_scaling)
    normalized_delay = np.sort(rng.exponential(size=shape), 1) * delay_scaling  # τ / DS
    normalized_delay -= normalized_delay[:, :1]
    shadowing_std_db = np.where(is_los, los.cluster_shadowing_std_db, nlos.cluster_shadowing_std_db)
    shadowing_db = rng.normal(size=shape) * shadowing_std_db
    cluster_power = np.exp(-normalized_delay * (1 - 1 / delay_scaling)) * 10 ** (shadowing_db / 10)
    cluster_power /= cluster_power.sum(1, keepdims=True) * (1 + k_factor)
    cluster_delay_s = normalized_delay * 10 ** draw_parameter(los.log_delay_spread, nlos.log_delay_spread)
    cluster_delay_s /= compute_los_correction(PARAMETERS.los_delay_polynomial)
    log_excess_delay = rng.normal(
        PARAMETERS.log_nlos_excess_delay_mean, PARAMETERS.log_nlos_excess_delay_std, (snapshot_count, 1)
    )
    cluster_delay_s += np.where(is_los, 0.0, 10**log_excess_delay)
    range_m = np.linalg.norm(ue_m, axis=1)
    excess_delay_s = np.column_stack([np.zeros(snapshot_count), cluster_delay_s.repeat(rays_per_cluster, 1)])
    delay_s = range_m[:, None] / SPEED_OF_LIGHT_M_PER_S + excess_delay_s

    # Angles: a weaker cluster lies further from the direct path, by the inverse of a Gaussian power spectrum in azimuth
    # and of a Laplacian one in elevation. The direct path's power counts towards the first cluster.
    combined_power = cluster_power.copy()
    combined_power[:, :1] += direct_power
    relative_power = combined_power / combined_power.max(1, keepdims=True)
    log_loss = -np.log(relative_power.clip(PARAMETERS.min_relative_power))
    azimuth_offset = np.sqrt(log_loss) / 0.7 / PARAMETERS.azimuth_scaling  # 2 / 1.4 in the standard
    azimuth_offset /= compute_los_correction(PARAMETERS.los_azimuth_polynomial)
    azimuth_spread_deg = 10 ** draw_parameter(los.log_azimuth_spread, nlos.log_azimuth_spread)
    azimuth_spread_rad = np.radians(np.minimum(azimuth_spread_deg, PARAMETERS.max_azimuth_spread_deg))
    direct_azimuth_rad = np.arctan2(ue_m[:, 1], ue_m[:, 0])
    azimuth_rad = _draw_ray_angles(rng, direct_azimuth_rad, azimuth_spread_rad, azimuth_offset, has_los)

    zenith_offset = log_loss / PARAMETERS.zenith_scaling / compute_los_correction(PARAMETERS.los_zenith_polynomial)
    zenith_spread_deg = 10 ** draw_parameter(los.log_zenith_spread, nlos.log_zenith_spread)
    zenith_spread_rad = np.radians(np.minimum(zenith_spread_deg, PARAMETERS.max_zenith_spread_deg))
    direct_elevation_rad = np.arcsin(ue_m[:, 2] / range_m)
    elevation_rad = _draw_ray_angles(rng, direct_elevation_rad, zenith_spread_rad, zenith_offset, has_los)

    # Polarisation and phases
    ray_power = np.column_stack([direct_power, cluster_power.repeat(rays_per_cluster, 1) / rays_per_cluster])
    vertical_amplitude = np.sqrt(ray_power)
    cross_polarisation_ratio_db = draw_parameter(los.cross_polarisation_ratio_db, nlos.cross_polarisation_ratio_db)
    horizontal_amplitude = vertical_amplitude * 10 ** (-cross_polarisation_ratio_db / 20)
    horizontal_amplitude[:, 0] = 0  # the direct path keeps its polarisation
    amplitude = np.stack([vertical_amplitude, horizontal_amplitude], -1)
    gain = amplitude * compute_phasor(rng.uniform(0, 2 * np.pi, amplitude.shape))
    return Rays(gain, delay_s, compute_unit_vectors(azimuth_rad, elevation_rad))


def _draw_ray_angles(
    rng: np.random.Generator,
    direct_angle_rad: FloatArray,
    spread_rad: FloatArray,
    cluster_offset: FloatArray,
    has_los: BoolArray,
) -> FloatArray:
    """Draw the azimuths or the elevations of all rays, [snapshots, rays], starting with `direct_angle_rad` [snapshots].

    A cluster is (±`cluster_offset` + N(0, 1/7²)) `spread_rad` from the direct path, as in section 7.5. `cluster_offset`
    is [snapshots, clusters] and `spread_rad` is [snapshots, 1]. Where `has_los` [snapshots], all clusters are shifted
    so that the first is centred on the direct path.
    """
    shape = cluster_offset.shape
    cluster_angle_rad = (cluster_offset * rng.choice([-1, 1], shape) + rng.normal(size=shape) / 7) * spread_rad
    cluster_angle_rad -= np.where(has_los[:, None], cluster_angle_rad[:, :1], 0.0)
    ray_offsets = rng.permuted(np.tile(PARAMETERS.ray_offsets, (*shape, 1)), axis=-1)
    ray_angle_rad = cluster_angle_rad[..., None] + PARAMETERS.cluster_spread_rad * ray_offsets
    relative_angle_rad = np.column_stack([np.zeros(shape[0]), ray_angle_rad.reshape(shape[0], -1)])
    return np.asarray(direct_angle_rad[:, None] + relative_angle_rad)
