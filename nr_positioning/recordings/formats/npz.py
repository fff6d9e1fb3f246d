"""Reading and validating the exchange format (.npz or .mat), whose arrays docs/recordings.md lists."""

import difflib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from nr_positioning import site_file
from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.clock_validation import (
    MAX_STAMP_NS,
    NANOSECONDS_PER_UNIT,
    are_stamps_unset,
    detect_wrong_stamp_unit,
)
from nr_positioning.core.errors import RecordingError, Refusal
from nr_positioning.core.radio import MAX_ANTENNA_COUNT, MAX_TONE_COUNT, Radio
from nr_positioning.core.recording import Recording
from nr_positioning.core.site import MAX_ANTENNA_HEIGHT_M, MAX_GNB_HEIGHT_M, Site
from nr_positioning.core.snapshot import DEFAULT_GNB, Snapshot, Timing
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.core.zero_positions import compute_valid_pose_mask
from nr_positioning.recordings.formats.mat_arrays import MatArrayReader
from nr_positioning.recordings.formats.npz_arrays import NpzArrayReader
from nr_positioning.recordings.limits import MAX_POSE_COUNT, MAX_SNAPSHOT_COUNT
from nr_positioning.recordings.selection import NO_SOURCE, SourceSelection

_REQUIRED_ARRAYS = ("csi", "frequency_hz", "antenna_position_m")
_OPTIONAL_ARRAYS = (
    "stamp_ns",
    "timing",
    "site",
    "gnb",
    "ue_id",
    "ue_z_m",
    "position_m",
    "position_is_derived",
    "angle_rad",
    "odometry_stamp_ns",
    "odometry_pose",
    "reference_stamp_ns",
    "reference_pose",
)
_POSE_ARRAYS = {"odometry_pose", "reference_pose"}

_ZIP_MAGIC_BYTES = b"PK"
_MAX_TEXT_BYTES = 4 * site_file.MAX_FILE_SIZE_BYTES  # Derived: the largest site file in UTF-32, as NumPy stores text
_MAX_COORDINATE_M = 1000  # Assumed: a larger value is in another unit or frame
_MISSPELLING_SIMILARITY = 0.8  # Assumed: the difflib ratio from which an unknown array name gets a warning
_MAX_UNSCALED_EXPONENT = 40  # Assumed: powers of samples within 2^±40 have a wide margin in float32 (2^±126)
_MIN_EXPONENT = -1000  # Assumed: keeps the scale factor below the float64 limit of 2^1024

_log = logging.getLogger(__name__)


def is_exchange_file(path: Path, magic_bytes: bytes) -> bool:
    """Return whether `path`, which begins with `magic_bytes`, is a zip archive or a .mat file of any version."""
    return magic_bytes.startswith((_ZIP_MAGIC_BYTES, b"MATLAB")) or (path.suffix == ".mat" and bool(magic_bytes))


