"""Top views of the trajectory: in the map frame for a floor plan or for several gNBs, and else in the gNB frame."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.figure import Figure

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.se2 import compose_poses, transform_points
from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.gnb_evaluation import GnbEvaluation, has_stamp_within
from nr_positioning.evaluation.metrics import CHI2_95, EstimationErrors, compute_quantile
from nr_positioning.evaluation.report.findings import format_percentage
from nr_positioning.evaluation.report.plots.common import (
    METHOD_COLOURS,
    MarkerStyle,
    add_legend,
    assign_reason_styles,
    create_figure,
    decimate_points,
    escape_mathtext,
)
from nr_positioning.evaluation.report.plots.errors import draw_error_time_series
from nr_positioning.localization.filter.map_staleness import STALENESS_PARAMETERS

MAX_ELLIPSE_COUNT = 24
MAX_BEARING_ELLIPSE_COUNT = 8  # fewer, because each spans the whole working range
ERROR_GRID_SIZE = 24  # grid cells along the longer side of a view
MARKER_GRID_SIZE = 45  # likewise, for the grid that holds one marker in each cell
ERROR_TICKS_M = (0.03, 0.1, 0.3, 1, 3, 10)  # of the colour bar; the first and the last are its limits
PANEL_WIDTH_IN = 4.4
PANEL_HEIGHT_LIMITS_IN = (2.5, 5.5)
TIME_SERIES_HEIGHT_IN = 1.7
VIEW_MARGIN_M = 1.5
MAX_FLOOR_PLAN_MARGIN_M = 10.0  # around the trajectory, so that a large map does not shrink it
OBSTACLE_COLOUR = "#555555"
UNKNOWN_COLOUR = "#e4e4e4"
STALE_AREA_COLOUR = "#d62728"
REFLECTION_COLOUR = "#9467bd"
POSE_TOLERANCE = 0.01  # Between two equal poses of a gNB, in metres and radians. Assumed: the site file rounds a pose.
SECTOR_EDGE_LENGTH_M = 1e3  # longer than any view
SIMULTANEITY_TOLERANCE_S = 0.5  # A valid fix of another gNB within this time replaces a missing one. Assumed.
ARROWHEAD_VERTICES = np.array(
    [[1, 0], [-0.8, 0.6], [-0.4, 0], [-0.8, -0.6], [1, 0]]
)  # a gNB whose boresight is along x
OUTAGE_STYLE = MarkerStyle("white", "o", edge_colour="black")


class FloorPlan(NamedTuple):
    """An occupancy grid along the axes of the map frame."""

    is_occupied: BoolArray  # [rows, columns], along y and x
    is_unknown: BoolArray  # [rows, columns]
    min_corner_m: FloatArray  # [2]
    max_corner_m: FloatArray  # [2]

    def draw_obstacles(self, axes: Axes) -> None:
        """Draw the unknown space on `axes` below all data, and the obstacles above the error grid."""
        left_m, bottom_m = self.min_corner_m
        right_m, top_m = self.max_corner_m
        for mask, colour, zorder in ((self.is_unknown, UNKNOWN_COLOUR, 0), (self.is_occupied, OBSTACLE_COLOUR, 1.5)):
            pixels = np.zeros((*mask.shape, 4), np.uint8)
            pixels[mask] = np.multiply(to_rgba(colour), 255)
            axes.imshow(pixels, origin="lower", extent=(left_m, right_m, bottom_m, top_m), zorder=zorder)
        axes.grid(visible=False)


@dataclass(frozen=True, eq=False)
class MapView:
    """The frame and the extent of a top view."""

    frame_label: str
    gnb_poses: Mapping[GnbEvaluation, FloatArray]  # [3] each, in the view's frame
    min_corner_m: FloatArray  # [2]
    max_corner_m: FloatArray  # [2]
    floor_plan: FloorPlan | None

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, gnb: GnbEvaluation, floor_plan: FloorPlan | None) -> Self:
        """Create a view in the map of all the gNBs and true positions of `evaluation`, on `floor_plan`.

        With a single gNB and no floor plan, or if any gNB has no pose in the map, the view shows only `gnb` and its
        positions, in its frame.
        """
        frame_label = "the gNB frame"
        gnb_poses: dict[GnbEvaluation, FloatArray] = {gnb: np.zeros(3)}
        has_poses = all(member.pose_in_map for member in evaluation.gnb_evaluations)
        if has_poses and (floor_plan or evaluation.has_multiple_gnbs):
            frame_label = "the map"
            gnb_poses = {member: np.array(member.pose_in_map) for member in evaluation.gnb_evaluations}
        points_m = np.concatenate(
            [
                transform_points(pose, np.r_[member.ground_truth.position_m, member.outage_positions_m, [[0, 0]]])
                for member, pose in gnb_poses.items()
            ]
        )
        min_corner_m = np.nanmin(points_m, axis=0) - VIEW_MARGIN_M
        max_corner_m = np.nanmax(points_m, axis=0) + VIEW_MARGIN_M
        if not (has_poses and floor_plan):
            return cls(frame_label, gnb_poses, min_corner_m, max_corner_m, floor_plan=None)
        margin_m = MAX_FLOOR_PLAN_MARGIN_M
        min_corner_m = (floor_plan.min_corner_m - VIEW_MARGIN_M).clip(min_corner_m - margin_m, min_corner_m)
        max_corner_m = (floor_plan.max_corner_m + VIEW_MARGIN_M).clip(max_corner_m, max_corner_m + margin_m)
        return cls(frame_label, gnb_poses, min_corner_m, max_corner_m, floor_plan)

    @property
    def size_m(self) -> float:
        """Return the length of the longer side."""
        return float((self.max_corner_m - self.min_corner_m).max())

    @property
    def height_in(self) -> float:
        """Return the height in inches of a panel that shows this view."""
        width_m, height_m = self.max_corner_m - self.min_corner_m
        return float(np.clip(PANEL_WIDTH_IN * height_m / width_m, *PANEL_HEIGHT_LIMITS_IN))

    def decorate_axes(self, axes: Axes, title: str, sector_gnbs: Sequence[GnbEvaluation]) -> None:
        """Draw the gNBs and the sectors of `sector_gnbs` on `axes`, and set its limits, labels and `title`."""
        if self.floor_plan:
            self.floor_plan.draw_obstacles(axes)
        for gnb, pose in self.gnb_poses.items():
            radio = gnb.link_statistics.radio
            if radio and gnb in sector_gnbs:
                _draw_sector(axes, pose, radio.sector_half_width_rad)
            arrowhead = transform_points(np.array([0, 0, pose[2]]), ARROWHEAD_VERTICES)
            axes.plot(*pose[:2], marker=arrowhead, color="black", markersize=14, linestyle="", label="gNB")
            if len(self.gnb_poses) > 1:
                axes.annotate(escape_mathtext(gnb.name), tuple(pose[:2]), xytext=(7, 7), textcoords="offset points")
        x_limits_m, y_limits_m = zip(self.min_corner_m, self.max_corner_m, strict=True)
        axes.set(xlim=x_limits_m, ylim=y_limits_m, aspect="equal")
        axes.set(title=title, xlabel=f"x in {self.frame_label} (m)", ylabel="y (m)")


def plot_trajectory(evaluation: Evaluation, floor_plan: FloorPlan | None = None) -> Figure:
    """Plot the fixes of `evaluation` on the ground truth and `floor_plan`, and their errors by position and time."""
    view = MapView.from_evaluation(evaluation, evaluation.primary_gnb, floor_plan)
    heights_in = [view.height_in, TIME_SERIES_HEIGHT_IN]
    layout = [["fixes", "error_map"], ["time", "time"]]
    figure, panels = create_figure(layout, height_in=sum(heights_in) + 2, height_ratios=heights_in)
    _draw_fix_panel(panels["fixes"], evaluation, view)
    _draw_error_map_panel(panels["error_map"], evaluation, view)
    draw_error_time_series(panels["time"], evaluation)
    add_legend(figure)
    return figure


def plot_gnb_availability(evaluation: Evaluation, floor_plan: FloorPlan | None = None) -> Figure:
    """Plot on `floor_plan` where the fixes are valid, invalid or missing, for each scored gNB of `evaluation`."""
    gnbs = [gnb for gnb in evaluation.gnb_evaluations if gnb.ground_truth.has_positions]
    views = [MapView.from_evaluation(evaluation, gnb, floor_plan) for gnb in gnbs]
    panel_names = [*map(str, range(len(gnbs))), "."]  # the dot leaves the last panel of an odd count empty
    layout = [panel_names[index : index + 2] for index in range(0, len(gnbs), 2)]
    row_height_in = max(view.height_in for view in views) + 0.9  # with the title and the axis labels
    figure, panels = create_figure(layout, height_in=len(layout) * row_height_in + 0.6)
    for gnb, view, axes in zip(gnbs, views, panels.values(), strict=True):
        pose = view.gnb_poses[gnb]
        is_valid = gnb.estimates.is_valid
        valid_positions_m = transform_points(pose, decimate_points(gnb.ground_truth.position_m[is_valid]))
        axes.plot(*valid_positions_m.T, ".", color=METHOD_COLOURS[1], markersize=3, label="valid")
        _draw_reason_markers(axes, evaluation, view, gnb, ~is_valid)
        _draw_markers(axes, view, transform_points(pose, gnb.outage_positions_m), "no CSI", OUTAGE_STYLE)
        view.decorate_axes(axes, f"{escape_mathtext(gnb.name)}: {format_percentage(is_valid.mean())} valid", [gnb])
    add_legend(figure)
    return figure


def _draw_fix_panel(axes: Axes, evaluation: Evaluation, view: MapView) -> None:
    """Draw on `axes` the ground truth of `evaluation` in `view`, with the primary method's fixes and some ellipses."""
    gnb = evaluation.primary_gnb
    gnb_pose = view.gnb_poses[gnb]
    is_shown = _select_shown_snapshots(evaluation, view)
    true_positions_m = transform_points(gnb_pose, evaluation.ground_truth.position_m[is_shown])
    intervals_s = abs(np.diff(evaluation.stamp_ns[is_shown])) / 1e9
    outage_indices = np.flatnonzero(intervals_s > gnb.link_statistics.outage_threshold_s) + 1
    line_m = np.insert(true_positions_m, outage_indices, np.nan, axis=0)  # a NaN interrupts the line
    label = "fitted trajectory" if evaluation.has_fitted_ground_truth else "ground truth"
    axes.plot(*line_m.T, color="black", linewidth=0.6, zorder=3, label=label)
    is_known = np.isfinite(line_m[:, 0])
    is_isolated = is_known & ~np.r_[False, is_known[:-1]] & ~np.r_[is_known[1:], False]
    if is_isolated.any():
        axes.plot(*line_m[is_isolated].T, "+", color="black", markersize=10, zorder=3, label="checkpoint")

    estimates = evaluation.primary_estimates[is_shown]
    positions_m = transform_points(gnb_pose, estimates.position_m)
    has_position = estimates.is_valid & np.isfinite(positions_m[:, 0])
    axes.plot(*decimate_points(positions_m[has_position]).T, ".", color=METHOD_COLOURS[0], markersize=2.5)

    indices = np.flatnonzero(has_position & np.isfinite(estimates.covariance_m2).all(axis=(1, 2)))
    max_count = MAX_BEARING_ELLIPSE_COUNT if evaluation.is_bearing_only else MAX_ELLIPSE_COUNT
    indices = indices[:: max(math.ceil(len(indices) / max_count), 1)]
    if view.floor_plan:
        _draw_registration(axes, evaluation)
    _draw_ellipses(axes, positions_m[indices], estimates.covariance_m2[indices], gnb_pose[2])
    view.decorate_axes(axes, f"{evaluation.primary_method}: fixes and some 95% ellipses", evaluation.gnb_evaluations)


