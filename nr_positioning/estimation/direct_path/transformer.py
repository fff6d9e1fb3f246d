"""The default direct path estimator: a hard-gated mixture of experts with four networks.

The MUSIC direction selects the small-angle or the large-angle network. The first path's position selects the site's
fine-tuned networks inside the covered area, and the pretrained networks elsewhere.
"""

import math
from itertools import compress

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Region
from nr_positioning.estimation.direct_path.features import COMPONENTS_PER_CANDIDATE
from nr_positioning.estimation.direct_path.inference import RegionNetworks
from nr_positioning.estimation.direct_path.legacy_v1 import LegacyV1Networks
from nr_positioning.estimation.direct_path.mixture import DirectPathMixture
from nr_positioning.estimation.direct_path.region import compute_region_boundary_u
from nr_positioning.estimation.direct_path.tokens import CANDIDATE_TOKEN_COUNT
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import Subbands
from nr_positioning.estimation.model.model import Architecture, GnbModel, PretrainedModel

UNCOVERED_STD_SCALE = 1.25  # the factor on the standard deviations outside a site model's covered area. Assumed.
MAX_COMPONENT_COUNT = CANDIDATE_TOKEN_COUNT * COMPONENTS_PER_CANDIDATE


class TransformerEstimator:
    """Estimates the direct path with the networks of `model`, for the calibration of `multipath_estimator`.

    `has_learned_calibration` says that this calibration is learned although `model` is only pretrained. All snapshots
    are then treated like those outside the area that a gNB's model covers.
    """

    def __init__(
        self,
        model: PretrainedModel | GnbModel,
        multipath_estimator: MultipathEstimator,
        has_learned_calibration: bool = False,
    ) -> None:
        self._gnb_model = model if isinstance(model, GnbModel) else None
        self._has_learned_calibration = has_learned_calibration
        self._delay_period_s = multipath_estimator.front_end.delay_period_s
        self._region_boundary_u = compute_region_boundary_u(multipath_estimator.front_end.radio)
        networks_class = LegacyV1Networks if model.network_format_version == 1 else RegionNetworks
        pretrained_networks = model.pretrained_networks if isinstance(model, GnbModel) else model.networks
        self._pretrained_networks = networks_class(
            pretrained_networks, Architecture.ALIGNED, multipath_estimator, is_calibrated=False
        )
        self._site_networks = self._pretrained_networks
        if isinstance(model, GnbModel):
            self._site_networks = networks_class(
                model.networks, model.architecture, multipath_estimator, is_calibrated=True
            )

    def __call__(self, subbands: Subbands, paths: Paths, metadata: SnapshotMetadata) -> DirectPathMixture:
        """Return the mixture of each snapshot that `subbands`, `paths` and `metadata` describe."""
        is_large_angle = [abs(u) > self._region_boundary_u for u, _, _ in paths.music_estimate.tolist()]
        region = [Region.LARGE_ANGLE if is_large else Region.SMALL_ANGLE for is_large in is_large_angle]
        if self._gnb_model is None:
            weight, mean, std = self._pretrained_networks.predict_mixture(subbands, paths, metadata, is_large_angle)
            if self._has_learned_calibration:
                std *= UNCOVERED_STD_SCALE
            return DirectPathMixture(weight, mean, std, region, is_site_trained=[False] * len(region))

        std_inflations = self._get_std_inflations(self._gnb_model, paths, metadata)  # zero outside the covered area
        is_covered = [inflation > 0 for inflation in std_inflations]
        if all(is_covered):
            weight, mean, std = self._site_networks.predict_mixture(subbands, paths, metadata, is_large_angle)
        elif not any(is_covered):
            weight, mean, std = self._pretrained_networks.predict_mixture(subbands, paths, metadata, is_large_angle)
        else:
            weight, mean, std = self._predict_by_coverage(subbands, paths, metadata, is_large_angle, is_covered)

        scales = self._gnb_model.std_scales
        axis_scales = (scales.u, scales.v, scales.range)
        std_scales = [
            [inflation * scale if inflation > 0 else UNCOVERED_STD_SCALE for scale in axis_scales]
            for inflation in std_inflations
        ]
        std *= np.array(std_scales)[:, None]
        return DirectPathMixture(weight, mean, std, region, is_site_trained=is_covered)

    def _predict_by_coverage(
        self,
        subbands: Subbands,
        paths: Paths,
        metadata: SnapshotMetadata,
        is_large_angle: list[bool],
        is_covered: list[bool],
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Call `predict_mixture` of the site's networks where `is_covered`, and of the pretrained networks elsewhere.

        Both cases must occur. `subbands`, `paths`, `metadata` and `is_large_angle` are its arguments. The architectures
        differ in their number of components, so the results are padded with components of weight zero.
        """
        shape = (len(is_covered), MAX_COMPONENT_COUNT)
        weight = np.zeros(shape)
        mean = np.zeros((*shape, 3))
        std = np.ones((*shape, 3))
        covered_mask = np.array(is_covered)
        for networks, mask in ((self._site_networks, covered_mask), (self._pretrained_networks, ~covered_mask)):
            predictions = networks.predict_mixture(
                subbands[mask], paths[mask], metadata[mask], list(compress(is_large_angle, mask))
            )
            for padded, prediction in zip((weight, mean, std), predictions, strict=True):
                padded[mask, : prediction.shape[1]] = prediction
        return weight, mean, std

    def _get_std_inflations(self, model: GnbModel, paths: Paths, metadata: SnapshotMetadata) -> list[float]:
        """Return each snapshot's factor on the site networks' stds, from the coverage maps of `model`.

        The UE height in `metadata` selects the map, and the AoA and range of the first of `paths` select the cell. The
        factor is zero outside the covered area and at an untrained height.
        """
        first_path_u = paths.direction_cosines[:, 0, 0].tolist()
        first_path_range_m = metadata.compute_range_m(paths.delay_s, self._delay_period_s)[:, 0].tolist()
        layers = map(model.get_height_layer, metadata.ue_z_m.tolist())
        return [
            layer.coverage.get_std_inflation(math.asin(u), range_m) if layer else 0.0
            for layer, u, range_m in zip(layers, first_path_u, first_path_range_m, strict=True)
        ]