def open_exchange_file(path: Path, site: Site | None, selection: SourceSelection) -> Recording:
    """Validate the exchange file `path`, and return a Recording that streams its CSI.

    `site` replaces the stored site configuration. `selection` can supply names that the file lacks, and can disable
    the odometry or the ground truth with NO_SOURCE.
    """
    file = _ExchangeFile(path)
    requested_topics = {selection.csi_topic, selection.odometry, selection.reference} - {None, NO_SOURCE}
    if requested_topics:
        file.raise_error("an .npz has no topics: leave out the options that name one")
    radio = file.read_radio()
    timing = file.read_timing()
    stamp_ns = file.read_csi_stamps()
    snapshot_count = len(stamp_ns)
    file.validate_csi_header((snapshot_count, *radio.shape))

    site = site or file.read_stored_site()
    default_gnb = next(iter(site.gnbs)) if site and len(site.gnbs) == 1 else DEFAULT_GNB
    gnb = file.resolve_name("gnb", selection.gnb, default_gnb)
    ue_id = file.resolve_name("ue_id", selection.ue_id, "")
    site = site or file.build_site_from_ue_height(gnb)

    odometry = None
    reference = None
    position_m = None
    angle_rad = None
    if selection.odometry != NO_SOURCE:
        odometry = file.read_trajectory("odometry", site.frames.odom)
    if selection.reference != NO_SOURCE:
        reference = file.read_trajectory("reference", site.frames.map)
        # Derived positions are recomputed from the reference, so that another site file can correct them.
        if not {"position_is_derived", "reference_pose"} <= file.array_names:
            position_m = file.read_ground_truth("position_m", (snapshot_count, 3), _MAX_COORDINATE_M, "metres")
        angle_rad = file.read_ground_truth("angle_rad", (snapshot_count,), math.pi, "radians")

    def read_raw_snapshots() -> Iterator[Snapshot]:
        """Stream the rows of the array csi as snapshots, with stamps on the gNB's clock."""
        for row_stamp_ns, csi in zip(stamp_ns, file.arrays.iterate_rows("csi"), strict=True):
            yield Snapshot(int(row_stamp_ns), _convert_to_complex64(csi), radio, timing, ue_id, gnb)

    return Recording(
        read_raw_snapshots=read_raw_snapshots,
        snapshot_count=snapshot_count,
        site=site,
        gnb=gnb,
        ue_id=ue_id,
        odometry=odometry,
        reference=reference,
        position_m=position_m,
        angle_rad=angle_rad,
        raw_stamp_ns=stamp_ns,
    )


def _convert_to_complex64(csi: ComplexArray) -> ComplexArray:
    """Convert `csi` to complex64, after scaling it by a power of two if its magnitude is extreme.

    The overall gain of a snapshot carries no information, and this scaling is exact.
    """
    if csi.dtype.itemsize == np.dtype(np.complex64).itemsize:
        return csi.astype(np.complex64, copy=False)
    _, exponent = math.frexp(abs(csi).max())  # the largest magnitude is between 0.5 and 1 times 2^exponent
    with np.errstate(all="ignore"):
        if abs(exponent) > _MAX_UNSCALED_EXPONENT:
            csi = csi * 2.0 ** -max(exponent, _MIN_EXPONENT)
        return csi.astype(np.complex64)


