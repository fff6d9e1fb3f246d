"""Assembly of OAI's events, one for each gNB antenna and UE port, into one snapshot for each SRS occasion."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nr_positioning.core.errors import Refusal
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.sources.cell import MAX_UE_PORTS, create_pilot_radio
from nr_positioning.sources.drop_reasons import DropReason, OccasionDroppedError
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType, FftBinOrder
from nr_positioning.sources.oai.pilots import extract_pilots
from nr_positioning.sources.oai.protocol import EventDatabase, TraceEvent
from nr_positioning.sources.oai.truncation import TRUNCATION_PARAMETERS, TruncationCorrector
from nr_positioning.sources.occasion import SrsOccasion, average_symbols

# Assumed: bounds the memory for any input. OAI sends one UE's occasion completely before the next.
MAX_PENDING_OCCASIONS = 16
REQUIRED_INT_FIELDS = {"rnti", "frame", "antenna"}
OPTIONAL_INT_FIELDS = {"port", "slot", "subframe"}


class _SlotTime(NamedTuple):
    """An event's time on the air interface."""

    frame: int
    slot: int  # the field `slot` or `subframe`; 0 if the release has neither


@dataclass
class _PendingOccasion:
    """An occasion for which some antennas have not been received yet."""

    slot_time: _SlotTime
    stamp_ns: int  # of its first event, which is the closest to the measurement
    buffers: dict[int, bytes] = field(default_factory=dict)  # the selected UE port's FFT bins, by antenna number
    ue_port_count: int = 0
    has_duplicate_antenna: bool = False


