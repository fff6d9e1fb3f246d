"""PNG plots of a coverage prediction and of a training run's coverage."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from matplotlib.transforms import Affine2D
from numpy.typing import NDArray
from PIL import Image

from nr_positioning.commissioning.coverage_prediction import CoveragePrediction, Visibility
from nr_positioning.commissioning.occupancy_map import FREE, OCCUPIED, UNKNOWN, OccupancyMap
from nr_positioning.commissioning.survey_coverage import MapOverlay, PassCount, SurveyCoverage
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.se2 import transform_points
from nr_positioning.estimation.model.model import DEFAULT_MAX_RANGE_M

PNG_SOFTWARE_TAG = "nr-positioning"  # identifies the files that may be replaced
FIGURE_WIDTH_IN = 10.0
FIGURE_DPI = 120
MAX_OBSTACLE_GRID_SIZE = 800  # pixels along a side; fewer than the plot has, so that none is lost in rendering
MIN_PANEL_COLUMN_COUNT = 2  # for the height: a single visibility panel is as high as one of two
MAX_PANEL_COLUMN_COUNT = 4
VIEW_MARGIN_M = 1.0
GNB_LABEL_OFFSET_PT = 42  # along the boresight, past the arrow
COLOUR_BAR_BOUNDS = (1.02, 0, 0.025, 1)  # left, bottom, width and height, as fractions of the axes
MAX_ERROR_MAP_HEIGHT_IN = 8
MAX_VISIBILITY_MAP_HEIGHT_IN = 4
MAX_SURVEY_MAP_HEIGHT_IN = 7
MAP_WIDTH_IN = 0.9 * FIGURE_WIDTH_IN  # of a row of maps, without the labels
ERROR_MAP_WIDTH_IN = 0.8 * FIGURE_WIDTH_IN  # without the labels and the colour bar
ERROR_LABELS_HEIGHT_IN = 1.8  # for the title, the axis labels and the legend
PANEL_TITLE_HEIGHT_IN = 0.6
LEGEND_HEIGHT_IN = 0.5
MAX_LEGEND_COLUMN_COUNT = 4
MAP_MARGIN_M = 50.0  # around the route; more of a large map is not shown
SURVEY_LABELS_HEIGHT_IN = 1  # for the title and the axis labels of each panel

BLUE = "#56b4e9"
ORANGE = "#e69f00"
RED = "#d55e00"
GREEN = "#009e73"
PURPLE = "#7b3294"
GREY = "#a8a8a8"
LIGHT_GREY = "#e8e8e8"

_disable_mathtext = rc_context({"text.parse_math": False})  # a user's name can contain a dollar sign


def is_replaceable_plot(path: Path) -> bool:
    """Return whether `path` is unused or a plot from this module. Another PNG there could be the map's image."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get("Software") == PNG_SOFTWARE_TAG
    return not path.exists()


