"""The positioning node writes the fixes of all UEs into one Fix message."""

import numpy as np
from nr_positioning_msgs.msg import Fix as FixMessage

from nr_positioning.core.fix import Fix, Reason, Region
from nr_positioning.ros.common.conversions import create_fix_message, set_fix_fields


def create_uniform_fix(value, **fields):
    """Return a fix with `fields`, whose floating-point fields all equal `value`."""
    names = ("angle_rad", "angle_std_rad", "rotation_std_rad", "range_m", "range_std_m", "snr_db")
    return Fix(
        position_m=np.full(3, value), covariance_m2=np.full((2, 2), value), **dict.fromkeys(names, value), **fields
    )


def test_reused_message_keeps_nothing_of_the_previous_fix():
    previous_fix = create_uniform_fix(
        1.0,
        stamp_ns=1_000_000_001,
        ue_id="tug",
        gnb="west",
        reason=Reason.UNCERTAIN,
        bearing_only=True,
        site_trained=True,
        region=Region.LARGE_ANGLE,
        model_id="site",
    )
    message = create_fix_message(previous_fix)

    set_fix_fields(message, create_uniform_fix(0.0, stamp_ns=0, gnb=""))

    assert message == FixMessage(valid=True)
