"""What a user knows of a simulated site before training: a Nav2 map, and the gNBs' poses as measured by hand."""

from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.errors import OutputError
from nr_positioning.core.se2 import invert_pose, transform_points
from nr_positioning.core.site import COMPASS_STD_RAD, TAPE_MEASURE_STD_M, Site
from nr_positioning.simulation.environments import build_layout
from nr_positioning.simulation.scenario import Environment
from nr_positioning.simulation.simulator import DEFAULT_GNB_IN_MAP

MAP_RESOLUTION_M = 0.05  # Assumed: the default of slam_toolbox.
MAP_MARGIN_M = 1.0  # Around the building. Assumed.
WALL_THICKNESS_M = 0.2  # Assumed.
# The pixel values and the thresholds that Nav2's map_saver writes.
OCCUPIED_VALUE = 0
UNKNOWN_VALUE = 205
FREE_VALUE = 254
MAP_THRESHOLDS = {"occupied_thresh": 0.65, "free_thresh": 0.196}


def add_pose_errors(site: Site) -> Site:
    """Return `site` with the errors and the standard deviations of a tape measure and a compass in each `pose_in_map`.

    x, y and the yaw are each one standard deviation off, since a random error can be small. The signs alternate between
    gNBs, so that their errors are not a common shift.
    """
    error = np.array([TAPE_MEASURE_STD_M, -TAPE_MEASURE_STD_M, COMPASS_STD_RAD])
    gnbs = {}
    for (name, gnb), sign in zip(site.gnbs.items(), cycle((1, -1))):
        x_m, y_m, yaw_rad = (np.array(gnb.pose_in_map) + sign * error).tolist()
        gnbs[name] = replace(
            gnb, pose_in_map=(x_m, y_m, yaw_rad), position_std_m=TAPE_MEASURE_STD_M, yaw_std_rad=COMPASS_STD_RAD
        )
    return replace(site, gnbs=gnbs)


def check_map_path(yaml_path: Path) -> None:
    """Raise `OutputError` unless `yaml_path` names a YAML file, and neither it nor its image exists."""
    if yaml_path.suffix not in (".yaml", ".yml"):
        raise OutputError(f"the name of the map {yaml_path} must end in .yaml", path=yaml_path)
    for path in (yaml_path, yaml_path.with_suffix(".png")):
        if path.exists():
            raise OutputError(f"{path} exists already: choose another name, or remove it", path=path)


def write_nav2_map(environment: Environment, yaml_path: Path) -> None:
    """Write the walls and the obstacles of `environment` as a Nav2 map: `yaml_path`, and a PNG image beside it."""
    check_map_path(yaml_path)
    layout = build_layout(environment, np.random.default_rng(0))  # the map does not show the random scatterers
    layout_in_map = np.array(layout.origin_in_map or DEFAULT_GNB_IN_MAP)
    lower_m = layout.room.lower_m[0, :2] - WALL_THICKNESS_M
    upper_m = layout.room.upper_m[0, :2] + WALL_THICKNESS_M
    corners_m = transform_points(layout_in_map, np.array(list(product(*zip(lower_m, upper_m, strict=True)))))
    origin_m = np.floor(corners_m.min(axis=0) - MAP_MARGIN_M)
    column_count, row_count = np.ceil((corners_m.max(axis=0) + MAP_MARGIN_M - origin_m) / MAP_RESOLUTION_M).astype(int)

    pixels = np.stack(np.meshgrid(np.arange(column_count), np.arange(row_count)), axis=-1)  # [rows, columns, 2]
    position_m = transform_points(invert_pose(layout_in_map), origin_m + (pixels + 0.5) * MAP_RESOLUTION_M)
    is_in_building = ((lower_m < position_m) & (position_m < upper_m)).all(axis=-1)
    values = np.select([layout.is_free(position_m), is_in_building], [FREE_VALUE, OCCUPIED_VALUE], UNKNOWN_VALUE)

    image_path = yaml_path.with_suffix(".png")
    with write_atomically(image_path) as temporary_path:
        Image.fromarray(values[::-1].astype(np.uint8)).save(temporary_path)  # an image's first row is at the top
    origin = [*origin_m.tolist(), 0.0]
    metadata = {"image": image_path.name, "resolution": MAP_RESOLUTION_M, "origin": origin, "negate": 0}
    with write_atomically(yaml_path) as temporary_path:
        temporary_path.write_text(yaml.safe_dump(metadata | MAP_THRESHOLDS, default_flow_style=None), encoding="utf-8")
