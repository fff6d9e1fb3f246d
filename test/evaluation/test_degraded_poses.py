"""The poses whose protection level reaches the default alert limit of 1 m, which is 3.72 standard deviations."""

import numpy as np
import pytest

from nr_positioning.core.site import Gnb
from nr_positioning.estimation.model.model import FrameUncertainty
from nr_positioning.evaluation.degraded_poses import find_degraded_poses
from nr_positioning.evaluation.metrics import Estimates

POSE = (100.0, -50.0, 2.0)


@pytest.mark.parametrize(
    ("std_m", "gnb", "frame", "expected"),
    [
        pytest.param(0.26, Gnb(), None, [False, False], id="under_the_limit"),
        pytest.param(0.28, Gnb(), None, [True, True], id="over_the_limit"),
        pytest.param(0.2, Gnb(pose_in_map=POSE, position_std_m=0.2), None, [True, True], id="gnb_position"),
        pytest.param(0.1, Gnb(pose_in_map=POSE, yaw_std_rad=0.02), None, [False, True], id="gnb_yaw"),
        pytest.param(0.1, Gnb(position_std_m=1.0), None, [False, False], id="no_pose_in_map"),
        pytest.param(0.1, Gnb(), FrameUncertainty(rotation_std_rad=0.02), [False, True], id="frame_rotation"),
        pytest.param(0.1, Gnb(), FrameUncertainty(scale_std=0.02), [False, True], id="frame_scale"),
        pytest.param(0.1, Gnb(), FrameUncertainty(distortion_std=0.02), [False, True], id="frame_distortion"),
    ],
)
def test_near_and_far_poses_are_degraded_by_each_uncertainty(std_m, gnb, frame, expected):
    estimates = Estimates(
        reason=np.array(["", "", "not_tracked"], object),
        position_m=np.array([[4.0, 3.0], [16.0, -12.0], [np.nan, np.nan]]),
        covariance_m2=np.array([1, 1, np.nan])[:, None, None] * np.diag([std_m**2, std_m**2]),
        angle_rad=np.zeros(3),
        range_m=np.zeros(3),
    )

    assert find_degraded_poses(estimates, gnb, frame).tolist() == [*expected, False]
