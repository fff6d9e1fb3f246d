"""The live position error of the fixes, as Score messages and diagnostics."""

import time
from dataclasses import asdict

from nr_positioning_msgs.msg import Score

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.site import Site
from nr_positioning.evaluation.online_metrics import MIN_ALIGNMENT_PAIR_COUNT, POSE_WAIT_TIMEOUT_S, OnlineEvaluator
from nr_positioning.ros.common.conversions import create_header
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus
from nr_positioning.ros.recorder.reference_selector import PoseSource, PoseSourcePriority

PUBLISH_PERIOD_S = 0.1  # Of the timer that scores the queued fixes. Assumed.
DIAGNOSTIC_DECIMALS = 4  # Of the statistics in the diagnostics. Assumed.


class ScorePublisher:
    """Publishes `score` from `node`: each fix's error on `site`, against the poses of one source."""

    def __init__(self, node: BaseNode, site: Site) -> None:
        self._site = site
        self._evaluator: OnlineEvaluator | None = None
        self._source_topic = ""
        self._fix_timeout = InputTimeout(POSE_WAIT_TIMEOUT_S)
        self._score_timeout = InputTimeout(POSE_WAIT_TIMEOUT_S)
        self._publisher = node.create_reliable_publisher(Score, "score")
        node.create_steady_timer(PUBLISH_PERIOD_S, self._publish_scores)

    def set_source(self, source: PoseSource | None) -> None:
        """Discard all statistics, and score against `source` from now on. None suspends the scoring."""
        if source is None:
            self._evaluator = None
            return
        has_drift = source.priority is PoseSourcePriority.ODOMETRY
        self._evaluator = OnlineEvaluator(self._site, source.frame, has_drift=has_drift)
        self._source_topic = source.topic

    def add_pose(self, stamp_ns: int, pose: FloatArray) -> None:
        """Add the base's `pose` ([3]) at `stamp_ns`, from the current source."""
        if self._evaluator:
            self._evaluator.add_pose(stamp_ns, pose)

    def add_fix(self, fix: Fix) -> None:
        """Queue `fix` for scoring if it has a valid position."""
        if not fix.has_valid_position:
            return
        self._fix_timeout.record_input()
        if self._evaluator:
            self._evaluator.add_fix(fix, time.monotonic())

    def get_status(self) -> NodeStatus:
        """Return the error statistics and what they measure, or a warning with the reason why there is no score."""
        evaluator = self._evaluator
        if evaluator is None:
            return NodeStatus(DiagnosticLevel.WARN, "no score: neither odometry nor a reference pose arrives")
        if evaluator.pose_error_message:
            message = f"no score against {self._source_topic}: {evaluator.pose_error_message}"
            return NodeStatus(DiagnosticLevel.WARN, message)

        measure = "accuracy" if evaluator.is_accuracy_metric else "consistency"
        source_kind = "drifting odometry" if evaluator.has_drift else "the reference"
        source_name = f"{source_kind} {self._source_topic}"
        values: dict[str, object] = {"measure": measure, "against": source_name, "unscored": evaluator.unscored_count}
        if statistics := evaluator.compute_statistics():
            values |= {name: round(value, DIAGNOSTIC_DECIMALS) for name, value in asdict(statistics).items()}

        if self._fix_timeout.has_expired():
            return NodeStatus(DiagnosticLevel.WARN, "no score: no valid fix with a position arrives", values)
        if not self._score_timeout.has_expired():
            return NodeStatus(DiagnosticLevel.OK, f"scoring {measure} against {source_name}", values)
        if evaluator.unscored_count > MIN_ALIGNMENT_PAIR_COUNT:
            message = f"no score: {source_name} has no poses at the fixes' stamps: check that it runs, and the clocks"
            return NodeStatus(DiagnosticLevel.WARN, message, values)
        return NodeStatus(DiagnosticLevel.WARN, "no score yet", values)

    def _publish_scores(self) -> None:
        """Score the queued fixes whose poses have arrived, and publish one message for each."""
        evaluator = self._evaluator
        if evaluator is None:
            return
        scored_fixes = evaluator.score_pending_fixes(time.monotonic())
        if not scored_fixes:
            return
        statistics = evaluator.compute_statistics()
        if statistics is None:
            return
        self._score_timeout.record_input()
        for fix, error_m, angle_error_rad in scored_fixes:
            message = Score(
                header=create_header(fix.stamp_ns, fix.gnb),
                measure=Score.MEASURE_ACCURACY if evaluator.is_accuracy_metric else Score.MEASURE_CONSISTENCY,
                against=Score.AGAINST_ODOMETRY if evaluator.has_drift else Score.AGAINST_REFERENCE,
                error_m=error_m,
                angle_error_rad=angle_error_rad,
                **asdict(statistics),
            )
            self._publisher.publish(message)
