"""Places the gNBs of a training run in the map, from their measured poses, floor marks and the map's walls."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from nr_positioning.commissioning.occupancy_map import OccupancyMap
from nr_positioning.commissioning.survey_coverage import MapOverlay
from nr_positioning.core.array_types import ComplexArray
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.se2 import subtract_states
from nr_positioning.core.site import COMPASS_STD_RAD, TAPE_MEASURE_STD_M, Gnb
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.smoother.factor_graph import FactorGraph, GaussianPrior
from nr_positioning.localization.smoother.factors import GnbParameter
from nr_positioning.localization.smoother.floor_marks import register_to_marks
from nr_positioning.localization.smoother.map_frame import (
    align_with_measured_poses,
    extract_fitted_gnbs,
    get_measured_pose,
    transform_to_map,
)
from nr_positioning.localization.smoother.virtual_anchors import MultipathObservations, refine_with_virtual_anchors
from nr_positioning.localization.smoother.wall_factors import add_free_space, refine_with_walls
from nr_positioning.localization.smoother.walls import LocatedReflections, Wall
from nr_positioning.training.labelling import map_registration
from nr_positioning.training.labelling.map_registration import RegistrationFailure, WallRegistration

# The wall search moves the route rigidly, so it must allow for the route's own errors even if a pose is exact. Assumed.
MIN_SEARCH_STD = np.array([TAPE_MEASURE_STD_M, TAPE_MEASURE_STD_M, COMPASS_STD_RAD])
MARKS_ADVICE = Message("stop on floor marks and give them with ", Setting.REFERENCE)


@dataclass(frozen=True, eq=False)
class Placement:
    """What the training runs determined about the gNBs' poses in the map."""

    measured_gnbs: dict[str, Gnb] = field(default_factory=dict)  # as in the site file
    fitted_gnbs: dict[str, Gnb] = field(default_factory=dict)  # those whose pose the runs determined or refined
    evidence: tuple[str, ...] = ()  # a sentence on each source besides the site file
    map_problems: tuple[Message, ...] = ()  # why a map was not used, with the remedy
    walls: tuple[Wall, ...] = ()  # those that the poses were fitted to
    reflection_points_m: dict[str, ComplexArray] = field(default_factory=dict)  # by gNB, in the map

    def merge_placement(self, later: Self) -> Self:
        """Return this placement extended by that of a `later` run, which cannot change a fitted pose."""
        if later.measured_gnbs.keys() <= self.fitted_gnbs.keys():
            return self
        return type(self)(
            measured_gnbs=later.measured_gnbs | self.measured_gnbs,
            fitted_gnbs=later.fitted_gnbs | self.fitted_gnbs,
            evidence=self.evidence + later.evidence,
            map_problems=self.map_problems + later.map_problems,
            walls=self.walls + later.walls,
            reflection_points_m=later.reflection_points_m | self.reflection_points_m,
        )

    def build_overlay(self, occupancy_map: OccupancyMap | None) -> MapOverlay:
        """Return what a plot in the map frame shows of this placement, on `occupancy_map`."""
        return MapOverlay(
            occupancy_map=occupancy_map,
            wall_ends_m=[wall.compute_ends() for wall in self.walls],
            reflection_points_m=np.concatenate([np.zeros(0, complex), *self.reflection_points_m.values()]),
            measured_poses={
                name: np.array(gnb.pose_in_map)
                for name, gnb in self.measured_gnbs.items()
                if gnb.pose_in_map and name in self.fitted_gnbs
            },
        )

    def format_lines(self) -> Iterator[str]:
        """Yield the evidence, and a line on each fitted pose and on its difference from the measured one."""
        yield from self.evidence
        for name, gnb in self.fitted_gnbs.items():
            pose = get_measured_pose(gnb).mean
            line = (
                f"Placed {name} at x {pose[0]:.2f} m, y {pose[1]:.2f} m (±{gnb.position_std_m:.2f} m), "
                f"yaw {math.degrees(pose[2]):.1f}° (±{math.degrees(gnb.yaw_std_rad):.1f}°) in the map"
            )
            measured = get_measured_pose(self.measured_gnbs[name])
            x_m, y_m, yaw_rad = subtract_states(pose, measured.mean)
            yaw_text = f" and {abs(math.degrees(yaw_rad)):.1f}°" if np.isfinite(measured.std[2]) else ""
            difference_text = f", {math.hypot(x_m, y_m):.2f} m{yaw_text} from its measured pose"
            yield f"{line}{difference_text if np.isfinite(measured.std[0]) else ''}."

    def list_problems(self) -> list[Message]:
        """Return a clause on each reason to doubt the poses in the map, with its remedy."""
        problems = list(self.map_problems)
        advice = MARKS_ADVICE if problems else Message("give your map with ", Setting.MAP, ", or ", MARKS_ADVICE)
        for name, gnb in self.measured_gnbs.items():
            if name in self.fitted_gnbs:
                continue
            if gnb.position_in_map is not None:
                problems.append(Message(f"nothing determines the yaw of {name}: give its yaw_deg, or ", advice))
            elif gnb.yaw_std_rad > 0:
                problems.append(
                    Message(
                        f"nothing has checked the measured pose of {name}, and each degree of error in its yaw moves a "
                        "robot at 30 m by 0.5 m: ",
                        advice,
                    )
                )
        return problems


