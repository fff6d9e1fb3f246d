"""Measure how many SRS occasions of 273 resource blocks and 4 antennas one core handles in a second of CPU time.

make benchmark-srs_sources [OPTIONS="--occasions 1000"]

The inputs come from the tests' mocks. The files are in the page cache, so the speed of the disk is not measured.
"""

import argparse
import contextlib
import io
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from aerial_agent import TRACE_HEADER, MockAgent, encode_row, encode_srs_record
from ocudu_files import format_grid_entry, format_srs_entry
from srs_signals import START_NS, SoundingUe, compute_grid, create_cell_parameters
from threadpoolctl import threadpool_limits

from nr_positioning.cli.convert import convert_recording
from nr_positioning.sources.aerial.connection import AgentAddress, AgentConnection
from nr_positioning.sources.aerial.slot import AerialCellConfig
from nr_positioning.sources.occasion import SrsOccasion

RESOURCE_BLOCKS = 273
CELL_PARAMETERS = create_cell_parameters(RESOURCE_BLOCKS)
PERIOD_NS = 40_000_000
NOISE_STD = 0.1
SEND_PERIOD_S = 0.002
WIDEST_SRS = SoundingUe(comb=2, bandwidth_config=63, first_block=0)  # 1632 pilots


def measure_conversion(path: Path, occasion_count: int, log_path: Path | None = None) -> float:
    """Return the rate at which `convert` writes the `occasion_count` occasions of `path` and `log_path` to an .npz."""
    output_path = path.with_name("out.npz")
    start_s = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        convert_recording([path], output_path, log=log_path, **CELL_PARAMETERS)
    cpu_time_s = time.process_time() - start_s
    if f"Wrote {occasion_count} snapshots" not in output.getvalue():
        raise RuntimeError(f"expected {occasion_count} snapshots, but convert printed {output.getvalue()!r}")
    output_path.unlink()
    return occasion_count / cpu_time_s


def measure_trace(directory: Path, ue: Any, occasion_count: int) -> float:
    """Return the conversion rate of an Aerial trace in `directory` with `occasion_count` occasions of `ue`."""
    row = encode_row([ue], RESOURCE_BLOCKS, noise_std=NOISE_STD)
    path = directory / "run.trace"
    with path.open("wb") as file:
        file.write(TRACE_HEADER)
        for index in range(occasion_count):
            file.write(encode_srs_record([ue], RESOURCE_BLOCKS, START_NS + index * PERIOD_NS, row=row))
    return measure_conversion(path, occasion_count)


def measure_dump(directory: Path, ue: Any, occasion_count: int) -> float:
    """Return the conversion rate of a sparse OCUDU dump in `directory` with `occasion_count` occasions of `ue`."""
    grid = compute_grid([ue], RESOURCE_BLOCKS, noise_std=NOISE_STD)
    dump_path = directory / "rx_symbols.bin"
    log_path = directory / "gnb.log"
    with dump_path.open("wb") as dump, log_path.open("w") as log:
        for index in range(occasion_count):
            stamp_ns = START_NS + index * PERIOD_NS
            log.write(format_srs_entry(ue, stamp_ns) + format_grid_entry(stamp_ns, index * grid.size, grid.size))
            for antenna, symbols in enumerate(grid):
                dump.seek(index * grid.nbytes + antenna * symbols.nbytes + ue.first_symbol * symbols[0].nbytes)
                dump.write(symbols[ue.first_symbol].tobytes())
    return measure_conversion(dump_path, occasion_count, log_path)


def measure_agent(ue: Any, occasion_count: int) -> float:
    """Return the rate at which the reading thread estimates `occasion_count` occasions of `ue` from a mock E3 agent."""
    row = encode_row([ue], RESOURCE_BLOCKS, noise_std=NOISE_STD)
    stop_event = threading.Event()
    with contextlib.closing(MockAgent(row_count=40)) as agent:

        def send_slots() -> None:
            """Announce slots until `stop_event` is set."""
            while not stop_event.wait(SEND_PERIOD_S):
                agent.send_slot([ue], RESOURCE_BLOCKS, row=row)

        address = AgentAddress("127.0.0.1", *agent.bridge_parameters.values())
        sender = threading.Thread(target=send_slots, daemon=True)
        with contextlib.closing(AgentConnection(address, AerialCellConfig(**CELL_PARAMETERS))) as connection:
            sender.start()
            estimated_count = 0
            start_s = time.thread_time()
            for occasion in connection.receive_occasions(Counter(), stop_event):
                if not isinstance(occasion, SrsOccasion):
                    raise RuntimeError(f"an occasion was dropped as {occasion.reason}")
                estimated_count += 1
                if estimated_count == occasion_count:
                    stop_event.set()
            cpu_time_s = time.thread_time() - start_s
            sender.join()
    return estimated_count / cpu_time_s


def main() -> None:
    """Print the rate of each source for each number of UE ports."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--occasions", type=int, default=1000)
    occasion_count = parser.parse_args().occasions
    threadpool_limits(1)
    print("UE ports  Aerial trace  OCUDU dump  Aerial live  (occasions for each second of CPU time)")
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        measure_trace(directory, WIDEST_SRS, 1)  # imports the modules that convert needs
        for port_count in (1, 2, 4):
            ue = replace(WIDEST_SRS, port_count=port_count)
            trace_rate = measure_trace(directory, ue, occasion_count)
            dump_rate = measure_dump(directory, ue, occasion_count)
            print(f"{port_count:8}  {trace_rate:12.0f}  {dump_rate:10.0f}  {measure_agent(ue, occasion_count):11.0f}")


if __name__ == "__main__":
    main()
