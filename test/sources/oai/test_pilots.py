"""Detection of the FFT size, the bin order and the SRS band, for the formats of OAI's releases."""

from dataclasses import replace

import numpy as np
import pytest
from oai_gnb import FIELDS_2025, LEAST_SQUARES_EVENT, START_NS, OaiRelease
from oai_streams import (
    CELL,
    SMALL_RELEASE,
    assert_single_path,
    compute_path_pilots,
    compute_pilot_frequencies_hz,
    locate_snapshots,
    parse_stream,
)

from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType, FftBinOrder

LEAST_SQUARES_CELL = replace(CELL, estimate=ChannelEstimateType.LEAST_SQUARES)
LEAST_SQUARES_RELEASE = OaiRelease(event_name=LEAST_SQUARES_EVENT, bin_order="dc_first")


def encode_stream(release, block_count):
    return release.encode_event_database() + release.encode_occasion(compute_path_pilots(release, block_count))


@pytest.mark.parametrize("bin_order", ["centred", "dc_first", "lowest_first"])
@pytest.mark.parametrize(
    ("resource_blocks", "fft_size", "block_count"),
    [(273, 4096, 272), (273, 6144, 272), (217, 3072, 216), (106, 2048, 104), (106, 1536, 104), (24, 384, 20)],
)
@pytest.mark.parametrize(("symbol_count", "port_count"), [(1, 1), (2, 4), (4, 2)])
def test_wideband_srs_is_recovered(bin_order, resource_blocks, fft_size, block_count, symbol_count, port_count):
    release = replace(SMALL_RELEASE, bin_order=bin_order, resource_blocks=resource_blocks, fft_size=fft_size)
    release = replace(release, symbol_count=symbol_count, port_count=port_count)
    cell = replace(CELL, resource_blocks=resource_blocks)

    (occasion,), drop_counts = parse_stream(encode_stream(release, block_count), cell)

    assert np.array_equal(occasion.snapshot.radio.frequency_hz, compute_pilot_frequencies_hz(release, block_count))
    assert_single_path(occasion.snapshot, port_count=port_count)
    assert (occasion.rnti, occasion.snapshot.stamp_ns, occasion.snapshot.timing) == (0x4601, START_NS, Timing.UNKNOWN)
    assert drop_counts == {}


@pytest.mark.parametrize(
    ("release", "block_count", "cell"),
    [
        pytest.param(OaiRelease(first_pilot_subcarrier=13), 272, CELL, id="comb_offset"),
        pytest.param(OaiRelease(comb=4, first_pilot_subcarrier=3), 272, replace(CELL, comb=4), id="comb_4"),
        pytest.param(OaiRelease(first_pilot_subcarrier=1800), 48, CELL, id="narrow"),
        pytest.param(
            OaiRelease(first_pilot_subcarrier=1800, bin_order="dc_first", fields=FIELDS_2025, event_id=23),
            48,
            CELL,
            id="narrow_without_port_field",
        ),
        pytest.param(
            OaiRelease(first_pilot_subcarrier=2400, bin_order="dc_first"),
            48,
            replace(CELL, bin_order=FftBinOrder.DC_FIRST),
            id="configured_bin_order",
        ),
        pytest.param(
            OaiRelease(fields=("port", "antenna", "new", "frame", "rnti"), event_id=599), 272, CELL, id="new_fields"
        ),
        pytest.param(LEAST_SQUARES_RELEASE, 48, LEAST_SQUARES_CELL, id="least_squares_dc_first"),
        pytest.param(
            replace(LEAST_SQUARES_RELEASE, first_pilot_subcarrier=120),
            48,
            LEAST_SQUARES_CELL,
            id="least_squares_band_offset",
        ),
        pytest.param(
            replace(LEAST_SQUARES_RELEASE, bin_order="lowest_first"),
            48,
            LEAST_SQUARES_CELL,
            id="least_squares_lowest_first",
        ),
    ],
)
def test_band_and_fields_are_detected(release, block_count, cell):
    (occasion,), _ = parse_stream(encode_stream(release, block_count), cell)

    assert np.array_equal(occasion.snapshot.radio.frequency_hz, compute_pilot_frequencies_hz(release, block_count))
    assert_single_path(occasion.snapshot)