class OccasionAssembler:
    """Assembles the occasions of one stream from `cell`, and counts those that it drops in `drop_counts`."""

    def __init__(self, cell: OaiCellConfig, drop_counts: Counter[DropReason]) -> None:
        self._cell = cell
        self._drop_counts = drop_counts
        self._pending_by_rnti: dict[int, _PendingOccasion] = {}  # ordered from the oldest
        self._buffer_field_name = ""
        self._event_order = FftBinOrder.AUTO  # the bin order that the event's fields imply
        self._corrector = TruncationCorrector(cell.estimate)
        self._has_multiple_antennas = False  # the stream has contained an antenna other than 0
        self._has_extra_antenna = False  # an antenna beyond the configured array has arrived and is not counted yet

    def process_record(self, record: EventDatabase | TraceEvent) -> SrsOccasion | None:
        """Process the stream's next `record`, and return the occasion that it completes, if any."""
        if isinstance(record, EventDatabase):
            self._start_stream(record)
        elif record.event_type.name == self._cell.estimate.event_name:
            try:
                return self._add_event(record)
            except OccasionDroppedError as error:
                self._drop_counts[error.reason] += 1
        return None

    def close(self) -> None:
        """Count the occasions that are pending at the end of the stream as dropped.

        If events from antennas beyond the configured array are not counted yet, they add one MORE_ANTENNAS.
        """
        for rnti in list(self._pending_by_rnti):
            self._drop_pending_occasion(rnti)
        if self._has_extra_antenna:
            self._has_extra_antenna = False
            self._drop_counts[DropReason.MORE_ANTENNAS] += 1

    def _start_stream(self, database: EventDatabase) -> None:
        """End the previous stream, and read the format of the estimate's event from `database`."""
        self.close()
        event_name = self._cell.estimate.event_name
        event_types = [event_type for event_type in database.event_types if event_type.name == event_name]
        if len(event_types) != 1:
            raise Refusal(
                f"this OAI build has no event {event_name}: use a 5G gNB of 2026.w03 or later, "
                "and of 2026.w22 or later for the least_squares estimate"
            )
        field_types = {event_field.name: event_field.type_name for event_field in event_types[0].fields}
        buffer_names = [name for name, type_name in field_types.items() if type_name == "buffer"]
        int_names = REQUIRED_INT_FIELDS | (field_types.keys() & OPTIONAL_INT_FIELDS)
        if len(buffer_names) != 1 or any(field_types.get(name) != "int" for name in int_names):
            raise Refusal(
                f"{event_name} must have the int fields rnti, frame and antenna, and one buffer: use an unmodified OAI"
            )
        self._buffer_field_name = buffer_names[0]
        self._corrector = TruncationCorrector(self._cell.estimate)  # a new database can come from another build
        # The least-squares event has the same fields in both of its bin orders, so they imply nothing.
        if self._cell.estimate is ChannelEstimateType.SMOOTHED:
            self._event_order = FftBinOrder.CENTRED if "port" in field_types else FftBinOrder.DC_FIRST

    def _add_event(self, event: TraceEvent) -> SrsOccasion | None:
        """Add `event` to the pending occasion of its RNTI, and return that occasion if all antennas are present.

        An event that begins another occasion drops the pending one. Raise OccasionDroppedError if the completed
        occasion is unusable.
        """
        fields = event.event_type.decode_payload(event.payload)
        rnti = fields["rnti"]
        antenna = fields["antenna"]
        port = fields.get("port", 0)
        if antenna != 0:
            self._has_multiple_antennas = True
        if antenna not in self._cell.antenna_indices:
            if not self._cell.antenna_order:  # an explicit order can select a subset of the antennas
                self._has_extra_antenna = True
            return None

        pending = self._pending_by_rnti.get(rnti)
        if port > self._cell.ue_port:  # only the port count matters, which determines the truncation offset
            if pending:
                pending.ue_port_count = max(pending.ue_port_count, min(port + 1, MAX_UE_PORTS))
            return None

        slot_time = _SlotTime(fields["frame"], fields.get("slot", fields.get("subframe", 0)))
        if pending and not self._continues_occasion(pending, slot_time, antenna, port):
            self._drop_pending_occasion(rnti)
        pending = self._pending_by_rnti.setdefault(rnti, _PendingOccasion(slot_time, event.stamp_ns))
        pending.ue_port_count = max(pending.ue_port_count, port + 1)
        if port == self._cell.ue_port:
            if antenna in pending.buffers:
                pending.has_duplicate_antenna = True
            pending.buffers[antenna] = fields[self._buffer_field_name]

        if len(pending.buffers) == len(self._cell.antenna_indices):
            return self._complete_occasion(rnti)
        if len(self._pending_by_rnti) > MAX_PENDING_OCCASIONS:
            self._drop_pending_occasion(next(iter(self._pending_by_rnti)))
        return None

    def _continues_occasion(self, pending: _PendingOccasion, slot_time: _SlotTime, antenna: int, port: int) -> bool:
        """Check whether an event with `slot_time`, `antenna` and `port` belongs to `pending`.

        Occasions have no end marker and several can share a frame, but the antenna numbers ascend within each.
        """
        is_first_event = antenna == min(self._cell.antenna_indices) and port == 0
        is_ascending = antenna >= max(pending.buffers, default=0)
        return slot_time == pending.slot_time and is_ascending and not is_first_event

    def _drop_pending_occasion(self, rnti: int) -> None:
        """Discard the incomplete occasion of `rnti`, and count the most specific reason."""
        pending = self._pending_by_rnti.pop(rnti)
        if pending.ue_port_count <= self._cell.ue_port:
            reason = DropReason.NO_UE_PORT
        elif self._has_multiple_antennas:
            reason = DropReason.INCOMPLETE
        else:
            reason = DropReason.ANTENNA_0_ONLY
        self._drop_counts[reason] += 1

    def _complete_occasion(self, rnti: int) -> SrsOccasion:
        """Convert the pending occasion of `rnti` to CSI, or raise OccasionDroppedError."""
        pending = self._pending_by_rnti.pop(rnti)
        if self._has_extra_antenna:
            self._has_extra_antenna = False
            raise OccasionDroppedError(DropReason.MORE_ANTENNAS)
        if pending.has_duplicate_antenna:
            raise OccasionDroppedError(DropReason.DUPLICATED_ANTENNA)
        buffers = [pending.buffers[antenna] for antenna in self._cell.antenna_indices]
        pilot_subcarriers, samples = extract_pilots(buffers, self._cell, self._event_order)
        symbols, has_uncertain_offset = self._corrector.remove_offset(samples, pending.ue_port_count)
        radio = create_pilot_radio(self._cell, pilot_subcarriers)
        csi = average_symbols(symbols)
        min_energy = TRUNCATION_PARAMETERS.min_rms**2 * csi.size  # Σ |h|², in squared int16 steps
        is_too_weak = has_uncertain_offset or bool(np.vdot(csi, csi).real < min_energy)
        return SrsOccasion(rnti, Snapshot(pending.stamp_ns, csi, radio, self._cell.timing), is_too_weak)
