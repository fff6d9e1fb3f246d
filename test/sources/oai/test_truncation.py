"""Removal of the truncation offset, for the fixed-point arithmetic of each OAI release, with default settings."""

from dataclasses import replace

import numpy as np
import pytest
from oai_gnb import LEAST_SQUARES_EVENT, START_NS, OaiRelease
from oai_streams import CELL, locate_snapshots, parse_stream

from nr_positioning.core.fix import Reason
from nr_positioning.sources.association.rnti_table import RntiTable
from nr_positioning.sources.client import SourceClient
from nr_positioning.sources.oai.connection import create_oai_source
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType

LEAST_SQUARES_CELL = replace(CELL, estimate=ChannelEstimateType.LEAST_SQUARES)
EACH_RELEASE = pytest.mark.parametrize(
    "release",
    [
        pytest.param(OaiRelease(), id="smoothed_w22"),
        pytest.param(OaiRelease(shifts_after_sum=True), id="smoothed_w45"),
        pytest.param(OaiRelease(event_name=LEAST_SQUARES_EVENT, bin_order="dc_first"), id="least_squares_w22"),
        pytest.param(OaiRelease(event_name=LEAST_SQUARES_EVENT, bin_order="lowest_first"), id="least_squares_w37"),
        pytest.param(
            OaiRelease(event_name=LEAST_SQUARES_EVENT, bin_order="lowest_first", shifts_after_sum=True),
            id="least_squares_w45",
        ),
    ],
)


def generate_pilots(release, level, noise, angle_deg=35, delay_samples=3.0, count=20):
    """Yield one path with a random phase, plus noise. `level` and `noise` are in int16 steps rms after despreading."""
    rng = np.random.default_rng(0)
    subcarriers = np.arange(0, 12 * 272, release.comb)
    steering = np.exp(1j * np.pi * np.sin(np.radians(angle_deg)) * np.arange(4))
    path = np.outer(steering, np.exp(-2j * np.pi * delay_samples * subcarriers / release.fft_size))
    for _ in range(count):
        unit_noise = rng.normal(size=(4, 2 * len(subcarriers))).view(complex) / np.sqrt(2)
        yield level * np.exp(2j * np.pi * rng.random()) * path + noise * np.sqrt(release.port_count) * unit_noise


def assemble_stream(release, pilot_sequence):
    """Return the occasions of one stream that carries `pilot_sequence`."""
    release = replace(release, event_count=4, event_id=2)
    cell = LEAST_SQUARES_CELL if release.event_name == LEAST_SQUARES_EVENT else CELL
    records = [
        release.encode_occasion(pilots, stamp_ns=START_NS + index * 10**8)
        for index, pilots in enumerate(pilot_sequence)
    ]
    occasions, _ = parse_stream(release.encode_event_database() + b"".join(records), cell)
    return occasions


def assemble_first_occasions(release, pilot_sequence):
    """Return each element of `pilot_sequence` as the first occasion of a separate stream."""
    return [assemble_stream(release, [pilots])[0] for pilots in pilot_sequence]


def compute_angles_deg(occasions):
    """Return the AoA of each occasion that is not too weak and gives a valid fix."""
    fixes = locate_snapshots([occasion.snapshot for occasion in occasions if not occasion.is_too_weak])
    return [np.degrees(fix.angle_rad) for fix in fixes if fix.valid]


@EACH_RELEASE
@pytest.mark.parametrize(("port_count", "noise"), [(1, 6), (2, 3.5), (2, 6), (2, 8), (2, 12), (4, 3), (4, 6), (4, 12)])
def test_noise_gives_no_fix_and_binds_no_ue(release, port_count, noise):
    release = replace(release, port_count=port_count)
    occasions = assemble_first_occasions(release, generate_pilots(release, 0, noise))
    rnti_table = RntiTable(timeout_s=60, single_ue="agv1")
    source = create_oai_source("127.0.0.1", 0, CELL)
    client = SourceClient(source, rnti_table, lambda: None)  # never started, so it opens no socket

    for occasion in occasions:
        client._enqueue_occasion(occasion)

    assert compute_angles_deg(occasions) == []
    assert list(client.recent_fault_reasons) == [Reason.NO_SIGNAL] * 20
    assert rnti_table.list_rntis() == ({}, [0x4601])


@EACH_RELEASE
@pytest.mark.parametrize("port_count", [1, 2, 4])
@pytest.mark.parametrize(("level", "delay_samples"), [(4, 3.0), (4, 2.4), (12, 0.0), (500, 0.0)])
def test_first_occasion_gives_angle(release, port_count, level, delay_samples):
    release = replace(release, port_count=port_count)

    occasions = assemble_first_occasions(release, generate_pilots(release, level, 4, 35, delay_samples, count=8))

    assert compute_angles_deg(occasions) == pytest.approx([35] * 8, abs=3)


@EACH_RELEASE
@pytest.mark.parametrize("angle_deg", [0, 10, 35])
def test_first_weak_path_at_zero_delay_gives_angle_with_two_ports(release, angle_deg):
    release = replace(release, port_count=2)

    occasions = assemble_first_occasions(release, generate_pilots(release, 4, 4, angle_deg, delay_samples=0, count=10))

    assert compute_angles_deg(occasions) == pytest.approx([angle_deg] * 10, abs=4)


@EACH_RELEASE
@pytest.mark.parametrize("angle_deg", [0, 10, 35])
def test_first_weak_path_at_zero_delay_is_too_weak_with_four_ports(release, angle_deg):
    release = replace(release, port_count=4)  # the two possible offsets are 3 times as far apart as with 2 ports

    occasions = assemble_first_occasions(release, generate_pilots(release, 4, 4, angle_deg, delay_samples=0, count=10))

    assert [occasion.is_too_weak for occasion in occasions] == [True] * 10


@EACH_RELEASE
@pytest.mark.parametrize("port_count", [2, 4])
@pytest.mark.parametrize("angle_deg", [0, 10, 35])
def test_weak_path_at_zero_delay_gives_angle_after_offset_is_learned(release, port_count, angle_deg):
    release = replace(release, port_count=port_count)
    noise_pilots = generate_pilots(release, 0, 4, count=30)
    path_pilots = generate_pilots(release, 4, 4, angle_deg, delay_samples=0, count=10)

    occasions = assemble_stream(release, [*noise_pilots, *path_pilots])

    assert compute_angles_deg(occasions[30:]) == pytest.approx([angle_deg] * 10, abs=3)
