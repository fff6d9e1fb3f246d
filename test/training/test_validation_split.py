"""The division of runs into training and held-out segments."""

from dataclasses import replace

import numpy as np
import pytest

from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.sequences import read_training_sequences
from nr_positioning.training.validation_split import split_sequences


@pytest.fixture(scope="module")
def sequence():
    recording = simulate_recording(Scenario(150, 5, radio=Radio.create_uniform(tone_count=34, tone_spacing_hz=2.88e6)))
    pretrained = replace(load_model().pretrained, max_range_m=30.0)
    return read_training_sequences([recording], pretrained)[0].select_labelled()


def rename_gnb(sequence, gnb):
    return replace(sequence, template_snapshot=replace(sequence.template_snapshot, gnb=gnb))


def test_held_out_snapshots_form_contiguous_segments(sequence):
    ((split,),) = split_sequences([sequence])

    intervals_s = np.diff(sequence.stamp_ns[split.is_held_out]) / 1e9
    assert np.mean(split.is_held_out) == pytest.approx(0.25, abs=0.03)
    assert np.mean(intervals_s < 0.3) > 0.9
    assert intervals_s.max() > 10


def test_gnbs_of_one_run_hold_out_the_same_times(sequence):
    late_sequence = rename_gnb(sequence.select_snapshots(slice(210, None)), "east")

    ((split, late_split),) = split_sequences([sequence, late_sequence])

    assert late_split.is_held_out.any()
    assert np.mean(split.is_held_out[210:] == late_split.is_held_out) > 0.97


def test_recordings_from_different_times_are_separate_runs(sequence):
    next_day_sequence = rename_gnb(replace(sequence, stamp_ns=sequence.stamp_ns + 86_400 * 10**9), "east")

    assert [len(run) for run in split_sequences([sequence, next_day_sequence])] == [1, 1]


def test_static_position_is_never_both_trained_and_held_out(sequence):
    point_index = np.arange(len(sequence)) // 12
    grid_sequence = replace(sequence, position_m=sequence.position_m[12 * point_index])

    ((split,),) = split_sequences([grid_sequence])

    assert split.is_held_out.any()
    assert set(point_index[split.is_held_out]).isdisjoint(point_index[~split.is_held_out])
