"""The admission and eviction of gNBs."""

import pytest

from nr_positioning.localization.filter.gnb_slots import SLOT_TIMEOUT_NS, GnbSlots


@pytest.fixture
def full_slots():
    """Return slots that "a", "b", "c" and "d" took in that order, of which "b" is the least recently updated."""
    slots = GnbSlots()
    for gnb, stamp_ns in [("a", 0), ("b", 1), ("c", 2), ("d", 3), ("a", 4)]:
        assert slots.acquire_slot(gnb, stamp_ns)
    return slots


def test_fifth_gnb_is_rejected_before_timeout(full_slots):
    assert not full_slots.acquire_slot("e", SLOT_TIMEOUT_NS)
    assert full_slots.gnbs == {"a", "b", "c", "d"}


@pytest.mark.parametrize("stamp_ns", [1 + SLOT_TIMEOUT_NS, 2 * SLOT_TIMEOUT_NS], ids=["one_expired", "all_expired"])
def test_fifth_gnb_evicts_least_recently_updated(full_slots, stamp_ns):
    assert full_slots.acquire_slot("e", stamp_ns)
    assert full_slots.gnbs == {"a", "c", "d", "e"}


def test_clock_step_keeps_the_slots_and_their_timeouts(full_slots):
    clock_step_ns = -10 * SLOT_TIMEOUT_NS

    full_slots.shift_stamps(clock_step_ns)

    assert not full_slots.acquire_slot("e", clock_step_ns + SLOT_TIMEOUT_NS)
    assert full_slots.acquire_slot("e", clock_step_ns + SLOT_TIMEOUT_NS + 1)


def test_gnbs_that_timed_out_are_not_active(full_slots):
    assert full_slots.count_active_gnbs(SLOT_TIMEOUT_NS) == 4
    assert full_slots.count_active_gnbs(SLOT_TIMEOUT_NS + 2) == 2
