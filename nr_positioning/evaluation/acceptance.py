"""The acceptance test of a site: whether its p90 position error meets a target, over the whole of a test run."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.ground_truth import GroundTruthSource
from nr_positioning.evaluation.metrics import EstimationErrors, compute_quantile

MIN_SAMPLE_COUNT = 3  # Derived: the fewest positions that can reveal both a shift and a rotation, with one to spare.


@dataclass(frozen=True, eq=False)
class AcceptanceResult:
    """The errors of a test run, and their comparison with `target_m`. An error is infinite where there was no pose."""

    target_m: float
    position_error_m: FloatArray  # [samples]; empty without independent true positions
    heading_error_rad: FloatArray  # [samples]; empty unless both the estimate and the ground truth have a heading
    is_in_map: bool = True  # false if the ground truth is in the gNB frame

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, target_m: float) -> Self:
        """Test the primary method of `evaluation` against `target_m`.

        The tracker is tested by the base's pose in the map, also where there is no CSI. Any other method is tested
        at the snapshots, and each snapshot that a CSI outage lacks counts as a sample without a pose.
        """
        if evaluation.pose_errors is not None:
            heading_error_rad = evaluation.pose_errors.heading_rad
            return cls(target_m, evaluation.pose_errors.position_m, heading_error_rad[~np.isnan(heading_error_rad)])
        if evaluation.has_fitted_ground_truth or not evaluation.ground_truth.has_positions:
            return cls(target_m, np.empty(0), np.empty(0))
        errors = EstimationErrors.from_estimates(evaluation.primary_estimates, evaluation.ground_truth)
        is_in_map = evaluation.ground_truth_source is not GroundTruthSource.STORED
        missing_error_m = np.full(len(evaluation.outage_positions_m), np.inf)
        return cls(target_m, np.r_[errors.position_m, missing_error_m], np.empty(0), is_in_map)

    @property
    def is_conclusive(self) -> bool:
        """Return whether there are enough samples to pass."""
        return len(self.position_error_m) >= MIN_SAMPLE_COUNT

    @property
    def has_passed(self) -> bool:
        """Return whether the p90 position error is known and at most the target."""
        return self.is_conclusive and compute_quantile(self.position_error_m, 0.9) <= self.target_m

    def compute_metrics(self) -> dict[str, float]:
        """Compute the numbers under `acceptance` in metrics.json. Those without samples are NaN."""
        heading_error_deg = np.degrees(self.heading_error_rad)
        return {
            "target_m": self.target_m,
            "samples": len(self.position_error_m),
            "without_pose": int(np.isinf(self.position_error_m).sum()),
            "p50_m": compute_quantile(self.position_error_m, 0.5),
            "p90_m": compute_quantile(self.position_error_m, 0.9),
            "p99_m": compute_quantile(self.position_error_m, 0.99),
            "max_m": compute_quantile(self.position_error_m, 1),
            "heading_p90_deg": compute_quantile(heading_error_deg, 0.9),
            "heading_max_deg": compute_quantile(heading_error_deg, 1),
        }

    def format_text(self) -> str:
        """State the result and the errors on which it rests."""
        metrics = self.compute_metrics()
        if not self.is_conclusive:
            return (
                f"FAILED: the target of {self.target_m:g} m cannot be tested. That needs the gNB's pose_in_map, and a "
                f"reference pose or at least {MIN_SAMPLE_COUNT} checkpoints, of which there are {metrics['samples']}."
            )

        def format_error(key: str, unit: str) -> str:
            return "no pose" if math.isinf(metrics[key]) else f"{metrics[key]:.2f}{unit}"

        text = (
            f"{'PASSED' if self.has_passed else 'FAILED'}: the target is a p90 of {self.target_m:g} m. "
            f"Position error at {metrics['samples']} true poses: p90 {format_error('p90_m', ' m')}, "
            f"p99 {format_error('p99_m', ' m')}, maximum {format_error('max_m', ' m')}."
        )
        if len(self.heading_error_rad):
            text += (
                f" Heading error: p90 {format_error('heading_p90_deg', '°')}, "
                f"maximum {format_error('heading_max_deg', '°')}."
            )
        if metrics["without_pose"]:
            text += f" There was no pose at {metrics['without_pose']} of them."
        if not self.is_in_map:
            text += " The ground truth is in the gNB frame, so the gNB's pose in the map is not tested."
        return text
