"""Reading of OCUDU's dump of received resource grids.

The dump has no header. Each slot in it is complex64 [antennas, 14 symbols, subcarriers], and only the log says where.
Only the SRS symbols are read, so the memory use does not depend on the dump's size.
"""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from nr_positioning.core.errors import ConfigurationError, RecordingError
from nr_positioning.core.radio import MAX_ANTENNA_COUNT
from nr_positioning.sources.capture import Capture, CaptureLosses, OccasionFilter
from nr_positioning.sources.drop_reasons import OccasionDroppedError
from nr_positioning.sources.occasion import Occasion
from nr_positioning.sources.ocudu.log import BYTES_PER_SAMPLE, LoggedSlot, read_logged_slots
from nr_positioning.sources.srs.estimator import GridCellConfig, SrsEstimator
from nr_positioning.sources.srs.grid import ResourceGrid, SrsSlot
from nr_positioning.sources.srs.resource import SYMBOLS_PER_SLOT, SrsResource

COMPONENT_TYPE = "<f4"  # Specified by OCUDU: I or Q.
CHECKED_ENTRY_COUNT = 32  # The number of SRS entries whose power is compared with the dump's. Assumed.
MAX_POWER_ERROR_DB = 0.1  # Derived: twice the log's rounding error of 0.05 dB.


def create_ocudu_capture(dump_path: Path, log_path: Path, cell: GridCellConfig) -> Capture:
    """Describe the dump at `dump_path` with the log at `log_path`, which one run of the gNB in `cell` wrote."""
    for path in (dump_path, log_path):
        if not path.is_file():
            raise RecordingError(f"{path} is not a file: name OCUDU's dump and its log", path=path)
    return Capture(
        dump_path,
        read_occasions=partial(_read_occasions, dump_path, log_path, cell),
        empty_remedy=(
            f"{log_path} has no SRS entry for this cell. Name the uncompressed log of OCUDU 26.12, "
            "with periodic SRS and with phy_level set to info or debug, and check cell_id"
        ),
    )


def _read_occasions(
    dump_path: Path, log_path: Path, cell: GridCellConfig, losses: CaptureLosses, is_selected: OccasionFilter
) -> Iterator[Occasion]:
    """Yield the occasions of `cell` in `dump_path` and `log_path`, estimated if `is_selected`.

    Record damage in `losses`.
    """
    last_location = None
    with dump_path.open("rb", buffering=0) as dump:
        reader = DumpReader(dump.fileno(), log_path, cell)
        for logged_slot in read_logged_slots(log_path, losses):
            last_location = logged_slot.location or last_location
            yield from reader.estimate_slot(logged_slot, is_selected)
        reader.check_powers()
    dump_bytes = dump_path.stat().st_size
    if last_location and last_location.size:
        unlogged_count = (dump_bytes // BYTES_PER_SAMPLE - last_location.offset) // last_location.size - 1
        if unlogged_count > 0:
            losses.add_defect(f"{log_path} lacks the last {unlogged_count} slots: it is cut short, or from another run")


class DumpReader:
    """Estimates the channels of `cell` in the dump `file_descriptor`, for the slots of the log at `log_path`.

    Every run of a gNB logs the same offsets, so the log of another run would attribute one UE's pilots to another.
    The SRS powers that the log states must therefore be those in the dump.
    """

    def __init__(self, file_descriptor: int, log_path: Path, cell: GridCellConfig) -> None:
        self._file_descriptor = file_descriptor
        self._log_path = log_path
        self._cell = cell
        self._estimator = SrsEstimator(cell)
        self._logged_powers_db: list[float] = []
        self._power_errors_db: list[float] = []

    def estimate_slot(
        self, logged_slot: LoggedSlot, is_selected: OccasionFilter = lambda _rnti, _stamp_ns: True
    ) -> Iterator[Occasion]:
        """Yield the occasions of `logged_slot`, like `SrsEstimator.estimate_slot` with `is_selected`."""
        if not logged_slot.resources:
            return
        if self._cell.ue_port and logged_slot.has_assumed_ports:
            raise ConfigurationError(
                f"ue_port is {self._cell.ue_port}, but {self._log_path} does not state the UEs' ports: "
                "use port 0, or record with phy_level set to debug",
                parameter="ue_port",
            )
        slot = _create_slot(logged_slot, self._cell, self._file_descriptor)
        if len(self._power_errors_db) < CHECKED_ENTRY_COUNT:
            self._compare_powers(slot, logged_slot.power_db_by_rnti)
        else:
            self.check_powers()
        yield from self._estimator.estimate_slot(slot, is_selected)

    def check_powers(self) -> None:
        """Raise RecordingError if most of the compared powers differ between the log and the dump.

        A logged power that never varies is a placeholder, as in a test build without the SRS estimator.
        """
        mismatch_count = sum(1 for error_db in self._power_errors_db if error_db > MAX_POWER_ERROR_DB)
        if 2 * mismatch_count > len(self._power_errors_db) and len(set(self._logged_powers_db)) > 1:
            raise RecordingError(
                f"the SRS powers (epre) in {self._log_path} are not those in the dump: "
                "name the log of the run that wrote this dump, and check resource_blocks",
                path=self._log_path,
            )

    def _compare_powers(self, slot: SrsSlot, power_db_by_rnti: dict[int, float]) -> None:
        """Record the difference in dB between each logged power in `power_db_by_rnti` and that measured in `slot`."""
        for rnti, resource in slot.resources:
            power = _measure_power(slot, resource)
            if rnti in power_db_by_rnti and 0 < power < math.inf:
                self._logged_powers_db.append(power_db_by_rnti[rnti])
                self._power_errors_db.append(abs(10 * math.log10(power) - power_db_by_rnti[rnti]))


def _measure_power(slot: SrsSlot, resource: SrsResource) -> float:
    """Return the mean of |Y|² over all antennas and all pilots of `resource` in `slot`, which is OCUDU's EPRE.

    Return 0 if the dump does not hold them all.
    """
    if not slot.grid or resource.find_defect():
        return 0
    antenna_count = slot.grid.shape[0]
    combs = {port.subcarriers for port in resource.list_ports()}
    if not 1 < antenna_count <= MAX_ANTENNA_COUNT or max(comb.stop for comb in combs) > slot.subcarrier_count:
        return 0
    try:
        pilots = np.array(
            [slot.grid.read_pilots(tuple(range(antenna_count)), resource.symbols, comb) for comb in combs]
        )
    except OccasionDroppedError:
        return 0
    return float(np.vdot(pilots, pilots).real) / pilots.size


def _create_slot(logged_slot: LoggedSlot, cell: GridCellConfig, file_descriptor: int) -> SrsSlot:
    """Join `logged_slot` with its grid in the dump `file_descriptor`.

    The log states only the product of the antenna and subcarrier counts, so `cell` must supply the latter.
    """
    slot = SrsSlot(logged_slot.stamp_ns, logged_slot.sector, 0, None, tuple(logged_slot.resources))
    location = logged_slot.location
    if location is None or location.offset_bytes >= os.fstat(file_descriptor).st_size:
        return slot
    antenna_count, remainder = divmod(location.size, SYMBOLS_PER_SLOT * cell.subcarrier_count)
    shape = (antenna_count, SYMBOLS_PER_SLOT, cell.subcarrier_count)
    grid = ResourceGrid(file_descriptor, location.offset_bytes, COMPONENT_TYPE, shape, range(SYMBOLS_PER_SLOT))
    return slot._replace(subcarrier_count=0 if remainder else cell.subcarrier_count, grid=grid)
