"""The size of each part of a fix's error, from the gNB's `FixErrorModel`, its recent fixes and their innovations."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL, FixErrorModel
from nr_positioning.core.mounting import U_INDEX
from nr_positioning.localization.models.measurement_model import OUTLIER_SPAN, ErrorStds
from nr_positioning.localization.models.odometry_model import BIAS_CORRELATION_DISTANCE_M


@dataclass(frozen=True)
class ErrorScaleParameters:
    """The parameters of `ErrorScaleEstimator` and `StatedStdAverage`."""

    # Each fix counts as at least this distance in the averages, which so follow a change at a standstill. Assumed.
    min_averaging_step_m: float = 0.05
    # The initial scale of 1 has the weight of the innovations over this distance. Assumed.
    prior_distance_m: float = 2.0
    # The scale follows the innovations of about this distance. Assumed: several times the longest NLOS burst.
    memory_distance_m: float = 60.0
    # The inverse of the score's slope by the scale's logarithm. Measured: in simulation, with understated stds.
    step_gain: float = 4.0
    # The longest distance that one innovation represents. Assumed: it limits the influence of a fix after a gap.
    max_innovation_step_m: float = 0.2
    # The upper limit of the scale. Assumed.
    max_scale: float = 10.0


ERROR_SCALE_PARAMETERS = ErrorScaleParameters()


class ScaleEvidence(NamedTuple):
    """What the innovation of one fix says about the scale of its errors."""

    axes: IntArray  # [k] the measured ones
    score: FloatArray  # [k] as from `weight_innovations`; zero on average if the scale is right


class StatedStdAverage:
    """The running geometric means of the stds that one gNB's fixes state, over three distances.

    A correlated error cannot change as quickly as the stated std does. Scaling it by each fix's own std would let the
    filter infer the error from that variation, and overestimate the accuracy of fixes with a small std.
    """

    def __init__(self) -> None:
        self._log_sum = np.zeros((3, 3))  # [distances, axes]
        self._weight_sum = np.zeros((3, 3))

    def add_std(self, std: FloatArray, distance_m: float, model: FixErrorModel) -> FloatArray:
        """Add the stated `std` [axes] of a fix `distance_m` after the previous one, and return the means [3, axes].

        The rows are over the local and the regional distance of `model`, and over BIAS_CORRELATION_DISTANCE_M.
        An infinite std is ignored. An axis that was never measured has the mean 1.
        """
        step_m = max(distance_m, ERROR_SCALE_PARAMETERS.min_averaging_step_m)
        distances_m = np.array([[model.local_distance_m], [model.regional_distance_m], [BIAS_CORRELATION_DISTANCE_M]])
        decay = np.exp(-step_m / distances_m)
        is_measured = np.isfinite(std)
        self._log_sum = decay * self._log_sum + np.where(is_measured, np.log(std), 0)
        self._weight_sum = decay * self._weight_sum + np.where(is_measured, 1, 0)
        return np.asarray(np.exp(self._log_sum / np.maximum(self._weight_sum, np.finfo(float).tiny)))


class ErrorScaleEstimator:
    """Estimates the factors `scale` [axes] between one gNB's errors and those that its `FixErrorModel` predicts.

    This is online expectation-maximization: each fix moves the scale's logarithm in proportion to its `ScaleEvidence`.
    The scale is at least 1: the pose absorbs most of an error that varies slowly, so small innovations do not show that
    the stated stds are too large.

    The estimator belongs to no filter, so that all filters weight a fix equally and their likelihoods are comparable.
    """

    def __init__(self) -> None:
        self.scale = np.ones(3)
        self.persistent_u_std = 0.0  # of the error that recurs at each visit to a position
        self._is_model_fitted = False
        self._average = StatedStdAverage()
        self._observed_distance_m = np.full(3, ERROR_SCALE_PARAMETERS.prior_distance_m)

    def split_error(self, std: FloatArray, distance_m: float, model: FixErrorModel) -> ErrorStds:
        """Add a fix with the stated `std` [axes], `distance_m` after the previous one, and split its error by `model`.

        The regional error is a function of the position, so a robot that stays in one area cannot average it out.
        `persistent_u_std` becomes its typical size. Without a fitted `model`, the local error follows `std` itself,
        which localizes the robot sooner.
        """
        local_std, regional_std, overall_std = self._average.add_std(std, distance_m, model)
        self._is_model_fitted = model != DEFAULT_ERROR_MODEL
        if not self._is_model_fitted:
            local_std = np.minimum(std, OUTLIER_SPAN)  # finite on an axis that was not measured
        white_fraction, local_fraction, regional_fraction = self.scale * model.std_fractions
        if np.isfinite(std[U_INDEX]):
            self.persistent_u_std = float(regional_fraction[U_INDEX] * overall_std[U_INDEX])
        return ErrorStds(
            white_noise=white_fraction * std,
            local_multipath=local_fraction * local_std,
            regional_multipath=regional_fraction * regional_std,
            lateral_m=model.lateral_std_m,
        )

    def compute_persistent_covariance(self, offset_m: FloatArray, filter_covariance: FloatArray) -> FloatArray:
        """Return the [2, 2] covariance that the persistent error adds to `filter_covariance` [2, 2] of a position.

        At `offset_m` d [2] from the gNB, that error has the variance `persistent_u_std`² |d|² / 2 on each axis. A
        fitted model puts it in the regional state too, so the result then only makes up what the filter has averaged
        out.
        """
        variance_m2 = self.persistent_u_std**2 * float(offset_m @ offset_m) / 2
        if self._is_model_fitted:
            variance_m2 = max(variance_m2 - float(np.trace(filter_covariance)) / 2, 0.0)
        return variance_m2 * np.eye(2)

    def update_scale(self, evidence: ScaleEvidence, travel_m: float) -> None:
        """Move `scale` by the `evidence` of a fix that is `travel_m` from the previous one.

        A stationary robot changes nothing, since its constant multipath error says nothing about that in motion.
        """
        parameters = ERROR_SCALE_PARAMETERS
        axes = evidence.axes
        step_m = min(travel_m, parameters.max_innovation_step_m)
        self._observed_distance_m[axes] += step_m
        gain = parameters.step_gain * step_m / np.minimum(self._observed_distance_m[axes], parameters.memory_distance_m)
        scale = self.scale[axes] * np.exp(gain * evidence.score)
        self.scale[axes] = scale.clip(1, parameters.max_scale)
