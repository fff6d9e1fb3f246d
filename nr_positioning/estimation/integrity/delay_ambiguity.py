"""The range error that remains if a correction of the common delay rests on the multipath map alone.

Goods along a wall shorten its reflection as a longer range does, so a stale map imitates a small common delay.
"""

import math
from dataclasses import dataclass

from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.integrity import histogram_filter, motion_detector
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.motion_detector import StepChange


@dataclass(frozen=True)
class DelayAmbiguityParameters:
    """The prior of a stale map."""

    # The odds that moved reflectors, and not the delay, have caused a very small correction. Assumed.
    stale_map_odds: float = 0.4
    # The std of the range shift that moved reflectors cause. Assumed: the depth of a pallet.
    reflector_shift_std_m: float = 1.0


PARAMETERS = DelayAmbiguityParameters()


class DelayAmbiguity:
    """Records which part of the common delay has evidence besides the map, for a gNB with `timing`.

    That evidence is a step of the first path's range, or a simultaneous change of single RF chains.
    """

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._verified_delay_s = 0.0
        self._has_range_step = False  # that the filters have not refuted yet

    def register_update(self, range_step: StepChange, large_change_probability: float) -> None:
        """Record an update's `range_step`, until the filters' `large_change_probability` is negligible again."""
        if range_step.probability > motion_detector.PARAMETERS.restart_step_probability:
            self._has_range_step = True
        elif large_change_probability < histogram_filter.PARAMETERS.negligible_probability:
            self._has_range_step = False

    def register_recalibration(self, correction: CalibrationCorrection, has_chain_change: bool) -> None:
        """Count the delay of `correction` as verified if it is zero, follows a range step, or `has_chain_change`."""
        if self._has_range_step or has_chain_change or correction.delay_offset_s == 0:
            self._verified_delay_s = correction.delay_offset_s
        self._has_range_step = False

    def compute_std(self, correction: CalibrationCorrection) -> float:
        """Return the RMS range error √p |d| in metres, where d is the unverified delay of `correction` as a range.

        The probability p of a stale map has the odds `stale_map_odds` exp(-d² / (2 `reflector_shift_std_m`²)).
        """
        unverified_delay_s = correction.delay_offset_s - self._verified_delay_s
        shift_m = unverified_delay_s * SPEED_OF_LIGHT_M_PER_S / self._timing.path_length_factor
        odds = PARAMETERS.stale_map_odds * math.exp(-0.5 * (shift_m / PARAMETERS.reflector_shift_std_m) ** 2)
        return math.sqrt(odds / (1 + odds)) * abs(shift_m)
