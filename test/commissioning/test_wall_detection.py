"""The detection of walls, in maps that are drawn from known polygons."""

import numpy as np
import pytest
from drawn_maps import RESOLUTION_M, draw_room

from nr_positioning.commissioning.occupancy_map import FREE, OCCUPIED, OccupancyMap
from nr_positioning.commissioning.wall_detection import detect_walls
from nr_positioning.core.se2 import transform_points

CORNERS_M = np.array([[0, 0], [20, 0], [17, 12], [0, 9]])  # anticlockwise, so the free space is left of each edge
PALLET_M = np.array([[8, 4], [9.2, 4], [9.2, 5], [8, 5]])


@pytest.mark.parametrize("seed", range(3))
def test_each_edge_of_a_noisy_rotated_room_is_one_wall(seed):
    rng = np.random.default_rng(seed)
    pose = rng.uniform(-1, 1, 3) * [1000, 1000, np.pi]
    corners_m = transform_points(pose, CORNERS_M)
    occupancy_map = draw_room(corners_m, [transform_points(pose, PALLET_M)])
    is_missing = (occupancy_map.occupancy == OCCUPIED) & (rng.random(occupancy_map.occupancy.shape) < 0.2)
    occupancy_map.occupancy[is_missing] = FREE

    walls = detect_walls(occupancy_map)

    assert len(walls) == 4
    for start_m, end_m in zip(corners_m @ [1, 1j], np.roll(corners_m @ [1, 1j], -1), strict=True):
        wall = min(walls, key=lambda wall: abs(wall.centre_m - (start_m + end_m) / 2))
        assert abs(wall.convert_to_wall_frame(np.array([start_m, end_m])).real).max() < 1.5 * RESOLUTION_M
        assert wall.normal == pytest.approx(1j * (end_m - start_m) / abs(end_m - start_m), abs=0.005)
        assert wall.length_m == pytest.approx(abs(end_m - start_m), abs=0.4)


def test_thin_partition_gives_a_wall_on_each_side():
    occupancy = np.full((200, 200), FREE, np.uint8)
    occupancy[100:102, 20:180] = OCCUPIED

    walls = detect_walls(OccupancyMap(occupancy, RESOLUTION_M, np.zeros(3)))

    assert sorted(wall.normal.imag for wall in walls) == pytest.approx([-1, 1])


def test_empty_map_has_no_walls():
    assert detect_walls(OccupancyMap(np.full((50, 50), FREE, np.uint8), RESOLUTION_M, np.zeros(3))) == []
