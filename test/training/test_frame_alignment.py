"""Alignment of labels with a multipath map, on the reflections of the walls of a rectangular room."""

import numpy as np
import pytest

from nr_positioning.core.errors import FitError
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.multipath_map import FingerprintSamples, MultipathMap
from nr_positioning.training.frame_alignment import align_with_multipath_map

UE_Z_M = -2.0


def simulate_samples(seed, walls_m=(20, 11, -8), rotation_rad=0.0, scale=1.0):
    """Return samples in a frame with an error of `rotation_rad` and `scale`. The walls are at x, y and y."""
    rng = np.random.default_rng(seed)
    x_m, y_m = rng.uniform([5, -5], [16, 6], (1200, 2)).T
    far_m, left_m, right_m = walls_m
    images_m = np.column_stack(
        [2 * far_m - x_m + 1j * y_m, x_m + 1j * (2 * left_m - y_m), x_m + 1j * (2 * right_m - y_m)]
    )
    length_m = np.hypot(abs(images_m), UE_Z_M)
    excess_m = length_m - np.hypot(np.hypot(x_m, y_m), UE_Z_M)[:, None] + rng.normal(0, 0.2, length_m.shape)
    u = (images_m * np.exp(1j * rotation_rad)).imag / length_m + rng.normal(0, 0.03, length_m.shape)
    position_m = scale * np.exp(1j * rotation_rad) * (x_m + 1j * y_m)
    reflections = np.stack([excess_m, u.clip(-1, 1), np.ones_like(u)], axis=-1)
    return FingerprintSamples(np.column_stack([position_m.real, position_m.imag]), reflections)


@pytest.fixture(scope="module")
def multipath_map():
    return MultipathMap(simulate_samples(seed=0), Radio.create_uniform(), Mounting(UE_Z_M))


@pytest.mark.parametrize(("rotation_deg", "scale"), [(0, 1), (7, 0.96), (-3, 1.05)], ids=["none", "left", "right"])
def test_frame_error_is_undone(multipath_map, rotation_deg, scale):
    samples = simulate_samples(seed=1, rotation_rad=np.radians(rotation_deg), scale=scale)

    alignment = align_with_multipath_map(samples, multipath_map, "gnb")

    assert np.degrees(alignment.rotation_rad) == pytest.approx(-rotation_deg, abs=0.3)
    assert alignment.scale * scale == pytest.approx(1, abs=0.005)


def test_another_room_is_rejected(multipath_map):
    with pytest.raises(FitError, match="do not tie this run"):
        align_with_multipath_map(simulate_samples(seed=1, walls_m=(28, 16, -14)), multipath_map, "gnb")
