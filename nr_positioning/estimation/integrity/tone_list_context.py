"""The part of the calibration monitor's data that is valid for one tone list only, because it holds sub-bands."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nr_positioning.core.fix import Reason
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.frontend.multipath import MultipathEstimator
from nr_positioning.estimation.frontend.subbands import Subbands
from nr_positioning.estimation.integrity.search_window import SearchWindow
from nr_positioning.estimation.model.model import GnbModel

DISCONTINUITY_REASONS = (Reason.TONE_ORDER, Reason.PHASE_STEP)  # of a step at the centre of the band

_EMPTY_CSI = np.empty(0, np.complex64)


class _WindowEntry(NamedTuple):
    """One informative update, as the batch search needs it."""

    snapshot: Snapshot  # without its CSI, to save memory
    raw_subbands: Subbands
    weight: float  # of its log-likelihood


class ToneListContext:
    """The `multipath_estimator` and the last `window_size` informative updates of one tone list.

    Discarding a context delays the next batch search, and changes neither the gNB's state nor its correction.
    """

    def __init__(self, multipath_estimator: MultipathEstimator, window_size: int) -> None:
        self.front_end = multipath_estimator.front_end
        self.multipath_estimator = multipath_estimator  # for corrected sub-bands; a yaw correction replaces it
        self.discontinuity_rates = dict.fromkeys(DISCONTINUITY_REASONS, 0.0)  # moving averages over the snapshots
        self.informative_update_count = 0  # since the latest alarm was raised or corrected
        self.next_search_update_count = 0  # the value of that count from which a batch search is due
        self._window: deque[_WindowEntry] = deque(maxlen=window_size)

    @property
    def window_length(self) -> int:
        """The number of updates in the search window."""
        return len(self._window)

    def add_informative_update(self, snapshot: Snapshot, raw_subbands: Subbands, weight: float) -> None:
        """Store `snapshot` with its `raw_subbands` and the `weight` of its log-likelihood for a batch search."""
        self._window.append(_WindowEntry(replace(snapshot, csi=_EMPTY_CSI), raw_subbands, weight))
        self.informative_update_count += 1

    def clear_window(self) -> None:
        """Discard the stored updates, because the array may have changed since they were measured."""
        self._window.clear()
        self.next_search_update_count = 0

    def build_window(self, model: GnbModel) -> SearchWindow:
        """Return an immutable copy of the stored updates, at least one, for a search against `model`."""
        snapshots, raw_subbands, weights = zip(*self._window, strict=True)
        return SearchWindow(
            model, self.front_end, list(snapshots), Subbands.concatenate(raw_subbands), np.array(weights)
        )
