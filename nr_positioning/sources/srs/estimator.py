"""The least-squares channel estimator for all sources that export received SRS symbols."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from nr_positioning.core.array_types import ComplexArray
from nr_positioning.core.clock_validation import MAX_STAMP_NS
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.sources.cell import CellConfig, create_pilot_radio
from nr_positioning.sources.drop_reasons import DropReason, OccasionDroppedError
from nr_positioning.sources.occasion import DroppedOccasion, Occasion, SrsOccasion, average_symbols
from nr_positioning.sources.srs.delay_gate import can_resolve, detect_signals, remove_other_signals
from nr_positioning.sources.srs.grid import ResourceGrid, SrsSlot
from nr_positioning.sources.srs.resource import CYCLIC_SHIFT_COUNT_BY_COMB, SrsResource, generate_sequence

ONLY_CELL = -1  # the `cell_id` that requires the source to have a single cell
MAX_CELL_ID = 1007  # Specified by TS 38.331, as PhysCellId: the largest physical cell id.
# The limits of the energy Σ |Y|² of an occasion's samples. Assumed: they keep the delay profile within float32's range.
MIN_ENERGY = 1e-24
MAX_ENERGY = 1e30
MAX_UES_PER_SLOT = 256  # Assumed: bounds the search for shared pilots.


@dataclass(frozen=True)
class GridCellConfig(CellConfig):
    """A cell of a source that exports resource grids, possibly along with those of other cells."""

    cell_id: Annotated[
        int,
        Field(
            ge=ONLY_CELL,
            le=MAX_CELL_ID,
            description="Aerial's physical cell id or OCUDU's sector. If -1, the gNB must have only one cell.",
        ),
    ] = ONLY_CELL


class _PortPlan(NamedTuple):
    """What the estimation of one port's channel needs, apart from the samples."""

    subcarriers: range
    conjugate_sequence: ComplexArray  # [pilots]
    other_delays: tuple[float, ...]  # of the other signals on these pilots, as fractions of the delay period


class SrsEstimator:
    """Estimates the channels of the UEs in `cell`, from one stream of slots."""

    def __init__(self, cell: GridCellConfig) -> None:
        self._cell_ids: set[int] = set()
        self._cell = cell

    def estimate_slot(
        self, slot: SrsSlot, is_selected: Callable[[int, int], bool] = lambda _rnti, _stamp_ns: True
    ) -> Iterator[Occasion]:
        """Yield an occasion for each UE in `slot`, unless that belongs to another cell.

        An occasion for whose RNTI and stamp `is_selected` is false is dropped as UNKNOWN_RNTI, at no cost. Raise
        ConfigurationError if the stream has several cells and none is selected, since their RNTIs are unrelated.
        """
        self._cell_ids.add(slot.cell_id)
        if self._cell.cell_id == ONLY_CELL and len(self._cell_ids) > 1:
            raise ConfigurationError(
                f"the gNB has the cells {', '.join(map(str, sorted(self._cell_ids)))}: select one with cell_id",
                parameter="cell_id",
            )
        if self._cell.cell_id not in (ONLY_CELL, slot.cell_id):
            return
        for index, (rnti, _) in enumerate(slot.resources):
            occasion: Occasion = DroppedOccasion(rnti, slot.stamp_ns, DropReason.UNKNOWN_RNTI)
            if is_selected(rnti, slot.stamp_ns):
                try:
                    occasion = self._estimate_occasion(slot, index)
                except OccasionDroppedError as error:
                    occasion = DroppedOccasion(rnti, slot.stamp_ns, error.reason)
            yield occasion

    def _estimate_occasion(self, slot: SrsSlot, index: int) -> SrsOccasion:
        """Estimate H(n) = Y(n) r*(n) for the resource at `index` in `slot`, or raise OccasionDroppedError."""
        cell = self._cell
        rnti, resource = slot.resources[index]
        if defect := resource.find_defect():
            raise OccasionDroppedError(defect)
        grid = self._validate_slot(slot)
        if resource.blocks.stop > cell.resource_blocks:
            raise OccasionDroppedError(DropReason.WRONG_BAND)
        other_resources = tuple(other for _, other in (*slot.resources[:index], *slot.resources[index + 1 :]))
        plan = _plan_port(resource, cell.ue_port, other_resources)

        pilots = grid.read_pilots(cell.antenna_indices, resource.symbols, plan.subcarriers)
        energy = np.vdot(pilots, pilots).real
        if not energy < MAX_ENERGY:
            raise OccasionDroppedError(DropReason.NOT_FINITE)
        if energy < MIN_ENERGY:
            raise OccasionDroppedError(DropReason.EMPTY)
        symbols: ComplexArray = pilots * plan.conjugate_sequence  # [antennas, symbols, pilots]
        has_signal = True  # without other signals, the estimator's front end detects noise
        if plan.other_delays:
            signals = detect_signals(symbols[:, 0], plan.other_delays)
            has_signal = signals.has_target_signal
            symbols = remove_other_signals(symbols, signals)
        radio = create_pilot_radio(cell, plan.subcarriers)
        snapshot = Snapshot(slot.stamp_ns, average_symbols(symbols), radio, cell.timing)
        return SrsOccasion(rnti, snapshot, is_too_weak=not has_signal)

    def _validate_slot(self, slot: SrsSlot) -> ResourceGrid:
        """Return the grid of `slot`. Raise OccasionDroppedError if it is missing or does not fit the cell."""
        cell = self._cell
        if not 0 <= slot.stamp_ns < MAX_STAMP_NS:
            raise OccasionDroppedError(DropReason.BAD_STAMP)
        if slot.grid is None:
            raise OccasionDroppedError(DropReason.MISSING_GRID)
        antenna_count, _, stored_subcarrier_count = slot.grid.shape
        if slot.subcarrier_count != cell.subcarrier_count or stored_subcarrier_count < cell.subcarrier_count:
            raise OccasionDroppedError(DropReason.WRONG_SIZE)
        if antenna_count == 1:
            raise OccasionDroppedError(DropReason.ANTENNA_0_ONLY)
        if antenna_count <= max(cell.antenna_indices):
            raise OccasionDroppedError(DropReason.INCOMPLETE)
        if antenna_count > len(cell.antenna_indices) and not cell.antenna_order:  # an order can select a subset
            raise OccasionDroppedError(DropReason.MORE_ANTENNAS)
        return slot.grid


