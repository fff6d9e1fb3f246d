"""The timing and the mounting of a batch of snapshots, as arrays for the kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.core.snapshot import Snapshot

ROW_CACHE_SIZE = 256  # distinct combinations of timing and mounting. Assumed.
NEGATIVE_DELAY_FRACTION = 0.25  # of the delay period, which is read as negative delays and not as long ones. Assumed.


@dataclass(frozen=True, eq=False)
class SnapshotMetadata(ArrayBatch):
    """What is known of each snapshot besides its CSI. Rows are cached, so the arrays must not be modified."""

    has_toa_range: BoolArray  # [snapshots] whether the delay gives the range
    delay_offset_s: FloatArray  # [snapshots] the delay minus the time of flight; NaN for `Timing.UNKNOWN`
    path_length_factor: FloatArray  # [snapshots] `Timing.path_length_factor`
    ue_z_m: FloatArray  # [snapshots] `Mounting.ue_z_m`; NaN without a mounting
    axes: FloatArray  # [snapshots, 3, 3] `Mounting.axes`; level without a mounting

    @classmethod
    def from_snapshots(cls, snapshots: Sequence[Snapshot], learned_offset_s: float | None = None) -> SnapshotMetadata:
        """Collect the metadata of `snapshots`. A site model's `learned_offset_s` overrides their delay offsets."""
        rows = []
        for snapshot in snapshots:
            offset_s, has_toa_range = snapshot.resolve_delay_offset(learned_offset_s)
            rows.append(_create_row(offset_s, has_toa_range, snapshot.timing.path_length_factor, snapshot.mounting))
        return rows[0] if len(rows) == 1 else SnapshotMetadata.concatenate(rows)

    def compute_range_m(self, delay_s: FloatArray, period_s: float) -> FloatArray:
        """Return c (τ - `delay_offset_s`) / `path_length_factor` for `delay_s` τ, [snapshots, paths].

        Delays are ambiguous by `period_s`, so `wrap_flight_time` applies.
        """
        return _compute_ranges(delay_s, self.delay_offset_s, self.path_length_factor, period_s, SPEED_OF_LIGHT_M_PER_S)


@lru_cache(maxsize=ROW_CACHE_SIZE)
def _create_row(
    offset_s: float | None, has_toa_range: bool, path_length_factor: int, mounting: Mounting | None
) -> SnapshotMetadata:
    """Return one snapshot's metadata, with NaN for an unknown `offset_s` and for the height without a `mounting`."""
    mounting = mounting or Mounting(math.nan)
    return SnapshotMetadata(
        has_toa_range=np.array([has_toa_range]),
        delay_offset_s=np.array([math.nan if offset_s is None else offset_s], float),
        path_length_factor=np.array([path_length_factor], float),
        ue_z_m=np.array([mounting.ue_z_m], float),
        axes=np.array([mounting.axes], float),
    )


@compile_subroutine
def wrap_flight_time(flight_time_s: float, period_s: float) -> float:
    """Wrap `flight_time_s`, which is ambiguous by `period_s` T, into [-T/4, 3T/4)."""
    margin_s = NEGATIVE_DELAY_FRACTION * period_s
    return (flight_time_s + margin_s) % period_s - margin_s


@compile_kernel
def _compute_ranges(
    delay_s: FloatArray, offset_s: FloatArray, path_length_factor: FloatArray, period_s: float, speed_m_per_s: float
) -> FloatArray:
    """Compute `SnapshotMetadata.compute_range_m` for `delay_s` and `period_s`, with each snapshot's `offset_s`."""
    range_m = np.empty(delay_s.shape)
    for snapshot in range(len(delay_s)):
        for path in range(delay_s.shape[1]):
            flight_time_s = wrap_flight_time(delay_s[snapshot, path] - offset_s[snapshot], period_s)
            range_m[snapshot, path] = flight_time_s * speed_m_per_s / path_length_factor[snapshot]
    return range_m