@_disable_mathtext
def write_coverage_prediction_plot(
    prediction: CoveragePrediction, target_m: float, title: str, output_path: Path
) -> None:
    """Plot the errors of `prediction` up to `target_m` under `title`, and each gNB's visibility, to `output_path`."""
    gnb_positions_m = [pose[:2] for pose in prediction.gnb_poses.values()]
    view_points_m = np.vstack([prediction.coarse_map.compute_corners(), *gnb_positions_m])

    # Each height is that of the maps, up to a limit, plus the space for titles, labels and the legend.
    gnb_count = len(prediction.visibility)
    column_count = min(max(gnb_count, MIN_PANEL_COLUMN_COUNT), MAX_PANEL_COLUMN_COUNT)
    row_count = math.ceil(gnb_count / column_count)
    aspect_ratio = _compute_aspect_ratio(view_points_m)
    error_height_in = min(ERROR_MAP_WIDTH_IN * aspect_ratio, MAX_ERROR_MAP_HEIGHT_IN) + ERROR_LABELS_HEIGHT_IN
    panel_height_in = min(MAP_WIDTH_IN / column_count * aspect_ratio, MAX_VISIBILITY_MAP_HEIGHT_IN)
    visibility_height_in = row_count * (panel_height_in + PANEL_TITLE_HEIGHT_IN) + LEGEND_HEIGHT_IN
    figure = Figure((FIGURE_WIDTH_IN, error_height_in + visibility_height_in), layout="constrained")
    grid_spec = figure.add_gridspec(2, height_ratios=[error_height_in, visibility_height_in])
    error_figure = figure.add_subfigure(grid_spec[0])
    visibility_figure = figure.add_subfigure(grid_spec[1])
    obstacle_map = _downsample_obstacles(prediction.occupancy_map)

    axes = error_figure.add_subplot()
    _draw_predicted_errors(axes, prediction, target_m)
    _draw_state(axes, obstacle_map, OCCUPIED, "black")
    _draw_gnbs(axes, prediction.gnb_poses)
    _set_view_limits(axes, view_points_m)
    axes.set(title=title, xlabel="x in the map (m)", ylabel="y (m)")
    _add_legend(
        error_figure, {f"over {target_m:g} m": RED, "no gNB with LOS: odometry only": GREY, "obstacle": "black"}
    )

    for index, (name, pose) in enumerate(prediction.gnb_poses.items()):
        axes = visibility_figure.add_subplot(row_count, min(gnb_count, column_count), index + 1)
        _draw_visibility(axes, prediction, name)
        _draw_state(axes, obstacle_map, OCCUPIED, "black")
        _draw_gnbs(axes, {"": pose})
        _set_view_limits(axes, view_points_m.clip(pose[:2] - DEFAULT_MAX_RANGE_M, pose[:2] + DEFAULT_MAX_RANGE_M))
    _add_legend(visibility_figure, {"line of sight (LOS)": BLUE, "NLOS": ORANGE, "out of sector or range": LIGHT_GREY})
    _save_png(figure, output_path)


@_disable_mathtext
def write_survey_coverage_plot(coverages: Sequence[SurveyCoverage], output_path: Path) -> None:
    """Plot each of `coverages`, which are in different frames, as one panel of the PNG file `output_path`."""
    view_points_m = [_compute_survey_view_points(coverage) for coverage in coverages]
    map_heights_in = [
        min(MAP_WIDTH_IN * _compute_aspect_ratio(points_m), MAX_SURVEY_MAP_HEIGHT_IN) for points_m in view_points_m
    ]
    height_in = sum(map_heights_in) + len(coverages) * SURVEY_LABELS_HEIGHT_IN + LEGEND_HEIGHT_IN
    figure = Figure((FIGURE_WIDTH_IN, height_in), layout="compressed")
    for index, (coverage, points_m) in enumerate(zip(coverages, view_points_m, strict=True)):
        axes = figure.add_subplot(len(coverages), 1, index + 1)
        _draw_survey_coverage(axes, coverage)
        _set_view_limits(axes, points_m)

    legend_colours = {"two or more passes": BLUE, "one pass": ORANGE, "route (dotted)": "black"}
    if any(coverage.goal_m is not None for coverage in coverages):
        legend_colours["go here again"] = RED
    for overlay in (coverage.overlay for coverage in coverages if coverage.overlay):
        if overlay.measured_poses:
            legend_colours["gNB as measured"] = GREY
        if overlay.wall_ends_m:
            legend_colours["fitted wall"] = GREEN
        if len(overlay.reflection_points_m):
            legend_colours["reflection point"] = PURPLE
    _add_legend(figure, legend_colours)
    _save_png(figure, output_path)


def _draw_predicted_errors(axes: Axes, prediction: CoveragePrediction, target_m: float) -> None:
    """Draw the p90 error of `prediction` on `axes`: red above `target_m`, and grey where no gNB has LOS."""
    _draw_state(axes, prediction.coarse_map, FREE, GREY)
    colour_map = colormaps["viridis_r"].with_extremes(over=RED)
    image = _draw_grid(axes, prediction.coarse_map, prediction.p90_m, cmap=colour_map, norm=Normalize(0, target_m))
    colour_bar_axes = axes.inset_axes(COLOUR_BAR_BOUNDS)
    axes.figure.colorbar(image, cax=colour_bar_axes, extend="max", label="predicted p90 error (m)")


