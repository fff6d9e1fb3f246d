"""Creation and expiry of the bindings between RNTIs and UE ids."""

import pytest

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.association.rnti_table import MAX_ACTIVE_RNTIS, RntiTable

TIMEOUT_S = 2.0
OCCASION_PERIOD_S = 0.01


def record_occasions(table, rntis, start_s=0.0):
    """Record an occasion for each of `rntis`, and return the UE ids, or None where unbound. -RNTI means only noise."""
    ue_ids = []
    for index, rnti in enumerate(rntis):
        stamp_ns = round((start_s + OCCASION_PERIOD_S * index) * 1e9)
        sender = table.record_occasion(abs(rnti), stamp_ns, has_signal=rnti > 0)
        ue_ids.append(sender if isinstance(sender, str) else None)
    return ue_ids


def test_binding_replaces_previous_bindings_of_rnti_and_ue():
    table = RntiTable(TIMEOUT_S)
    table.bind_rnti(1, "a")
    table.bind_rnti(2, "b")

    table.bind_rnti(2, "a")
    assert record_occasions(table, [1, 2]) == [None, "a"]

    table.bind_rnti(2, "")
    assert table.list_rntis() == ({}, [1, 2])


@pytest.mark.parametrize("next_occasion_s", [3.0, -3.0], ids=["timeout", "clock_steps_back"])
def test_binding_expires(next_occasion_s):
    table = RntiTable(TIMEOUT_S)
    table.bind_rnti(1, "a")

    assert record_occasions(table, [1]) == ["a"]
    assert record_occasions(table, [1], next_occasion_s) == [None]

    table.bind_rnti(1, "b")  # the timeout starts only at the next occasion
    assert record_occasions(table, [1], start_s=60) == ["b"]


def test_rnti_stays_unbound_without_single_ue():
    assert record_occasions(RntiTable(TIMEOUT_S), [1, 1, 1]) == [None] * 3


def test_single_ue_is_bound_at_second_signal_of_each_connection():
    table = RntiTable(TIMEOUT_S, single_ue="a")

    assert record_occasions(table, [1, 1, 1]) == [None, "a", "a"]
    assert record_occasions(table, [2, 2], start_s=5) == [None, "a"]


def test_single_ue_skips_manually_unbound_rnti_until_next_connection():
    table = RntiTable(TIMEOUT_S, single_ue="a")
    assert record_occasions(table, [1, 1]) == [None, "a"]

    table.bind_rnti(1, "")

    assert record_occasions(table, [1, 1, 1], start_s=2 * OCCASION_PERIOD_S) == [None] * 3
    assert record_occasions(table, [1, 1], start_s=60) == [None, "a"]


def test_single_ue_is_not_bound_to_concurrent_rntis():
    assert record_occasions(RntiTable(TIMEOUT_S, single_ue="a"), [1, 2] * 5) == [None] * 10


def test_single_ue_is_not_bound_to_rnti_that_shared_cell_earlier():
    ue_ids = record_occasions(RntiTable(TIMEOUT_S, single_ue="a"), [1, 1, 2, 1, 2, 1] + [2] * 500)

    assert ue_ids == [None, "a", None, "a", None, "a"] + [None] * 500


def test_faded_rnti_keeps_binding_until_replaced():
    table = RntiTable(TIMEOUT_S, single_ue="a")

    assert record_occasions(table, [1, 1] + [-1] * 500 + [1])[-1] == "a"
    assert record_occasions(table, [-1, 2] * 150, start_s=5.1)[-2:] == [None, "a"]


def test_automatic_binding_requires_available_connection_and_ue():
    table = RntiTable(TIMEOUT_S)
    table.bind_rnti(1, "a")
    concurrent_connection = table.record_occasion(2, 0)
    record_occasions(table, [1])
    new_connection = table.record_occasion(3, 0)
    manually_unbound_connection = table.record_occasion(4, 0)
    table.bind_rnti(4, "")
    assert not table.bind_if_unassigned(new_connection, "a")  # RNTI 1 has not faded yet

    record_occasions(table, [-1, 2, 3, 4] * 60)
    assert table.find_missing_ues(["a", "b"]) == {"a", "b"}
    assert not table.bind_if_unassigned(concurrent_connection, "a")
    assert not table.bind_if_unassigned(manually_unbound_connection, "a")
    assert table.bind_if_unassigned(new_connection, "a")
    assert not table.bind_if_unassigned(new_connection, "b")

    record_occasions(table, [2], start_s=10)  # a new connection reuses RNTI 2
    assert not table.bind_if_unassigned(concurrent_connection, "b")


@pytest.mark.parametrize(
    ("rnti", "ue_id", "expected_message"),
    [
        pytest.param(0, "a", "an RNTI is", id="zero_rnti"),
        pytest.param(0xFFF3, "a", "an RNTI is", id="reserved_rnti"),
        pytest.param(1, "a" * 257, "256 characters", id="long_ue_id"),
    ],
)
def test_invalid_binding_is_rejected(rnti, ue_id, expected_message):
    with pytest.raises(Refusal, match=expected_message):
        RntiTable(TIMEOUT_S).bind_rnti(rnti, ue_id)


def test_active_rnti_count_is_bounded():
    table = RntiTable(TIMEOUT_S)

    for rnti in range(5000):
        table.record_occasion(rnti, 0)

    _, unbound_rntis = table.list_rntis()
    assert len(unbound_rntis) == MAX_ACTIVE_RNTIS
