"""The snapshots over which the batch search runs, and their paths and likelihoods under a candidate correction."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands
from nr_positioning.estimation.integrity.change_likelihood import AOA_CHANGE_TYPES, ChangeLikelihood, ChangeType
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.incremental_task import CHUNK_COST, Computation, map_chunks
from nr_positioning.estimation.integrity.manifold_residuals import compute_manifold_log_likelihood
from nr_positioning.estimation.integrity.map_selection import select_multipath_map
from nr_positioning.estimation.model.model import GnbModel
from nr_positioning.estimation.model.monitor_profile import ArrayChange
from nr_positioning.estimation.model.multipath_map import MultipathMap

# The numbers of evaluations that have the unit cost of `incremental_task.py`. Measured, to within a factor of two.
_MAP_SIZES_PER_COST = 50
_VERTICAL_MAP_SIZES_PER_COST = 20  # these also weight each cell by its elevation
_RESIDUALS_PER_COST = 400


@dataclass(frozen=True, eq=False)
class SearchWindow:
    """The informative updates since the array last changed, with uncorrected sub-bands.

    Its methods are computations in the sense of `incremental_task.py`: call them with `yield from`.
    """

    model: GnbModel
    front_end: SubbandExtractor
    snapshots: list[Snapshot]  # for their timing and mounting only
    subbands: Subbands
    weight: FloatArray  # [snapshots] the factors on their log-likelihoods

    @property
    def multipath_map(self) -> MultipathMap | None:
        """The multipath map for the first snapshot whose mounting has one, or None."""
        maps = (select_multipath_map(self.model, snapshot.mounting) for snapshot in self.snapshots)
        return next(filter(None, maps), None)

    @property
    def has_toa_range(self) -> bool:
        """Whether the snapshots' timing gives a range."""
        return self.snapshots[0].timing is not Timing.UNKNOWN

    def mirror_antennas(self) -> Self:
        """Return this window with the antennas in reverse order."""
        order = self.front_end.radio.mirrored_antenna_order
        csi = self.subbands.csi.take(order, axis=1)
        active_antenna_mask = self.subbands.active_antenna_mask.take(order, axis=1)
        return replace(self, subbands=replace(self.subbands, csi=csi, active_antenna_mask=active_antenna_mask))

    def create_estimator(self, correction: CalibrationCorrection) -> Computation[MultipathEstimator]:
        """Return an estimator whose array manifold is rotated by the yaw offset of `correction`."""
        radio = self.front_end.radio
        calibration = compute_rotated_calibration(self.model, radio, correction, self.snapshots[0].mounting)
        yield CHUNK_COST
        return MultipathEstimator(self.front_end, calibration)

    def estimate_paths(self, estimator: MultipathEstimator, correction: CalibrationCorrection) -> Computation[Paths]:
        """Return the window's paths under `correction`. `estimator` must have been created for the same yaw offset."""
        subbands = correction.correct_subbands(self.front_end, self.subbands)
        parts = yield from map_chunks(
            lambda rows: estimator.estimate_paths(subbands[rows]), len(self.snapshots), self._antenna_count
        )
        return Paths.concatenate(parts)

    def compute_likelihoods(
        self, estimator: MultipathEstimator, correction: CalibrationCorrection
    ) -> Computation[list[ChangeLikelihood]]:
        """Return each snapshot's evidence on the change that remains after `correction`, with that `estimator`."""
        paths = yield from self.estimate_paths(estimator, correction)
        yield len(self.snapshots)
        return ChangeLikelihood.from_paths(self.model, estimator, self.snapshots, paths)

    def sum_multipath_log_likelihood(
        self, likelihoods: list[ChangeLikelihood], change_type: ChangeType, sizes: FloatArray
    ) -> Computation[FloatArray]:
        """Return the weighted sum over `likelihoods` of the multipath log-likelihood at `sizes` of `change_type`.

        The site's weight for that type applies. The common delay may have changed too. So a horizontal change takes,
        for each size, the higher of the sums with the ToA ranges and without them.
        """
        is_horizontal = change_type in AOA_CHANGE_TYPES
        toa_range_options = (True, False) if self.has_toa_range and is_horizontal else (True,)

        def sum_chunk(rows: slice) -> FloatArray:
            """Return the weighted sums over the snapshots in `rows`, [options, sizes]."""
            log_likelihoods = [
                [
                    likelihood.compute_multipath_log_likelihood(change_type, sizes, use_toa_range)
                    for likelihood in likelihoods[rows]
                ]
                for use_toa_range in toa_range_options
            ]
            return np.asarray(self.weight[rows] @ log_likelihoods)

        is_vertical = change_type is ChangeType.PHASE_GRADIENT_Z
        cost = 1 + len(sizes) // (_VERTICAL_MAP_SIZES_PER_COST if is_vertical else _MAP_SIZES_PER_COST)
        parts = yield from map_chunks(sum_chunk, len(self.snapshots), cost)
        site_weight = self.model.monitor_profile.get_weights(change_type.change).reflections
        return np.asarray(site_weight * np.sum(parts, axis=0).max(0))

    def compute_manifold_residuals(
        self, likelihoods: list[ChangeLikelihood], sizes: FloatArray
    ) -> Computation[FloatArray]:
        """Return the phase residuals of `likelihoods` for the gradients `sizes`, [snapshots, sizes, antennas]."""
        parts = yield from map_chunks(
            lambda rows: [likelihood.compute_manifold_residuals(sizes) for likelihood in likelihoods[rows]],
            len(self.snapshots),
            1 + len(sizes) * self._antenna_count // _RESIDUALS_PER_COST,
        )
        return np.concatenate(parts)

    def sum_manifold_log_likelihood(self, residuals_rad: FloatArray) -> FloatArray:
        """Return the manifold log-likelihood, [sizes], of `residuals_rad`, [snapshots, sizes, antennas].

        It is summed over the snapshots with their weights and the site's.
        """
        residual_power = self.model.first_path.residual_power
        weight = self.weight * self.model.monitor_profile.get_weights(ArrayChange.PHASE_GRADIENT_Y).manifold
        return np.asarray(weight @ [compute_manifold_log_likelihood(row, residual_power) for row in residuals_rad])

    @property
    def _antenna_count(self) -> int:
        return self.front_end.radio.shape[0]


def compute_rotated_calibration(
    model: GnbModel, radio: Radio, correction: CalibrationCorrection, mounting: Mounting | None
) -> ArrayCalibration:
    """Return the calibration for sub-bands of `radio` to which `correction.correct_subbands` has been applied.

    It is the calibration of `model`, rotated by the yaw offset of `correction` for a UE with `mounting` at the median
    range of the training run.
    """
    calibration = model.calibration
    if correction.yaw_offset_rad and mounting and model.multipath_maps:
        _, median_range_m, _ = next(iter(model.multipath_maps.values())).ground_range_quantiles_m
        calibration = correction.apply_yaw_offset(calibration, radio, mounting, float(median_range_m))
    return calibration
