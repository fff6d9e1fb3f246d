"""A writer of the resource grid dump and the log of OCUDU 26.12. It shares no code with the reader."""

import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from srs_signals import START_NS, compute_grid

PERIOD_NS = 40_000_000
LOG_BLOCK_BYTES = 4096


def format_prefix(stamp_ns, level):
    """Format the start of an entry for the slot at `stamp_ns`. The frame number wraps 20 ms after START_NS."""
    time = datetime.fromtimestamp(stamp_ns // 10**9, UTC).replace(microsecond=stamp_ns % 10**9 // 1000, tzinfo=None)
    slot = f"{((stamp_ns - START_NS) // 10**7 + 1022) % 1024}.8"
    return f"{time.isoformat(timespec='microseconds')} [PHY     ] [{level}] [{slot:>8}] "


def format_srs_entry(ue, stamp_ns, is_debug=False, sector=0, power_db=-9.0):
    subcarriers = sorted({int(index) % 12 for port in range(ue.port_count) for index in ue.list_subcarriers(port)})
    band = f"crb=[{ue.first_block}..{ue.first_block + ue.block_count}) re={{{subcarriers}}}"
    if ue.hopping_index < ue.bandwidth_index or ue.sequence_hopping:
        band = "crb=invalid re=invalid"
    symbols = f"symb=[{ue.first_symbol}, {ue.first_symbol + ue.symbol_count})"
    context = f"sector_id={sector} rnti={ue.rnti:#x}"
    lines = [
        f"{format_prefix(stamp_ns, 'D' if is_debug else 'I')}SRS: {context} {band} {symbols} "
        f"sequence_id={ue.sequence_id} t_align=+1.0ns epre={power_db:+.1f}dB rsrp=-9.5dB "
        "noise_var=-30.0dB doa=NA t=41.0us"
    ]
    if is_debug:
        lines += [context, "ports=[0, 1, 2, 3]", f"nof_antenna_ports={ue.port_count}", symbols]
        lines += [f"bandwidth_index={ue.bandwidth_index}", f"comb_size={ue.comb}", f"comb_offset={ue.comb_offset}"]
        lines += [f"cyclic_shift={ue.cyclic_shift}", f"freq_hopping={ue.hopping_index}"]
        lines += [f"hopping={ue.sequence_hopping}", "periodicity=na", "H=[]"]
    return "\n  ".join(lines) + "\n"


def format_grid_entry(stamp_ns, offset, size, sector=0):
    return f"{format_prefix(stamp_ns, 'I')}RX_SYMBOL: sector={sector} offset={offset} size={size}\n"


def format_slot_entries(ues, stamp_ns, grid, is_debug=False):
    """Format the SRS entries of `ues`, with the mean power of each one's pilots in `grid`."""
    entries = []
    for ue in ues:
        subcarriers = np.unique([ue.list_subcarriers(port) for port in range(ue.port_count)])
        pilots = grid[:, ue.first_symbol : ue.first_symbol + ue.symbol_count, subcarriers]
        entries.append(format_srs_entry(ue, stamp_ns, is_debug, power_db=10 * np.log10(np.mean(abs(pilots) ** 2))))
    return entries


class MockOcudu:
    """A running gNB, with its dump and its block-buffered log in a new directory on a tmpfs."""

    def __init__(self, resource_blocks=51):
        self.directory = Path(tempfile.mkdtemp(dir="/dev/shm"))
        self.dump_path = self.directory / "rx_symbols.bin"
        self.log_path = self.directory / "gnb.log"
        self.bridge_parameters = {"dump_path": str(self.dump_path), "log_path": str(self.log_path)}
        self._resource_blocks = resource_blocks
        self._stamp_ns = START_NS
        self._open_files()

    def send_slot(self, ues, stamp_ns=None, is_debug=False):
        """Write a slot of `ues`, by default one period after the previous one, and return its stamp."""
        self._stamp_ns = stamp_ns or self._stamp_ns + PERIOD_NS
        grid = compute_grid(ues, self._resource_blocks)
        entries = format_slot_entries(ues, self._stamp_ns, grid, is_debug)
        entries.insert(1, format_grid_entry(self._stamp_ns, self._dump.tell() // 8, grid.size))
        self._dump.write(grid.tobytes())
        self.write_log("".join(entries))
        return self._stamp_ns

    def write_log(self, text):
        """Append `text` to the log's buffer, and write its whole blocks."""
        self._log_buffer += text.encode()
        size_bytes = len(self._log_buffer) // LOG_BLOCK_BYTES * LOG_BLOCK_BYTES
        self._log.write(self._log_buffer[:size_bytes])
        self._log_buffer = self._log_buffer[size_bytes:]

    def simulate_restart(self):
        self._dump.close()
        self._log.close()
        self._open_files()

    def close(self):
        self._dump.close()
        self._log.close()
        shutil.rmtree(self.directory)

    def _open_files(self):
        self._log = self.log_path.open("wb", buffering=0)
        self._dump = self.dump_path.open("wb", buffering=0)
        self._log_buffer = b""


def write_ocudu_files(directory, slots, resource_blocks=51, is_debug=False, antenna_count=4, period_ns=PERIOD_NS):
    """Write `slots`, each a list of UEs, and return the paths of the dump and the log.

    A PRACH record precedes each grid, and the RX_SYMBOL entry has another position among each slot's entries.
    """
    dump_path = directory / "rx_symbols.bin"
    log_path = directory / "gnb.log"
    with dump_path.open("wb") as dump, log_path.open("w") as log:
        log.write('2026-09-21T14:13:19.000000 [ALL     ] [I] Task worker "rx_symb_print" started...\n')
        for index, ues in enumerate(slots):
            stamp_ns = START_NS + index * period_ns
            log.write(f"{format_prefix(stamp_ns, 'I')}RX_PRACH: sector=0 offset={dump.tell() // 8} size=139\n")
            dump.write(bytes(8 * 139))
            grid = compute_grid(ues, resource_blocks, antenna_count)
            entries = format_slot_entries(ues, stamp_ns, grid, is_debug)
            entries.insert(index % (len(ues) + 1), format_grid_entry(stamp_ns, dump.tell() // 8, grid.size))
            log.writelines(entries)
            dump.write(grid.tobytes())
        log.write("(END)")
    return dump_path, log_path
