"""The SRS sequence, and the channel estimates from grids that are computed independently."""

import tempfile
from dataclasses import replace

import numpy as np
import pytest
from srs_signals import START_NS, SoundingUe, compute_grid, create_cell_parameters, measure_path

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.srs.estimator import GridCellConfig, SrsEstimator
from nr_positioning.sources.srs.grid import ResourceGrid, SrsSlot
from nr_positioning.sources.srs.resource import FULL_BANDWIDTH_BLOCKS, SrsResource, generate_sequence

CELL = GridCellConfig(**create_cell_parameters(273))
UE = SoundingUe()
OTHER_UE = SoundingUe(rnti=0x4602, angle_deg=-45, delay_ns=210)


def create_resource(ue):
    return SrsResource(
        range(ue.first_symbol, ue.first_symbol + ue.symbol_count),
        range(ue.first_block, ue.first_block + ue.block_count),
        ue.comb,
        ue.comb_offset,
        ue.sequence_id,
        ue.cyclic_shift,
        ue.port_count,
    )


def estimate_occasions(ues, cell=CELL, grid=None, resources=None, stamp_ns=START_NS, **noise):
    """Return the occasions of `ues` in one slot. `grid` and `resources` replace the true ones."""
    grid = compute_grid(ues, 273, **noise) if grid is None else grid
    resources = resources or [create_resource(ue) for ue in ues]
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(grid.tobytes())
        stored_grid = ResourceGrid(file.fileno(), 0, "<f4", grid.shape, range(14))
        resources_with_rntis = tuple(zip((ue.rnti for ue in ues), resources, strict=True))
        return list(SrsEstimator(cell).estimate_slot(SrsSlot(stamp_ns, 0, 3276, stored_grid, resources_with_rntis)))


def compute_error_db(occasion, expected_csi):
    return 10 * np.log10(np.sum(abs(occasion.snapshot.csi - expected_csi) ** 2) / np.sum(abs(expected_csi) ** 2))


def test_sequence_has_hand_computed_phases():
    # M = 36 gives N = 31, and group 4 gives q = 5. Shift 3 of 12 adds a quarter turn for each pilot.
    sequence = generate_sequence(36, group=4, cyclic_shift=3, comb=4)

    expected_phases_rad = np.pi * np.array([0, -10 / 31 + 1 / 2, -30 / 31 + 1, 31 / 2, -10 / 31 + 16])
    assert sequence[[0, 1, 2, 31, 32]] == pytest.approx(np.exp(1j * expected_phases_rad), abs=1e-6)


@pytest.mark.parametrize(("length", "prime"), [(36, 31), (144, 139), (816, 811), (1632, 1627)])
def test_sequence_has_zero_autocorrelation(length, prime):
    spectrum = np.fft.fft(generate_sequence(length, group=17, cyclic_shift=0, comb=2)[:prime])

    assert abs(spectrum) == pytest.approx(np.sqrt(prime), rel=1e-4)


def test_bandwidth_table_has_64_ascending_entries():
    assert len(FULL_BANDWIDTH_BLOCKS) == 64
    assert list(FULL_BANDWIDTH_BLOCKS) == sorted(FULL_BANDWIDTH_BLOCKS)


@pytest.mark.parametrize("seed", range(40))
def test_any_port_of_random_resource_gives_its_channel(seed):
    rng = np.random.default_rng(seed)
    comb = int(rng.choice([2, 4]))
    symbol_count = int(rng.choice([1, 2, 4]))
    ue = SoundingUe(
        angle_deg=rng.uniform(15, 60),
        delay_ns=rng.uniform(-300, 500),
        bandwidth_config=int(rng.choice([6, 12, 25, 63])),
        first_block=int(rng.integers(2)),
        comb=comb,
        comb_offset=int(rng.integers(comb)),
        cyclic_shift=int(rng.integers(8 if comb == 2 else 12)),
        port_count=int(rng.choice([1, 2, 4])),
        first_symbol=int(rng.integers(15 - symbol_count)),
        symbol_count=symbol_count,
        sequence_id=int(rng.integers(1024)),
    )
    port = int(rng.integers(ue.port_count))

    (occasion,) = estimate_occasions([ue], replace(CELL, ue_port=port))

    assert not occasion.is_too_weak
    assert compute_error_db(occasion, ue.compute_channel(273, port)) < -50
    assert occasion.snapshot.radio.frequency_hz == pytest.approx(
        2.565e9 + (ue.list_subcarriers(port) - 1638) * 30e3, abs=1
    )
    assert measure_path(occasion.snapshot) == pytest.approx((ue.angle_deg - 25 * port, ue.delay_ns), abs=0.2)


