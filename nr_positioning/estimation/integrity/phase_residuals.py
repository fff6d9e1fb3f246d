"""Detects RF chain phases with which the first path fits no direction. This needs no site model."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.frontend.clean import PEAK_TAP_INDEX
from nr_positioning.estimation.frontend.multipath import Paths
from nr_positioning.estimation.model.model import GnbModel

MAX_MONITORED_UE_COUNT = 4096  # Assumed: bounds the memory.
_EPSILON = 1e-30  # Assumed: prevents a division by zero.
_POWER_EPSILON = 1e-9  # likewise, for the power of a path


class PhaseResidualParameters(NamedTuple):
    """The tuning of `PhaseResidualDetector`."""

    # The largest RMS phase error of a nominal array against the ideal manifold. Assumed.
    max_factory_phase_error_rad: float = math.radians(26)
    # The same against the manifold that a site model has learned. Assumed.
    max_learned_phase_error_rad: float = math.radians(15)
    # The fraction of one snapshot's first path power that phase errors may leave unexplained. Assumed.
    max_phase_error_power_ratio: float = 0.25
    # The time constant of each UE's average residual. Assumed.
    time_constant_snapshots: int = 24
    # The fraction of the variance limit below which an anomalous UE is nominal again, for hysteresis. Assumed.
    clear_fraction: float = 0.5
    # The time without a snapshot after which a UE no longer counts. Assumed.
    ue_timeout_ns: int = 3 * 10**9
    # The number of snapshots after which a UE is established. A newer one cannot clear the alarm of established UEs.
    # Assumed: a third of the time constant.
    min_established_snapshot_count: int = 8
    # The least fraction of the phase errors that is taken to remain after the fit, for arrays with few antennas.
    # Assumed.
    min_unfitted_fraction: float = 0.1
    # The variance, in rad², that a site's multipath adds to the limit per unit of first path residual power. Assumed.
    variance_per_residual_power: float = 2.0
    # The multiple of one snapshot's magnitude errors and noise that is not attributed to the chain phases. Assumed.
    disturbance_factor: int = 4


PARAMETERS = PhaseResidualParameters()


@dataclass(slots=True)
class _UeHistory:
    """One UE's moving average of the first path's residuals, and the stamp of its latest snapshot."""

    mean_residual: ComplexArray  # [antennas]
    stamp_ns: int
    is_anomalous: bool = False
    snapshot_count: int = 0  # exact only until the UE is established

    @property
    def vote(self) -> int:
        """The UE's vote on the phase alarm: 1 if its mean residual is anomalous, and -1 otherwise."""
        return 1 if self.is_anomalous else -1

    @property
    def established_vote(self) -> int:
        """`vote` once the UE has `min_established_snapshot_count` snapshots, and 0 before."""
        return self.vote if self.snapshot_count >= PARAMETERS.min_established_snapshot_count else 0


