"""The evidence that a site's virtual anchors give on the size of a horizontal phase gradient or of a yaw offset.

The table of the multipath map covers only the training route, and resolves u coarsely. The anchors' geometry also holds
beside the route, and is several times more precise, but costs too much to evaluate at every size and update.
"""

import math
from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.se2 import transform_points
from nr_positioning.estimation.integrity import change_likelihood
from nr_positioning.estimation.integrity.change_likelihood import ChangeLikelihood, ChangeType
from nr_positioning.estimation.model.anchor_map import AnchorMap
from nr_positioning.estimation.model.multipath_map import REFLECTION_U, FingerprintSamples


@dataclass(frozen=True)
class AnchorLikelihoodParameters:
    """The tuning of `AnchorLikelihood`."""

    # The fraction of the training run's median log-likelihood below which a match is no evidence. Assumed: halfway,
    # since a few anchors also match at a wrong position or in a changed site.
    min_match_fraction: float = 0.5
    # The fraction of that median which the best size must reach on average to be corrected as a step.
    # Measured: in a simulated car park, the true size reaches a median of 0.85, and the best one of a moved gNB 0.55.
    min_step_fraction: float = 0.75
    # The number of training samples, at least, from which that median is computed. Assumed.
    median_sample_count: int = 300


PARAMETERS = AnchorLikelihoodParameters()


class AnchorLikelihood:
    """Evaluates `anchor_map` with its fitted `weight`, for a UE with `mounting`. It was fitted to `fingerprints`."""

    def __init__(
        self, anchor_map: AnchorMap, weight: float, mounting: Mounting, fingerprints: FingerprintSamples
    ) -> None:
        self._anchor_map = anchor_map
        self._weight = weight
        self._mounting = mounting
        samples = fingerprints[:: max(len(fingerprints.position_m) // PARAMETERS.median_sample_count, 1)]
        median_log_ratio = np.median(self._compute_log_ratio(samples.reflections, samples.position_m[:, None]))
        self._min_log_ratio = PARAMETERS.min_match_fraction * max(float(median_log_ratio), 0.0)
        self._step_log_ratio = PARAMETERS.min_step_fraction * max(float(median_log_ratio), 0.0)

    def compute_log_likelihood(
        self, snapshot: ChangeLikelihood, change_type: ChangeType, sizes: FloatArray
    ) -> FloatArray:
        """Return the log-likelihood of the reflections of `snapshot` for `sizes`, [sizes], of `change_type`.

        A size is a shift of u for a horizontal gradient, or a yaw offset in radians. It is undone in the first path and
        in the reflections. With the anchors' log ratio ℓ at the positions p that the first path then allows, the
        result, [sizes], is

            log(exp(ℓ₀) + Σₚ exp(ℓ(p))) - ℓ₁

        where ℓ₀ and ℓ₁ are `min_match_fraction` and `min_step_fraction` of the training run's median.
        """
        assert snapshot.multipath_map
        grid_m = snapshot.multipath_map.polar_tables.range_m
        if math.isnan(snapshot.range_m):
            range_m = grid_m[:: change_likelihood.PARAMETERS.unknown_range_stride]
        else:
            radius = change_likelihood.PARAMETERS.toa_range_radius
            range_m = snapshot.range_m + (grid_m[1] - grid_m[0]) * np.arange(-radius, radius + 1)

        reflections = np.repeat(snapshot.reflections[None], len(sizes), axis=0)
        reflection_u = reflections[..., REFLECTION_U]  # a view
        if change_type is ChangeType.YAW:
            position_m = self._mounting.compute_position(np.arcsin(snapshot.direction_cosines[0].clip(-1, 1)), range_m)
            position_m = transform_points(sizes[:, None, None] * np.array([0, 0, 1]), position_m)
            rotation_rad = math.copysign(1, self._mounting.y_axis[1]) * sizes  # reflections arrive about horizontally
            reflection_u[:] = np.sin(np.arcsin(reflection_u.clip(-1, 1)) + rotation_rad[:, None])
        else:
            first_path_u = snapshot.direction_cosines[0] - sizes[:, None]
            position_m = self._mounting.compute_position(np.arcsin(first_path_u.clip(-1, 1)), range_m)
            reflection_u -= sizes[:, None]
        ratio_sum = np.exp(self._compute_log_ratio(reflections, position_m)).sum(1)
        return np.asarray(np.log(math.exp(self._min_log_ratio) + ratio_sum) - self._step_log_ratio)

    def _compute_log_ratio(self, reflections: FloatArray, position_m: FloatArray) -> FloatArray:
        """Return the weighted result of `AnchorMap.add_log_likelihood` for `reflections` and `position_m`, or 0."""
        log_ratio = np.zeros(position_m.shape[:2])
        self._anchor_map.add_log_likelihood(
            np.array(reflections, np.float32, order="C"),
            np.ascontiguousarray(position_m, float),
            self._weight,
            log_ratio,
        )
        return log_ratio