def _draw_visibility(axes: Axes, prediction: CoveragePrediction, gnb: str) -> None:
    """Draw the visibility from `gnb` in `prediction` on `axes`, with its LOS area as the title."""
    visibility = prediction.visibility[gnb]
    colour_map = ListedColormap(["white", LIGHT_GREY, ORANGE, BLUE])  # in the order of Visibility
    _draw_grid(axes, prediction.coarse_map, visibility, cmap=colour_map, vmin=0, vmax=len(Visibility) - 1)
    los_area_m2 = prediction.compute_area_fraction(visibility == Visibility.LOS) * prediction.free_area_m2
    axes.set(title=f"{gnb}: LOS to {los_area_m2:.0f} m²", xticks=[], yticks=[])


def _draw_survey_coverage(axes: Axes, coverage: SurveyCoverage) -> None:
    """Draw the pass counts, the route, the goal and the gNBs of `coverage` on `axes`."""
    geometry = OccupancyMap(coverage.pass_grid.astype(np.uint8), coverage.resolution_m, np.r_[coverage.origin_m, 0])
    colour_index = np.searchsorted(list(PassCount), coverage.pass_grid)  # each value's index in PassCount
    colour_map = ListedColormap(["white", ORANGE, BLUE])  # in the order of PassCount
    _draw_grid(axes, geometry, colour_index, cmap=colour_map, vmin=0, vmax=len(PassCount) - 1)
    if coverage.overlay:
        _draw_overlay(axes, coverage.overlay)
    axes.plot(*coverage.positions_m.T, ".", color="black", markersize=1)
    if coverage.goal_m is not None:
        axes.plot(*coverage.goal_m, "X", color=RED, markersize=14, markeredgecolor="white")
    _draw_gnbs(axes, coverage.gnb_poses)
    for name in coverage.overlay.measured_poses if coverage.overlay else ():
        _draw_boresight(axes, coverage.gnb_poses[name], "black")
    status = "not yet sufficient" if coverage.recommendation else "sufficient for this area"
    axes.set_title(f"{coverage.covered_area_m2:.0f} m² covered: {status}")
    axes.set(xlabel=f"x in {coverage.frame} (m)", ylabel="y (m)")


def _draw_overlay(axes: Axes, overlay: MapOverlay) -> None:
    """Draw the map, the fitted walls, the reflection points and the measured gNB poses of `overlay` on `axes`."""
    if overlay.occupancy_map is not None:
        obstacle_map = _downsample_obstacles(overlay.occupancy_map)
        _draw_state(axes, obstacle_map, UNKNOWN, LIGHT_GREY)
        _draw_state(axes, obstacle_map, OCCUPIED, "black")
    for ends_m in overlay.wall_ends_m:
        axes.plot(ends_m.real, ends_m.imag, color=GREEN, linewidth=5, alpha=0.5, solid_capstyle="butt")
    points_m = overlay.reflection_points_m
    axes.plot(points_m.real, points_m.imag, ".", color=PURPLE, markersize=3, markeredgewidth=0, alpha=0.3)
    for x_m, y_m, yaw_rad in overlay.measured_poses.values():
        # The boresight is a long line, since an arrow would not show a few degrees.
        axes.plot(x_m, y_m, "o", color=GREY, markersize=14, zorder=3)
        _draw_boresight(axes, np.array([x_m, y_m, yaw_rad]), GREY)


def _draw_boresight(axes: Axes, pose: FloatArray, colour: str) -> None:
    """Draw a dashed line in `colour` on `axes` from the gNB at `pose`, [3], to the edge of its range."""
    ends_m = transform_points(pose, np.array([[0, 0], [DEFAULT_MAX_RANGE_M, 0]]))
    axes.plot(*ends_m.T, "--", color=colour, linewidth=1)


def _compute_survey_view_points(coverage: SurveyCoverage) -> FloatArray:
    """Return the [n, 2] points that a plot of `coverage` must contain: its grid, its gNBs and its map."""
    far_corner_m = coverage.origin_m + np.array(coverage.pass_grid.shape[::-1]) * coverage.resolution_m
    points_m = [coverage.origin_m, far_corner_m, *(pose[:2] for pose in coverage.gnb_poses.values())]
    if coverage.overlay and coverage.overlay.occupancy_map:
        map_corners_m = coverage.overlay.occupancy_map.compute_corners()
        points_m += list(map_corners_m.clip(coverage.origin_m - MAP_MARGIN_M, far_corner_m + MAP_MARGIN_M))
    return np.vstack(points_m)