def _draw_registration(axes: Axes, evaluation: Evaluation) -> None:
    """Draw on `axes`, in the map, the training run's reflection points and the measured gNBs of `evaluation`."""
    for gnb in evaluation.gnb_evaluations:
        origin = evaluation.origins.get(gnb.name)
        if origin is None or origin.pose_in_map is None or gnb.pose_in_map is None:
            continue
        if not np.allclose(origin.pose_in_map, gnb.pose_in_map, atol=POSE_TOLERANCE):  # the site file has another frame
            continue
        if origin.reflection_points_m:
            x_m, y_m = np.transpose(origin.reflection_points_m)
            axes.plot(x_m, y_m, ".", color=REFLECTION_COLOUR, markersize=1.5, alpha=0.4, label="reflection point")
        if origin.measured_pose_in_map:
            ends_m = transform_points(
                np.array(origin.measured_pose_in_map), np.array([[0, 0], [SECTOR_EDGE_LENGTH_M, 0]])
            )
            axes.plot(*ends_m.T, "o--", color="grey", linewidth=0.8, label="gNB and boresight as measured")
            ends_m = transform_points(np.array(gnb.pose_in_map), np.array([[0, 0], [SECTOR_EDGE_LENGTH_M, 0]]))
            axes.plot(*ends_m.T, "--", color="black", linewidth=0.8, label="fitted boresight")