def register_graph(
    graph: FactorGraph,
    observations: Sequence[MultipathObservations],
    gnbs: Mapping[str, Gnb],
    needs_scale: bool,
    marks: Trajectory | None = None,
    occupancy_map: OccupancyMap | None = None,
) -> tuple[FactorGraph, Placement]:
    """Fit `graph` to the measured gNB poses, the floor marks and the walls. Return it and the gNBs' poses in the map.

    `graph` is in the frame of the first of `gnbs`, whose measured poses are priors. `observations` hold each gNB's
    reflections. They give the scale if the graph `needs_scale`, and are matched with the walls of `occupancy_map`.
    `marks` are sparse positions of the base in the map. Raise `FitError` if those or the poses contradict the graph.
    """
    placement = Placement(measured_gnbs=dict(gnbs))
    has_position = any(gnb.pose_in_map or gnb.position_in_map for gnb in gnbs.values())
    if len(gnbs) > 1 and not has_position and marks is None and occupancy_map is None:
        origin_name = next(iter(gnbs))  # the tracker needs one frame for all gNBs
        gnbs = {**gnbs, origin_name: replace(gnbs[origin_name], pose_in_map=(0.0, 0.0, 0.0))}

    graph_in_map = align_with_measured_poses(graph, gnbs)
    graph = graph_in_map or graph
    if needs_scale:
        graph = refine_with_virtual_anchors(graph, list(observations))
    if graph_in_map is not None and len(gnbs) > 1:
        placement = replace(placement, fitted_gnbs=extract_fitted_gnbs(graph, gnbs))

    if marks is not None:
        graph, mark_count = register_to_marks(graph, marks, gnbs)
        evidence = f"The route was fitted to {mark_count} positions of the reference."
        placement = replace(placement, fitted_gnbs=extract_fitted_gnbs(graph, gnbs), evidence=(evidence,))
    if occupancy_map is None:
        return graph, placement

    is_in_map = graph_in_map is not None or marks is not None
    reflections = [LocatedReflections.from_graph(graph, gnb_observations) for gnb_observations in observations]
    priors = _build_search_priors(gnbs if marks is None else placement.fitted_gnbs)
    registration = map_registration.register_to_map(reflections, occupancy_map, priors)
    if isinstance(registration, WallRegistration):
        graph = transform_to_map(graph, registration.transform, gnbs)
        graph = add_free_space(graph, observations[0], occupancy_map.compute_free_space_distance)
        graph = refine_with_walls(graph, observations, registration.walls)
        placement = replace(
            placement,
            fitted_gnbs=extract_fitted_gnbs(graph, gnbs),
            evidence=(*placement.evidence, _describe_registration(registration)),
            walls=tuple(registration.walls),
        )
    else:
        blocked_fraction = (
            map_registration.compute_blocked_fraction(occupancy_map, graph.compute_route()) if is_in_map else 0.0
        )
        if marks is not None and blocked_fraction < map_registration.PARAMETERS.max_blocked_fraction:
            placement = replace(placement, evidence=(*placement.evidence, "The map's walls added nothing to that."))
        else:
            placement = replace(placement, map_problems=(_describe_failure(registration, blocked_fraction),))

    if is_in_map or placement.fitted_gnbs:
        points_m = {item.gnb: _locate_reflection_points(graph, item) for item in observations}
        placement = replace(placement, reflection_points_m=points_m)
    return graph, placement


def _locate_reflection_points(graph: FactorGraph, observations: MultipathObservations) -> ComplexArray:
    """Return the points in the frame of `graph` at which the reflections of `observations` would have bounced once."""
    array_bias = graph.static_parameters[observations.gnb, GnbParameter.ARRAY_BIAS]
    return LocatedReflections.from_graph(graph, observations).compute_reflection_points(array_bias)


def _build_search_priors(gnbs: Mapping[str, Gnb]) -> dict[str, GaussianPrior]:
    """Return the poses of those `gnbs` that have a position, with standard deviations of at least MIN_SEARCH_STD."""
    poses = {name: get_measured_pose(gnb) for name, gnb in gnbs.items()}
    return {
        name: GaussianPrior(pose.mean, np.maximum(pose.std, MIN_SEARCH_STD))
        for name, pose in poses.items()
        if np.isfinite(pose.std[0])
    }


def _describe_registration(registration: WallRegistration) -> str:
    """Return a sentence on the walls of `registration`, and on their evidence."""
    return (
        f"The route was fitted to {len(registration.walls)} walls of the map. On held-out parts of the route, they "
        f"explain the reflections with a log-likelihood ratio of {registration.evidence:.0f}."
    )


def _describe_failure(failure: RegistrationFailure, blocked_fraction: float) -> Message:
    """Return a clause on `failure`, for a route of which the measured poses put `blocked_fraction` into obstacles."""
    if failure is RegistrationFailure.AMBIGUOUS:
        return Message("the map was not used, since several poses fit it: measure each gNB's pose_in_map")
    if failure is RegistrationFailure.MIRRORED:
        return Message("the map was not used, since its mirror image fits better: check that its image is not flipped")
    if failure is RegistrationFailure.DISPLACED:
        return Message(
            "the map was not used, since its walls fit best with the gNB metres from its measured position: check x_m "
            "and y_m of pose_in_map, and that the map is this site's"
        )
    if blocked_fraction > map_registration.PARAMETERS.max_blocked_fraction:
        return Message(
            f"the map was not used, since its walls do not explain the reflections, and {blocked_fraction:.0%} of the "
            "route lies outside its free space: check pose_in_map, and that the map is this site's and not mirrored"
        )
    return Message(
        "the map was not used, since too few of its walls explain the reflections: they reflect weakly, the map is "
        "wrong or mirrored, or pose_in_map is wrong or missing"
    )