def _downsample_obstacles(occupancy_map: OccupancyMap) -> OccupancyMap:
    """Downsample `occupancy_map` for drawing, such that a block with any occupied pixel is occupied."""
    occupancy = occupancy_map.occupancy
    stride = math.ceil(max(occupancy.shape) / MAX_OBSTACLE_GRID_SIZE)
    for axis in (1, 0):
        block_starts = np.arange(0, occupancy.shape[axis], stride)
        occupancy = np.minimum.reduceat(occupancy, block_starts, axis)  # OCCUPIED is the lowest state
    return OccupancyMap(occupancy, stride * occupancy_map.resolution_m, occupancy_map.origin)


def _draw_state(axes: Axes, occupancy_map: OccupancyMap, state: int, colour: str) -> None:
    """Fill the pixels of `occupancy_map` that have `state` with `colour` on `axes`."""
    values = np.where(occupancy_map.occupancy == state, 0, np.nan)  # NaN is transparent
    _draw_grid(axes, occupancy_map, values, cmap=ListedColormap([colour]))


def _draw_grid(axes: Axes, geometry: OccupancyMap, values: NDArray[Any], **imshow_options: Any) -> AxesImage:
    """Draw `values`, [rows, columns], on `axes` at the origin and the resolution of `geometry`."""
    x_m, y_m, yaw_rad = geometry.origin
    height_m, width_m = np.array(geometry.occupancy.shape) * geometry.resolution_m
    return axes.imshow(
        values,
        origin="lower",
        extent=(0, width_m, 0, height_m),
        transform=Affine2D().rotate(yaw_rad).translate(x_m, y_m) + axes.transData,
        interpolation="nearest",
        **imshow_options,
    )


def _draw_gnbs(axes: Axes, poses_by_label: Mapping[str, FloatArray]) -> None:
    """Draw each gNB of `poses_by_label` on `axes` as a labelled dot with an arrow along its boresight.

    Each pose is (x, y, yaw) in the frame of `axes`, in metres and radians.
    """
    for label, (x_m, y_m, yaw_rad) in poses_by_label.items():
        boresight = np.array([math.cos(yaw_rad), math.sin(yaw_rad)])
        axes.quiver(x_m, y_m, *boresight, units="inches", scale=3.5, width=0.04, color="black", zorder=4)
        axes.plot(x_m, y_m, "o", color="black", markeredgecolor="white", markersize=9, zorder=5)
        axes.annotate(
            label,
            (x_m, y_m),
            xytext=tuple(GNB_LABEL_OFFSET_PT * boresight),
            textcoords="offset points",
            horizontalalignment="center",
            verticalalignment="center",
            bbox={"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1.5},
        )


def _compute_aspect_ratio(points_m: FloatArray) -> float:
    """Compute the height over the width of the view that `_set_view_limits` gives `points_m`, [n, 2]."""
    width_m, height_m = np.ptp(points_m, axis=0) + 2 * VIEW_MARGIN_M
    return float(height_m / width_m)


def _set_view_limits(axes: Axes, points_m: FloatArray) -> None:
    """Set the limits of `axes` to contain `points_m`, [n, 2], with a margin and with equal scales."""
    min_x_m, min_y_m = points_m.min(axis=0) - VIEW_MARGIN_M
    max_x_m, max_y_m = points_m.max(axis=0) + VIEW_MARGIN_M
    axes.set(xlim=(min_x_m, max_x_m), ylim=(min_y_m, max_y_m), aspect="equal")


def _add_legend(figure: Figure | SubFigure, colours_by_label: Mapping[str, str]) -> None:
    """Add a legend below `figure`, with patches from `colours_by_label`."""
    handles = [Patch(color=colour, label=label) for label, colour in colours_by_label.items()]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=min(len(handles), MAX_LEGEND_COLUMN_COUNT), frameon=False
    )


def _save_png(figure: Figure, output_path: Path) -> None:
    """Write `figure` atomically to `output_path`, with the tag that `is_replaceable_plot` checks."""
    with write_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=FIGURE_DPI, metadata={"Software": PNG_SOFTWARE_TAG})