@pytest.mark.parametrize(
    ("comb", "bandwidth_config", "shift_distance"),
    [(2, 63, 1), (2, 12, 1), (2, 63, 4), (4, 63, 1), (4, 12, 1), (4, 12, 3), (4, 12, 11), (4, 6, 6)],
)
def test_ue_is_separated_from_20_db_stronger_ue_on_its_pilots(comb, bandwidth_config, shift_distance):
    ue = replace(UE, comb=comb, bandwidth_config=bandwidth_config)
    other_ue = replace(
        OTHER_UE, comb=comb, bandwidth_config=bandwidth_config, cyclic_shift=shift_distance, amplitude=10
    )

    occasions = estimate_occasions([ue, other_ue])

    angles_deg, delays_ns = zip(*(measure_path(occasion.snapshot) for occasion in occasions), strict=True)
    assert angles_deg == pytest.approx((30, -45), abs=0.2)
    assert delays_ns == pytest.approx((80, 210), abs=1)


@pytest.mark.parametrize("snr_db", [0, 10, 20, 30])
@pytest.mark.parametrize(("bandwidth_config", "port_count"), [(2, 2), (12, 2), (12, 4), (63, 4)])
def test_gate_does_not_amplify_noise(bandwidth_config, port_count, snr_db):
    ue = replace(UE, bandwidth_config=bandwidth_config, port_count=port_count)

    occasions = [estimate_occasions([ue], noise_std=10 ** (-snr_db / 20), seed=seed)[0] for seed in range(3)]

    assert np.mean([compute_error_db(occasion, ue.compute_channel(273)) for occasion in occasions]) < 1 - snr_db


@pytest.mark.parametrize("bandwidth_config", [12, 63])
@pytest.mark.parametrize("delay_ns", [270, 340, 400, 460, 520, 700])
def test_late_path_of_the_adjacent_shift_is_never_attributed_to_the_ue(bandwidth_config, delay_ns):
    ue = replace(UE, bandwidth_config=bandwidth_config)
    late_ue = replace(OTHER_UE, bandwidth_config=bandwidth_config, cyclic_shift=1, delay_ns=delay_ns)

    occasion, _ = estimate_occasions([ue, late_ue], noise_std=0.03)

    assert occasion.reason is DropReason.AMBIGUOUS_DELAY


def test_adjacent_shifts_on_a_narrow_band_are_dropped():
    occasions = estimate_occasions(
        [replace(UE, bandwidth_config=2), replace(OTHER_UE, bandwidth_config=2, cyclic_shift=1)]
    )

    assert [occasion.reason for occasion in occasions] == [DropReason.SHORT_SEQUENCE] * 2


@pytest.mark.parametrize("port_count", [1, 2, 4])
@pytest.mark.parametrize(("comb", "bandwidth_config"), [(2, 63), (4, 12)])
def test_noise_is_never_a_usable_gated_estimate(comb, bandwidth_config, port_count):
    ues = [
        replace(UE, comb=comb, bandwidth_config=bandwidth_config, port_count=port_count, amplitude=0),
        replace(OTHER_UE, comb=comb, bandwidth_config=bandwidth_config, cyclic_shift=1, amplitude=1.5),
    ]

    occasions = [estimate_occasions(ues, noise_std=2, seed=seed) for seed in range(5)]

    assert [(silent.is_too_weak, active.is_too_weak) for silent, active in occasions] == [(True, False)] * 5


