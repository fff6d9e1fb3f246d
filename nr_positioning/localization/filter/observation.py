"""One fix, in the form in which the filter takes it."""

import math
from dataclasses import dataclass, replace
from typing import Self

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.error_budget import CalibrationConfidence
from nr_positioning.core.error_model import FixErrorModel
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX
from nr_positioning.localization.models.measurement_model import ErrorStds, MeasurementBatch


@dataclass(frozen=True, eq=False)
class Observation:
    """The two measurements in a fix: the direct path, and the reflections. Either may be absent."""

    gnb: str
    direct_path: MeasurementBatch  # with one row
    measured_axes: IntArray  # the axes of `direct_path` to use; empty for an invalid fix, as in NLOS
    error_model: FixErrorModel
    error_stds: ErrorStds  # of `direct_path`, [3] each
    reflections: FloatArray | None  # [reflections, 3] as in `Multipath`; None without a multipath map
    calibration_confidence: CalibrationConfidence
    correctable_rotation_std_rad: float  # as in `ErrorBudget`
    admitted_gnbs: frozenset[str]  # those that hold a slot in `GnbSlots`, including `gnb`
    track_m: FloatArray  # the antenna's recent positions, from `TrackHistory`
    needs_array_modes: bool  # whether the gNB's recent fixes have the bias of an array without a site model
    stale_map_log_ratio: float = 0.0  # the log-likelihood ratio of a stale multipath map against a current one

    @property
    def has_direct_path(self) -> bool:
        """Whether any axis of the direct path was measured."""
        return len(self.measured_axes) > 0

    @property
    def u_std(self) -> float:
        """The stated standard deviation of the direct path's u, or infinity without a direct path."""
        return float(self.direct_path.std[0, U_INDEX]) if self.has_direct_path else math.inf

    @property
    def has_range(self) -> bool:
        """Whether the direct path's range was measured."""
        return RANGE_INDEX in self.measured_axes

    @property
    def can_verify_pose(self) -> bool:
        """Whether there is a direct path, from a gNB whose calibration is CONFIRMED or PRECISE."""
        return self.has_direct_path and self.calibration_confidence <= CalibrationConfidence.CONFIRMED

    def remove_maps(self) -> Self:
        """Return a copy that uses neither the multipath map nor the AoA bias map, which the same reflections cause."""
        gnb_model = replace(self.direct_path.gnb_model, aoa_bias_map=None)
        return replace(self, direct_path=replace(self.direct_path, gnb_model=gnb_model), reflections=None)

    def remove_measurements(self) -> Self:
        """Return a copy without either measurement, which only tells the filter the state of the calibration."""
        return replace(self, measured_axes=self.measured_axes[:0], reflections=None, stale_map_log_ratio=0.0)
