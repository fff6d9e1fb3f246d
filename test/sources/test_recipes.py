"""The recipes for Sionna and DICHASUS in docs/other-gnbs.md, executed from the page on synthetic data."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nr_positioning import Locator, read_snapshots
from nr_positioning.recordings.reader import open_recording

PAGE_PATH = Path(__file__).parents[2] / "docs/other-gnbs.md"
SPEED_OF_LIGHT_M_PER_S = 299_792_458
POSITIONS_M = np.array([[6.0, 2.0, -1.5], [9.0, -4.0, -1.5], [12.0, 1.0, -1.5]])  # in the gNB frame
RANGES_M = np.linalg.norm(POSITIONS_M, axis=1)
GNB_POSITION_M = np.array([3.0, -7.0, 2.5])


def load_recipe(function_name):
    blocks = re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.DOTALL)
    (code,) = (block for block in blocks if f"def {function_name}(" in block)
    namespace = {}
    exec(code, namespace)
    return namespace[function_name]


def compute_csi(carrier_hz, offset_hz, antenna_y_m):
    """Return the free-space CSI of POSITIONS_M, [positions, antennas, tones]."""
    path_length_m = RANGES_M[:, None] - np.outer(POSITIONS_M[:, 1] / RANGES_M, antenna_y_m)
    cycles = carrier_hz * path_length_m[..., None] + offset_hz * RANGES_M[:, None, None]
    return np.exp(-2j * np.pi * cycles / SPEED_OF_LIGHT_M_PER_S)


def test_sionna_recipe_gives_true_positions(tmp_path):
    wavelength_m = SPEED_OF_LIGHT_M_PER_S / 3.5e9
    antenna_y_wavelengths = np.arange(4) / 2 - 0.75

    def compute_response(frequencies, normalize_delays=True, out_type="drjit"):
        assert (normalize_delays, out_type) == (False, "numpy")
        csi = compute_csi(3.5e9, frequencies, antenna_y_wavelengths * wavelength_m)
        return 1e-4 * csi.swapaxes(0, 1)[None, :, :, None, None]

    scene = SimpleNamespace(
        frequency=[3.5e9],
        wavelength=wavelength_m,
        rx_array=SimpleNamespace(positions=lambda wavelength: np.outer([0, wavelength, 0], antenna_y_wavelengths)),
        receivers={"gnb": SimpleNamespace(position=GNB_POSITION_M[:, None])},
        transmitters={tuple(xyz): SimpleNamespace(position=(xyz + GNB_POSITION_M)[:, None]) for xyz in POSITIONS_M},
    )

    load_recipe("save_sionna")(tmp_path / "out.npz", scene, SimpleNamespace(cfr=compute_response))

    fixes = Locator.load().locate_all(read_snapshots(tmp_path / "out.npz"))
    assert np.array([fix.position_m for fix in fixes]) == pytest.approx(POSITIONS_M, abs=0.5)
    assert open_recording(tmp_path / "out.npz").position_m == pytest.approx(POSITIONS_M)


def test_dichasus_recipe_gives_true_angles(tmp_path):
    csi = np.random.default_rng(0).normal(0, 0.05, (3, 4, 2, 4, 2048)).view(complex)
    csi[:, 2] += compute_csi(1.272e9, (np.arange(1024) - 512) * 50e6 / 1024, (np.arange(4) - 1.5) * 0.118)[:, None]
    positions_in_map_m = GNB_POSITION_M + POSITIONS_M[:, [1, 0, 2]] * [-1, 1, 1]  # the array faces +y
    records = zip(csi.astype(np.complex64), positions_in_map_m, np.float32([10, 10.05, 10.1]), strict=True)

    load_recipe("save_dichasus")(tmp_path / "out.npz", records, 2, GNB_POSITION_M.tolist(), [0, 1, 0])

    fixes = Locator.load().locate_all(read_snapshots(tmp_path / "out.npz"))
    assert [fix.angle_rad for fix in fixes] == pytest.approx(np.arcsin(POSITIONS_M[:, 1] / RANGES_M), abs=np.radians(2))
    assert open_recording(tmp_path / "out.npz").position_m == pytest.approx(POSITIONS_M)
