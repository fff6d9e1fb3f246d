"""Extraction of the SRS pilots from the FFT bins of an occasion.

OAI's events state neither the FFT size, nor the bin order, nor the SRS band. They are inferred from the buffer length
and from which bins are nonzero.
"""

from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import BoolArray, IntArray
from nr_positioning.sources.cell import MIN_RESOURCE_BLOCKS, SUBCARRIERS_PER_RESOURCE_BLOCK
from nr_positioning.sources.drop_reasons import DropReason, OccasionDroppedError
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.estimate_format import FftBinOrder

BYTES_PER_BIN = 4  # Specified by OAI: I and Q, as int16.
MIN_FFT_SIZES = (512, 384)  # Specified by OAI's nr_parms.c, with full and with three-quarter sampling.
SYMBOL_COUNTS = (1, 2, 4, 8)  # The numbers of SRS symbols that an event can hold. Assumed.
LEAST_SQUARES_ORDERS = (FftBinOrder.DC_FIRST, FftBinOrder.LOWEST_FIRST)  # up to 2026.w36, and from 2026.w37


@dataclass(frozen=True)
class BandDetectionParameters:
    """Tolerances for detecting the SRS band from the nonzero bins."""

    # The number of bins beyond each edge of the carrier that can be nonzero.
    # Assumed: covers the tail of OAI's smoothing filter and a comb offset.
    max_tail_bins: int = 8
    # The fraction of nonzero pilots above which a resource block is occupied. Assumed: more than a filter tail fills.
    min_pilot_fraction: float = 0.5
    # The fraction of the resource blocks between the band's edges that must be occupied.
    # Assumed: frequency-selective fading can round a few blocks to zero.
    min_block_fraction: float = 0.9


PARAMETERS = BandDetectionParameters()


def extract_pilots(buffers: list[bytes], cell: OaiCellConfig, event_order: FftBinOrder) -> tuple[range, IntArray]:
    """Return the pilots' subcarriers, counted from the carrier's lowest, and their int16 samples.

    The samples are [antennas, symbols, 2 · pilots], with I and Q interleaved. The band is that of the first symbol,
    and symbols in which a hopping SRS is on another band are omitted.
    `buffers` holds each antenna's FFT bins. `event_order` is the order that the event's fields imply, or AUTO.
    Raise OccasionDroppedError if the bins contain no usable SRS inside the carrier of `cell`.
    """
    fft_size = _infer_fft_size({len(buffer) for buffer in buffers}, cell)
    # One int32 holds a bin's I and Q: [antennas, symbols, FFT size].
    bins = np.frombuffer(b"".join(buffers), "<i4").reshape(len(buffers), -1, fft_size)
    is_nonzero = np.asarray(bins[:, 0].any(axis=0))  # [FFT size], in the first symbol on any antenna
    if not is_nonzero.any():
        raise OccasionDroppedError(DropReason.EMPTY)

    lowest_bin = _find_lowest_bin(is_nonzero, cell, event_order)
    is_subcarrier_nonzero = np.roll(is_nonzero, -lowest_bin)[: cell.subcarrier_count]  # from the carrier's lowest
    subcarriers = _find_pilot_subcarriers(is_subcarrier_nonzero, cell.comb)
    pilot_bins = np.arange(subcarriers.start, subcarriers.stop, subcarriers.step) + lowest_bin
    samples = bins.take(pilot_bins, axis=2, mode="wrap")
    if samples.shape[1] > 1:
        is_in_band = samples.any(axis=0).mean(axis=1) > PARAMETERS.min_pilot_fraction  # [symbols]
        is_in_band[0] = True
        samples = samples.compress(is_in_band, axis=1)
    distinct_antenna_count = len({antenna_samples.tobytes() for antenna_samples in samples})
    if distinct_antenna_count < len(samples):
        raise OccasionDroppedError(DropReason.DUPLICATED_ANTENNA)
    return subcarriers, samples.view("<i2")


def _infer_fft_size(buffer_lengths: set[int], cell: OaiCellConfig) -> int:
    """Return the FFT size that explains `buffer_lengths`, the distinct byte counts of the antennas' buffers.

    OAI doubles its FFT size until the carrier of `cell` fits, and concatenates the SRS symbols.
    """
    for fft_size in MIN_FFT_SIZES:
        while fft_size < cell.subcarrier_count:
            fft_size *= 2
        if any(buffer_lengths == {BYTES_PER_BIN * fft_size * symbol_count} for symbol_count in SYMBOL_COUNTS):
            return fft_size
    raise OccasionDroppedError(DropReason.WRONG_SIZE)