class PhaseResidualDetector:
    """Averages the first path's phase residuals: those of noise and reflections cancel, those of RF chains do not.

    Each UE has a separate average, and the alarm needs a majority of the UEs. One robot that is parked in NLOS
    therefore invalidates no other robot's fixes. An alarm also stays while it has a majority of the established UEs,
    so that the first snapshots of a new UE do not clear it.

    The limits apply to the antennas of `radio`. A site's `model` raises them to what training has measured there.
    """

    def __init__(self, radio: Radio, model: GnbModel | None) -> None:
        self._polarisation_index = radio.polarisation_index[radio.antenna_order]
        # The fit of a path absorbs one phase per polarisation and one per direction cosine.
        polarisation_count = int(self._polarisation_index.max()) + 1
        fitted_phase_count = polarisation_count + (2 if radio.is_planar else 1)
        unfitted_fraction = max(1 - fitted_phase_count / radio.shape[0], PARAMETERS.min_unfitted_fraction)
        self._max_phase_variance = PARAMETERS.max_factory_phase_error_rad**2 * unfitted_fraction
        self.max_phase_error_power_ratio = PARAMETERS.max_phase_error_power_ratio  # see `compute_residuals`
        if model:
            limits = model.monitor_profile.chain_limits
            multipath_variance = PARAMETERS.variance_per_residual_power * model.first_path.residual_power
            assumed_variance = PARAMETERS.max_learned_phase_error_rad**2 * unfitted_fraction + multipath_variance
            self._max_phase_variance = max(assumed_variance, limits.phase_variance)
            self.max_phase_error_power_ratio = max(self.max_phase_error_power_ratio, limits.phase_error_power_ratio)
        self.latest_phase_variance = 0.0  # of the average that `update_ue` has last updated
        self._histories: OrderedDict[str, _UeHistory] = OrderedDict()  # least recently updated UE first
        self._vote_sum = 0  # positive if most UEs are anomalous
        self._established_vote_sum = 0
        self.has_alarm = False

    def clear_history(self) -> None:
        """Discard the averages of all UEs, which clears the alarm."""
        self._histories.clear()
        self._vote_sum = 0
        self._established_vote_sum = 0
        self.has_alarm = False

    def compute_residuals(self, paths: Paths) -> tuple[ComplexArray, FloatArray]:
        """Return the residuals of the first path in `paths`, and the fraction of its power that is phase error.

        The residuals, [snapshots, antennas], have the phase of the measured response minus that of the fitted plane
        wave, and a mean magnitude of 1. The fraction, [snapshots], excludes the part of the residual power that noise
        and reflections cause. Unlike chain phases, those disturb the magnitudes as much as the phases.
        """
        return _compute_residuals(
            paths.local_cir_taps,
            paths.jones_vector,
            paths.residual_power_ratio,
            paths.noise_power,
            paths.power,
            self._polarisation_index,
            PEAK_TAP_INDEX,
        )

    def update_ue(self, ue_id: str, stamp_ns: int, residual: ComplexArray) -> bool:
        """Add `residual`, [antennas], at `stamp_ns` to the moving average of `ue_id`, and update `has_alarm`.

        Return whether that UE is anomalous: whether the phase variance of its average exceeds the limit.
        """
        history = self._histories.get(ue_id)
        if history is None:
            history = _UeHistory(np.zeros_like(residual), stamp_ns)
            self._histories[ue_id] = history
            self._vote_sum += history.vote
        self._histories.move_to_end(ue_id)
        history.stamp_ns = stamp_ns

        max_variance = self._max_phase_variance * (PARAMETERS.clear_fraction if history.is_anomalous else 1)
        self.latest_phase_variance = _update_mean_residual(history.mean_residual, residual)
        is_anomalous = self.latest_phase_variance > max_variance
        is_established = history.snapshot_count >= PARAMETERS.min_established_snapshot_count
        if is_anomalous != history.is_anomalous or not is_established:
            self._add_votes(history, -1)
            history.is_anomalous = is_anomalous
            history.snapshot_count += 1
            self._add_votes(history, 1)
        self._remove_inactive_ues(stamp_ns)
        self.has_alarm = self._vote_sum > 0 or (self.has_alarm and self._established_vote_sum > 0)
        return is_anomalous

    def _add_votes(self, history: _UeHistory, sign: int) -> None:
        """Add the votes of `history` to the sums if `sign` is 1, and withdraw them if it is -1."""
        self._vote_sum += sign * history.vote
        self._established_vote_sum += sign * history.established_vote

    def _remove_inactive_ues(self, stamp_ns: int) -> None:
        """Remove the UEs that have timed out at `stamp_ns` or exceed the limit. The latest UE always stays."""
        while len(self._histories) > 1:
            oldest_history = next(iter(self._histories.values()))
            has_timed_out = abs(stamp_ns - oldest_history.stamp_ns) > PARAMETERS.ue_timeout_ns
            if not has_timed_out and len(self._histories) <= MAX_MONITORED_UE_COUNT:
                return
            self._histories.popitem(last=False)
            self._add_votes(oldest_history, -1)


@compile_kernel
def compute_phase_variance(residual: ComplexArray) -> float:
    """Return the mean square phase of `residual` r, [antennas], in rad², approximated as 2 (1 - Σ Re r / Σ |r|)."""
    real_sum = 0.0
    magnitude_sum = _EPSILON
    for value in residual:
        real_sum += value.real
        magnitude_sum += math.sqrt(value.real**2 + value.imag**2)
    return 2 - 2 * real_sum / magnitude_sum


@compile_kernel
def _compute_residuals(
    local_cir_taps: ComplexArray,
    jones_vector: ComplexArray,
    residual_power_ratio: FloatArray,
    noise_power: FloatArray,
    power: FloatArray,
    polarisation_index: IntArray,
    peak_tap_index: int,
) -> tuple[ComplexArray, FloatArray]:
    """Implement `PhaseResidualDetector.compute_residuals`. The first five arguments are fields of `Paths`.

    A residual is the first path's tap `peak_tap_index` times the conjugate of its Jones vector. That removes the common
    phase of each polarisation, which `polarisation_index`, [antennas], selects. The fraction can be negative:

        total residual - disturbance_factor (magnitude residual + `noise_power` / `power`)
    """
    antenna_count = len(polarisation_index)
    residuals = np.empty((len(local_cir_taps), antenna_count), np.complex64)
    phase_error_ratio = np.empty(len(local_cir_taps))
    for row in range(len(local_cir_taps)):
        magnitude_sum = _EPSILON
        for antenna, polarisation in enumerate(polarisation_index):
            amplitude = jones_vector[row, 0, polarisation]
            residuals[row, antenna] = local_cir_taps[row, 0, peak_tap_index, antenna] * amplitude.conjugate()
            magnitude_sum += abs(residuals[row, antenna])
        for antenna in range(antenna_count):
            residuals[row, antenna] *= antenna_count / magnitude_sum
        total_ratio, magnitude_ratio = residual_power_ratio[row, 0]
        disturbance_ratio = magnitude_ratio + noise_power[row] / (power[row, 0] + _POWER_EPSILON)
        phase_error_ratio[row] = total_ratio - PARAMETERS.disturbance_factor * disturbance_ratio
    return residuals, phase_error_ratio


@compile_kernel
def _update_mean_residual(mean_residual: ComplexArray, residual: ComplexArray) -> float:
    """Add `residual` to the moving average `mean_residual`, [antennas], and return the average's phase variance."""
    for antenna in range(len(mean_residual)):
        mean_residual[antenna] += (residual[antenna] - mean_residual[antenna]) / PARAMETERS.time_constant_snapshots
    return compute_phase_variance(mean_residual)
