"""A global search for the transforms from the smoother's frame to a map, under which its walls explain the reflections.

A Hough transform scores every line around the route as a wall. A transform's coarse score is then a sum of table
entries, one for each of the map's walls, so that all yaws and translations can be searched.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.ndimage import maximum_filter
from scipy.optimize import minimize

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.se2 import Similarity
from nr_positioning.core.statistics import compute_cauchy_cost
from nr_positioning.localization.smoother import virtual_anchors
from nr_positioning.localization.smoother.virtual_anchors import sample_by_distance
from nr_positioning.localization.smoother.walls import LocatedReflections, Wall, compute_wall_scores


@dataclass(frozen=True)
class WallSearchParameters:
    """Settings of the search."""

    voter_count: int = 600  # Snapshots of each gNB in the Hough transform. Assumed: bounds the run time.
    angle_count: int = 240  # Of the lines' normals. Derived: a step changes u by about its noise.
    distance_step_m: float = 0.25  # Of the lines, and of the translations. Assumed: about a reflection's noise.
    direction_count: int = 81  # Predicted values of u from -1 to 1. Derived: a step is about the noise of u.
    detection_probability: float = 0.1  # P of every line. Assumed: that of a weak wall, so that one is not missed.
    peak_radius_cells: int = 4  # A peak is the maximum within this many cells of a grid. Assumed.
    max_peak_count: int = 200  # Assumed: bounds the run time.
    max_translation_count: int = 10_000  # Assumed: bounds the run time; a larger map gets a coarser grid.
    max_evaluation_count: int = 120  # Of the likelihood, in one refinement. Assumed.
    # A refinement ends when all vertices of its simplex are within both tolerances of the best one. Both are assumed.
    simplex_tolerance_steps: float = 0.1
    cost_tolerance: float = 0.1


PARAMETERS = WallSearchParameters()


@dataclass(frozen=True, eq=False)
class LineScores:
    """The log-likelihood ratio of a wall along each line around a route, clipped at zero."""

    centre_m: complex  # of the route
    score: FloatArray  # [angles, distances] by the angle of the line's normal, and the distance of `centre_m` from it

    @classmethod
    def from_reflections(cls, reflections: Sequence[LocatedReflections]) -> Self:
        """Score the lines with `reflections`, which has one batch for each gNB, all in one frame."""
        position_m = np.concatenate([batch.position_m for batch in reflections])
        centre_m = complex(position_m.mean())
        # A wall at the distance d from an antenna at the distance r from the gNB adds at least 2 (d - r) to the path.
        max_distance_m = abs(position_m - centre_m).max() + max(
            batch.observations.max_excess_m / 2 + abs(batch.position_m - complex(*batch.gnb_pose[:2])).max(initial=0)
            for batch in reflections
        )
        distances_m = np.arange(0, max_distance_m, PARAMETERS.distance_step_m)
        score = np.sum([_score_lines(batch, centre_m, distances_m) for batch in reflections], 0)
        return cls(centre_m, score.clip(0))

    def search_transforms(self, walls: Sequence[Wall], pivot_m: complex, corners_m: ComplexArray) -> list[Similarity]:
        """Return rigid transforms to the frame of `walls` at the peaks of the coarse score, the highest first.

        All yaws are searched, with the point `pivot_m` of the route's frame in the bounding box of `corners_m`, [n].
        """
        area_m2 = np.ptp(corners_m.real) * np.ptp(corners_m.imag)
        step_m = max(PARAMETERS.distance_step_m, np.sqrt(area_m2 / PARAMETERS.max_translation_count))
        x_m, y_m = (np.arange(axis.min(), axis.max() + step_m, step_m) for axis in (corners_m.real, corners_m.imag))
        pivot_grid_m = x_m + 1j * y_m[:, None]
        yaw_indices = np.arange(PARAMETERS.angle_count)[:, None, None]
        rotations = np.exp(2j * np.pi * yaw_indices / PARAMETERS.angle_count)
        centre_grid_m = pivot_grid_m + rotations * (self.centre_m - pivot_m)  # [yaws, y, x]

        padded_score = np.pad(self.score, [(0, 0), (1, 1)])  # zero behind a wall, and beyond the farthest line
        total = np.zeros(centre_grid_m.shape)
        for wall in walls:
            wall_m = wall.convert_to_wall_frame(centre_grid_m)
            angle_index = round(np.angle(wall.normal) / (2 * np.pi) * PARAMETERS.angle_count)
            rows = (angle_index - yaw_indices) % PARAMETERS.angle_count
            columns = (np.rint(wall_m.real / PARAMETERS.distance_step_m) + 1).clip(0, padded_score.shape[1] - 1)
            is_abreast = abs(wall_m.imag) < wall.length_m / 2 + wall_m.real
            total += np.where(is_abreast, padded_score[rows, columns.astype(int)], 0)

        local_maximum = maximum_filter(total, 2 * PARAMETERS.peak_radius_cells + 1, mode=("wrap", "nearest", "nearest"))
        is_peak = (total == local_maximum) & (total > 0)
        transforms = []
        for yaw_index, row, column in np.argwhere(is_peak)[np.argsort(-total[is_peak])[: PARAMETERS.max_peak_count]]:
            rotation = complex(rotations[yaw_index, 0, 0])
            transforms.append(Similarity(complex(pivot_grid_m[row, column]) - rotation * pivot_m, rotation))
        return transforms


def score_transform(reflections: Sequence[LocatedReflections], walls: Sequence[Wall], similarity: Similarity) -> float:
    """Return the log-likelihood ratio of all `walls`, for `reflections` that `similarity` transforms to their frame."""
    return float(compute_wall_scores([gnb.apply_similarity(similarity) for gnb in reflections], walls).sum())


def refine_transform(
    reflections: Sequence[LocatedReflections],
    walls: Sequence[Wall],
    initial: Similarity,
    compute_prior_cost: Callable[[Similarity], float],
) -> Similarity:
    """Return the transform near `initial` that maximizes `score_transform` minus `compute_prior_cost`.

    The scale is free too, with a prior about one. The search is Nelder-Mead's, with steps of about a Hough cell.
    """
    centre_m = complex(np.concatenate([gnb.position_m for gnb in reflections]).mean())
    scale_std = virtual_anchors.PARAMETERS.trajectory_scale_std
    steps = [PARAMETERS.distance_step_m, PARAMETERS.distance_step_m, 2 * np.pi / PARAMETERS.angle_count, scale_std]
    moved = [gnb.apply_similarity(initial) for gnb in reflections]
    walls = [wall for wall in walls if any(len(gnb.match_walls([wall])[0].snapshot_indices) for gnb in moved)]

    def build_similarity(change: FloatArray) -> Similarity:
        """Return `initial`, followed by a translation and by a rotation and a scale about the route's centre.

        `change` [4] is (x, y, yaw, log scale) in units of `steps`.
        """
        x_m, y_m, yaw_rad, log_scale = change * steps
        factor = initial.factor * complex(np.exp(log_scale + 1j * yaw_rad))
        return Similarity(initial.translation_m + (initial.factor - factor) * centre_m + complex(x_m, y_m), factor)

    def compute_cost(change: FloatArray) -> float:
        """Return the negative log posterior of the transform `build_similarity(change)`."""
        similarity = build_similarity(change)
        scale_cost = float(compute_cauchy_cost(np.array((abs(similarity.factor) - 1) / scale_std) ** 2))
        return compute_prior_cost(similarity) + scale_cost - score_transform(reflections, walls, similarity)

    simplex = np.vstack([np.zeros(len(steps)), np.eye(len(steps))])
    options = {
        "initial_simplex": simplex,
        "maxfev": PARAMETERS.max_evaluation_count,
        "xatol": PARAMETERS.simplex_tolerance_steps,
        "fatol": PARAMETERS.cost_tolerance,
    }
    return build_similarity(minimize(compute_cost, simplex[0], method="Nelder-Mead", options=options).x)


def _score_lines(reflections: LocatedReflections, centre_m: complex, distances_m: FloatArray) -> FloatArray:
    """Return the log-likelihood ratio, [angles, distances], of `reflections` for lines `distances_m` from `centre_m`.

    Each snapshot's ratio is tabulated by the predicted excess path length and u, and then looked up for each line.
    """
    position_m = reflections.position_m
    if not len(position_m):
        return np.zeros((PARAMETERS.angle_count, len(distances_m)))
    voters = reflections.select_snapshots(
        sample_by_distance(np.c_[position_m.real, position_m.imag], PARAMETERS.voter_count)
    )
    voter_count = len(voters.weight)
    excess_step_m = voters.excess_std_m
    excess_grid_m = np.arange(0, voters.observations.max_excess_m + excess_step_m, excess_step_m)
    direction_grid = np.linspace(-1, 1, PARAMETERS.direction_count)
    excess_density = voters.compute_excess_density(excess_grid_m[None]).astype(np.float32)
    direction_density = voters.compute_direction_density(direction_grid[None]).astype(np.float32)
    table = np.log1p(PARAMETERS.detection_probability * (excess_density.swapaxes(1, 2) @ direction_density - 1))
    table[:, ~voters.observations.is_in_excess_window(excess_grid_m)] = 0
    weight = voters.weight * reflections.weight.sum() / voters.weight.sum()

    antenna_m = voters.position_m[:, None]
    score = np.zeros((PARAMETERS.angle_count, len(distances_m)))
    for angle_index in range(PARAMETERS.angle_count):
        normal = complex(np.exp(2j * np.pi * angle_index / PARAMETERS.angle_count))
        antenna_distance_m = ((antenna_m - centre_m) / normal).real + distances_m  # [voters, distances]
        gnb_distance_m = ((complex(*voters.gnb_pose[:2]) - centre_m) / normal).real + distances_m
        excess_m, direction_cosine = voters.predict_reflections(antenna_m, antenna_m - 2 * antenna_distance_m * normal)
        rows = np.rint(excess_m / excess_step_m).astype(int).clip(0, len(excess_grid_m) - 1)
        columns = np.rint((direction_cosine + 1) / 2 * (PARAMETERS.direction_count - 1)).astype(int)
        is_in_front = (antenna_distance_m > 0) & (gnb_distance_m > 0)
        score[angle_index] = weight @ np.where(is_in_front, table[np.arange(voter_count)[:, None], rows, columns], 0)
    return score
