"""Reading of Nav2 maps. The expected states are those of nav2_map_server's loadMapFromFile."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from nr_positioning.commissioning.occupancy_map import FREE, OCCUPIED, UNKNOWN, read_occupancy_map
from nr_positioning.core.errors import Refusal
from nr_positioning.simulation.environments import build_layout
from nr_positioning.simulation.scenario import Environment

GREY_PIXELS = np.uint8([[0, 80, 100, 205, 230, 254]])
GREY_ALPHA_PIXELS = np.uint8([[[0, 255], [80, 255], [0, 0], [254, 254], [230, 255], [254, 255]]])
RAW_PIXELS = np.uint8([[100, 70, 50, 255, 10, 0]])
EXPECTED_STATES = [[OCCUPIED, OCCUPIED, UNKNOWN, UNKNOWN, FREE, FREE]]
DEFAULT_METADATA = {"resolution": 0.5, "origin": [0, 0, 0], "negate": 0, "occupied_thresh": 0.65, "free_thresh": 0.196}


def write_map(directory, pixels, image_name="map.png", **overrides):
    """Write an image and its YAML file, and return the latter's path. An override of None omits the key."""
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(directory / image_name)
    metadata = {"image": image_name} | DEFAULT_METADATA | overrides
    path = directory / "map.yaml"
    path.write_text(yaml.safe_dump({key: value for key, value in metadata.items() if value is not None}))
    return path


@pytest.mark.parametrize(
    ("pixels", "image_name", "overrides"),
    [
        pytest.param(GREY_PIXELS, "map.pgm", {}, id="pgm"),
        pytest.param(GREY_PIXELS, "a map.bmp", {"mode": "Trinary", "resolution": "5e-1"}, id="alternative_spelling"),
        pytest.param(GREY_PIXELS, "map.pgm", {"free_thresh": 0.25}, id="map_saver_threshold"),
        pytest.param(255 - GREY_PIXELS, "map.png", {"negate": True}, id="negated"),
        pytest.param(GREY_PIXELS.astype(np.uint16) * 257, "map.png", {}, id="16_bit"),
        pytest.param(np.dstack([GREY_PIXELS] * 3), "map.png", {}, id="rgb"),
        pytest.param(Image.fromarray(GREY_PIXELS).convert("P"), "map.png", {}, id="palette"),
        pytest.param(GREY_ALPHA_PIXELS, "map.png", {"mode": "scale"}, id="alpha"),
        pytest.param(RAW_PIXELS, "map.pgm", {"mode": "raw", "negate": 1}, id="raw"),
    ],
)
def test_encodings_give_same_occupancy(tmp_path, pixels, image_name, overrides):
    occupancy_map = read_occupancy_map(write_map(tmp_path, pixels, image_name, **overrides))

    assert occupancy_map.occupancy.tolist() == EXPECTED_STATES
    assert occupancy_map.resolution_m == 0.5


def test_origin_is_lower_left_corner_and_its_yaw_is_ignored_as_in_nav2(tmp_path, caplog):
    pixels = np.full((4, 3), 205, np.uint8)
    pixels[0, 1] = 254

    occupancy_map = read_occupancy_map(write_map(tmp_path, pixels, origin=[10, 20, np.pi / 2]))

    free_positions_m = occupancy_map.convert_to_position(np.argwhere(occupancy_map.occupancy == FREE))
    np.testing.assert_allclose(free_positions_m, [[10 + 0.75, 20 + 1.75]])
    assert "yaw of 1.5708 rad is ignored" in caplog.text
    pixel = np.array([3.0, -2])
    np.testing.assert_allclose(occupancy_map.convert_to_pixel(occupancy_map.convert_to_position(pixel)), pixel)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        pytest.param({"resolution": "0,05"}, "resolution is '0,05'", id="decimal_comma"),
        pytest.param({"origin": [0, 0]}, "origin is missing or incomplete", id="short_origin"),
        pytest.param({"origin": [0, "nan", 0]}, "origin is 'nan'", id="nan_origin"),
        pytest.param({"negate": None}, "negate is missing", id="missing_key"),
        pytest.param({"mode": "binary"}, "mode is 'binary'", id="unknown_mode"),
        pytest.param({"occupied_thresh": 65}, "occupied_thresh is '65'", id="percent_threshold"),
        pytest.param({"free_thresh": 0.7}, "free_thresh must be below", id="swapped_thresholds"),
        pytest.param({"image": "moved.pgm"}, "moved.pgm: No such file", id="missing_image"),
        pytest.param({"image": "map.yaml"}, "cannot read the map's image", id="not_an_image"),
        pytest.param({"free_thresh": 0}, "no free space", id="no_free_space"),
    ],
)
def test_invalid_metadata_is_rejected(tmp_path, overrides, expected_message):
    with pytest.raises(Refusal, match=expected_message):
        read_occupancy_map(write_map(tmp_path, GREY_PIXELS, **overrides))


def test_transparent_floor_is_named_as_the_cause(tmp_path):
    with pytest.raises(Refusal, match="transparent"):
        read_occupancy_map(write_map(tmp_path, np.uint8([[[0, 255], [0, 0], [255, 0]]])))


@pytest.mark.parametrize("key", ["mode", "image", "origin", "negate", "resolution"])
def test_nested_aliases_are_not_expanded(tmp_path, key):
    nested = ["x"]
    for _ in range(6):
        nested = [nested] * 10  # the YAML file has aliases for the repetitions

    with pytest.raises(Refusal, match=f"{key} is") as error:
        read_occupancy_map(write_map(tmp_path, GREY_PIXELS, **{key: nested}))

    assert len(str(error.value)) < 500


def test_image_path_instead_of_yaml_is_rejected(tmp_path):
    with pytest.raises(Refusal, match="name the YAML file"):
        read_occupancy_map(write_map(tmp_path, GREY_PIXELS).with_suffix(".png"))


def test_example_map_matches_simulated_large_warehouse():
    rng = np.random.default_rng(0)
    layout = build_layout(Environment.LARGE_WAREHOUSE, rng)

    occupancy_map = read_occupancy_map(Path(__file__).parents[2] / "config/large_warehouse.yaml")

    pixels = rng.integers(occupancy_map.occupancy.shape, size=(5000, 2))
    expected_is_free = layout.is_free(occupancy_map.convert_to_position(pixels) - layout.origin_in_map[:2])
    np.testing.assert_array_equal(occupancy_map.occupancy[tuple(pixels.T)] == FREE, expected_is_free)
