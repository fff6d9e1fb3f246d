"""The positioning node, which publishes a fix for each CSI message of one robot or of a fleet."""

import math
import time
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, override

from geometry_msgs.msg import PoseWithCovarianceStamped
from nr_positioning_msgs.msg import Csi, Measurement, Paths
from nr_positioning_msgs.msg import Fix as FixMessage
from rclpy.publisher import Publisher
from std_msgs.msg import String

from nr_positioning.core.errors import ConfigurationError, ModelMismatchError, Refusal
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.gnb_faults import GNB_FAULT_REASONS
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.integrity.correction_store import CorrectionStore, format_corrections, merge_corrections
from nr_positioning.estimation.integrity.online_calibrator import MAX_EVENT_COUNT, CalibrationEvent
from nr_positioning.estimation.locator import MAX_MONITOR_COUNT, Locator, Method
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.model.site_check import check_model_change, describe_site_mismatch
from nr_positioning.estimation.pipeline import create_invalid_fix
from nr_positioning.estimation.warm_up import warm_up_kernels
from nr_positioning.recordings.csi_message import CsiDecoder
from nr_positioning.ros.common.conversions import (
    create_measurement_message,
    create_paths_message,
    create_pose_message,
    set_fix_fields,
)
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.model_parameter import declare_model_parameter
from nr_positioning.ros.common.node import LATCHED_QOS, BaseNode, DiagnosticLevel, NodeStatus, run_node
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage, try_deserialize_message
from nr_positioning.ros.common.ue_selection import UeSelector, declare_ue_parameter
from nr_positioning.ros.positioning.sector_publisher import SectorPublisher
from nr_positioning.ros.positioning.snapshot_queue import SnapshotQueue
from nr_positioning.ros.positioning.stamp_filter import STAMP_LEAD_TOLERANCE_S, StampFilter

# The node's limits and periods. All are assumed, as are the defaults of max_age_s and csi_timeout_s.
MAX_BATCH_SIZE = 24  # snapshots that are located before timers and /clock are handled again
CORRECTION_SAVE_PERIOD_S = 30.0  # limits the writes while a drift is followed
CORRECTION_PUBLISH_PERIOD_S = 1.0  # so that every recording and every split of a bag has the corrections
STATUS_FIX_COUNT = 20  # recent fixes on which the status is based
MAX_INVALID_FRACTION = 0.5  # of those fixes, above which the status is a warning
MAX_AGE_LIMITS_S = (0.01, 600)  # of the parameter max_age_s
CSI_TIMEOUT_LIMITS_S = (0.1, 600)  # of the parameter csi_timeout_s

ANY_UE = ""  # the key of the publishers without a fleet, and of the snapshots that precede the UE's selection


class _RobotPublishers(NamedTuple):
    pose: Publisher
    fix: Publisher
    paths: Publisher
    measurement: Publisher
    calibration: Publisher


