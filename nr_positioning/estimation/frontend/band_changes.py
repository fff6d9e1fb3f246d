"""Recognition of an SRS that hops or changes its bandwidth, which the other checks would attribute to other causes."""

import math
from collections import OrderedDict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot

# The fraction of the listed band up to which sounded tones are a hop. Derived: a hop covers at most half of the band.
MAX_HOP_FRACTION = 0.5
# The reasons that a hop can cause. If the other tones hold noise, they depend on the hop's position and SNR.
HOP_REASONS = (
    Reason.MISSING_TONES,
    Reason.NO_SIGNAL,
    Reason.TONE_ORDER,
    Reason.PHASE_STEP,
    Reason.OUT_OF_RANGE,
    Reason.NO_DIRECT_PATH,
    Reason.UNCERTAIN,
)
# A block of tones is sounded if neighbouring tones have this coherence. Derived: noise exceeds it in a block of
# BLOCK_SAMPLE_COUNT samples with the probability exp(-64 * 0.5²) = 1e-7, and a signal does so above an SNR of 0 dB.
MIN_COHERENCE = 0.5
BLOCK_SAMPLE_COUNT = 64  # over all antennas. Assumed.
MAX_UE_COUNT = 1024  # Assumed: bounds the memory.
RADIO_CACHE_SIZE = 64  # Assumed.


class _BandLayout(NamedTuple):
    """The constants of one radio's band."""

    lowest_tone: int  # the index of the lowest frequency
    highest_tone: int
    band_hz: tuple[float, float]  # those two frequencies
    block_length: int  # in tones
    edge_tolerance_hz: float  # a block at the edge of a hop can count as sounded or not


class _BandHistory(NamedTuple):
    """The bands that one UE has sounded."""

    band_hz: tuple[float, float]  # the lowest and the highest sounded tone of its latest snapshot
    has_changed: bool


class BandChangeDetector:
    """Follows the band that each UE sounds, for CSI with a fixed tone list and zeros or noise on unused tones."""

    def __init__(self) -> None:
        self._history_by_ue: OrderedDict[tuple[str, str], _BandHistory] = OrderedDict()  # by gNB and UE id, LRU first

    def check_change(self, snapshot: Snapshot, reason: Reason | None) -> bool:
        """Record the band of `snapshot`, and check whether a hop explains the `reason` of its fix.

        A wide hop gives a valid fix. A band that is mostly empty is attributed to hopping only if it has changed.
        """
        radio = snapshot.radio
        if radio is None or snapshot.csi.shape != radio.shape:
            return False
        may_be_hop = reason is not None and reason in HOP_REASONS
        band_hz = _find_sounded_band(snapshot.csi, radio, may_hold_noise=may_be_hop)
        if band_hz is None:
            return False
        key = (snapshot.gnb, snapshot.ue_id)
        history = self._history_by_ue.pop(key, None) or _BandHistory(band_hz, has_changed=False)
        if band_hz != history.band_hz:
            edge_shift_hz = max(abs(band_hz[0] - history.band_hz[0]), abs(band_hz[1] - history.band_hz[1]))
            history = _BandHistory(band_hz, history.has_changed or edge_shift_hz > _get_layout(radio).edge_tolerance_hz)
        self._history_by_ue[key] = history
        if len(self._history_by_ue) > MAX_UE_COUNT:
            self._history_by_ue.popitem(last=False)

        if not may_be_hop or not history.has_changed:
            return False
        return band_hz[1] - band_hz[0] <= MAX_HOP_FRACTION * radio.bandwidth_hz + _get_layout(radio).edge_tolerance_hz


