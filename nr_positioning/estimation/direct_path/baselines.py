"""The MUSIC and first-path estimators, which need no model. Their variances follow from the first path's distortion."""

from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.mounting import RANGE_INDEX
from nr_positioning.estimation.direct_path.mixture import DirectPathMixture
from nr_positioning.estimation.frontend.multipath import Paths
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands

EPSILON = 1e-9  # Assumed: prevents division by zero.


@dataclass(frozen=True)
class BaselineParameters:
    """The error model of the baselines.

    Its inputs are the direction cosine c; the disturbance d, which is the residual and noise power relative to the
    first path's; and the multipath ratio m, which is the power of all other paths relative to the first path's. The
    fitted values are rounded from a fit to simulated channels, and enlarged for the heavy tails of its residuals.
    """

    # The constant term of an antenna's phase variance. Fitted.
    min_phase_variance_rad2: float = 0.005
    # The factor on c⁴ in the phase variance, for the array's errors near the sector's edge. Fitted.
    sector_edge_phase_variance_rad2: float = 0.13
    # The factor on d in the phase variance. Fitted.
    disturbance_phase_variance_rad2: float = 2.0
    # The factor on m² in the phase variance. Fitted.
    multipath_phase_variance_rad2: float = 0.5
    # The constant term of the delay variance, in squared delay bins of 1 / bandwidth. Fitted.
    min_delay_variance_bins2: float = 0.003
    # The factor on d in the delay variance. Fitted.
    disturbance_delay_variance_bins2: float = 0.2
    # The factor on m² in the delay variance. Fitted.
    multipath_delay_variance_bins2: float = 0.05
    # The upper limit of m. Assumed.
    max_multipath_ratio: float = 4.0


PARAMETERS = BaselineParameters()


class BaselineEstimator:
    """Estimates the direct path as a single Gaussian, for the radio of `front_end`."""

    def __init__(self, front_end: SubbandExtractor) -> None:
        self._front_end = front_end
        self._electrical_position_rad = front_end.radio.electrical_position_rad[front_end.radio.antenna_order]

    def estimate_with_first_path(
        self, subbands: Subbands, paths: Paths, metadata: SnapshotMetadata
    ) -> DirectPathMixture:
        """Return the delay and direction of the earliest of `paths`, for the snapshots of `subbands` and `metadata`."""
        return self._create_mixture(subbands, paths, metadata, paths.direction_cosines[:, 0], paths.delay_s[:, 0])

    def estimate_with_music(self, subbands: Subbands, paths: Paths, metadata: SnapshotMetadata) -> DirectPathMixture:
        """Return MUSIC's direction and the strongest peak's delay in `paths`, for `subbands` and `metadata`."""
        return self._create_mixture(subbands, paths, metadata, paths.music_estimate[:, :2], paths.music_estimate[:, 2])

    def _create_mixture(
        self,
        subbands: Subbands,
        paths: Paths,
        metadata: SnapshotMetadata,
        direction_cosines: FloatArray,
        delay_s: FloatArray,
    ) -> DirectPathMixture:
        """Return Gaussians at `direction_cosines`, [snapshots, 2], and at the range of `delay_s`, [snapshots].

        The variances are those of `BaselineParameters` plus the squared difference from the first path in `paths`. As
        in the Cramér-Rao bound, a direction cosine has the variance var(phase) / Σ (k - mean k)², over the electrical
        positions k of the antennas that are active in `subbands`. The range is unmeasured where `metadata` has no ToA
        range.
        """
        front_end = self._front_end
        subband_snr = 10 ** (subbands.snr_db / 10) * front_end.radio.shape[1] / front_end.subband_count
        signal_fraction = subband_snr / (1 + subband_snr)  # of the total power
        multipath_ratio = (signal_fraction / (paths.power[:, 0] + EPSILON) - 1).clip(0, PARAMETERS.max_multipath_ratio)
        first_path_residual_ratio = paths.residual_power_ratio[:, 0, 0]  # the power that a single path does not explain
        disturbance = first_path_residual_ratio + paths.first_path_noise_ratio

        channel_phase_variance = (
            PARAMETERS.disturbance_phase_variance_rad2 * disturbance
            + PARAMETERS.multipath_phase_variance_rad2 * multipath_ratio**2
        )
        phase_variance = (
            PARAMETERS.min_phase_variance_rad2
            + PARAMETERS.sector_edge_phase_variance_rad2 * direction_cosines**4
            + channel_phase_variance[:, None]
        )
        antenna_weight = subbands.active_antenna_mask.astype(float)
        active_count = antenna_weight.sum(1, keepdims=True) + EPSILON
        position_sum = antenna_weight @ self._electrical_position_rad
        squared_aperture = antenna_weight @ self._electrical_position_rad**2 - position_sum**2 / active_count
        with np.errstate(divide="ignore"):  # a linear array has no vertical aperture, so the std of v is infinite
            direction_std = np.sqrt(phase_variance / squared_aperture)

        delay_variance_bins2 = (
            PARAMETERS.min_delay_variance_bins2
            + PARAMETERS.disturbance_delay_variance_bins2 * disturbance
            + PARAMETERS.multipath_delay_variance_bins2 * multipath_ratio**2
        )
        delay_std_bins = np.sqrt(delay_variance_bins2 / (subbands.weight.mean(1) + EPSILON))
        range_std_m = delay_std_bins * front_end.range_resolution_m / metadata.path_length_factor

        both_delays_s = np.column_stack([paths.delay_s[:, 0], delay_s])
        first_path_range_m, range_m = metadata.compute_range_m(both_delays_s, front_end.delay_period_s).T
        difference = np.column_stack([direction_cosines - paths.direction_cosines[:, 0], range_m - first_path_range_m])
        std = np.hypot(np.column_stack([direction_std, range_std_m]), difference)
        std[~metadata.has_toa_range, RANGE_INDEX] = np.inf
        return DirectPathMixture.from_gaussian(np.column_stack([direction_cosines, range_m]), std)
