"""The conversion of any source's capture file to the recording of one UE."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nr_positioning.core.errors import RecordingError
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.recording import Recording
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.sources.association.rnti_table import format_rnti, parse_rnti
from nr_positioning.sources.cell import resolve_gnb_name
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.occasion import DroppedOccasion, Occasion
from nr_positioning.sources.snapshot_spool import SnapshotSpool

MAX_LISTED_RNTIS = 20  # In an error message. Assumed.
MAX_LISTED_DEFECTS = 5  # In an error message or a warning. Assumed.

type OccasionFilter = Callable[[int, int], bool]  # takes an RNTI and a stamp in ns

_logger = logging.getLogger(__name__)


@dataclass
class CaptureLosses:
    """The data of a capture that could not be used."""

    drop_counts: Counter[DropReason] = field(default_factory=Counter)
    defects: list[str] = field(default_factory=list)  # describes the first damaged parts of the file
    defect_count: int = 0

    def add_defect(self, description: str) -> None:
        """Count a damaged part of the file, and keep its `description` if it is among the first."""
        self.defect_count += 1
        if len(self.defects) < MAX_LISTED_DEFECTS:
            self.defects.append(description)

    def describe_causes(self) -> list[str]:
        """Return a clause for each reason for dropped occasions, and for each listed defect."""
        causes = [f"{count} dropped because {reason.explanation}" for reason, count in self.drop_counts.most_common()]
        causes += self.defects
        if self.defect_count > len(self.defects):
            causes.append(f"{self.defect_count - len(self.defects)} more parts are damaged")
        return causes


class Capture(NamedTuple):
    """A file of SRS occasions, in the format of any source."""

    path: Path
    # Yields the occasions of all UEs, and records its losses. It can skip the estimation of those that fail the filter.
    read_occasions: Callable[[CaptureLosses, OccasionFilter], Iterator[Occasion]]
    empty_remedy: str  # for an intact file without occasions


def open_capture(
    capture: Capture,
    site: Site | None = None,
    rntis: Sequence[str] = (),
    ue_id: str = "",
    gnb: str = "",
    occasion_filter: OccasionFilter | None = None,
    spool_directory: Path | None = None,
) -> Recording:
    """Open one UE's SRS occasions in `capture`. Their CSI is kept in a temporary file in `spool_directory`.

    Either `rntis`, in hexadecimal, or `occasion_filter` selects the UE. Neither is needed if the capture contains only
    one RNTI. The snapshots are labelled with `ue_id` and with `gnb`, which defaults to the only gNB of `site`. A
    truncated or damaged capture gives its complete occasions, and a warning.
    """
    site = site or Site()
    gnb = resolve_gnb_name(site, gnb)
    requested_rntis = _parse_rntis(rntis)

    def is_selected(rnti: int, stamp_ns: int) -> bool:
        """Check whether the occasion of `rnti` at `stamp_ns` belongs to the UE."""
        if occasion_filter:
            return occasion_filter(rnti, stamp_ns)
        return not rntis or rnti in requested_rntis

    losses = CaptureLosses()
    counts_by_rnti: Counter[int] = Counter()
    spool = SnapshotSpool(spool_directory)
    for snapshot in _read_snapshots(capture, is_selected, losses, counts_by_rnti):
        spool.add_snapshot(snapshot)
    if counts_by_rnti and not occasion_filter:
        _check_rntis(capture.path, counts_by_rnti, requested_rntis if rntis else None)
    stamps_ns = np.asarray(spool.stamps_ns)
    _report_losses(capture, len(stamps_ns), losses, has_any_occasion=bool(counts_by_rnti))
    counts_by_band = Counter((radio.carrier_hz, radio.bandwidth_hz) for radio in spool.radios)
    if len(counts_by_band) > 1:
        _report_bands(capture.path, counts_by_band)
    return Recording(
        partial(spool.read_snapshots, ue_id, gnb), len(stamps_ns), site, gnb, ue_id, raw_stamp_ns=stamps_ns
    )


def _read_snapshots(
    capture: Capture, is_selected: OccasionFilter, losses: CaptureLosses, counts_by_rnti: Counter[int]
) -> Iterator[Snapshot]:
    """Yield the usable snapshots of `capture` that pass `is_selected`, and add the unusable ones to `losses`.

    Count the occasions of all UEs in `counts_by_rnti`, except those that are too weak.
    """
    for occasion in capture.read_occasions(losses, is_selected):
        if isinstance(occasion, DroppedOccasion) or not occasion.is_too_weak:
            counts_by_rnti[occasion.rnti] += 1
        if not is_selected(occasion.rnti, occasion.stamp_ns):
            continue
        if isinstance(occasion, DroppedOccasion):
            losses.drop_counts[occasion.reason] += 1
        elif occasion.is_too_weak:
            losses.drop_counts[DropReason.TOO_WEAK] += 1
        else:
            yield occasion.snapshot


def _parse_rntis(texts: Sequence[str]) -> set[int]:
    """Parse the hexadecimal `texts`. If one is no RNTI, return the empty set, which `_check_rntis` rejects."""
    try:
        return set(map(parse_rnti, texts))
    except ValueError:
        return set()


def _check_rntis(path: Path, counts_by_rnti: Counter[int], requested_rntis: set[int] | None) -> None:
    """Raise RecordingError unless `requested_rntis` are among the `counts_by_rnti` of the capture `path`.

    If `requested_rntis` is None, the capture must contain only one RNTI.
    """
    rnti_list = ", ".join(
        f"{format_rnti(rnti)} ({count} occasions)" for rnti, count in counts_by_rnti.most_common(MAX_LISTED_RNTIS)
    )
    if requested_rntis is None:
        if len(counts_by_rnti) > 1:
            raise RecordingError(
                f"{path} holds the RNTIs {rnti_list}: choose with ",
                Setting.RNTIS,
                ", once for each RNTI that the UE had",
                path=path,
            )
    elif not requested_rntis or requested_rntis - counts_by_rnti.keys():
        message = Message(Setting.RNTIS, f" must name, in hexadecimal, one of the RNTIs in {path}: {rnti_list}")
        raise RecordingError(message, path=path)


def _report_losses(capture: Capture, occasion_count: int, losses: CaptureLosses, has_any_occasion: bool) -> None:
    """Log the `losses` of `capture`. Raise RecordingError if `occasion_count` is 0, or the cell has too few antennas.

    `has_any_occasion` says whether the capture contains an occasion of any UE, selected or not.
    """
    path = capture.path
    # OAI's first occasion completes before the events of its extra antennas arrive, so it is never dropped for them.
    if losses.drop_counts[DropReason.MORE_ANTENNAS] >= max(occasion_count, 1):
        raise RecordingError(f"{path}: {DropReason.MORE_ANTENNAS.explanation}", path=path)
    causes = "; ".join(losses.describe_causes())
    if not occasion_count:
        remedy = "all of its occasions belong to other UEs" if has_any_occasion else capture.empty_remedy
        raise RecordingError(f"{path} holds no whole SRS occasion: {causes or remedy}", path=path)
    if causes:
        _logger.warning("%s gives %d whole SRS occasions; %s", path, occasion_count, causes)


def _report_bands(path: Path, counts_by_band: dict[tuple[float, float], int]) -> None:
    """Warn that the SRS in `path` uses several bands. `counts_by_band` is keyed by their centre and width in Hz."""
    (centre_hz, width_hz), count = max(counts_by_band.items(), key=lambda item: item[1])
    _logger.warning(
        "the SRS in %s hops, or changes its bandwidth or comb: it has %d tone lists, of which the most frequent "
        "(%d occasions) spans %.1f MHz at %.2f MHz. Only a bag can hold them all, and a site model serves one band",
        path,
        len(counts_by_band),
        count,
        width_hz / 1e6,
        centre_hz / 1e6,
    )
