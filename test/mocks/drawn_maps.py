"""Occupancy maps of polygonal rooms."""

import numpy as np
from matplotlib.path import Path
from PIL import Image
from scipy.ndimage import binary_dilation

from nr_positioning.commissioning.occupancy_map import FREE, OCCUPIED, UNKNOWN, OccupancyMap

RESOLUTION_M = 0.05
GREY_BY_STATE = {OCCUPIED: 0, UNKNOWN: 205, FREE: 254}


def draw_room(corners_m, obstacles_m=()):
    """Return the map of the polygon `corners_m`, [n, 2], with polygonal `obstacles_m`, as a lidar would see it."""
    lower_m = np.min(corners_m, axis=0) - 1
    column_count, row_count = ((np.max(corners_m, axis=0) + 1 - lower_m) / RESOLUTION_M).astype(int)
    rows, columns = np.indices((row_count, column_count))
    centres_m = lower_m + (np.c_[columns.ravel(), rows.ravel()] + 0.5) * RESOLUTION_M
    is_free = Path(corners_m).contains_points(centres_m)
    for obstacle_m in obstacles_m:
        is_free &= ~Path(obstacle_m).contains_points(centres_m)
    is_free = is_free.reshape(rows.shape)
    occupancy = np.select([is_free, binary_dilation(is_free)], [FREE, OCCUPIED], UNKNOWN).astype(np.uint8)
    return OccupancyMap(occupancy, RESOLUTION_M, np.r_[lower_m, 0])


def write_map(occupancy_map, path):
    """Write `occupancy_map` as the Nav2 YAML file `path`, with its image beside it."""
    image = np.vectorize(GREY_BY_STATE.get)(occupancy_map.occupancy[::-1]).astype(np.uint8)
    Image.fromarray(image).save(path.with_suffix(".png"))
    path.write_text(
        f"image: {path.stem}.png\nresolution: {occupancy_map.resolution_m}\norigin: {occupancy_map.origin.tolist()}\n"
        "negate: 0\noccupied_thresh: 0.65\nfree_thresh: 0.196\n"
    )