class _ExchangeFile:
    """Validated access to the arrays of the exchange file `path`. Every error is a Refusal that names the array."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            is_npz = file.read(len(_ZIP_MAGIC_BYTES)) == _ZIP_MAGIC_BYTES
        known_names = {*_REQUIRED_ARRAYS, *_OPTIONAL_ARRAYS}
        self.path = path
        self.arrays = NpzArrayReader(path) if is_npz else MatArrayReader(path, known_names)
        self.array_names = self.arrays.array_names

        if missing_names := [name for name in _REQUIRED_ARRAYS if name not in self.array_names]:
            self.raise_error(
                f"the exchange format needs {', '.join(missing_names)}; "
                f"its arrays are {', '.join(sorted(self.array_names))}"
            )
        unknown_names = self.array_names - known_names
        for absent_name in set(_OPTIONAL_ARRAYS) - self.array_names:
            for similar_name in difflib.get_close_matches(absent_name, unknown_names, 1, _MISSPELLING_SIMILARITY):
                _log.warning("%s: the array %s is not read: should it be %s?", path, similar_name, absent_name)

    def raise_error(self, message: str) -> NoReturn:
        """Raise a Refusal with the file's path and `message`."""
        raise RecordingError(f"{self.path}: {message}", path=self.path)

    def validate_csi_header(self, expected_shape: tuple[int, ...]) -> None:
        """Check that csi is complex, not empty, and has `expected_shape`: snapshots, antennas, tones."""
        header = self.arrays.read_header("csi")
        if header.dtype.kind != "c":
            self.raise_error(f"csi must be complex, not {header.dtype}: save I + 1j * Q")
        if header.shape != expected_shape:
            self.raise_error(
                f"csi must be [snapshots, antennas, tones], which is {expected_shape} by stamp_ns, antenna_position_m "
                f"and frequency_hz, but its shape is {header.shape}"
            )
        if expected_shape[0] == 0:
            self.raise_error("it holds no snapshots")

    def read_radio(self) -> Radio:
        """Return the radio that frequency_hz and antenna_position_m describe."""
        frequency_hz = self._read_numbers("frequency_hz", MAX_TONE_COUNT)
        antenna_position_m = self._read_numbers("antenna_position_m", MAX_ANTENNA_COUNT, column_count=3)
        try:
            return Radio(frequency_hz.astype(float), antenna_position_m.astype(float))
        except Refusal as error:
            self.raise_error(str(error))

    def read_timing(self) -> Timing:
        """Return the timing mode, by default UNKNOWN. Spellings such as "One-Way" are accepted."""
        text = (self._read_text("timing") or Timing.UNKNOWN).lower().replace("-", "_").replace(" ", "_")
        if text not in list(Timing):
            self.raise_error(f"timing is {text!r}, but must be one of {', '.join(Timing)}")
        return Timing(text)

    def read_csi_stamps(self) -> IntArray:
        """Return stamp_ns, [snapshots]. A file without poses may omit it; row i is then stamped with i seconds."""
        if "stamp_ns" in self.array_names:
            return self._read_stamps("stamp_ns", MAX_SNAPSHOT_COUNT)
        if pose_names := sorted(self.array_names & _POSE_ARRAYS):
            self.raise_error(
                f"it has no stamp_ns, so the CSI cannot be aligned with {pose_names[0]}: give the time of each snapshot"
            )
        row_count = math.prod(self.arrays.read_header("csi").shape[:1])  # the first dimension; 1 for a scalar
        if row_count > MAX_SNAPSHOT_COUNT:
            self.raise_error(
                f"csi has {row_count} snapshots, over the limit of {MAX_SNAPSHOT_COUNT}: save a part of them"
            )
        return np.arange(row_count) * 10**9

    def resolve_name(self, array_name: str, selected: str | None, default: str) -> str:
        """Return the text in `array_name`, or else `selected`, or else `default`. The first two must not differ."""
        stored = self._read_text(array_name)
        if stored and selected not in (None, stored):
            self.raise_error(f"its {array_name} is {stored!r}, not {selected!r}: leave out that option")
        return stored or selected or default

    def read_stored_site(self) -> Site | None:
        """Parse the site file in the array site, if there is one."""
        text = self._read_text("site")
        return site_file.parse_site(text, f"{self.path}: site") if text else None

    def build_site_from_ue_height(self, gnb: str) -> Site:
        """Return a site with the level gNB `gnb` and the relative height ue_z_m, or an empty site without ue_z_m."""
        if "ue_z_m" not in self.array_names:
            return Site()
        ue_z_m = self._read_numbers("ue_z_m", max_row_count=1)
        if not len(ue_z_m) or not -MAX_GNB_HEIGHT_M <= ue_z_m[0] <= MAX_ANTENNA_HEIGHT_M:
            self.raise_error(f"ue_z_m is {ue_z_m}: give the height of the UE's antenna over the gNB, in metres")
        return Site.from_ue_height(float(ue_z_m[0]), gnb)

    def read_ground_truth(
        self, name: str, expected_shape: tuple[int, ...], max_magnitude: float, unit: str
    ) -> FloatArray | None:
        """Return the array `name`, or None. It must have `expected_shape` and lie within ±`max_magnitude` `unit`."""
        if name not in self.array_names:
            return None
        values = self._read_numbers(name, MAX_SNAPSHOT_COUNT, *expected_shape[1:]).astype(float)
        if values.shape != expected_shape:
            self.raise_error(
                f"{name} must have the shape {expected_shape}, one row for each snapshot, not {values.shape}"
            )
        if (abs(values) > max_magnitude).any():
            self.raise_error(f"{name} reaches {np.nanmax(abs(values)):.0f}: give it in {unit}, in the gNB frame")
        return values

    def read_trajectory(self, role: str, frame: str) -> Trajectory | None:
        """Return the valid poses of `role` ("odometry" or "reference") in `frame`, sorted by time, or None.

        The poses are (x, y, yaw). Those that are not finite, or are a driver's placeholder at x = y = 0, are dropped.
        """
        stamp_name = f"{role}_stamp_ns"
        pose_name = f"{role}_pose"
        if self.array_names.isdisjoint({stamp_name, pose_name}):
            return None
        if not self.array_names.issuperset({stamp_name, pose_name}):
            self.raise_error(f"{stamp_name} and {pose_name} belong together: give both")
        stamp_ns = self._read_stamps(stamp_name, MAX_POSE_COUNT)
        pose = self._read_numbers(pose_name, MAX_POSE_COUNT, column_count=3).astype(float)
        if len(stamp_ns) != len(pose):
            self.raise_error(f"{pose_name} has {len(pose)} rows, but {stamp_name} has {len(stamp_ns)}")

        finite_indices = np.flatnonzero(np.isfinite(pose).all(axis=1))
        sorted_indices = finite_indices[np.argsort(stamp_ns[finite_indices], kind="stable")]
        valid_indices = sorted_indices[compute_valid_pose_mask(pose[sorted_indices, :2])]
        return Trajectory(stamp_ns[valid_indices], pose[valid_indices], frame) if len(valid_indices) else None

    def _read_stamps(self, name: str, max_row_count: int) -> IntArray:
        """Return the array `name`, of at most `max_row_count` stamps, after checking that they are nanoseconds."""
        stamps = self._read_numbers(name, max_row_count)
        if nan_count := np.count_nonzero(np.isnan(stamps)):
            self.raise_error(f"{name} is unset (NaN) in {nan_count} rows: give their times, or leave them out")
        if not ((stamps >= 0) & (stamps < MAX_STAMP_NS)).all():
            self.raise_error(f"{name} must be nanoseconds since 1970 or since the start, and before 2038")
        if are_stamps_unset(stamps):
            message = f"{name} is unset, or only numbers the rows: give the time of each, in nanoseconds"
            if self.array_names & _POSE_ARRAYS:
                self.raise_error(message)
            _log.warning("%s: %s, or for static points leave it out", self.path, message)
        elif unit := detect_wrong_stamp_unit(stamps):
            self.raise_error(
                f"{name} seems to be in {unit}: multiply it by {NANOSECONDS_PER_UNIT[unit]:.0f} to give nanoseconds"
            )
        return (np.rint(stamps) if stamps.dtype.kind == "f" else stamps).astype(np.int64)

    def _read_numbers(self, name: str, max_row_count: int, column_count: int | None = None) -> NDArray[Any]:
        """Return the real array `name`, [rows] or [rows, `column_count`], with at most `max_row_count` rows.

        MATLAB's row and column vectors are accepted as [rows].
        """
        header = self.arrays.read_header(name)
        element_count = math.prod(header.shape)
        if header.dtype.kind not in "iuf":
            self.raise_error(f"{name} must hold real numbers, not {header.dtype}")
        if column_count:
            if header.shape[1:] != (column_count,):
                self.raise_error(f"{name} must have the shape [n, {column_count}], not {header.shape}")
        elif element_count not in (0, max(header.shape, default=1)):  # more than one axis is longer than 1
            self.raise_error(f"{name} must have the shape [n], not {header.shape}")
        row_count = element_count // (column_count or 1)
        if row_count > max_row_count:
            self.raise_error(f"{name} has {row_count} entries, over the limit of {max_row_count}: save a part of them")
        values = self.arrays.read_array(name)
        return values if column_count else values.ravel()

    def _read_text(self, name: str) -> str | None:
        """Return the single string or integer in the array `name` as stripped text, or None if it is absent."""
        if name not in self.array_names:
            return None
        header = self.arrays.read_header(name)
        if header.dtype.kind not in "SUiu" or math.prod(header.shape) != 1 or header.size_bytes > _MAX_TEXT_BYTES:
            self.raise_error(f"{name} must be one string, not {header.dtype} of shape {header.shape}")
        value = self.arrays.read_array(name).item()
        return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
