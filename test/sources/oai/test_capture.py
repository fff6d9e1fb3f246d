"""Reading of OAI's capture files, directly and through `nr-positioning convert`."""

import shlex
import subprocess
import sys

import numpy as np
import pytest
from command_line import run_command
from oai_gnb import CELL_PARAMETERS, LEAST_SQUARES_EVENT, START_NS, OaiRelease, scale_to_int16

from nr_positioning.core.errors import Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.site import Gnb, Site
from nr_positioning.core.snapshot import Timing
from nr_positioning.recordings.reader import read_snapshots
from nr_positioning.sources.capture import open_capture
from nr_positioning.sources.oai.capture import create_oai_capture, is_oai_capture
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType

CELL = OaiCellConfig(**CELL_PARAMETERS, estimate=ChannelEstimateType.LEAST_SQUARES)
RELEASE = OaiRelease(event_name=LEAST_SQUARES_EVENT, bin_order="dc_first")
CELL_OPTIONS = (
    "--carrier-hz 2.565e9 --subcarrier-spacing-hz 30e3 --resource-blocks 273 --antennas 4 --antenna-spacing-m 0.0584"
    " --estimate least_squares"
)
PERIOD_NS = 10**8
# Half-integer values, which truncation and its correction reproduce exactly.
PILOTS = np.rint(scale_to_int16(np.random.default_rng(0).normal(size=(8, 2 * 1632)))).view(complex) + 0.5 + 0.5j


def write_capture(directory, rntis=(1, 1, 1), antenna_count=4, end_offset=None):
    """Write a capture with one occasion for each of `rntis`, truncated at `end_offset`."""
    occasions = (
        RELEASE.encode_occasion(PILOTS[:antenna_count], rnti, START_NS + index * PERIOD_NS)
        for index, rnti in enumerate(rntis)
    )
    path = directory / "capture.raw"
    path.write_bytes((RELEASE.encode_event_database() + b"".join(occasions))[:end_offset])
    return path


def run_convert(input_path, output_path, options=""):
    run_command("convert", input_path, output_path, *shlex.split(options))


def run_convert_process(input_path, output_path, options):
    command = [sys.executable, "-m", "nr_positioning.cli", "convert", input_path, output_path, *shlex.split(options)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("output_name", "extra_options", "expected_antennas"),
    [
        pytest.param("out.npz", "", [0, 1, 2, 3], id="npz"),
        pytest.param("bag", "--antenna-order 3,2,1,0", [3, 2, 1, 0], id="bag_reversed"),
    ],
)
def test_convert_keeps_complete_occasions_of_truncated_capture(
    tmp_path, caplog, output_name, extra_options, expected_antennas
):
    run_convert(write_capture(tmp_path, end_offset=-1000), tmp_path / output_name, f"{CELL_OPTIONS} {extra_options}")

    snapshots = list(read_snapshots(tmp_path / output_name))
    assert "cut short" in caplog.text
    assert [snapshot.stamp_ns for snapshot in snapshots] == [START_NS, START_NS + PERIOD_NS]
    assert np.array_equal(snapshots[1].csi, PILOTS[expected_antennas])
    assert snapshots[1].radio.antenna_position_m[:, 1] == pytest.approx([-0.0876, -0.0292, 0.0292, 0.0876])
    assert snapshots[1].timing is Timing.UNKNOWN


def test_convert_prints_truncation_warning(tmp_path):
    result = run_convert_process(write_capture(tmp_path, end_offset=-1000), tmp_path / "out.npz", CELL_OPTIONS)

    assert result.returncode == 0, result.stderr
    assert "cut short" in result.stderr


