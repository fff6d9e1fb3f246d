"""Simulated recordings for the tests of training, and shortcuts through it."""

from dataclasses import replace
from unittest.mock import patch

from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.held_out_replay import ReplayResult


def replace_snapshots(recording, snapshots):
    """Return `recording` with the iterable `snapshots`, which it keeps in memory."""
    return replace(recording, read_raw_snapshots=list(snapshots).__iter__)


def simulate_in_memory(scenario):
    """Return a recording of `scenario` that simulates its snapshots once, instead of on each pass."""
    recording = simulate_recording(scenario)
    return replace_snapshots(recording, recording.read_raw_snapshots())


def replace_gnb(recording, **changes):
    """Return `recording` with `changes` to the site's entry of its gNB."""
    gnb = replace(recording.site.get_gnb("gnb"), **changes)
    return replace(recording, site=replace(recording.site, gnbs={"gnb": gnb}))


def skip_fine_tuning():
    """Return a decorator and context manager with which training keeps the pretrained networks, to save time."""
    return patch("nr_positioning.training.gnb_training.train_site_networks", lambda rng, model, *_: model.networks)


def skip_replay():
    """Return a decorator and context manager with which training accepts its model without replaying the run."""
    return patch("nr_positioning.training.site_training.replay_runs", lambda *_: ReplayResult({}, None, 0.0))


def skip_label_validation():
    """Return a decorator and context manager with which training trusts the labels and the antenna's offset."""
    return patch.multiple(
        "nr_positioning.training.labelling.label_assignment",
        estimate_labelled_offsets=lambda *_: [],
        validate_labels=lambda _: None,
    )
