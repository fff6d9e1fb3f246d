"""Decoding of Csi.msg, for the message classes of both rclpy and rosbags."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.errors import Refusal
from nr_positioning.core.radio import MAX_ANTENNA_COUNT, MAX_TONE_COUNT, Radio
from nr_positioning.core.snapshot import ARRAY_FRAME_SUFFIX, DEFAULT_GNB, Snapshot, Timing

TIMING_BY_CODE = (Timing.UNKNOWN, Timing.ONE_WAY, Timing.ROUND_TRIP)  # indexed by the TIMING_* constants of Csi.msg

_MAX_CACHED_LAYOUTS = 1024  # Assumed: bounds the memory of a CsiDecoder.
_MAX_CACHED_RADIOS = 16  # Assumed.
# The difference up to which two frequency steps are equal. Assumed: above the float64 resolution of a radio frequency,
# which is 1.5e-5 Hz at 100 GHz.
_SPACING_TOLERANCE_HZ = 1e-4
_PREFIX = struct.Struct("<4siI")  # CDR encapsulation header, stamp.sec, stamp.nanosec
_CDR_LITTLE_ENDIAN = b"\0\1"
_FLOAT32_BYTES = 4


@dataclass(frozen=True, eq=False)
class ToneRuns:
    """Tone frequencies as in Csi.msg: tone i of run r is at carrier_hz + run_offset_hz[r] + i tone_spacing_hz."""

    carrier_hz: float
    tone_spacing_hz: float
    run_offset_hz: FloatArray  # [runs]
    run_length: IntArray  # [runs]


class _ParsedRadio(NamedTuple):
    radio: Radio | None
    error_message: str = ""  # why the radio is unsupported; empty if it is valid or the message is merely corrupt


class _StaticFields(NamedTuple):
    """The fields of a Snapshot that all messages of one source have in common."""

    radio: Radio
    timing: Timing
    ue_id: str
    gnb: str


@lru_cache(maxsize=_MAX_CACHED_RADIOS)
def compute_tone_runs(radio: Radio) -> ToneRuns:
    """Split the tones of `radio`, without reordering them, wherever the frequency step differs from the median."""
    steps_hz = np.diff(radio.frequency_hz)
    spacing_hz = float(np.quantile(steps_hz, 0.5, method="lower"))
    is_run_start = np.r_[True, abs(steps_hz - spacing_hz) > _SPACING_TOLERANCE_HZ]
    start_indices = np.flatnonzero(is_run_start)
    run_length = np.diff(start_indices, append=len(radio.frequency_hz))
    return ToneRuns(radio.carrier_hz, spacing_hz, radio.frequency_hz[start_indices] - radio.carrier_hz, run_length)


def get_gnb_name(message: Any) -> str:
    """Return the gNB that the frame_id of the Csi `message` names, or the default name if it is empty."""
    return str(message.header.frame_id).removesuffix(ARRAY_FRAME_SUFFIX) or DEFAULT_GNB


def parse_csi_message(message: Any) -> Snapshot:
    """Convert the Csi `message` to a Snapshot without copying its samples.

    This never raises. A malformed message gives a snapshot with empty CSI, which yields an invalid fix.
    """
    has_valid_timing = message.timing < len(TIMING_BY_CODE)
    radio, error_message = _parse_radio(message) if has_valid_timing else _ParsedRadio(None)
    iq = np.asarray(message.iq, np.float32)
    if radio is not None and len(iq) == 2 * radio.shape[0] * radio.shape[1]:
        csi = iq.view(np.complex64).reshape(radio.shape)
    else:
        csi = np.empty((0,), np.complex64)
    return Snapshot(
        stamp_ns=message.header.stamp.sec * 10**9 + message.header.stamp.nanosec,
        csi=csi,
        radio=radio,
        timing=TIMING_BY_CODE[message.timing] if has_valid_timing else Timing.UNKNOWN,
        ue_id=message.ue_id,
        gnb=get_gnb_name(message),
        problem=error_message,
    )


class CsiDecoder:
    """Decodes serialized Csi messages, and skips the deserializer for a layout that it has already parsed.

    A message consists of a prefix with the stamp, the static fields, and the samples. Only the stamp and the samples
    change within one source, so the parsed static fields are cached by their bytes.

    `deserialize` converts bytes to a Csi message, or returns None.
    """

    def __init__(self, deserialize: Callable[[bytes], Any]) -> None:
        self._deserialize = deserialize
        self._sample_offsets: dict[int, int] = {}  # by message size
        self._static_fields: dict[tuple[int, bytes], _StaticFields] = {}  # by message size and serialized fields

    def __call__(self, data: bytes) -> Snapshot | None:
        """Return the snapshot in `data`, or None if `data` is not a Csi message."""
        sample_offset = self._sample_offsets.get(len(data), 0)  # 0 for a new size, which has no cached fields
        fields = self._static_fields.get((len(data), data[_PREFIX.size : sample_offset]))
        if fields and data.startswith(_CDR_LITTLE_ENDIAN):
            _, sec, nanosec = _PREFIX.unpack_from(data)
            csi = np.ndarray(fields.radio.shape, np.complex64, data, sample_offset)
            return Snapshot(sec * 10**9 + nanosec, csi, fields.radio, fields.timing, fields.ue_id, fields.gnb)

        message = self._deserialize(data)
        if message is None:
            return None
        snapshot = parse_csi_message(message)
        self._cache_layout(data, snapshot)
        return snapshot

    def _cache_layout(self, data: bytes, snapshot: Snapshot) -> None:
        """Cache the static fields of `snapshot` if `data` is little-endian and ends exactly with its samples."""
        if snapshot.radio is None or not snapshot.csi.size or not data.startswith(_CDR_LITTLE_ENDIAN):
            return
        is_aligned = len(data) % _FLOAT32_BYTES == 0  # otherwise other bytes follow the float32 samples
        if not is_aligned or not data.endswith(snapshot.csi.tobytes()):
            return
        if len(self._static_fields) == _MAX_CACHED_LAYOUTS:
            self._sample_offsets.clear()
            self._static_fields.clear()
        sample_offset = len(data) - snapshot.csi.nbytes
        self._sample_offsets[len(data)] = sample_offset
        key = (len(data), data[_PREFIX.size : sample_offset])
        self._static_fields[key] = _StaticFields(snapshot.radio, snapshot.timing, snapshot.ue_id, snapshot.gnb)


def _parse_radio(message: Any) -> _ParsedRadio:
    """Return the radio that the tone runs and the antenna positions of the Csi `message` describe.

    Its `radio` is None if they are inconsistent or unsupported.
    """
    run_count = len(message.run_length)
    if run_count != len(message.run_offset_hz) or not 0 < run_count <= MAX_TONE_COUNT:
        return _ParsedRadio(None)
    if len(message.antenna_positions) > MAX_ANTENNA_COUNT:
        return _ParsedRadio(None, f"the array has over {MAX_ANTENNA_COUNT} antennas: publish a subset of them")
    return _build_radio(
        message.carrier_hz,
        message.tone_spacing_hz,
        tuple(message.run_offset_hz.tolist()),
        tuple(message.run_length.tolist()),
        tuple((point.x, point.y, point.z) for point in message.antenna_positions),
    )


@lru_cache(maxsize=_MAX_CACHED_RADIOS)
def _build_radio(
    carrier_hz: float,
    spacing_hz: float,
    run_offsets_hz: tuple[float, ...],
    run_lengths: tuple[int, ...],
    antenna_positions_m: tuple[tuple[float, float, float], ...],
) -> _ParsedRadio:
    """Build a radio from `antenna_positions_m` and the tones `carrier_hz` + `run_offsets_hz`[r] + i `spacing_hz`.

    i is below `run_lengths`[r]. The arguments are hashable, so that equal messages get the same Radio object.
    """
    if sum(run_lengths) > MAX_TONE_COUNT:
        return _ParsedRadio(None, f"the CSI has over {MAX_TONE_COUNT} tones: publish every second one")
    with np.errstate(all="ignore"):  # corrupt values can overflow; Radio rejects the result
        runs_hz = [
            offset_hz + spacing_hz * np.arange(length)
            for offset_hz, length in zip(run_offsets_hz, run_lengths, strict=True)
        ]
        try:
            return _ParsedRadio(Radio(carrier_hz + np.concatenate(runs_hz), np.array(antenna_positions_m)))
        except Refusal as error:
            return _ParsedRadio(None, str(error))
