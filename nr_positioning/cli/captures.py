"""The inputs of `convert` that a gNB wrote: their formats, and the options that each format needs."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.recording import Recording
from nr_positioning.core.site import Site
from nr_positioning.recordings.reader import FormatOpener, is_recording
from nr_positioning.recordings.rosbag.bag_reader import read_magic_bytes
from nr_positioning.recordings.selection import SourceSelection
from nr_positioning.sources.aerial.slot import AerialCellConfig
from nr_positioning.sources.aerial.trace import create_aerial_capture, is_aerial_trace
from nr_positioning.sources.aerial.ue_map import UE_MAP_FILE_NAME, create_imsi_filter
from nr_positioning.sources.capture import open_capture
from nr_positioning.sources.cell import REQUIRED_CELL_PARAMETERS, CellConfig
from nr_positioning.sources.oai.capture import create_oai_capture, is_oai_capture
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.ocudu.dump import create_ocudu_capture
from nr_positioning.sources.srs.estimator import GridCellConfig

# The magic bytes of gzip and xz. Captures are read at arbitrary offsets, which these formats do not allow.
COMPRESSED_PREFIXES = (b"\x1f\x8b\x08", b"\xfd7zXZ")

_logger = logging.getLogger(__name__)


class CaptureOptions(NamedTuple):
    """The options of `convert` that apply only to captures."""

    cell_parameters: dict[str, Any]  # those that were given, by the name of their field in a CellConfig
    rntis: Sequence[str]
    imsi: str | None
    log_path: Path | None


class _CaptureFormat(Enum):
    """The kinds of capture. The value names one in a message."""

    OAI = "an OAI capture"
    AERIAL = "an Aerial trace"
    OCUDU = "an OCUDU dump"


def create_capture_opener(
    paths: Sequence[Path], options: CaptureOptions, site: Site | None, selection: SourceSelection, output_path: Path
) -> FormatOpener:
    """Return a function that opens the captures among `paths` with `options`, `site` and `selection`.

    Their CSI is spooled beside `output_path`, since /tmp can be in memory. Raise ConfigurationError if the options do
    not fit the files.
    """
    format_by_path = {path: kind for path in paths if (kind := _detect_format(path, bool(options.log_path)))}
    _check_options(paths, format_by_path, options, selection)
    spool_directory = next(directory for directory in output_path.absolute().parents if directory.is_dir())

    def open_if_capture(path: Path) -> Recording | None:
        """Open `path` if it is a capture. Return None for any other format."""
        capture_format = format_by_path.get(path)
        occasion_filter = None
        if capture_format is _CaptureFormat.OAI:
            capture = create_oai_capture(path, _create_cell(OaiCellConfig, options, capture_format))
        elif capture_format is _CaptureFormat.AERIAL:
            cell = _create_cell(AerialCellConfig, options, capture_format)
            capture = create_aerial_capture(path, cell)
            if options.imsi:
                occasion_filter = create_imsi_filter(path.with_name(UE_MAP_FILE_NAME), options.imsi, cell.tai_offset_ns)
        elif capture_format is _CaptureFormat.OCUDU and options.log_path:
            capture = create_ocudu_capture(
                path, options.log_path, _create_cell(GridCellConfig, options, capture_format)
            )
        else:
            return None
        return open_capture(
            capture, site, options.rntis, selection.ue_id or "", selection.gnb or "", occasion_filter, spool_directory
        )

    return open_if_capture


def _detect_format(path: Path, has_log: bool) -> _CaptureFormat | None:
    """Return the format of `path`, or None if it is not a capture.

    An OCUDU dump has no header. If the user named a log (`has_log`), any file that is neither an Aerial trace nor a
    recording is therefore taken for one.
    """
    if is_aerial_trace(path):
        return _CaptureFormat.AERIAL
    if has_log and path.is_file() and not is_recording(path):
        return _CaptureFormat.OCUDU
    return _CaptureFormat.OAI if is_oai_capture(path) else None


def _check_options(
    paths: Sequence[Path],
    format_by_path: dict[Path, _CaptureFormat],
    options: CaptureOptions,
    selection: SourceSelection,
) -> None:
    """Raise ConfigurationError unless `options` and `selection` fit `paths`, whose captures are in `format_by_path`."""
    formats = list(format_by_path.values())
    if not all(path.exists() for path in paths):
        return  # the reader reports a missing file
    for path in filter(None, [*paths, options.log_path] if any(options) else []):
        if path.is_file() and read_magic_bytes(path).startswith(COMPRESSED_PREFIXES):
            raise ConfigurationError(f"{path} is compressed: decompress it first, with gunzip or unxz")
    if not formats:
        if any(options):
            raise ConfigurationError(
                f"{paths[0]} is not an OAI capture or an Aerial trace: omit the options that describe one. "
                "An OCUDU dump needs --log"
            )
        return
    if missing_names := [name for name in REQUIRED_CELL_PARAMETERS if name not in options.cell_parameters]:
        raise ConfigurationError(f"{formats[0].value} does not describe its cell: give {_format_flags(missing_names)}")
    if selection.csi_topic and format_by_path.keys() == set(paths):
        raise ConfigurationError(f"{formats[0].value} has no topics: omit --csi-topic {selection.csi_topic}")
    if options.log_path and formats.count(_CaptureFormat.OCUDU) != 1:
        raise ConfigurationError("--log describes one OCUDU dump: name exactly one dump, or omit --log")
    if options.imsi and (options.rntis or set(formats) != {_CaptureFormat.AERIAL}):
        raise ConfigurationError("--imsi applies only to Aerial traces, and replaces --rnti: omit one of them")


def _create_cell[Cell: CellConfig](
    cell_class: type[Cell], options: CaptureOptions, capture_format: _CaptureFormat
) -> Cell:
    """Create a `cell_class` from `options`, and warn of those that do not apply to `capture_format`."""
    field_names = {field.name for field in fields(cell_class)}
    if ignored_names := [name for name in options.cell_parameters if name not in field_names]:
        _logger.warning("%s does not need %s, which is ignored", capture_format.value, _format_flags(ignored_names))
    return cell_class(**{name: value for name, value in options.cell_parameters.items() if name in field_names})


def _format_flags(names: Sequence[str]) -> str:
    """Format the parameter `names` as a list of command-line flags."""
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)