def _find_sounded_band(csi: ComplexArray, radio: Radio, may_hold_noise: bool) -> tuple[float, float] | None:
    """Return the frequencies of the lowest and the highest sounded tone of `radio` in `csi`, or None if there is none.

    `csi` is [antennas, tones]. A tone is sounded if it is nonzero at the first antenna. If all tones are nonzero and
    `may_hold_noise` is set, the unused ones may hold noise, so only those of `_find_coherent_tones` count as sounded.
    """
    layout = _get_layout(radio)
    if not may_hold_noise and csi.item(layout.lowest_tone) and csi.item(layout.highest_tone):  # of the first antenna
        return layout.band_hz  # without a pass over the tones
    with np.errstate(invalid="ignore"):  # corrupt CSI can hold signalling NaNs
        is_sounded = csi[0] != 0
    if may_hold_noise and is_sounded.all():
        is_sounded = _find_coherent_tones(csi, layout.block_length)
    sounded_hz = radio.frequency_hz[is_sounded]
    return (float(sounded_hz.min()), float(sounded_hz.max())) if len(sounded_hz) else None


@lru_cache(maxsize=RADIO_CACHE_SIZE)
def _get_layout(radio: Radio) -> _BandLayout:
    """Return the layout of the band of `radio`."""
    antenna_count, tone_count = radio.shape
    block_length = math.ceil(BLOCK_SAMPLE_COUNT / antenna_count)
    return _BandLayout(
        lowest_tone=int(radio.frequency_hz.argmin()),
        highest_tone=int(radio.frequency_hz.argmax()),
        band_hz=(float(radio.frequency_hz.min()), float(radio.frequency_hz.max())),
        block_length=block_length,
        edge_tolerance_hz=(block_length + 1) * radio.bandwidth_hz / tone_count,
    )


def _find_coherent_tones(csi: ComplexArray, block_length: int) -> BoolArray:
    """Return which tones of `csi` x, [antennas, tones], lie in a block of `block_length` that holds a channel.

    A channel changes little from tone to tone, so |Σ x[k+1] x*[k]| approaches Σ |x[k]|². For noise, it does not.
    If the remaining blocks are coherent when taken together, they hold a weak channel, and all tones are returned.
    """
    csi = csi.astype(complex)
    lag_product = csi[:, 1:] * csi[:, :-1].conj()
    block_starts = np.arange(max(lag_product.shape[1] // block_length, 1)) * block_length  # the last block is longer
    correlation = np.add.reduceat(lag_product.sum(axis=0), block_starts)
    energy = np.add.reduceat((csi.real**2 + csi.imag**2).sum(axis=0), block_starts)
    is_coherent = abs(correlation) > MIN_COHERENCE * energy
    if is_coherent.all():
        return np.ones(csi.shape[1], bool)
    is_remaining = np.convolve(is_coherent, np.ones(3))[1:-1] == 0  # an adjacent block can hold the edge of the hop
    min_joint_coherence = MIN_COHERENCE / math.sqrt(max(int(is_remaining.sum()), 1))  # as improbable for noise
    if abs(correlation[is_remaining].sum()) > min_joint_coherence * energy[is_remaining].sum():
        return np.ones(csi.shape[1], bool)
    return np.repeat(is_coherent, np.diff(block_starts, append=csi.shape[1]))


@lru_cache(maxsize=RADIO_CACHE_SIZE)
def describe_band_change(trained_radio: Radio, radio: Radio) -> str:
    """Return an error message if `radio` is `trained_radio` with another bandwidth, and otherwise an empty string.

    The arrays must be the same, and the narrower band must be centred within the wider one.
    """
    bandwidth_change_hz = abs(radio.bandwidth_hz - trained_radio.bandwidth_hz)
    is_nested = (
        abs(radio.carrier_hz - trained_radio.carrier_hz) < max(radio.bandwidth_hz, trained_radio.bandwidth_hz) / 2
    )
    if not is_nested or bandwidth_change_hz <= trained_radio.band_tolerance_hz:
        return ""
    if trained_radio.describe_array_differences(radio):
        return ""
    differences = "; ".join(trained_radio.describe_differences(radio))
    return (
        f"the SRS hops or has changed its bandwidth, so the model was trained for another radio; the CSI has "
        f"{differences}. Configure the band of the training run in the gNB, use the default model, "
        "or train one with: nr-positioning train RECORDING --out MODEL"
    )