def _draw_error_map_panel(axes: Axes, evaluation: Evaluation, view: MapView) -> None:
    """Draw on `axes` the primary method's errors of `evaluation` in `view`, and mark where no gNB has a valid fix."""
    gnb = evaluation.primary_gnb
    gnb_pose = view.gnb_poses[gnb]
    is_shown = _select_shown_snapshots(evaluation, view)
    ground_truth = evaluation.ground_truth[is_shown]
    true_positions_m = transform_points(gnb_pose, ground_truth.position_m[ground_truth.is_known])
    errors = EstimationErrors.from_estimates(evaluation.primary_estimates[is_shown], ground_truth)
    if len(true_positions_m):
        _draw_error_grid(axes, true_positions_m, errors.position_m, view.size_m / ERROR_GRID_SIZE)

    for shown_gnb in view.gnb_poses:
        other_gnbs = [other for other in evaluation.gnb_evaluations if other is not shown_gnb]
        valid_stamps_by_gnb = [other.stamp_ns[other.estimates.is_valid] for other in other_gnbs]
        valid_stamps_ns = np.concatenate([np.empty(0, int), *valid_stamps_by_gnb])
        has_other_fix = has_stamp_within(shown_gnb.stamp_ns, valid_stamps_ns, SIMULTANEITY_TOLERANCE_S)
        is_scored = np.isin(shown_gnb.stamp_ns, evaluation.stamp_ns[evaluation.gnb_name == shown_gnb.name])
        _draw_reason_markers(axes, evaluation, view, shown_gnb, is_scored & ~has_other_fix)
    _draw_markers(axes, view, transform_points(gnb_pose, evaluation.outage_positions_m), "no CSI", OUTAGE_STYLE)
    _draw_stale_areas(axes, evaluation, view)

    condition = "no gNB has a" if evaluation.has_multiple_gnbs else "the gNB has no"
    view.decorate_axes(axes, f"error, and where {condition} valid fix", evaluation.gnb_evaluations)


