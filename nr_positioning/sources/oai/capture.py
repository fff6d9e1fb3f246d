"""Reading of the capture files that OAI's `record` tool writes."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.capture import Capture, CaptureLosses
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.occasions import OccasionAssembler
from nr_positioning.sources.oai.protocol import HEADER_BYTES, MAX_RECORD_BYTES, TraceParser, has_trace_header
from nr_positioning.sources.occasion import SrsOccasion


def is_oai_capture(path: Path) -> bool:
    """Check whether `path` is a file that has the suffix .raw or starts with a T tracer's event database."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".raw" or has_trace_header(file.read(HEADER_BYTES))


def create_oai_capture(path: Path, cell: OaiCellConfig) -> Capture:
    """Describe the file at `path`, which was recorded in `cell`. It is read up to its first damage."""
    return Capture(
        path,
        read_occasions=lambda losses, _is_selected: _read_occasions(path, cell, losses),
        empty_remedy=f"record with -on {cell.estimate.event_name} while a UE sends SRS",
    )


def _read_occasions(path: Path, cell: OaiCellConfig, losses: CaptureLosses) -> Iterator[SrsOccasion]:
    """Yield the occasions of all UEs of `cell` from `path`, and record drops and damage in `losses`."""
    parser = TraceParser()
    with path.open("rb") as file, closing(OccasionAssembler(cell, losses.drop_counts)) as assembler:
        try:
            while chunk := file.read(MAX_RECORD_BYTES):
                yield from filter(None, map(assembler.process_record, parser.parse_chunk(chunk)))
        except Refusal as error:
            losses.add_defect(str(error))
        else:
            if parser.parsed_bytes < file.tell():
                losses.add_defect(f"it is cut short inside the record at byte {parser.parsed_bytes}")
