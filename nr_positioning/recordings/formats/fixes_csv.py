"""Writing fixes.csv, which has one row per snapshot. docs/recordings.md describes its columns."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.recordings.output_paths import check_output_replaceable

_HEADER_PREFIX = "stamp_ns,x,y,cov_xx,cov_xy,cov_yy,angle_rad,range_m,valid"  # identifies an earlier output
_HEADER = f"{_HEADER_PREFIX},bearing_only,snr_db,reason"


def write_fixes_csv(fixes: Iterable[Fix], output_path: Path, has_gnb_column: bool = False) -> Counter[Reason | None]:
    """Write `fixes` atomically to `output_path`, and return their count by reason. None counts the valid fixes.

    With `has_gnb_column`, each row ends with the name of its gNB.
    """
    check_output_replaceable(output_path, _HEADER_PREFIX.encode())
    reason_counts: Counter[Reason | None] = Counter()
    with write_atomically(output_path) as temporary_path, temporary_path.open("w") as file:
        file.write(f"{_HEADER},gnb\n" if has_gnb_column else f"{_HEADER}\n")
        for fix in fixes:
            x, y, _ = fix.position_m.tolist()
            (cov_xx, cov_xy), (_, cov_yy) = fix.covariance_m2.tolist()
            gnb_field = f",{fix.gnb}" if has_gnb_column else ""
            file.write(
                f"{fix.stamp_ns},{x},{y},{cov_xx},{cov_xy},{cov_yy},{fix.angle_rad},{fix.range_m},{fix.valid:d},"
                f"{int(fix.bearing_only)},{fix.snr_db:.1f},{fix.reason or ''}{gnb_field}\n"
            )
            reason_counts[fix.reason] += 1
    return reason_counts


def format_reason_counts(reason_counts: Counter[Reason | None]) -> str:
    """Format `reason_counts` as one line for the valid fixes and one for each reason, the most frequent first."""
    lines = [f"{reason_counts[None]} of {reason_counts.total()} fixes are valid."]
    lines += [f"  {count} {reason}: {reason.explanation}" for reason, count in reason_counts.most_common() if reason]
    return "\n".join(lines)
