"""The calibration corrections as JSON, with which a restarted node or a replay starts.

The document is {"model": model id, "corrections": {gNB name: correction}}, where null means the trained calibration.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.monitor import CalibrationMonitor
from nr_positioning.estimation.integrity.recalibration import MAX_YAW_OFFSET_RAD
from nr_positioning.estimation.model.model import Model

# A file with a larger delay or phase is corrupt. Both limits are assumed.
MAX_STORED_DELAY_S = 1.0
MAX_STORED_PHASE_RAD = 1e6  # a drift accumulates without wrapping


class CorrectionStore:
    """The file at `path` with the corrections of the gNBs of `model`. A file for another model is ignored.

    Attributes:
        corrections: The file's content by gNB name. It is empty if the file is missing, corrupt or for another model.
    """

    def __init__(self, path: Path, model: Model) -> None:
        self._path = path
        self._model = model
        self.corrections: dict[str, CalibrationCorrection] = {}
        with suppress(OSError):
            self.corrections = parse_corrections(path.read_bytes(), model) or {}

    def save_corrections(self, monitors: Mapping[str, CalibrationMonitor]) -> None:
        """Replace the file if a correction in `monitors`, by gNB name, has changed. Raise `OSError` if that fails."""
        corrections = merge_corrections(self.corrections, monitors)
        if corrections == self.corrections:
            return
        with write_atomically(self._path) as temporary_path:
            temporary_path.write_text(format_corrections(corrections, self._model, gnbs=corrections))
        self.corrections = corrections


def merge_corrections(
    stored_corrections: Mapping[str, CalibrationCorrection], monitors: Mapping[str, CalibrationMonitor]
) -> dict[str, CalibrationCorrection]:
    """Return the corrections in effect by gNB: those of `monitors`, and `stored_corrections` for the other gNBs."""
    corrections = {gnb: correction for gnb, correction in stored_corrections.items() if gnb not in monitors}
    for gnb, monitor in monitors.items():
        if monitor.online_calibrator and monitor.online_calibrator.correction:
            corrections[gnb] = monitor.online_calibrator.correction
    return corrections


def format_corrections(corrections: Mapping[str, CalibrationCorrection], model: Model, gnbs: Iterable[str]) -> str:
    """Return the JSON document with an entry for each of `gnbs`, from the `corrections` of `model`."""
    entries = {gnb: _encode_correction(corrections[gnb]) if gnb in corrections else None for gnb in gnbs}
    return json.dumps({"model": model.id, "corrections": entries})


def parse_corrections(document: str | bytes, model: Model) -> dict[str, CalibrationCorrection] | None:
    """Return the corrections in the JSON `document` by gNB, or None if it is corrupt or not for `model`."""
    try:
        content = json.loads(document)
        if content["model"] != model.id:
            return None
        return {
            gnb: _decode_correction(stored, model.gnb_models[gnb].radio.shape[0])
            for gnb, stored in dict(content["corrections"]).items()
            if stored is not None
        }
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def _encode_correction(correction: CalibrationCorrection) -> dict[str, Any]:
    return {
        "chain_phase_rad": correction.chain_phase_rad.tolist(),
        "chain_delay_s": correction.chain_delay_s.tolist(),
        "delay_offset_s": float(correction.delay_offset_s),
        "yaw_offset_rad": float(correction.yaw_offset_rad),
    }


def _decode_correction(stored: Mapping[str, Any], antenna_count: int) -> CalibrationCorrection:
    """Build a correction for `antenna_count` antennas from `stored`. Raise `ValueError` if a value is out of range."""
    correction = CalibrationCorrection(
        chain_phase_rad=np.array(stored["chain_phase_rad"], float).reshape(antenna_count),
        chain_delay_s=np.array(stored["chain_delay_s"], float).reshape(antenna_count),
        delay_offset_s=float(stored["delay_offset_s"]),
        yaw_offset_rad=float(stored["yaw_offset_rad"]),
    )
    is_in_range = (
        (abs(correction.chain_phase_rad) < MAX_STORED_PHASE_RAD).all()
        and (abs(np.append(correction.chain_delay_s, correction.delay_offset_s)) < MAX_STORED_DELAY_S).all()
        and abs(correction.yaw_offset_rad) < 2 * MAX_YAW_OFFSET_RAD  # drift tracking can pass the limit a little
    )
    if not is_in_range:
        raise ValueError(f"the stored correction is out of range: {stored}")
    return correction