def test_filter_tail_and_uninitialized_guard_bins_are_ignored():
    release = OaiRelease()
    bins = release.compute_fft_bins(compute_path_pilots(release, 272))
    band_start = (4096 - 12 * 273) // 2
    band_stop = band_start + 12 * 272
    bins[:, :, :band_start] = 77
    bins[:, :, band_stop : band_stop + 4] = 5

    (occasion,), _ = parse_stream(release.encode_event_database() + b"".join(release.encode_events(bins)))

    assert np.array_equal(occasion.snapshot.radio.frequency_hz, compute_pilot_frequencies_hz(release, 272))
    assert Radio.create_uniform().describe_differences(occasion.snapshot.radio) == []


@pytest.mark.parametrize("bin_order", ["dc_first", "lowest_first"])
def test_narrow_least_squares_srs_gives_frequency_and_angle(bin_order):
    release = replace(LEAST_SQUARES_RELEASE, bin_order=bin_order, first_pilot_subcarrier=12 * 60)
    pilots = compute_path_pilots(release, 48, direction_cosine=np.sin(np.radians(45)))
    noise = 17 * np.random.default_rng(0).normal(size=(4, 2 * pilots.shape[1])).view(complex)  # 42 dB SNR
    stream = release.encode_event_database() + release.encode_occasion(pilots + noise)

    (occasion,), _ = parse_stream(stream, LEAST_SQUARES_CELL)
    (fix,) = locate_snapshots([occasion.snapshot])

    assert occasion.snapshot.radio.frequency_hz[0] == 2.565e9 + (12 * 60 - 6 * 273) * 30e3
    assert fix.valid
    assert np.degrees(fix.angle_rad) == pytest.approx(45, abs=0.5)


@pytest.mark.parametrize("bin_order", ["dc_first", "lowest_first", "centred"])
@pytest.mark.parametrize(("resource_blocks", "fft_size"), [(273, 4096), (106, 2048), (106, 1536), (51, 1024)])
def test_narrow_srs_is_never_assigned_wrong_frequency(bin_order, resource_blocks, fft_size):
    estimate = ChannelEstimateType.SMOOTHED if bin_order == "centred" else ChannelEstimateType.LEAST_SQUARES
    cell = replace(CELL, resource_blocks=resource_blocks, estimate=estimate)
    release = replace(SMALL_RELEASE, event_name=estimate.event_name, bin_order=bin_order)
    release = replace(release, resource_blocks=resource_blocks, fft_size=fft_size)
    can_be_ambiguous = resource_blocks % 2 == 0 and estimate is ChannelEstimateType.LEAST_SQUARES

    for first_block in range(resource_blocks - 15):
        release = replace(release, first_pilot_subcarrier=12 * first_block + first_block % 2)
        stream = encode_stream(release, block_count=16)
        occasions, drop_counts = parse_stream(stream, cell)
        if can_be_ambiguous and not occasions:
            assert drop_counts == {DropReason.AMBIGUOUS_BIN_ORDER: 1}
            occasions, _ = parse_stream(stream, replace(cell, bin_order=FftBinOrder(bin_order)))

        assert np.array_equal(occasions[0].snapshot.radio.frequency_hz, compute_pilot_frequencies_hz(release, 16))


@pytest.mark.parametrize("port_count", [1, 4])
def test_symbols_of_other_hops_are_ignored(port_count):
    release = OaiRelease(port_count=port_count)
    first_hop = release.compute_fft_bins(compute_path_pilots(release, 68) / 300)
    both_hops = np.concatenate([first_hop, np.roll(first_hop, 12 * 136, axis=2)], axis=1)

    (expected,), _ = parse_stream(release.encode_event_database() + b"".join(release.encode_events(first_hop)))
    (occasion,), _ = parse_stream(release.encode_event_database() + b"".join(release.encode_events(both_hops)))

    assert np.array_equal(occasion.snapshot.csi, expected.snapshot.csi)