@lru_cache(maxsize=256)
def _plan_port(resource: SrsResource, port_index: int, other_resources: tuple[SrsResource, ...]) -> _PortPlan:
    """Plan the estimation of port `port_index` of the valid `resource`, in a slot that also has `other_resources`.

    Raise OccasionDroppedError if there is no such port, or if a signal on its pilots is not orthogonal to it. Only the
    cyclic shifts of one sequence on one band are orthogonal: any other sequence would leak in as spurious paths.
    """
    ports = resource.list_ports()
    if port_index >= len(ports):
        raise OccasionDroppedError(DropReason.NO_UE_PORT)
    port = ports.pop(port_index)
    other_shifts = {other.cyclic_shift for other in ports if other.subcarriers == port.subcarriers}
    for other_resource in other_resources:
        if not other_resource.has_valid_layout or not _have_common_value(resource.symbols, other_resource.symbols):
            continue
        has_same_sequence = (
            other_resource.sequence_group == resource.sequence_group and not other_resource.find_defect()
        )
        for other in other_resource.list_ports():
            if not _have_common_value(port.subcarriers, other.subcarriers):
                continue
            if not has_same_sequence or other.subcarriers != port.subcarriers:
                raise OccasionDroppedError(DropReason.OVERLAPPING_SRS)
            other_shifts.add(other.cyclic_shift)
    if port.cyclic_shift in other_shifts:
        raise OccasionDroppedError(DropReason.OVERLAPPING_SRS)

    shift_count = CYCLIC_SHIFT_COUNT_BY_COMB[resource.comb]
    other_delays = tuple(sorted((port.cyclic_shift - shift) % shift_count / shift_count for shift in other_shifts))
    if other_delays and not can_resolve(other_delays, len(port.subcarriers)):
        raise OccasionDroppedError(DropReason.SHORT_SEQUENCE)
    sequence = generate_sequence(len(port.subcarriers), resource.sequence_group, port.cyclic_shift, resource.comb)
    return _PortPlan(port.subcarriers, sequence.conj(), other_delays)


def _have_common_value(first: range, second: range) -> bool:
    """Check whether `first` and `second` share a value. The smaller of their steps must divide the larger."""
    is_aligned = (first.start - second.start) % min(first.step, second.step) == 0
    return is_aligned and first[0] <= second[-1] and second[0] <= first[-1]