@pytest.mark.parametrize(
    ("other_changes", "expected_reason"),
    [
        pytest.param({}, DropReason.OVERLAPPING_SRS, id="same_shift"),
        pytest.param({"cyclic_shift": 6, "port_count": 2}, DropReason.OVERLAPPING_SRS, id="second_port"),
        pytest.param({"cyclic_shift": 6, "sequence_id": 42}, DropReason.OVERLAPPING_SRS, id="other_group"),
        pytest.param({"cyclic_shift": 6, "first_block": 5}, DropReason.OVERLAPPING_SRS, id="other_band"),
        pytest.param({"cyclic_shift": 4, "comb": 2}, DropReason.OVERLAPPING_SRS, id="other_comb"),
        pytest.param({"cyclic_shift": 6, "amplitude": 100}, DropReason.MASKED, id="40_db_stronger"),
    ],
)
def test_inseparable_ue_is_dropped(other_changes, expected_reason):
    occasion, _ = estimate_occasions([UE, replace(OTHER_UE, **other_changes)])

    assert occasion.reason is expected_reason


@pytest.mark.parametrize(
    "other_changes", [{"comb_offset": 1}, {"first_symbol": 12}, {"first_block": 49}, {"comb": 2, "comb_offset": 1}]
)
def test_ue_on_other_pilots_has_no_effect(other_changes):
    occasion, _ = estimate_occasions([UE, replace(OTHER_UE, amplitude=1000, sequence_id=7, **other_changes)])

    assert compute_error_db(occasion, UE.compute_channel(273)) < -100


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"has_frequency_hopping": True, "bandwidth_index": 1}, DropReason.FREQUENCY_HOPPING),
        ({"has_sequence_hopping": True}, DropReason.SEQUENCE_HOPPING),
        ({"bandwidth_index": 1}, DropReason.PARTIAL_BANDWIDTH),
        ({"blocks": range(8)}, DropReason.SHORT_SEQUENCE),
        ({"blocks": range(250, 298)}, DropReason.WRONG_BAND),
        ({"comb": 8}, DropReason.INVALID_RESOURCE),
        ({"comb": 0}, DropReason.INVALID_RESOURCE),
        ({"cyclic_shift": 12}, DropReason.INVALID_RESOURCE),
        ({"port_count": 8}, DropReason.INVALID_RESOURCE),
        ({"symbols": range(13, 15)}, DropReason.INVALID_RESOURCE),
        ({"symbols": range(3, 4)}, DropReason.EMPTY),
    ],
)
def test_unsupported_resource_is_dropped_by_name(changes, expected_reason):
    (occasion,) = estimate_occasions([UE], resources=[replace(create_resource(UE), **changes)])

    assert (occasion.rnti, occasion.reason) == (UE.rnti, expected_reason)


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"cell": replace(CELL, resource_blocks=106)}, DropReason.WRONG_SIZE),
        ({"cell": replace(CELL, antennas=8)}, DropReason.INCOMPLETE),
        ({"cell": replace(CELL, antennas=2)}, DropReason.MORE_ANTENNAS),
        ({"cell": replace(CELL, ue_port=1)}, DropReason.NO_UE_PORT),
        ({"grid": compute_grid([UE], 273, antenna_count=1)}, DropReason.ANTENNA_0_ONLY),
        ({"grid": compute_grid([UE], 273) * np.float32("nan")}, DropReason.NOT_FINITE),
        ({"stamp_ns": -1}, DropReason.BAD_STAMP),
    ],
)
def test_slot_that_does_not_fit_the_cell_is_dropped(options, expected_reason):
    (occasion,) = estimate_occasions([UE], **options)

    assert occasion.reason is expected_reason


def test_antenna_order_selects_and_orders_antennas():
    (occasion,) = estimate_occasions([UE], replace(CELL, antennas=2, antenna_order=(2, 1)))

    assert compute_error_db(occasion, UE.compute_channel(273)[[2, 1]]) < -100


def test_second_cell_requires_selection():
    slots = [SrsSlot(START_NS, cell_id, 3276, None, ((cell_id, create_resource(UE)),)) for cell_id in (51, 52)]
    selective_estimator = SrsEstimator(replace(CELL, cell_id=52))
    estimator = SrsEstimator(CELL)

    assert [occasion.rnti for slot in slots for occasion in selective_estimator.estimate_slot(slot)] == [52]
    with pytest.raises(ConfigurationError, match="cells 51, 52: select one with cell_id"):
        [occasion for slot in slots for occasion in estimator.estimate_slot(slot)]
