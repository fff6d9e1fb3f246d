"""`locate` on a run whose UE changes its serving cell."""

from dataclasses import replace

import numpy as np
import pytest
from command_line import run_command
from warehouse_scenarios import HANDOVER_SCENARIO

from nr_positioning.cli.setting_names import format_cli_option
from nr_positioning.recordings.writer import write_recording
from nr_positioning.simulation.simulator import simulate_gnb_recordings


@pytest.fixture(scope="module")
def recordings():
    return simulate_gnb_recordings(HANDOVER_SCENARIO)


def locate_run(recordings, directory, *options):
    """Return the rows that `locate` writes for a bag of `recordings`."""
    write_recording(recordings[0], directory / "bag", recordings[1:])
    run_command("locate", directory / "bag", "--out", directory / "fixes.csv", *options)
    return np.genfromtxt(directory / "fixes.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")


@pytest.mark.parametrize("options", [[], ["--track"]], ids=["single_fixes", "tracked"])
def test_rows_in_the_map_cover_all_gnbs(recordings, tmp_path, options):
    rows = locate_run(recordings, tmp_path, "--frame", "map", *options)

    assert (np.diff(rows["stamp_ns"]) >= 0).all()
    true_m = recordings[0].reference.interpolate_pose(rows["stamp_ns"])[:, :2]
    error_m = np.linalg.norm(np.column_stack([rows["x"], rows["y"]]) - true_m, axis=1)
    assert [recording.gnb for recording in recordings] == ["west", "south"]
    for recording in recordings:
        is_from_gnb = rows["gnb"] == recording.gnb
        np.testing.assert_array_equal(rows["stamp_ns"][is_from_gnb], recording.stamp_ns)
        assert np.median(error_m[is_from_gnb & (rows["valid"] == 1)]) < 1


def test_tracked_rows_in_the_map_do_not_repeat_a_stamp(tmp_path):
    recordings = simulate_gnb_recordings(replace(HANDOVER_SCENARIO, handover=False, duration_s=10))

    rows = locate_run(recordings, tmp_path, "--frame", "map", "--track")

    np.testing.assert_array_equal(rows["stamp_ns"], np.union1d(*(recording.stamp_ns for recording in recordings)))


def test_rows_in_the_gnb_frame_cover_the_first_gnb(recordings, tmp_path, caplog):
    rows = locate_run(recordings, tmp_path, "--track")

    np.testing.assert_array_equal(rows["stamp_ns"], recordings[0].stamp_ns)
    warnings = [record.msg.format_text(format_cli_option) for record in caplog.records if "rows" in record.message]
    assert "give --frame map for those of south" in warnings[0]