def _find_lowest_bin(is_nonzero: BoolArray, cell: OaiCellConfig, event_order: FftBinOrder) -> int:
    """Return the bin of the lowest subcarrier of `cell`, from the mask `is_nonzero`, [FFT size].

    The correct bin order leaves the guard bins, which lie outside the carrier, at zero. The expected order is tried
    first: `cell.bin_order` or, if that is AUTO, `event_order`. With AUTO, the other orders are tried next. A narrow SRS
    can fit several; then the resource block grid decides, on which both edges of an SRS lie. Raise
    OccasionDroppedError if no order fits, or more than one.
    """
    fft_size = len(is_nonzero)
    lowest_bins = {
        FftBinOrder.CENTRED: (fft_size - cell.subcarrier_count) // 2,
        FftBinOrder.DC_FIRST: fft_size - cell.subcarrier_count // 2,
        FftBinOrder.LOWEST_FIRST: 0,
    }
    # The guard bins without the smoothing filter's tails, counted from the bin of the lowest subcarrier.
    guard = slice(cell.subcarrier_count + PARAMETERS.max_tail_bins, fft_size - PARAMETERS.max_tail_bins)
    expected_order = event_order if cell.bin_order is FftBinOrder.AUTO else cell.bin_order

    def has_empty_guard(order: FftBinOrder) -> bool:
        """Check that all guard bins are zero if the bins are in `order`."""
        return not np.roll(is_nonzero, -lowest_bins[order])[guard].any()

    if expected_order is not FftBinOrder.AUTO and has_empty_guard(expected_order):
        return lowest_bins[expected_order]

    orders = []
    if cell.bin_order is FftBinOrder.AUTO:
        candidates = LEAST_SQUARES_ORDERS if event_order is FftBinOrder.AUTO else tuple(lowest_bins)
        orders = [order for order in candidates if has_empty_guard(order)]
    # Some builds with the centred order never write the bins below the band, which then hold arbitrary values.
    upper_guard = is_nonzero[lowest_bins[FftBinOrder.CENTRED] + guard.start :]
    may_be_centred = expected_order is FftBinOrder.CENTRED and not upper_guard.any()
    if len(orders) > 1 or may_be_centred:
        orders = [order for order in orders if _is_block_aligned(np.roll(is_nonzero, -lowest_bins[order]), cell.comb)]

    if len(orders) > 1:
        raise OccasionDroppedError(DropReason.AMBIGUOUS_BIN_ORDER)
    if orders:
        return lowest_bins[orders[0]]
    if may_be_centred:
        return lowest_bins[FftBinOrder.CENTRED]
    raise OccasionDroppedError(DropReason.WRONG_BAND)


def _is_block_aligned(is_nonzero: BoolArray, comb: int) -> bool:
    """Check that the band in `is_nonzero` starts and stops under `comb` subcarriers after a resource block boundary.

    `is_nonzero` is [FFT size], and begins at the carrier's lowest subcarrier.
    """
    subcarriers = np.flatnonzero(is_nonzero)
    return bool(
        subcarriers[0] % SUBCARRIERS_PER_RESOURCE_BLOCK < comb
        and (subcarriers[-1] + 1) % SUBCARRIERS_PER_RESOURCE_BLOCK < comb
    )


def _find_pilot_subcarriers(is_nonzero: BoolArray, comb: int) -> range:
    """Return every `comb`-th subcarrier of the occupied resource blocks, from the mask `is_nonzero`, [subcarriers].

    The band's first nonzero subcarrier gives the comb offset. Raise OccasionDroppedError if the occupied blocks are too
    few, or fill too little of the band that they span.
    """
    has_pilot = is_nonzero.reshape(-1, SUBCARRIERS_PER_RESOURCE_BLOCK // comb, comb).any(axis=2)  # [blocks, pilots]
    blocks = np.flatnonzero(has_pilot.mean(axis=1) > PARAMETERS.min_pilot_fraction)
    if len(blocks) < MIN_RESOURCE_BLOCKS:
        raise OccasionDroppedError(DropReason.WRONG_BAND)
    spanned_block_count = blocks[-1] - blocks[0] + 1
    if len(blocks) < PARAMETERS.min_block_fraction * spanned_block_count:
        raise OccasionDroppedError(DropReason.WRONG_BAND)
    band_start = SUBCARRIERS_PER_RESOURCE_BLOCK * int(blocks[0])
    band_stop = SUBCARRIERS_PER_RESOURCE_BLOCK * int(blocks[-1] + 1)
    comb_offset = int(is_nonzero[band_start:].argmax()) % comb
    return range(band_start + comb_offset, band_stop, comb)
