"""The gNBs' relative poses, which true positions in each gNB's frame confirm or contradict."""

import math
from dataclasses import replace

import numpy as np
import pytest

from nr_positioning.core.recording import Recording
from nr_positioning.core.site import COMPASS_STD_RAD, Gnb, Site
from nr_positioning.estimation.model.origin import GnbOrigin
from nr_positioning.training.model_origin import measure_relative_yaw_error

STAMP_NS = np.arange(300) * 100_000_000
WEST = Gnb(pose_in_map=(0.0, 0.0, 0.0), yaw_std_rad=COMPASS_STD_RAD)
EAST = Gnb(pose_in_map=(20.0, 0.0, math.pi), yaw_std_rad=COMPASS_STD_RAD)


def create_recordings(east_yaw_error_rad=0.0, east_delay_ns=30_000_000):
    """Return the recordings of WEST and EAST of a robot that drives along x = 10 m at 0.2 m/s."""
    site = Site({"west": WEST, "east": replace(EAST, pose_in_map=(20.0, 0.0, math.pi + east_yaw_error_rad))})
    recordings = []
    for gnb, sign, stamp_ns in (("west", 1, STAMP_NS), ("east", -1, STAMP_NS + east_delay_ns)):
        position_m = np.stack(np.broadcast_arrays(10.0, sign * (0.2 * stamp_ns / 1e9 - 3), -2.0), axis=1)
        recordings.append(Recording(list, len(stamp_ns), site, gnb, position_m=position_m, raw_stamp_ns=stamp_ns))
    return recordings


@pytest.mark.parametrize("yaw_error_rad", [0.0, 0.03])
def test_true_positions_give_the_relative_yaw_error(yaw_error_rad):
    recordings = create_recordings(yaw_error_rad)

    assert measure_relative_yaw_error(recordings[0], recordings, {"east"}) == pytest.approx(yaw_error_rad, abs=1e-4)


def test_gnb_without_simultaneous_positions_gives_no_relative_yaw_error():
    simultaneous = create_recordings()
    consecutive = create_recordings(east_delay_ns=60_000_000_000)

    assert measure_relative_yaw_error(consecutive[0], consecutive, {"east"}) is None
    assert measure_relative_yaw_error(simultaneous[0], simultaneous, {"east", "north"}) is None


def test_relative_yaw_error_applies_only_to_the_pose_that_was_measured():
    origin = replace(GnbOrigin.from_configuration(EAST, ()), relative_yaw_std_rad=0.001)

    stored_origin = GnbOrigin.decode_json(origin.encode_json())

    assert stored_origin.get_relative_yaw_std(EAST) == 0.001
    assert stored_origin.get_relative_yaw_std(replace(EAST, pose_in_map=(20.0, 0.0, 3.1))) == COMPASS_STD_RAD
