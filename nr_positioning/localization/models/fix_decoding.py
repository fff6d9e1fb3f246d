"""The error budget of a fix that states none, inferred from its total standard deviations.

Only a fix from a `Fix` or a `Paths` message needs this, since those messages have no budget. The constants describe
the messages that users have stored, so they do not follow the tuning of the validator or of the monitor.
"""

import math

from nr_positioning.core.error_budget import ConfidenceLimits, ErrorBudget, RangeOrigin
from nr_positioning.core.fix import Fix

# A range in a Fix message is taken to be from the ToA if its std is below this. Assumed.
MAX_TOA_RANGE_STD_M = 0.5
# The lower limit of du/dθ = cos θ, which keeps the std of u from vanishing at endfire. Assumed.
MIN_ANGLE_COSINE = 0.3
# The largest fraction of a range's variance that the site model's frame is taken to cause. Assumed.
MAX_FRAME_VARIANCE_FRACTION = 0.75
# The limits on `Paths.check_std_rad`, which starts at about 0.3 rad. Assumed.
STORED_CONFIDENCE_LIMITS = ConfidenceLimits(
    precise_std_rad=0.03, confirmed_std_rad=0.1, unconfirmed_std_rad=0.4, correctable_std_rad=0.15
)
MIN_ANGLE_VARIANCE_RAD2 = 1e-12  # Assumed: keeps a difference of two variances positive.


def get_error_budget(fix: Fix) -> ErrorBudget:
    """Return the budget that `fix` states, or else the one that its fields imply."""
    return fix.error_budget or decode_error_budget(fix)


def decode_error_budget(fix: Fix, has_toa_range: bool | None = None, calibration_std_rad: float = 0.0) -> ErrorBudget:
    """Split the standard deviations of `fix` into noise, the error of the site model's frame, and calibration error.

    Only a Paths message gives `has_toa_range` and `calibration_std_rad`; the default infers a ToA from a small std.
    The angular stds are nested: `angle_std_rad` includes `rotation_std_rad`, which includes `calibration_std_rad`.
    The frame's part of the range is unknown, so the result has an upper bound for it: `build_measurements` removes no
    more of that part than the site model accounts for.
    """
    if has_toa_range is None:
        has_toa_range = not fix.bearing_only and fix.range_std_m < MAX_TOA_RANGE_STD_M
    if has_toa_range:
        range_origin = RangeOrigin.TOA
    elif fix.bearing_only:
        range_origin = RangeOrigin.NONE
    else:
        range_origin = RangeOrigin.MULTIPATH

    angle_cosine = math.cos(fix.angle_rad) if abs(fix.angle_rad) < math.pi else math.nan
    noise_angle_std_rad = _subtract_in_quadrature(fix.angle_std_rad, fix.rotation_std_rad)
    return ErrorBudget(
        range_origin=range_origin,
        noise_u_std=noise_angle_std_rad * max(angle_cosine, MIN_ANGLE_COSINE),
        noise_range_std_m=math.sqrt(1 - MAX_FRAME_VARIANCE_FRACTION) * fix.range_std_m,
        frame_rotation_std_rad=_subtract_in_quadrature(fix.rotation_std_rad, calibration_std_rad),
        frame_range_std_m=math.sqrt(MAX_FRAME_VARIANCE_FRACTION) * fix.range_std_m,
        calibration_rotation_std_rad=calibration_std_rad,
        correctable_rotation_std_rad=min(calibration_std_rad, STORED_CONFIDENCE_LIMITS.correctable_std_rad),
        calibration_confidence=STORED_CONFIDENCE_LIMITS.classify_confidence(calibration_std_rad),
    )


def _subtract_in_quadrature(total_std_rad: float, part_std_rad: float) -> float:
    """Return √(`total_std_rad`² - `part_std_rad`²), or a tiny positive value if the part is not the smaller.

    The difference is factored, because the square of a corrupt value can raise OverflowError.
    """
    return math.sqrt(max((total_std_rad - part_std_rad) * (total_std_rad + part_std_rad), MIN_ANGLE_VARIANCE_RAD2))