def _draw_stale_areas(axes: Axes, evaluation: Evaluation, view: MapView) -> None:
    """Hatch on `axes` the squares in which the multipath map of a gNB of `view` is stale in `evaluation`."""
    corners_m = STALENESS_PARAMETERS.area_size_m / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    for gnb, pose in view.gnb_poses.items():
        for centre_m in evaluation.stale_areas_m.get(gnb.name, ()):
            outline_m = transform_points(pose, centre_m + corners_m)
            axes.fill(
                *outline_m.T, fill=False, hatch="//", color=STALE_AREA_COLOUR, alpha=0.4, label="stale multipath map"
            )


def _select_shown_snapshots(evaluation: Evaluation, view: MapView) -> BoolArray:
    """Return the mask of the snapshots of `evaluation` whose gNB has a pose in `view`."""
    return np.isin(evaluation.gnb_name, [gnb.name for gnb in view.gnb_poses])


def _draw_sector(axes: Axes, gnb_pose: FloatArray, half_width_rad: float) -> None:
    """Draw on `axes` the two edges of the sector that extends `half_width_rad` to each side of `gnb_pose`, [3]."""
    edge_poses = compose_poses(gnb_pose, np.array([[0, 0, half_width_rad], [0, 0, -half_width_rad]]))
    left_end_m, right_end_m = transform_points(edge_poses, np.array([SECTOR_EDGE_LENGTH_M, 0]))
    axes.plot(*np.array([left_end_m, gnb_pose[:2], right_end_m]).T, ":", color="grey", label="sector")


