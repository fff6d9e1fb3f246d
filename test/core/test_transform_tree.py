"""The choice of a path through a tf tree in which a frame has two parents."""

from types import SimpleNamespace

import numpy as np
import pytest

from nr_positioning.core.tf.transform_tree import TransformChain, TransformHistory


def create_edge(parent_frame, child_frame, rate_hz, duration_s):
    """Create an edge whose translation in x is 1 m plus 1 m for each second."""
    history = TransformHistory(parent_frame, child_frame)
    for time_s in np.arange(0, duration_s, 1 / rate_hz):
        point = SimpleNamespace(x=1 + time_s, y=0, z=0)
        history.add_transform(round(time_s * 1e9), 0, point, SimpleNamespace(x=0, y=0, z=0, w=1))
    return history


@pytest.mark.parametrize("parent_frame", ["map", "odom"])
def test_each_parent_is_reached_whatever_its_rate(parent_frame):
    edges = [create_edge("map", "base_link", 5, 2), create_edge("odom", "base_link", 50, 2)]

    (step,) = TransformChain.find_between(edges, parent_frame, "base_link").steps

    assert step.history.parent_frame == parent_frame


def test_longer_edge_is_preferred_to_burst_with_more_messages():
    edges = [
        create_edge("map", "base_link", 100, 1),
        create_edge("map", "odom", 5, 9),
        create_edge("odom", "base_link", 5, 9),
    ]

    chain = TransformChain.find_between(edges, "map", "base_link")

    assert [step.history for step in chain.steps] == edges[1:]


def test_cycle_without_requested_frame_gives_no_chain():
    edges = [create_edge("a", "b", 5, 1), create_edge("b", "a", 5, 1)]
    assert TransformChain.find_between(edges, "map", "a") is None


@pytest.mark.parametrize("time_s", [0.0, 0.3, 1.0, 1.8])
def test_single_lookup_is_interpolated(time_s):
    transform = create_edge("odom", "base_link", 5, 2).interpolate_transform(np.array([round(time_s * 1e9)]))
    assert transform.translation_m[0, 0] == pytest.approx(1 + time_s)
