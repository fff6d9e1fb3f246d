"""The base class of the nodes that publish a gNB's SRS channel estimates as Csi messages."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

from nr_positioning_msgs.msg import Csi
from nr_positioning_msgs.srv import BindUe

from nr_positioning.core.errors import ConfigurationError, Refusal
from nr_positioning.core.fix import Reason
from nr_positioning.core.site import Site
from nr_positioning.estimation.locator import Locator, Method
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.warm_up import warm_up_kernels
from nr_positioning.ros.bridge.auto_binding import AutoBinder
from nr_positioning.ros.common.conversions import create_csi_message
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus
from nr_positioning.sources.association.associator import RntiAssociator
from nr_positioning.sources.association.rnti_table import RntiTable, format_rnti
from nr_positioning.sources.cell import REQUIRED_CELL_PARAMETERS, resolve_gnb_name
from nr_positioning.sources.client import LiveSource, SourceClient
from nr_positioning.sources.drop_reasons import DropReason

PORT_LIMITS = (1, 65535)  # Specified by TCP: 16 bits, with port 0 reserved.

# The limits of two parameters, and the thresholds of the diagnostics. All are assumed, as are the parameters' defaults.
CLOCK_ERROR_LIMITS_S = (0.001, 3600)  # of max_clock_error_s
BINDING_TIMEOUT_LIMITS_S = (0.05, 3600)  # of binding_timeout_s
SRS_TIMEOUT_S = 3.0  # without any SRS occasion, after which the status is not OK
DROP_REPORT_DURATION_S = 3.0  # how long the reason for a dropped SRS occasion appears in the status message
MAX_LATE_ANTENNA_FRACTION = 0.5  # of the recent occasions, above which the status is an error
MAX_LISTED_RNTI_COUNT = 64  # of the unbound RNTIs in the diagnostics


class BridgeNode(BaseNode):
    """The node `name`, which runs a `SourceClient`, publishes the snapshots of bound RNTIs and manages the bindings.

    A subclass implements `_declare_source`, and lists its `required_parameters` apart from those of the cell.
    """

    def __init__(self, name: str, required_parameters: Sequence[str] = (), **options: Any) -> None:
        super().__init__(name, **options)
        required_names = (*required_parameters, *REQUIRED_CELL_PARAMETERS)
        if missing_names := [name for name in required_names if name not in self._parameter_overrides]:
            raise ConfigurationError(
                f"set the parameters {', '.join(missing_names)}: the gNB's stream does not contain them"
            )
        self._source = self._declare_source()
        site = self.load_site()
        gnb = self.declare_and_get_parameter("gnb", "", "The gNB's name in the site file, if that lists several.")
        self._gnb = resolve_gnb_name(site, gnb)
        self._clock_offset_s = site.get_gnb(self._gnb).clock_offset_s
        self._max_clock_error_s = self.declare_and_get_parameter(
            "max_clock_error_s", 0.05, "Warn if the gNB's clock and this host's differ by more.", CLOCK_ERROR_LIMITS_S
        )
        binding_timeout_s = self.declare_and_get_parameter(
            "binding_timeout_s", 2.0, "An RNTI without SRS for longer loses its binding.", BINDING_TIMEOUT_LIMITS_S
        )
        single_ue = self.declare_and_get_parameter(
            "single_ue", "", "The id of the only UE that can join the cell. A sole active RNTI is bound to it."
        )

        self._rnti_table = RntiTable(binding_timeout_s, single_ue)
        self._published_count = 0
        self._reported_occasion_count = 0
        self._srs_timeout = InputTimeout(SRS_TIMEOUT_S)
        self._reported_drop_counts: Counter[DropReason] = Counter()
        self._drop_timeout = InputTimeout(DROP_REPORT_DURATION_S)  # by drop reason
        self._csi_publisher = self.create_reliable_publisher(Csi, "csi")
        self.create_service(BindUe, "~/bind_ue", self._handle_bind_request)
        snapshots_ready = self.create_guard_condition(self._publish_snapshots)  # triggered from the client's thread
        self._client = SourceClient(self._source, self._rnti_table, snapshots_ready.trigger)
        self._auto_binder = self._create_auto_binder(site, has_single_ue=bool(single_ue))
        self._client.start()

    @override
    def close(self) -> None:
        self._client.close()

    @override
    def status(self) -> NodeStatus:
        """Return the counters and bindings, with any problem of the connection, the SRS or the gNB's clock."""
        client = self._client
        if client.occasion_count > self._reported_occasion_count:
            self._reported_occasion_count = client.occasion_count
            self._srs_timeout.record_input()
        measured_offset_s = self._measure_clock_offset_s()
        values = self._get_diagnostic_values(measured_offset_s)
        problems = [reason.explanation for reason in self._poll_drop_reasons()]

        if connection_error := client.error_message:
            return NodeStatus(DiagnosticLevel.ERROR, connection_error, values)
        if self._srs_timeout.has_expired():
            if problems:
                return NodeStatus(DiagnosticLevel.ERROR, "; ".join(problems), values)
            return NodeStatus(
                DiagnosticLevel.WARN, f"connected, but no SRS arrives: {self._source.idle_remedy}", values
            )
        late_count = client.recent_fault_reasons.count(Reason.LATE_ANTENNA)
        if late_count > MAX_LATE_ANTENNA_FRACTION * len(client.recent_fault_reasons):
            return NodeStatus(DiagnosticLevel.ERROR, Reason.LATE_ANTENNA.explanation, values)
        if abs(measured_offset_s - self._clock_offset_s) > self._max_clock_error_s:
            problems.append(
                "the gNB's clock disagrees with this host's: synchronise them, or copy measured_clock_offset_s "
                f"from these diagnostics to clock_offset_s of gNB {self._gnb!r} in the site file"
            )
        if problems:
            return NodeStatus(DiagnosticLevel.WARN, "; ".join(problems), values)
        return NodeStatus(DiagnosticLevel.OK, "publishing CSI", values)

    def _declare_source(self) -> LiveSource:
        """Declare the parameters of the gNB's address and of its cell, and return the source that they describe."""
        raise NotImplementedError

    def _declare_host(self, default: str, description: str) -> str:
        """Declare the parameter `host` with `default` and `description`, and return its value, which is not empty."""
        host = self.declare_and_get_parameter("host", default, description).strip()
        if not host:
            raise ConfigurationError("parameter host is empty: give the name or address of the gNB's host")
        return host

    def _measure_clock_offset_s(self) -> float:
        """Return this host's time minus the gNB's, from the recent delivery with the least delay, or NaN."""
        return min(self._client.recent_latencies_s.copy(), default=math.nan)

    def _get_diagnostic_values(self, measured_offset_s: float) -> dict[str, object]:
        """Return the counters, the RNTI bindings and the gNB clock's `measured_offset_s`, by diagnostics key."""
        ue_id_by_rnti, unbound_rntis = self._rnti_table.list_rntis()
        return {
            "published": self._published_count,
            "connections": self._client.connection_count,
            "bindings": ", ".join(f"{format_rnti(rnti)}={ue_id}" for rnti, ue_id in sorted(ue_id_by_rnti.items())),
            "unknown_rntis": ", ".join(map(format_rnti, unbound_rntis[:MAX_LISTED_RNTI_COUNT])),
            **(self._auto_binder.get_diagnostic_values() if self._auto_binder else {}),
            "measured_clock_offset_s": f"{measured_offset_s:.3f}",
            **{f"dropped_{reason}": count for reason, count in self._client.drop_counts.items()},
        }

    def _poll_drop_reasons(self) -> list[DropReason]:
        """Return the reasons whose drop count this method has seen increase within DROP_REPORT_DURATION_S."""
        for reason, count in self._client.drop_counts.items():
            if count > self._reported_drop_counts[reason]:
                self._reported_drop_counts[reason] = count
                self._drop_timeout.record_input(reason)
        return [DropReason(key) for key in self._drop_timeout.get_active_keys()]

    def _create_auto_binder(self, site: Site, has_single_ue: bool) -> AutoBinder | None:
        """Declare the parameters of automatic binding, and create the binder.

        Return None if it is disabled, if the cell `has_single_ue`, or if no robot of `site` has a namespace.
        """
        is_enabled = self.declare_and_get_parameter(
            "auto_bind", True, "Bind new RNTIs to the fleet's robots by comparing their fixes with the tracked poses."
        )
        model_path = self.declare_and_get_parameter("model", "", "Path of positioning's model file, for auto_bind.")
        method = self.declare_and_get_parameter(
            "method", Method.TRANSFORMER.value, "Positioning's estimator, for auto_bind.", choices=list(Method)
        )
        namespace_by_ue = {ue_id: robot.namespace for ue_id, robot in site.fleet.items() if robot.namespace}
        if not is_enabled or has_single_ue or not namespace_by_ue:
            return None
        model = load_model(model_path or None)
        warm_up_kernels(model, site)
        associator = RntiAssociator(site, self._gnb, Locator(model, Method(method)), self._rnti_table)
        return AutoBinder(self, associator, self._client.unbound_snapshots, namespace_by_ue)

    def _publish_snapshots(self) -> None:
        """Publish the snapshots that are queued now. Those that the client's thread adds meanwhile stay queued."""
        queue = self._client.bound_snapshots
        for _ in range(len(queue)):
            snapshot = replace(queue.popleft(), gnb=self._gnb)
            self._csi_publisher.publish(create_csi_message(snapshot))
            self._published_count += 1

    def _handle_bind_request(self, request: BindUe.Request, response: BindUe.Response) -> BindUe.Response:
        """Bind or unbind the RNTI in `request`, and put the result or the error into `response`."""
        try:
            self._rnti_table.bind_rnti(request.rnti, request.ue_id)
        except Refusal as error:
            response.message = str(error)
            return response
        response.success = True
        response.message = f"RNTI {format_rnti(request.rnti)} is now {request.ue_id or 'unbound'}"
        self.get_logger().info(response.message)
        return response