def _draw_reason_markers(
    axes: Axes, evaluation: Evaluation, view: MapView, gnb: GnbEvaluation, is_selected: BoolArray
) -> None:
    """Mark on `axes` the true positions in `view` of the invalid fixes of `gnb` where `is_selected`, by reason."""
    true_positions_m = transform_points(view.gnb_poses[gnb], gnb.ground_truth.position_m)
    reasons = gnb.estimates.reason
    for reason, style in assign_reason_styles(evaluation).items():
        _draw_markers(axes, view, true_positions_m[is_selected & (reasons == reason)], reason, style)


def _draw_markers(axes: Axes, view: MapView, positions_m: FloatArray, label: str, style: MarkerStyle) -> None:
    """Mark `positions_m`, [n, 2], on `axes` with `label` and `style`: one in each grid cell of `view`, for clarity."""
    positions_m = positions_m[np.isfinite(positions_m[:, 0])]
    if not len(positions_m):
        return
    _, indices = np.unique(np.floor(positions_m * MARKER_GRID_SIZE / view.size_m), axis=0, return_index=True)
    axes.plot(
        *positions_m[indices].T,
        style.marker,
        color=style.colour,
        markersize=6.5,
        markeredgecolor=style.edge_colour,
        markeredgewidth=0.5,
        label=label,
    )


def _draw_ellipses(axes: Axes, centres_m: FloatArray, covariances_m2: FloatArray, yaw_rad: float) -> None:
    """Draw on `axes` the 95% ellipses of `covariances_m2`, [n, 2, 2], rotated by `yaw_rad`, at `centres_m`, [n, 2]."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariances_m2)
    minor_axis_m, major_axis_m = 2 * np.sqrt(CHI2_95 * eigenvalues.clip(0)).T
    angle_deg = np.degrees(np.arctan2(eigenvectors[:, 1, 1], eigenvectors[:, 0, 1]) + yaw_rad)
    ellipses = EllipseCollection(
        major_axis_m, minor_axis_m, angle_deg, units="xy", offsets=centres_m, offset_transform=axes.transData
    )
    ellipses.set(facecolor="none", edgecolor=METHOD_COLOURS[0], linewidth=0.7, alpha=0.5)
    axes.add_collection(ellipses, autolim=False)


def _draw_error_grid(axes: Axes, positions_m: FloatArray, errors_m: FloatArray, resolution_m: float) -> None:
    """Draw on `axes` the p90 of `errors_m`, [n], in each grid cell of `resolution_m` that has any of `positions_m`."""
    cell_indices = np.floor(positions_m / resolution_m).astype(int)  # [n, 2] along x and y
    min_index = cell_indices.min(axis=0)
    p90_m = np.full(cell_indices.max(axis=0) - min_index + 1, np.nan)
    for cell_index in np.unique(cell_indices, axis=0):
        is_in_cell = (cell_indices == cell_index).all(axis=1)
        p90_m[tuple(cell_index - min_index)] = compute_quantile(errors_m[is_in_cell], 0.9)

    x_edges_m = (min_index[0] + np.arange(p90_m.shape[0] + 1)) * resolution_m
    y_edges_m = (min_index[1] + np.arange(p90_m.shape[1] + 1)) * resolution_m
    min_error_m, *_, max_error_m = ERROR_TICKS_M
    mesh = axes.pcolormesh(
        x_edges_m,
        y_edges_m,
        p90_m.T.clip(min_error_m, 10 * max_error_m),  # the infinite errors of invalid fixes would be transparent
        norm=LogNorm(min_error_m, max_error_m),
        cmap=colormaps["viridis"].with_extremes(over="#bbbbbb"),
    )
    colour_bar = axes.figure.colorbar(mesh, ax=axes, extend="max", ticks=ERROR_TICKS_M, format="%g", pad=0.02)
    colour_bar.minorticks_off()
    colour_bar.set_label("p90 error (m); grey: larger, or no fix")