class PositioningNode(BaseNode):
    """Queues the incoming snapshots, locates them in batches, and publishes each fix and its pose."""

    def __init__(self, **options: Any) -> None:
        super().__init__("positioning", **options)
        self._site = self.load_site()
        model_path = declare_model_parameter(
            self, "Path of the model file. If empty, the default model.", self._replace_model
        )
        method = self.declare_and_get_parameter(
            "method", Method.TRANSFORMER.value, "The direct-path estimator.", choices=list(Method)
        )
        ue_ids = declare_ue_parameter(self, self._site)
        is_fleet = self.declare_and_get_parameter(
            "fleet", False, "Locate every UE of the site file's fleet, and publish in each robot's namespace."
        )
        self._gnb = self.declare_and_get_parameter("gnb", "", "The gNB to use, if several publish on the CSI topic.")
        self._requires_calibration = self.declare_and_get_parameter(
            "require_calibration", True, "Mark fixes invalid unless there is a site model or the gNB is `calibrated`."
        )
        max_age_s = self.declare_and_get_parameter(
            "max_age_s", 0.5, "CSI that has waited longer than this is dropped.", MAX_AGE_LIMITS_S
        )
        csi_timeout_s = self.declare_and_get_parameter(
            "csi_timeout_s", 2.0, "Time without CSI after which the diagnostics warn.", CSI_TIMEOUT_LIMITS_S
        )
        calibration_path = self.declare_and_get_parameter(
            "calibration_file", "", "Path of the file in which to save corrections. If empty, it is under ROS_HOME."
        )
        if is_fleet and self.get_parameter("ue_id").value:
            raise ConfigurationError("fleet serves every UE of the site file: leave ue_id empty, or set fleet to false")
        if self._gnb:
            self._site.get_gnb(self._gnb)  # raises Refusal if the site file lacks that name

        self._method = Method(method)
        self._configured_ue_ids = list(self._site.fleet if is_fleet else ue_ids)
        self._calibration_path: Path | None = None
        if calibration_path or not self.get_parameter("use_sim_time").value:  # replays must be repeatable
            self._calibration_path = self.resolve_state_path(calibration_path, f"{self.get_name()}_calibration.json")
        self._correction_store: CorrectionStore | None = None
        self._start_locator(load_model(model_path or None))
        self.get_logger().info(f"{method} with {model_path or 'the default model'}")
        self._ue_selector = UeSelector(self._site.fleet if is_fleet else ue_ids)
        self._queue = SnapshotQueue(max_age_s)
        self._stamp_filter = StampFilter()
        self._is_processing = False

        self._counters: Counter[str] = Counter()  # by diagnostics key
        self._recent_fixes: deque[Fix] = deque(maxlen=STATUS_FIX_COUNT)
        self._valid_snapshots: dict[str, Snapshot] = {}  # the latest with a valid fix, by gNB of the site file
        self._logged_events: deque[CalibrationEvent] = deque(maxlen=MAX_MONITOR_COUNT * MAX_EVENT_COUNT)
        self._csi_timeout = InputTimeout(csi_timeout_s)  # by UE
        self._reported_drop_count = 0

        namespaces = _get_fleet_namespaces(self._site) if is_fleet else {ANY_UE: ""}
        self._publishers_by_ue = {ue_id: self._create_publishers(namespace) for ue_id, namespace in namespaces.items()}
        self._fix_message = FixMessage()  # reused, since publishing copies it
        self._sector_publisher = SectorPublisher(self, self._locator.max_range_m)
        self._next_batch_condition = self.create_guard_condition(self._process_queue)
        decoder = CsiDecoder(partial(try_deserialize_message, Csi))
        self._csi_subscription = AdaptiveQosSubscription(self, Csi, "csi", self._handle_snapshot, decoder)
        self.create_steady_timer(CORRECTION_SAVE_PERIOD_S, self._save_corrections)
        self.create_steady_timer(CORRECTION_PUBLISH_PERIOD_S, self._publish_corrections)
        self._publish_corrections()

    @override
    def close(self) -> None:
        """Save the calibration corrections before the node exits."""
        self._save_corrections()

    @override
    def status(self) -> NodeStatus:
        """Return the counters and the most important problem. Also log new calibration events."""
        drop_count = self._queue.dropped_count + self._csi_subscription.lost_count
        level, message = self._get_level_and_message(has_new_drops=drop_count > self._reported_drop_count)
        if self._site_mismatch:
            message = self._site_mismatch if level is DiagnosticLevel.OK else f"{message}; {self._site_mismatch}"
            level = DiagnosticLevel.WARN if level is DiagnosticLevel.OK else level
        self._reported_drop_count = drop_count
        self._log_calibration_events()

        silent_ue_ids = {ue_id for ue_id in self._ue_selector.ue_ids if self._csi_timeout.has_expired(ue_id)}
        values = {
            "model": self._locator.model_id,
            "ues": " ".join(sorted(self._ue_selector.ue_ids - silent_ue_ids)),
            "silent_ues": " ".join(sorted(silent_ue_ids)),
            "other_ues": " ".join(sorted(self._ue_selector.rejected_ue_ids)),
            "stamp_lead_s": f"{self._stamp_filter.stamp_lead_s:.3f}",
            "dropped": drop_count,
            "lost_in_transport": self._csi_subscription.lost_count
            if self._csi_subscription.can_count_losses
            else "unknown",
            "unreadable": self._csi_subscription.unreadable_count,
        }
        for gnb, monitor in self._locator.calibration_monitors.items():
            values[f"calibration_{gnb}"] = monitor.status_text
        default_counters = {"received": 0, "valid": 0}  # listed even before their first increment
        return NodeStatus(level, message, values | default_counters | self._counters)

    def _start_locator(self, model: Model) -> None:
        """Locate all further snapshots with `model` and its saved corrections, and compare it with the site file."""
        self._save_corrections()  # the new model may be the same one
        store = CorrectionStore(self._calibration_path, model) if self._calibration_path else None
        locator = Locator(model, self._method, store.corrections if store else None)
        warm_up_kernels(model, self._site)
        self._correction_store = store
        self._locator = locator
        self._site_mismatch = describe_site_mismatch(model, self._site, self._configured_ue_ids)

    def _save_corrections(self) -> None:
        """Write the monitors' corrections to the calibration file if they have changed, or log why that fails."""
        if self._correction_store is None or not self._locator.is_site_trained:
            return
        try:
            self._correction_store.save_corrections(self._locator.calibration_monitors)
        except OSError as error:
            message = f"the calibration cannot be saved ({error}): set calibration_file to a writable path"
            self.get_logger().warning(message, once=True)

    def _publish_corrections(self) -> None:
        """Publish the corrections of a site model that are in effect, from which a replay of the CSI must start."""
        if not self._locator.is_site_trained:
            return
        model = self._locator.model
        stored_corrections = self._correction_store.corrections if self._correction_store else {}
        corrections = merge_corrections(stored_corrections, self._locator.calibration_monitors)
        message = String(data=format_corrections(corrections, model, [self._gnb] if self._gnb else model.gnb_models))
        for publishers in self._publishers_by_ue.values():
            publishers.calibration.publish(message)

    def _replace_model(self, model: Model) -> None:
        """Change to `model`. Raise `Refusal` unless it fits the site file and the CSI of the latest valid fixes."""
        check_model_change(self._locator.model, model, self._site, self._configured_ue_ids)
        trial_locator = Locator(model, self._method)
        for snapshot in self._valid_snapshots.values():
            trial_locator.locate(snapshot)
        if self._requires_calibration and self._locator.is_site_trained and not trial_locator.is_site_trained:
            raise ModelMismatchError("that is no site model, so the array would be uncalibrated")
        self._start_locator(model)
        self._recent_fixes.clear()

    def _create_publishers(self, namespace: str) -> _RobotPublishers:
        """Create one robot's publishers in `namespace`, or in the node's namespace if that is empty."""

        def resolve_topic(name: str) -> str:
            """Return the topic `name`, in `namespace` if that is set."""
            return self.resolve_robot_topic(namespace, name) if namespace else name

        return _RobotPublishers(
            pose=self.create_reliable_publisher(PoseWithCovarianceStamped, resolve_topic("nr_pose")),
            fix=self.create_reliable_publisher(FixMessage, resolve_topic("nr_fix")),
            paths=self.create_reliable_publisher(Paths, resolve_topic("nr_paths")),
            measurement=self.create_reliable_publisher(Measurement, resolve_topic("nr_measurement")),
            calibration=self.create_reliable_publisher(String, resolve_topic("nr_calibration"), LATCHED_QOS),
        )

    def _handle_snapshot(self, received: ReceivedMessage) -> None:
        """Queue the `received` snapshot if its gNB and UE are selected, and process the queue."""
        snapshot: Snapshot = received.message
        is_accepted = not self._gnb or snapshot.gnb == self._gnb
        if is_accepted:
            is_accepted = self._ue_selector.accept_ue(snapshot.ue_id, is_valid=snapshot.csi.size > 0)
        if not is_accepted:
            self._counters["ignored"] += 1
            return
        self._counters["received"] += 1
        ue_id = snapshot.ue_id if self._ue_selector.ue_ids else ANY_UE  # a malformed message may have any id
        self._csi_timeout.record_input(ue_id)
        self._queue.put_snapshot(ue_id, snapshot, sent_s=received.source_timestamp_ns / 1e9, now_s=time.monotonic())
        self._process_queue()

    def _process_queue(self) -> None:
        """Locate and publish one batch of the queued snapshots. If the batch is full, schedule another."""
        if self._is_processing:  # draining the subscription calls `_handle_snapshot`, which calls this method again
            return
        self._is_processing = True
        try:
            self._csi_subscription.drain_messages()
            batch = self._pop_batch()
            for fix in self._locate_batch(batch):
                self._publish_fix(fix)
            if len(batch) == MAX_BATCH_SIZE:
                self._next_batch_condition.trigger()
        finally:
            self._is_processing = False

    def _pop_batch(self) -> list[Snapshot]:
        """Remove and return up to MAX_BATCH_SIZE snapshots from the queue."""
        batch: list[Snapshot] = []
        while len(batch) < MAX_BATCH_SIZE:
            snapshot = self._queue.pop_snapshot(time.monotonic())
            if snapshot is None:
                break
            batch.append(snapshot)
        return batch

    def _locate_batch(self, batch: list[Snapshot]) -> list[Fix]:
        """Return one fix, valid or invalid, for each snapshot of `batch`, in the same order."""
        if not batch:
            return []
        now_ns = self.get_time_ns()
        prepared = [self._prepare_snapshot(snapshot, now_ns) for snapshot in batch]
        snapshots = [entry for entry in prepared if isinstance(entry, Snapshot)]
        located_fixes = list(map(self._invalidate_undeclared_fix, snapshots, self._locator.locate_batch(snapshots)))
        for snapshot, fix in zip(snapshots, located_fixes, strict=True):
            if fix.valid:
                self._sector_publisher.publish_sector(snapshot)
                if snapshot.gnb in self._site.gnbs:
                    self._valid_snapshots[snapshot.gnb] = snapshot
        remaining_fixes = iter(located_fixes)
        return [entry if isinstance(entry, Fix) else next(remaining_fixes) for entry in prepared]

    def _prepare_snapshot(self, snapshot: Snapshot, now_ns: int) -> Snapshot | Fix:
        """Return `snapshot` with the site file's settings, or an invalid fix if it is unusable at ROS time `now_ns`."""
        try:
            snapshot = self._site.configure_snapshot(snapshot)
        except Refusal as error:
            return create_invalid_fix(snapshot, Reason.UNKNOWN_GNB, self._locator.model_id, str(error))
        if snapshot.csi.size:  # a malformed message has no CSI, and its stamp means nothing
            is_stamp_accepted = self._stamp_filter.accept_stamp(snapshot.stamp_ns, now_ns, snapshot.gnb)
            if not is_stamp_accepted:
                return create_invalid_fix(snapshot, Reason.BAD_STAMP, self._locator.model_id)
        return snapshot

    def _invalidate_undeclared_fix(self, snapshot: Snapshot, fix: Fix) -> Fix:
        """Return `fix`, or if it is from a signal and the array of `snapshot` has no known calibration, only its SNR.

        The recorder needs that SNR to show which area a training run has covered.
        """
        is_calibrated = self._locator.is_site_trained or self._site.get_gnb(snapshot.gnb).is_calibrated
        has_signal = fix.valid or not math.isnan(fix.snr_db)
        if is_calibrated or not self._requires_calibration or not has_signal:
            return fix
        return replace(create_invalid_fix(snapshot, Reason.UNDECLARED, fix.model_id), snr_db=fix.snr_db)

    def _publish_fix(self, fix: Fix) -> None:
        """Publish `fix` on its robot's topics, and count it for the diagnostics."""
        publishers = self._publishers_by_ue.get(fix.ue_id) or self._publishers_by_ue[ANY_UE]
        if fix.has_valid_position and publishers.pose.get_subscription_count():
            publishers.pose.publish(create_pose_message(fix.stamp_ns, fix.gnb, fix.position_m, fix.covariance_m2))
        # The most complete message goes first, so that the tracker has it when the others arrive.
        if fix.paths and publishers.measurement.get_subscription_count():
            publishers.measurement.publish(create_measurement_message(fix))
        if fix.paths and publishers.paths.get_subscription_count():
            publishers.paths.publish(create_paths_message(fix))
        set_fix_fields(self._fix_message, fix)
        publishers.fix.publish(self._fix_message)
        self._counters[f"withheld_{fix.reason}" if fix.reason else "valid"] += 1
        self._recent_fixes.append(fix)

    def _log_calibration_events(self) -> None:
        """Log each event of the calibration monitors once."""
        for gnb, monitor in self._locator.calibration_monitors.items():
            for event in monitor.events:
                if event not in self._logged_events:
                    self._logged_events.append(event)
                    self.get_logger().info(f"calibration of {gnb}: {event.message}")

    def _get_level_and_message(self, has_new_drops: bool) -> tuple[DiagnosticLevel, str]:
        """Return the most important problem and its remedy. `has_new_drops` covers the time since the last status."""
        if ambiguity_message := self._ue_selector.ambiguity_message:
            return DiagnosticLevel.ERROR, ambiguity_message
        if not self._csi_timeout.get_active_keys():
            return DiagnosticLevel.WARN, f"no CSI on {self._csi_subscription.topic}: {self._explain_missing_csi()}"
        for fix in reversed(self._recent_fixes):
            if fix.error_message:
                return DiagnosticLevel.ERROR, fix.error_message
        if has_new_drops:
            return DiagnosticLevel.WARN, "dropping the oldest CSI: lower its rate, or divide the UEs among more nodes"

        reason_counts = Counter(fix.reason for fix in self._recent_fixes if fix.reason)
        monitor_reasons = [monitor.reason for monitor in self._locator.calibration_monitors.values()]
        for reason in (*monitor_reasons, *reason_counts):
            if reason is not None and reason in GNB_FAULT_REASONS:
                return DiagnosticLevel.ERROR, f"fixes are invalid: {reason.explanation}"
        if reason_counts.total() > MAX_INVALID_FRACTION * len(self._recent_fixes):
            most_common_reason, _ = reason_counts.most_common(1)[0]
            return DiagnosticLevel.WARN, f"fixes are invalid: {most_common_reason.explanation}"
        if any(fix.valid and not fix.has_valid_position for fix in self._recent_fixes):
            return DiagnosticLevel.WARN, "angles but no poses: give the heights of gNB and antenna in a site file"

        stamp_lead_s = self._stamp_filter.stamp_lead_s
        if abs(stamp_lead_s) > STAMP_LEAD_TOLERANCE_S:
            direction = "ahead of" if stamp_lead_s > 0 else "behind"
            message = f"the CSI's stamps are {direction} this clock: set clock_offset_s, or use_sim_time for a bag"
            return DiagnosticLevel.WARN, message
        return DiagnosticLevel.OK, "locating"

    def _explain_missing_csi(self) -> str:
        """Return the most likely reason why no CSI is accepted."""
        if not self._csi_subscription.publisher_count:
            return "nothing publishes it. To try this without a gNB, launch agv.launch.py with sim:=true"
        if self._counters["ignored"]:
            return "only CSI of other UEs or gNBs has arrived, so check ue_id and gnb"
        if self._csi_subscription.unreadable_count:
            return "its publisher sends no readable message"
        return "its publisher sends no messages"


def _get_fleet_namespaces(site: Site) -> dict[str, str]:
    """Return the robots' namespaces in `site` by UE id. Raise Refusal if there is no fleet or a robot has none."""
    if not site.fleet:
        raise ConfigurationError(
            "fleet is true, but the site file lists no fleet: give each UE and its namespace there"
        )
    for ue_id, robot in site.fleet.items():
        if not robot.namespace:
            raise ConfigurationError(
                f"UE {ue_id!r} has no namespace in the site file's fleet: add its robot's namespace"
            )
    return {ue_id: robot.namespace for ue_id, robot in site.fleet.items()}


def main() -> None:
    """Run the positioning node."""
    run_node(PositioningNode)
