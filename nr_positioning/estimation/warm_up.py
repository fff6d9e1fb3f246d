"""Ahead-of-time compilation of the estimator's Numba kernels. Installation with colcon runs this module."""

import numpy as np

from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import DEFAULT_GNB, Snapshot, Timing
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.frontend.clean import MAX_PATH_COUNT
from nr_positioning.estimation.frontend.repeat_detector import RepeatDetector
from nr_positioning.estimation.integrity.map_selection import select_multipath_map
from nr_positioning.estimation.model.anchor_map import AnchorMap
from nr_positioning.estimation.model.coverage import CoverageMap
from nr_positioning.estimation.model.model import Architecture, GnbModel, HeightLayer, Model, PretrainedModel
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.model.multipath_map import FingerprintSamples, MapWeights, MultipathMap
from nr_positioning.estimation.pipeline import EstimationPipeline

# Arbitrary values for the synthetic snapshots, whose fixes are discarded.
_MOUNTING = Mounting(ue_z_m=-1.0)
_DIRECTION_COSINES = (0.1, 0.0)


def warm_up_kernels(model: Model, site: Site | None = None) -> None:
    """Compile the kernels and build the multipath maps of `model`, so that the first fix is not delayed.

    The maps include those for the untrained antenna heights of the robots in `site`.
    The first call takes about a minute. Later calls, also in other processes, load the kernels from Numba's cache.
    """
    radio = model.pretrained.radio or Radio.create_uniform()
    pipeline = EstimationPipeline(radio, _create_synthetic_gnb_model(model.pretrained, radio))
    csi = np.ones(radio.shape, np.complex64) * radio.compute_steering_vector(np.array(_DIRECTION_COSINES))[:, None]
    for stamp_s, is_writeable in enumerate((True, False)):  # Numba compiles separately for read-only arrays
        csi.flags.writeable = is_writeable
        stamp_ns = stamp_s * 10**9
        pipeline.locate_snapshots([Snapshot(stamp_ns, csi, radio, mounting=_MOUNTING)])
    RepeatDetector()  # its constructor compiles its kernels
    pipeline.context.multipath_estimator.estimate_direction_cosines(csi[None, :, 0])

    for gnb_model in model.gnb_models.values():
        multipath_maps: list[MultipathMap | None] = list(gnb_model.multipath_maps.values())
        if site and gnb_model.gnb in site.gnbs:
            mountings = {site.get_mounting(gnb_model.gnb, ue_id) for ue_id in ["", *site.fleet]}
            multipath_maps += [select_multipath_map(gnb_model, mounting) for mounting in mountings]
        for multipath_map in filter(None, multipath_maps):
            multipath_map.polar_tables  # noqa: B018  # evaluates the cached property


def _create_synthetic_gnb_model(model: PretrainedModel, radio: Radio) -> GnbModel:
    """Return a model for `radio` with the networks of `model`. Its unknown timing exercises the multipath map."""
    fingerprints = FingerprintSamples(
        position_m=np.ones((1, 2), np.float32), reflections=np.ones((1, MAX_PATH_COUNT - 1, 3), np.float32)
    )
    anchor_map = AnchorMap.create_synthetic()
    return GnbModel(
        gnb=DEFAULT_GNB,
        timing=Timing.UNKNOWN,
        radio=radio,
        max_range_m=model.max_range_m,
        pretrained_networks=model.networks,
        architecture=Architecture.ALIGNED,
        networks=model.networks,
        calibration=ArrayCalibration.create_ideal(radio),
        height_layers=(HeightLayer(_MOUNTING, CoverageMap.create_uniform(is_covered=True), fingerprints, anchor_map),),
        map_weights=MapWeights(anchors=1.0),
        network_format_version=model.network_format_version,
    )


if __name__ == "__main__":
    warm_up_kernels(load_model())
