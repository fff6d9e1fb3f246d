"""The live map of the area that a training run has covered, with advice on how to complete the run."""

import math
import time
from array import array

import numpy as np
from nav_msgs.msg import OccupancyGrid

from nr_positioning.commissioning.survey_coverage import (
    GnbPoseAndMounting,
    SurveyCoverage,
    SurveyRoute,
    assess_survey_coverage,
)
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.se2 import transform_points
from nr_positioning.core.site import Site
from nr_positioning.core.tf.frame_names import find_gnb_pose_in_frame
from nr_positioning.ros.common.conversions import create_header, set_pose
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.node import LATCHED_QOS, BaseNode, DiagnosticLevel, NodeStatus
from nr_positioning.ros.recorder.reference_selector import PoseSourcePriority

# The limits of the live assessment. All are assumed.
MIN_UPDATE_PERIOD_S = 2.0
MAX_CPU_FRACTION = 0.02  # the update period grows to keep the assessment within this
CSI_TIMEOUT_S = 2.0  # without CSI, after which a gNB no longer counts as receiving the UE
MAX_GNB_COUNT = 32  # if the site file lists none
MAX_ROUTE_LENGTH_M = 20_000.0  # limits the memory: a recording may run for days, but a training run does not
MIN_ROUTE_FRACTION = 0.5  # of the longest route, for a pose source to be shown


class CoveragePublisher:
    """Publishes `nr_coverage` from `node`, for the gNBs of `site`.

    It keeps one route for each kind of pose source. It shows the route with the highest priority among those that have
    at least MIN_ROUTE_FRACTION of the longest route's length.
    """

    def __init__(self, node: BaseNode, site: Site) -> None:
        self._node = node
        self._site = site
        self._ue_id = ""
        self._publisher = node.create_publisher(OccupancyGrid, "nr_coverage", LATCHED_QOS)
        self._active_gnbs: set[str] = set()  # those that have sent CSI
        self._csi_timeout = InputTimeout(CSI_TIMEOUT_S)  # by gNB
        self._gnbs_without_signal: set[str] = set()  # according to their last fix
        self.reset_coverage()

    def reset_coverage(self) -> None:
        """Discard the routes, for a new recording."""
        self._routes: dict[PoseSourcePriority, SurveyRoute] = {}
        self._coverage: SurveyCoverage | None = None
        self._next_update_s = -math.inf
        self._assessed_distance_m: float | None = None

    def add_csi(self, gnb: str) -> None:
        """Register a CSI message from `gnb`, unless the site file lists only other gNBs."""
        if self._site.gnbs:
            is_accepted = gnb in self._site.gnbs
        else:
            is_accepted = gnb in self._active_gnbs or len(self._active_gnbs) < MAX_GNB_COUNT
        if is_accepted:
            self._active_gnbs.add(gnb)
            self._csi_timeout.record_input(gnb)

    def add_fix(self, fix: Fix) -> None:
        """Register whether the gNB of `fix` receives a signal.

        An invalid fix that has an SNR also shows a signal: an uncalibrated array gives no valid fix, but its CSI can
        still be used for training.
        """
        self._ue_id = fix.ue_id
        if fix.gnb not in self._active_gnbs:
            return
        if math.isnan(fix.snr_db) and not fix.valid:
            self._gnbs_without_signal.add(fix.gnb)
        else:
            self._gnbs_without_signal.discard(fix.gnb)

    def add_pose(self, priority: PoseSourcePriority, frame: str, base_pose: FloatArray) -> None:
        """Add the antenna's position at `base_pose` ([3]) to the route of `priority`. A new `frame` restarts it."""
        if priority not in self._routes or self._routes[priority].frame != frame:
            self._routes[priority] = SurveyRoute(frame)
        route = self._routes[priority]
        antenna_in_base = np.array(self._site.get_robot(self._ue_id).antenna_in_base)
        x_m, y_m = transform_points(base_pose, antenna_in_base).tolist()
        if math.isfinite(x_m) and math.isfinite(y_m) and route.distance_m < MAX_ROUTE_LENGTH_M:
            receiving_gnbs = [
                gnb for gnb in self._csi_timeout.get_active_keys() if gnb not in self._gnbs_without_signal
            ]
            route.add_position(x_m, y_m, receiving_gnbs)

    def update_coverage(self, force: bool = False) -> None:
        """Assess and publish the coverage if the robot has moved. `force` bypasses the rate limit."""
        longest_route = max(self._routes.values(), key=lambda route: route.distance_m, default=None)
        if not longest_route or longest_route.distance_m == self._assessed_distance_m:
            return
        if time.monotonic() < self._next_update_s and not force:
            return

        start_cpu_s = time.process_time()
        min_distance_m = MIN_ROUTE_FRACTION * longest_route.distance_m
        best_priority = max(priority for priority, route in self._routes.items() if route.distance_m >= min_distance_m)
        shown_route = self._routes[best_priority]
        placements = {gnb: self._get_gnb_placement(gnb, shown_route.frame) for gnb in self._site.gnbs}
        self._coverage = assess_survey_coverage(shown_route, placements, longest_route)
        self._publish_grid(self._coverage, shown_route.frame)
        self._assessed_distance_m = longest_route.distance_m
        elapsed_cpu_s = time.process_time() - start_cpu_s
        self._next_update_s = time.monotonic() + max(MIN_UPDATE_PERIOD_S, elapsed_cpu_s / MAX_CPU_FRACTION)

    def get_status(self) -> NodeStatus | None:
        """Return the result of the last assessment, or None before the first."""
        coverage = self._coverage
        if coverage is None:
            return None
        if coverage.recommendation:
            message = f"to train on this drive, {coverage.recommendation}"
        else:
            message = "the drive is enough to train on the area shown"
        values = {"covered_m2": round(coverage.covered_area_m2), "enough": not coverage.recommendation}
        return NodeStatus(DiagnosticLevel.OK, message, values)

    def _publish_grid(self, coverage: SurveyCoverage, frame: str) -> None:
        """Publish the grid of `coverage`, which lies in `frame`."""
        header = create_header(self._node.get_time_ns(), frame)
        grid = OccupancyGrid(header=header, data=array("b", coverage.pass_grid.tobytes()))
        grid.info.height, grid.info.width = coverage.pass_grid.shape
        grid.info.resolution = float(coverage.resolution_m)
        set_pose(grid.info.origin, coverage.origin_m, 0.0)
        self._publisher.publish(grid)

    def _get_gnb_placement(self, gnb: str, frame: str) -> GnbPoseAndMounting | None:
        """Return the pose of `gnb` in `frame` and its mounting, or None if the site file does not give both."""
        pose = find_gnb_pose_in_frame(self._site, gnb, frame)
        mounting = self._site.get_mounting(gnb, self._ue_id)
        if pose is None or mounting is None:
            return None
        return pose, mounting
