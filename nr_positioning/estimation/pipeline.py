"""The estimation method from CSI to fix, for the snapshots of one radio of one gNB.

1. `frontend/` validates the CSI, averages its tones into sub-bands and extracts the propagation paths.
2. `integrity/` checks the array calibration against those paths, and corrects it or invalidates the fix.
3. `direct_path/` estimates a Gaussian mixture over the direct path's direction cosines and range.
4. `position_posterior.py` converts the mixture to weighted positions. With unknown timing, the site's multipath map
   reweights them.
5. `posterior_summary.py` computes the estimate and its moments. `fix_assessment.py` adds the remaining error
   sources to the covariance and decides whether the fix is valid, and `validity.py` creates the fix.
"""

from collections.abc import Callable
from enum import StrEnum
from functools import lru_cache

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.mounting import V_INDEX
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.direct_path.baselines import BaselineEstimator
from nr_positioning.estimation.direct_path.mixture import DirectPathMixture
from nr_positioning.estimation.direct_path.transformer import TransformerEstimator
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths, extract_reflections
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands
from nr_positioning.estimation.integrity.monitor import CalibrationMonitor, CalibrationStatus, MonitorResult
from nr_positioning.estimation.model.model import GnbModel, PretrainedModel
from nr_positioning.estimation.position_posterior import PositionSamples
from nr_positioning.estimation.validity import FixValidator, invalidate_faulty_fixes

# The fraction of a planar array's posterior that relies on the elevation alone and is not reweighted by the multipath
# map, because that map biases positions towards the training trajectory. Assumed.
ELEVATION_ONLY_FRACTION = 0.1

type DirectPathEstimator = Callable[[Subbands, Paths, SnapshotMetadata], DirectPathMixture]


class Method(StrEnum):
    """The estimator of the direct path."""

    TRANSFORMER = "transformer"
    FIRST_PATH = "first-path"
    MUSIC = "music"


def create_invalid_fix(snapshot: Snapshot, reason: Reason, model_id: str, error_message: str = "") -> Fix:
    """Return a fix without estimates for `snapshot`, with `reason`, `model_id` and `error_message`."""
    return Fix(snapshot.stamp_ns, snapshot.ue_id, snapshot.gnb, reason, model_id=model_id, error_message=error_message)


