"""Finds the tracked poses for which a tracker node with the default alert limit would report `degraded`."""

import math
from dataclasses import replace

import numpy as np

from nr_positioning.core.array_types import BoolArray
from nr_positioning.core.site import Gnb
from nr_positioning.estimation.model.model import FrameUncertainty
from nr_positioning.evaluation.metrics import Estimates
from nr_positioning.localization.filter.protection_level import DEFAULT_ALERT_LIMIT_M, compute_protection_levels

MIN_REPORTED_DEGRADED_FRACTION = 0.01  # Assumed: as after each start, a smaller fraction does not hinder operation.


def find_degraded_poses(estimates: Estimates, gnb: Gnb, frame: FrameUncertainty | None = None) -> BoolArray:
    """Return the mask of the valid tracked `estimates` whose protection level is not under the default alert limit.

    Their covariances are relative to `gnb`, so that of its pose in the map is added. So is that of the site model's
    `frame`, which is given only if they were tracked without it.
    """
    frame = frame or FrameUncertainty()
    gnb = gnb if gnb.pose_in_map else Gnb()
    yaw_std_rad = math.hypot(gnb.yaw_std_rad, frame.rotation_std_rad)
    position_m = estimates.position_m
    covariance_m2 = (
        estimates.covariance_m2
        + replace(gnb, pose_in_map=(0, 0, 0), yaw_std_rad=yaw_std_rad).compute_pose_covariance(position_m)[:, :2, :2]
        + frame.scale_std**2 * position_m[:, :, None] * position_m[:, None]
        + frame.distortion_std**2 * (position_m**2).sum(1)[:, None, None] / 2 * np.eye(2)
    )
    return estimates.is_valid & (compute_protection_levels(np.nan_to_num(covariance_m2)) >= DEFAULT_ALERT_LIMIT_M)


def describe_degraded_fraction(fraction: float) -> str:
    """Return a sentence on the `fraction` of the time in which the robot is degraded."""
    return (
        f"The robot would be degraded for {fraction:.0%} of the time, with a protection level over the default "
        f"alert_limit_m of {DEFAULT_ALERT_LIMIT_M:g} m."
    )
