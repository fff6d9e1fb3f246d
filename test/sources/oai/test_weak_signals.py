"""Captures of weak paths and of noise in OAI's fixed-point arithmetic, from the file to the fixes."""

import numpy as np
import pytest
from oai_gnb import START_NS, OaiRelease
from oai_streams import locate_snapshots

from nr_positioning.core.fix import Reason
from nr_positioning.sources.capture import open_capture
from nr_positioning.sources.oai.capture import create_oai_capture
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType

ANGLE_RAD = np.radians(-20)
PILOT_COUNT = 624
EACH_ESTIMATE = pytest.mark.parametrize("estimate", ChannelEstimateType)
EACH_PORT_COUNT = pytest.mark.parametrize("port_count", [1, 4])


def simulate_snapshots(directory, estimate, port_count, level, noise, delay_samples=3.0, count=10):
    """Write a capture of one path to `directory`, and read it. `level` and `noise` are in int16 steps rms.

    The capture starts with a strong occasion, so that it is never empty. That occasion is not returned.
    """
    bin_order = "centred" if estimate is ChannelEstimateType.SMOOTHED else "dc_first"
    release = OaiRelease(
        event_name=estimate.event_name, bin_order=bin_order, resource_blocks=106, fft_size=2048, port_count=port_count
    )
    steering_phase_rad = np.pi * np.sin(ANGLE_RAD) * np.arange(4)[:, None]
    delay_phase_rad = 2 * np.pi * np.multiply(delay_samples, release.comb * np.arange(PILOT_COUNT) / release.fft_size)
    path_csi = np.exp(1j * (steering_phase_rad - delay_phase_rad))
    rng = np.random.default_rng(0)
    records = [release.encode_event_database()]
    for index, amplitude in enumerate([500] + [level] * count):
        noise_csi = noise * np.sqrt(port_count / 2) * rng.normal(size=(4, 2 * PILOT_COUNT)).view(complex)
        pilots = amplitude * np.exp(1j * index) * path_csi + noise_csi
        records.append(release.encode_occasion(pilots, stamp_ns=START_NS + index * 10**8))
    capture_path = directory / "capture.raw"
    capture_path.write_bytes(b"".join(records))
    cell = OaiCellConfig(3.32e9, 30e3, 106, 4, 0.04515, estimate=estimate)
    return list(open_capture(create_oai_capture(capture_path, cell)).iterate_snapshots())[1:]


@EACH_ESTIMATE
@EACH_PORT_COUNT
@pytest.mark.parametrize("delay_samples", [0.0, 3.0])
def test_corrected_csi_has_no_constant_offset(tmp_path, estimate, port_count, delay_samples):
    snapshots = simulate_snapshots(tmp_path, estimate, port_count, 6, 4, delay_samples, count=57)

    csi = np.array([snapshot.csi for snapshot in snapshots[-19:]])

    assert len(csi) == 19
    assert abs(csi.mean()) < 0.12  # the path averages out, since its phase advances by 19 rad, or about 3 · 2π


@EACH_ESTIMATE
@EACH_PORT_COUNT
def test_weak_path_gives_angle(tmp_path, estimate, port_count):
    fixes = locate_snapshots(simulate_snapshots(tmp_path, estimate, port_count, level=4, noise=4))

    assert [fix.valid for fix in fixes] == [True] * 10
    assert [fix.angle_rad for fix in fixes] == pytest.approx([ANGLE_RAD] * 10, abs=np.radians(3))


@EACH_ESTIMATE
@EACH_PORT_COUNT
def test_noise_gives_no_fix(tmp_path, estimate, port_count):
    fixes = locate_snapshots(simulate_snapshots(tmp_path, estimate, port_count, level=0, noise=10, count=60))

    assert [fix.reason for fix in fixes] == [Reason.NO_SIGNAL] * 60


def test_estimate_below_min_rms_is_dropped(tmp_path, caplog):
    snapshots = simulate_snapshots(tmp_path, ChannelEstimateType.SMOOTHED, port_count=4, level=1, noise=1)

    assert snapshots == []
    assert "10 dropped because the estimate is lost in OAI's rounding" in caplog.text


@EACH_ESTIMATE
def test_delayed_antennas_are_reported_with_remedy(tmp_path, estimate):
    snapshots = simulate_snapshots(tmp_path, estimate, 1, 500, 4, delay_samples=[[0], [18], [18], [18]], count=1)

    (fix,) = locate_snapshots(snapshots)

    assert fix.reason is Reason.LATE_ANTENNA
    assert "nb_tx" in fix.reason.explanation