class EstimationPipeline:
    """Computes the fixes of one `radio`. For the MUSIC and first-path methods, `model` must be a `PretrainedModel`.

    The pipelines of one gNB share its `calibration_monitor`. Without that argument, the pipeline creates its own.
    """

    def __init__(
        self,
        radio: Radio,
        model: PretrainedModel | GnbModel,
        method: Method = Method.TRANSFORMER,
        model_id: str = "",
        calibration_monitor: CalibrationMonitor | None = None,
    ) -> None:
        self._model = model
        self._method = method
        self._gnb_model = model if isinstance(model, GnbModel) else None
        # A calibration correction replaces the multipath estimator, on which the direct path estimator depends.
        self._get_direct_path_estimator = lru_cache(maxsize=1)(self._create_direct_path_estimator)
        self.front_end = SubbandExtractor(radio)
        self.calibration_monitor = calibration_monitor or CalibrationMonitor(self._gnb_model, radio)
        self.context = self.calibration_monitor.add_tone_list(self.front_end)
        self._validator = FixValidator(radio.sector_half_width_rad, model.max_range_m, model_id, self._gnb_model)
        self._map_model = None  # the gNB's model, if its multipath maps must resolve the range
        if isinstance(model, GnbModel) and model.timing is Timing.UNKNOWN:
            self._map_model = model if any(model.map_weights) and model.multipath_maps else None

    def locate_snapshots(self, snapshots: list[Snapshot]) -> list[Fix]:
        """Return a fix for each of `snapshots`, which must not repeat earlier CSI, and monitor the calibration."""
        return self.locate_subbands(
            snapshots, self.front_end.compute_subbands([snapshot.csi for snapshot in snapshots])
        )

    def locate_subbands(self, snapshots: list[Snapshot], raw_subbands: Subbands) -> list[Fix]:
        """Return `locate_snapshots` of `snapshots`, given `raw_subbands`, the output of `front_end` for their CSI."""
        fixes = []
        for result in self.calibration_monitor.process_snapshots(self.context, snapshots, raw_subbands):
            fixes += self._compute_fixes(result, has_learned_calibration=self._gnb_model is not None)
        return fixes

    def locate_without_monitoring(
        self, snapshots: list[Snapshot], subbands: Subbands, calibrated_estimator: MultipathEstimator | None = None
    ) -> list[Fix]:
        """Return a fix for each of `snapshots`, assuming that the calibration is correct, as it is during training.

        `subbands` is the output of `front_end` for their CSI. The calibration of `calibrated_estimator`, with its delay
        offset, replaces that of the model.
        """
        estimator = calibrated_estimator or self.context.multipath_estimator
        status = CalibrationStatus.create_nominal(len(snapshots))
        result = MonitorResult(snapshots, estimator, subbands, estimator.estimate_paths(subbands), status)
        return self._compute_fixes(result, has_learned_calibration=bool(calibrated_estimator or self._gnb_model))

    def _compute_fixes(self, monitor_result: MonitorResult, has_learned_calibration: bool) -> list[Fix]:
        """Return a fix for each snapshot of `monitor_result`, by steps 3 to 5 of this module's docstring.

        If `has_learned_calibration`, the delay offset of the result's calibration overrides that of the site file.
        """
        snapshots, multipath_estimator, subbands, paths, status = monitor_result
        radio = self.front_end.radio
        learned_offset_s = multipath_estimator.calibration.delay_offset_s if has_learned_calibration else None
        metadata = SnapshotMetadata.from_snapshots(snapshots, learned_offset_s)
        estimate_direct_path = self._get_direct_path_estimator(multipath_estimator, has_learned_calibration)
        mixture = estimate_direct_path(subbands, paths, metadata)
        reflections = extract_reflections(paths)

        if radio.is_planar:
            # The elevation determines the range, so its calibration uncertainty must be added before the projection.
            calibration_v_std = [[std[V_INDEX]] for std in status.calibration_stds]
            mixture.std[..., V_INDEX] = np.hypot(mixture.std[..., V_INDEX], calibration_v_std)
        posterior = PositionSamples.from_mixture(
            mixture, metadata, radio, self._model.max_range_m, is_dense=self._map_model is not None
        )
        if self._map_model:
            self._apply_multipath_map(self._map_model, posterior, mixture, reflections, metadata)

        fixes = self._validator.create_fixes(
            snapshots, mixture, posterior, metadata.has_toa_range, subbands.snr_db, status, reflections
        )
        return invalidate_faulty_fixes(fixes, subbands.error_code)

    def _apply_multipath_map(
        self,
        model: GnbModel,
        posterior: PositionSamples,
        mixture: DirectPathMixture,
        reflections: FloatArray,
        metadata: SnapshotMetadata,
    ) -> None:
        """Reweight `posterior` in place by the likelihood of `reflections`, [snapshots, reflections, 3].

        This resolves the range where the timing does not. It applies to the snapshots that `mixture` marks as site
        trained, if `model` has a map for their antenna height in `metadata`.
        """
        unchanged_fraction = ELEVATION_ONLY_FRACTION if self.front_end.radio.is_planar else 0.0
        for index, is_site_trained in enumerate(mixture.is_site_trained):
            multipath_map = model.get_multipath_map(metadata.ue_z_m[index]) if is_site_trained else None
            if multipath_map:
                position_m, weight = posterior.get_snapshot_samples(index)
                multipath_map.reweight_samples(reflections[index], position_m, weight, unchanged_fraction)

    def _create_direct_path_estimator(
        self, multipath_estimator: MultipathEstimator, has_learned_calibration: bool
    ) -> DirectPathEstimator:
        """Return the estimator of this pipeline's method. `TransformerEstimator` describes the arguments."""
        if self._method is Method.TRANSFORMER:
            return TransformerEstimator(self._model, multipath_estimator, has_learned_calibration)
        baseline = BaselineEstimator(self.front_end)
        return baseline.estimate_with_music if self._method is Method.MUSIC else baseline.estimate_with_first_path
