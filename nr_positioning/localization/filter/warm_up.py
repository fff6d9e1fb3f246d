"""Ahead-of-time compilation of the filter's Numba kernels. Installation with colcon runs this module."""

import numpy as np

from nr_positioning.core.fix import Fix, Multipath
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.anchor_map import AnchorMap
from nr_positioning.estimation.model.aoa_bias_map import AoaBiasMap
from nr_positioning.estimation.model.multipath_map import FingerprintSamples, MapWeights, MultipathMap
from nr_positioning.localization.filter.clock_offset import STATIONARY_TRACK_M
from nr_positioning.localization.filter.gaussian_sum_filter import GaussianSumFilter
from nr_positioning.localization.filter.localization_monitor import LocalizationMonitor
from nr_positioning.localization.filter.observation_builder import ObservationBuilder
from nr_positioning.localization.models.measurement_model import GnbMeasurementModel
from nr_positioning.localization.models.odometry_model import OdometryStep


def warm_up_filter() -> None:
    """Run each step of a filter on an arbitrary fix and map, so that no real fix waits seconds for a compilation."""
    mounting = Mounting(ue_z_m=-2.0)
    reflections = np.array([[10.0, 0.5, 1.0]])
    fingerprints = FingerprintSamples(np.array([[10.0, 0.0]]), reflections[None])
    multipath_map = MultipathMap(
        fingerprints, Radio.create_uniform(), mounting, AnchorMap.create_synthetic(), MapWeights(anchors=1.0)
    )
    aoa_bias_map = AoaBiasMap(np.zeros(2), np.zeros((2, 2), np.float32))
    gnb_model = GnbMeasurementModel(mounting, multipath_map=multipath_map, aoa_bias_map=aoa_bias_map)
    fix = Fix(
        stamp_ns=0, angle_rad=0.0, angle_std_rad=0.1, site_trained=True, paths=Multipath(0.0, np.inf, reflections)
    )
    observation = ObservationBuilder().build_observation(
        fix, gnb_model, 1.0, 1.0, frozenset([fix.gnb]), STATIONARY_TRACK_M
    )

    monitor = LocalizationMonitor(GaussianSumFilter.from_observation(observation))
    monitor.predict(OdometryStep.from_poses(np.zeros(3), np.ones(3), 1.0, 0.0, np.zeros(2)))
    monitor.estimate_pose()


if __name__ == "__main__":
    warm_up_filter()
