"""Moving averages of the delay and phase errors of single RF chains."""

import math
from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.estimation.integrity.phase_residuals import compute_phase_variance
from nr_positioning.estimation.model.model import GnbModel


@dataclass(frozen=True)
class ChainErrorParameters:
    """The tuning of `ChainErrorTracker`. A delay bin is 1 / bandwidth."""

    # The std of the averaged delays over the antennas, above which the chains have changed. Assumed.
    max_delay_std_bins: float = 0.14
    # The limit to which one update's delays are clipped, so that outliers have little effect. Assumed.
    delay_clip_bins: float = 0.3
    # The time constant of the delay average. Assumed.
    delay_time_constant_updates: int = 16
    # The variance, in bins², that a site's multipath adds to the delay limit per unit of first path residual power.
    # Assumed.
    delay_variance_per_residual_power: float = 0.5
    # The std of the averaged phases over the antennas, above which they are corrected as a drift. They are the first
    # sign of a drifting gradient. Measured: in simulation, that then lags a third less than with 2.5°.
    max_phase_std_rad: float = math.radians(1.0)
    # The same for a model without fitted limits, whose multipath is unknown. Assumed.
    unfitted_max_phase_std_rad: float = math.radians(2.5)
    # The RMS phase residual above which an update is left out of the phase average, as disturbed by multipath. Assumed.
    max_update_phase_rms_rad: float = math.radians(15)
    # The time constant of the phase average, in fully decorrelated updates. Assumed.
    phase_time_constant_updates: int = 80
    # While a drift is followed, that time constant and the std from which it is corrected are divided by this factor.
    # Assumed: it makes the lag behind a drift of 0.2°/s about equal to the noise of the average.
    following_gain: float = 3.0
    # The fraction of that std below which the total drift is no longer followed. Assumed, for hysteresis.
    following_end_fraction: float = 0.5
    # The variance, in rad², that a site's multipath adds to the phase limit per unit of first path residual power.
    # Assumed.
    phase_variance_per_residual_power: float = 0.1


PARAMETERS = ChainErrorParameters()


class ChainErrorTracker:
    """Averages the first path's delay and phase errors at each antenna of the gNB of `model`.

    Multipath errors average out while a UE moves, and errors of the RF chains do not. The limits are at least those
    that training has measured at the site.
    """

    def __init__(self, model: GnbModel) -> None:
        antenna_count = model.radio.shape[0]
        residual_power = model.first_path.residual_power
        limits = model.monitor_profile.chain_limits
        self.delay_variance = 0.0  # of the average delay over the antennas, in bins²
        self.phase_drift_variance = 0.0  # of the average phase over the antennas, in rad²
        self._total_drift_rad: FloatArray = np.zeros(antenna_count)  # that `extract_phase_drift` has returned
        self._gain = 1.0  # `following_gain` while a drift is followed
        self._mean_delay_bins: FloatArray = np.zeros(antenna_count)
        self._mean_phase_rad: FloatArray = np.zeros(antenna_count)
        self._max_delay_variance = max(
            PARAMETERS.max_delay_std_bins**2 + PARAMETERS.delay_variance_per_residual_power * residual_power,
            limits.delay_variance,
        )
        is_fitted = model.monitor_profile.is_fitted
        max_phase_std_rad = PARAMETERS.max_phase_std_rad if is_fitted else PARAMETERS.unfitted_max_phase_std_rad
        self._max_phase_variance = max(
            max_phase_std_rad**2 + PARAMETERS.phase_variance_per_residual_power * residual_power,
            limits.phase_drift_variance,
        )

    @property
    def are_delays_aligned(self) -> bool:
        """Whether the variance over the antennas of the first path's time-averaged delay is below its limit."""
        return self.delay_variance < self._max_delay_variance

    def update_delays(self, relative_delay_bins: FloatArray) -> None:
        """Update the moving average behind `are_delays_aligned` with `relative_delay_bins`, [antennas].

        That is the first path's delay at each antenna minus its mean over the antennas, in units of 1 / bandwidth.
        """
        smoothing_factor = 1 / PARAMETERS.delay_time_constant_updates
        std_bins = _update_mean(
            self._mean_delay_bins, relative_delay_bins, PARAMETERS.delay_clip_bins, smoothing_factor
        )
        self.delay_variance = std_bins**2

    def update_phases(
        self, residual: ComplexArray, off_manifold_projector: FloatArray, decorrelation_weight: float
    ) -> None:
        """Add the phases of the first path's `residual`, [antennas], to the average behind `extract_phase_drift`.

        `decorrelation_weight`, from 0 to 1, scales the smoothing factor. `off_manifold_projector`, [antennas,
        antennas], removes the phases that another direction would explain. A `residual` with a large RMS phase is
        ignored, as disturbed by multipath.
        """
        if compute_phase_variance(residual) >= PARAMETERS.max_update_phase_rms_rad**2:
            return
        smoothing_factor = self._gain * decorrelation_weight / PARAMETERS.phase_time_constant_updates
        phase_rad = _project_phases(residual, off_manifold_projector)
        self.phase_drift_variance = _update_mean(self._mean_phase_rad, phase_rad, math.pi, smoothing_factor) ** 2

    def extract_phase_drift(self) -> FloatArray | None:
        """Return the average phases, [antennas] in rad, and reset them, if their variance exceeds its limit.

        The drift is then followed more closely, until its total is within `following_end_fraction` of that limit's std.
        """
        if self.phase_drift_variance <= self._max_phase_variance / self._gain**2:
            return None
        drift_rad = self._mean_phase_rad
        self._mean_phase_rad = np.zeros_like(drift_rad)
        self.phase_drift_variance = 0.0
        self._total_drift_rad += drift_rad
        is_following = self._total_drift_rad.var() > PARAMETERS.following_end_fraction**2 * self._max_phase_variance
        self._gain = PARAMETERS.following_gain if is_following else 1.0
        return drift_rad


@compile_kernel
def _project_phases(residual: ComplexArray, projector: FloatArray) -> FloatArray:
    """Return angle(`residual`) @ `projector`, [antennas] in rad. The loops avoid NumPy's overhead on small arrays."""
    phase_rad = np.zeros(len(residual))
    for antenna in range(len(residual)):
        antenna_phase_rad = np.angle(residual[antenna])
        for column in range(len(residual)):
            phase_rad[column] += antenna_phase_rad * projector[antenna, column]
    return phase_rad


@compile_kernel
def _update_mean(mean: FloatArray, values: FloatArray, clip_limit: float, smoothing_factor: float) -> float:
    """Update the exponential moving average `mean`, [antennas], in place, and return its std over the antennas.

    mean ← mean + `smoothing_factor` (clip(`values`, ±`clip_limit`) - mean)
    """
    for antenna in range(len(mean)):
        mean[antenna] += (min(max(values[antenna], -clip_limit), clip_limit) - mean[antenna]) * smoothing_factor
    return float(mean.std())
