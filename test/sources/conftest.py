"""A fixture that runs `nr-positioning convert` on the captures of the mock gNBs."""

import itertools

import pytest
from command_line import run_command
from srs_signals import create_cell_parameters

from nr_positioning.recordings.reader import read_snapshots


@pytest.fixture
def convert(tmp_path):
    """Provide a function that converts a capture of 51 resource blocks with further options, to a list of snapshots."""
    output_indices = itertools.count()

    def convert_capture(path, *options, suffix=".npz"):
        output_path = tmp_path / f"out_{next(output_indices)}{suffix}"
        cell_options = [f"--{name.replace('_', '-')}={value}" for name, value in create_cell_parameters(51).items()]
        run_command("convert", path, output_path, *cell_options, *options)
        return list(read_snapshots(output_path))

    return convert_capture