def test_convert_accepts_cross_polarised_panel(tmp_path):
    panel_options = "--antennas 2 --rows 2 --polarisations 2 --row-spacing-m 0.08 --antenna-order 0,2,4,6,1,3,5,7"

    run_convert(write_capture(tmp_path, antenna_count=8), tmp_path / "out.npz", f"{CELL_OPTIONS} {panel_options}")

    snapshot = next(iter(read_snapshots(tmp_path / "out.npz")))
    expected_positions_m = [[0, y, z] for z in (-0.04, 0.04) for y in (-0.0292, 0.0292)] * 2
    assert np.array_equal(snapshot.csi, PILOTS[[0, 2, 4, 6, 1, 3, 5, 7]])
    assert snapshot.radio.antenna_position_m == pytest.approx(np.array(expected_positions_m))


def test_convert_lists_missing_cell_options(tmp_path):
    result = run_convert_process(write_capture(tmp_path), tmp_path / "out.npz", "--antennas 4")

    assert result.returncode == 1
    assert "--carrier-hz" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out.npz").exists()


def test_zero_padded_capture_is_detected_by_content_and_read(tmp_path, caplog):
    path = write_capture(tmp_path).rename(tmp_path / "trace.bin")
    path.write_bytes(path.read_bytes() + bytes(4096))

    recording = open_capture(create_oai_capture(path, CELL), Site({"north": Gnb()}), ue_id="agv")

    assert is_oai_capture(path)
    assert [(snapshot.gnb, snapshot.ue_id) for snapshot in recording.iterate_snapshots()] == [("north", "agv")] * 3
    assert "damaged" in caplog.text


@pytest.mark.parametrize("save_npz", [np.savez, np.savez_compressed])
def test_npz_is_not_detected_as_capture(tmp_path, save_npz):
    csi = np.ones((1, 4, 8), complex)
    save_npz(tmp_path / "in.npz", csi=csi, stamp_ns=[START_NS], **vars(Radio.create_uniform(tone_count=8)))

    run_convert(tmp_path / "in.npz", tmp_path / "bag")

    assert np.array_equal([snapshot.csi for snapshot in read_snapshots(tmp_path / "bag")], csi)


@pytest.mark.parametrize("rntis", [[], ["17921"], ["x"]], ids=["none", "decimal", "not_a_number"])
def test_multiple_rntis_require_valid_selection(tmp_path, rntis):
    path = write_capture(tmp_path, rntis=(0x4601, 0xAB, 0x4601, 0x17))

    with pytest.raises(Refusal, match=r"0x4601 \(2 occasions\), 0x00ab"):
        open_capture(create_oai_capture(path, CELL), rntis=rntis)


def test_selected_rntis_are_merged(tmp_path):
    path = write_capture(tmp_path, rntis=(0x4601, 0xAB, 0x4601, 0x17))

    recording = open_capture(create_oai_capture(path, CELL), rntis=["4601", "0x17"])

    assert [(snapshot.stamp_ns - START_NS) // PERIOD_NS for snapshot in recording.iterate_snapshots()] == [0, 2, 3]
    assert recording.snapshot_count == 3


@pytest.mark.parametrize(
    ("capture_options", "expected_message"),
    [
        pytest.param({"antenna_count": 1}, "exports antenna 0 only", id="single_antenna"),
        pytest.param({"antenna_count": 2}, "an antenna is missing", id="too_few_antennas"),
        pytest.param({"antenna_count": 8}, "more antennas than stated", id="too_many_antennas"),
        pytest.param({"antenna_count": 8, "rntis": [1]}, "more antennas than stated", id="too_many_in_only_occasion"),
        pytest.param({"rntis": []}, "record with -on GNB_PHY_SRS_LS_ESTIMATE", id="no_events"),
        pytest.param({"end_offset": 500}, "cut short", id="truncated_database"),
        pytest.param({"end_offset": 0}, "no whole SRS occasion", id="empty_file"),
    ],
)
def test_unusable_capture_error_names_cause(tmp_path, capture_options, expected_message):
    with pytest.raises(Refusal, match=expected_message):
        open_capture(create_oai_capture(write_capture(tmp_path, **capture_options), CELL))
