"""Decides whether an occupancy map determines the pose of a training run, from its walls and its free space.

Any long wall fits the strongest reflector under some pose, and any corner fits two. A pose therefore counts only if
further walls or the compass corroborate it, and if no other pose is comparable. The walls are scored on parts of the
route that were held out of the fit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.commissioning.occupancy_map import FREE, OccupancyMap
from nr_positioning.commissioning.wall_detection import detect_walls
from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray
from nr_positioning.core.se2 import Similarity, compose_poses, invert_pose, subtract_states
from nr_positioning.core.statistics import compute_cauchy_cost
from nr_positioning.localization.smoother.factor_graph import GaussianPrior
from nr_positioning.localization.smoother.wall_search import LineScores, refine_transform, score_transform
from nr_positioning.localization.smoother.walls import LocatedReflections, Wall


@dataclass(frozen=True)
class RegistrationParameters:
    """Thresholds of the registration. Evidence is a log-likelihood ratio on held-out parts of the route."""

    fold_cell_m: float = 3.0  # Of the checkerboard that splits the route in two. Assumed: twice the revisit radius.
    max_prior_sigma: float = 4.0  # A value agrees with its measurement within this. Assumed.
    max_precise_position_std_m: float = 0.5  # Assumed: above it, any pose has a wall within 4 std.
    displaced_position_std_m: float = 1.0  # Of the search for a pose that contradicts the positions. Assumed.
    max_blocked_fraction: float = 0.05  # Of the route outside free space. Assumed: objects move after mapping.
    max_coarse_blocked_fraction: float = 0.3  # The same before the refinement. Assumed.
    scored_peak_count: int = 24  # Peaks of the coarse search whose exact likelihood is computed. Assumed.
    refined_peak_count: int = 8  # Those of them that are refined. Assumed.
    min_peak_score_ratio: float = 0.3  # A peak below this fraction of the best is not refined. Assumed.
    same_pose_distance_m: float = 1.5  # The RMS distance between two routes that count as one. Assumed.
    collinear_distance_m: float = 1.0  # Walls within this of one line count as one. Assumed: unresolved in delay.
    min_evidence: float = 10.0  # Of all walls together. Assumed.
    min_corroboration: float = 3.0  # The evidence beyond the walls that any pose can fit. Assumed: 20 to 1.
    dominant_evidence_ratio: float = 1.25  # Of a pose that refutes another. Assumed: one more wall in four.
    max_alternative_ratio: float = 0.5  # Of another pose's corroboration to that of the accepted pose. Assumed.


PARAMETERS = RegistrationParameters()


class RegistrationFailure(Enum):
    """Why a map does not determine the pose."""

    NO_MATCH = auto()  # no pose in free space has enough evidence
    DISPLACED = auto()  # the best pose contradicts the measured positions
    MIRRORED = auto()  # the map's mirror image fits better
    AMBIGUOUS = auto()  # another pose, or the map's mirror image, has comparable evidence


class WallRegistration(NamedTuple):
    """A pose of the route in the map, and the evidence for it."""

    transform: Similarity  # from the frame of the reflections to the map
    walls: list[Wall]  # those with evidence
    evidence: float
    # The evidence without the strongest lines of walls, which any pose can fit, plus the evidence of a measured yaw.
    corroboration: float


def register_to_map(
    reflections: Sequence[LocatedReflections], occupancy_map: OccupancyMap, priors: Mapping[str, GaussianPrior]
) -> WallRegistration | RegistrationFailure:
    """Find the pose in `occupancy_map` of a route with each gNB's `reflections`, or the reason why there is none.

    `priors` hold the poses of some of those gNBs in the map, with an infinite std for an unknown yaw. The result agrees
    with their positions. It can contradict their yaws, since a compass fails near steel.
    """
    search = _MapSearch.from_map(reflections, occupancy_map, priors)
    line_scores = LineScores.from_reflections(search.folds[0])
    candidates = search.find_candidates(line_scores)
    accepted = [candidate for candidate in candidates if _has_enough_evidence(candidate)]
    best = max(accepted, key=lambda candidate: candidate.corroboration, default=None)

    # A position that is wrong along a corridor still fits the corridor's two walls, but not the wall at its end.
    displaced_alternatives = search.widen_position_priors().find_candidates(line_scores) if priors else []
    if any(
        _is_dominant(alternative, best) and not search.agrees_with_positions(alternative.transform)
        for alternative in displaced_alternatives
    ):
        return RegistrationFailure.DISPLACED
    if best is None:
        return RegistrationFailure.NO_MATCH

    # A measured yaw selects among comparable poses.
    agreeing = [candidate for candidate in candidates if search.agrees_with_yaws(candidate.transform)]
    if preferred := [candidate for candidate in agreeing if candidate in accepted and _is_comparable(candidate, best)]:
        best = max(preferred, key=lambda candidate: candidate.corroboration)
        candidates = agreeing

    mirrored_alternatives = search.mirror_map().find_candidates(line_scores)
    if any(_is_dominant(alternative, best) for alternative in mirrored_alternatives):
        return RegistrationFailure.MIRRORED
    alternatives = [
        candidate for candidate in candidates if not search.is_same_pose(candidate.transform, best.transform)
    ]
    if not (search.has_precise_position and search.agrees_with_yaws(best.transform)):  # nothing else exposes a mirror
        alternatives += mirrored_alternatives
    return (
        RegistrationFailure.AMBIGUOUS
        if any(_is_comparable(alternative, best) for alternative in alternatives)
        else best
    )


def compute_blocked_fraction(occupancy_map: OccupancyMap, position_m: ComplexArray) -> float:
    """Return the fraction of `position_m`, [n] in the map frame, that is not in the free space of `occupancy_map`."""
    return float(np.mean(occupancy_map.sample_occupancy(np.c_[position_m.real, position_m.imag]) != FREE))


def _is_dominant(alternative: WallRegistration, best: WallRegistration | None) -> bool:
    """Return whether `alternative` has enough evidence, and clearly more than `best` if there is one."""
    if best is None:
        return _has_enough_evidence(alternative)
    min_evidence = PARAMETERS.dominant_evidence_ratio * best.evidence + PARAMETERS.min_evidence
    return alternative.evidence > min_evidence and alternative.corroboration > best.corroboration


def _is_comparable(candidate: WallRegistration, best: WallRegistration) -> bool:
    """Return whether the corroboration of `candidate` is comparable to that of `best`."""
    return candidate.corroboration > PARAMETERS.max_alternative_ratio * best.corroboration


def _has_enough_evidence(candidate: WallRegistration) -> bool:
    """Return whether `candidate` passes both thresholds on its evidence."""
    return candidate.evidence > PARAMETERS.min_evidence and candidate.corroboration > PARAMETERS.min_corroboration


@dataclass(frozen=True, eq=False)
class _MapSearch:
    """The search in one map. See `register_to_map` for `priors`."""

    occupancy_map: OccupancyMap
    walls: list[Wall]
    folds: tuple[list[LocatedReflections], list[LocatedReflections]]  # two disjoint halves of each gNB's snapshots
    route_m: ComplexArray  # [n] in the frame of the reflections
    gnb_poses: FloatArray  # [priors, 3] in that frame
    prior_poses: FloatArray  # [priors, 3] in the map
    prior_std: FloatArray  # [priors, 3]
    has_precise_position: bool  # whether a measured position is precise enough to check the distance of a wall

    @classmethod
    def from_map(
        cls, reflections: Sequence[LocatedReflections], occupancy_map: OccupancyMap, priors: Mapping[str, GaussianPrior]
    ) -> Self:
        """Detect the walls of `occupancy_map`, and split `reflections` into folds by their positions."""

        def is_in_first_fold(position_m: ComplexArray) -> BoolArray:
            """Return which of `position_m` are in an even cell of a checkerboard. Repeated passes share their fold."""
            cell_sum = position_m.real // PARAMETERS.fold_cell_m + position_m.imag // PARAMETERS.fold_cell_m
            return np.asarray(cell_sum % 2 == 0)

        gnb_poses = {gnb.observations.gnb: gnb.gnb_pose for gnb in reflections}
        return cls(
            occupancy_map=occupancy_map,
            walls=detect_walls(occupancy_map),
            folds=(
                [gnb.select_snapshots(np.flatnonzero(is_in_first_fold(gnb.position_m))) for gnb in reflections],
                [gnb.select_snapshots(np.flatnonzero(~is_in_first_fold(gnb.position_m))) for gnb in reflections],
            ),
            route_m=np.concatenate([gnb.position_m for gnb in reflections]),
            gnb_poses=np.reshape([gnb_poses[name] for name in priors], (-1, 3)),
            prior_poses=np.reshape([prior.mean for prior in priors.values()], (-1, 3)),
            prior_std=np.reshape([prior.std for prior in priors.values()], (-1, 3)),
            has_precise_position=any(
                prior.std[0] <= PARAMETERS.max_precise_position_std_m for prior in priors.values()
            ),
        )

    def widen_position_priors(self) -> Self:
        """Return the search with a standard deviation of at least `displaced_position_std_m` for each position."""
        return replace(self, prior_std=np.maximum(self.prior_std, [PARAMETERS.displaced_position_std_m] * 2 + [0]))

    def mirror_map(self) -> Self:
        """Return the search with the map and the measured positions mirrored in the map's x axis, and without yaws."""
        occupancy_map = self.occupancy_map
        x_m, y_m = occupancy_map.compute_corners()[2]  # the start of the last row
        origin = np.array([x_m, -y_m, -occupancy_map.origin[2]])
        return replace(
            self,
            occupancy_map=OccupancyMap(occupancy_map.occupancy[::-1], occupancy_map.resolution_m, origin),
            walls=[Wall(wall.centre_m.conjugate(), wall.normal.conjugate(), wall.length_m) for wall in self.walls],
            prior_poses=self.prior_poses * [1, -1, 0],
            prior_std=self.prior_std + np.array([0, 0, np.inf]),
        )

    def find_candidates(self, line_scores: LineScores) -> list[WallRegistration]:
        """Return the best poses that `line_scores` suggest, which are in free space and agree with the positions."""
        if len(self.prior_poses):
            pivot_m = complex(*self.gnb_poses[0, :2])
            half_width_m = PARAMETERS.max_prior_sigma * self.prior_std[0, 0]
            corners_m = complex(*self.prior_poses[0, :2]) + half_width_m * np.array([-1 - 1j, 1 + 1j])
        else:
            pivot_m = line_scores.centre_m
            corners_m = self.occupancy_map.compute_corners() @ [1, 1j]
        peaks = line_scores.search_transforms(self.walls, pivot_m, corners_m)

        # A coarse pose is off by up to a cell of the search, which can move a route in an aisle into a rack.
        max_blocked_fraction = PARAMETERS.max_coarse_blocked_fraction
        peaks = [peak for peak in peaks if self._compute_blocked_fraction(peak) < max_blocked_fraction]
        scores = {
            peak: score_transform(self.folds[0], self.walls, peak) for peak in peaks[: PARAMETERS.scored_peak_count]
        }
        min_score = PARAMETERS.min_peak_score_ratio * max(scores.values(), default=0)
        peaks = [peak for peak, score in scores.items() if score > min_score]
        peaks = sorted(peaks, key=lambda peak: self._compute_prior_cost(peak) - scores[peak])[
            : PARAMETERS.refined_peak_count
        ]
        for index in np.flatnonzero(np.isfinite(self.prior_std[:, 2]))[:1]:  # the first measured pose is a start too
            x_m, y_m, yaw_rad = compose_poses(self.prior_poses[index], invert_pose(self.gnb_poses[index]))
            peaks.append(Similarity(complex(x_m, y_m), complex(np.exp(1j * yaw_rad))))
        candidates = map(self._cross_validate, peaks)
        return [candidate for candidate in candidates if candidate and self._is_feasible(candidate.transform)]

    def is_same_pose(self, transform: Similarity, other_transform: Similarity) -> bool:
        """Return whether `transform` and `other_transform` move the route to nearly the same positions."""
        offset_m = transform.transform_positions(self.route_m) - other_transform.transform_positions(self.route_m)
        return math.sqrt(np.mean(abs(offset_m) ** 2)) < PARAMETERS.same_pose_distance_m

    def agrees_with_positions(self, transform: Similarity) -> bool:
        """Return whether `transform` agrees with every measured position, which holds if there is none."""
        position_sigma = np.linalg.norm(self._compute_prior_residuals(transform)[:, :2], axis=1)
        return bool((position_sigma < PARAMETERS.max_prior_sigma).all())

    def agrees_with_yaws(self, transform: Similarity) -> bool:
        """Return whether `transform` agrees with every measured yaw, which holds if there is none."""
        return bool((abs(self._compute_prior_residuals(transform)[:, 2]) < PARAMETERS.max_prior_sigma).all())

    def _cross_validate(self, peak: Similarity) -> WallRegistration | None:
        """Refine `peak` on each fold, and sum each wall's evidence on the other. Return None if the two fits differ."""
        transforms = [refine_transform(fold, self.walls, peak, self._compute_prior_cost) for fold in self.folds]
        if not self.is_same_pose(*transforms):
            return None
        evidence = np.zeros(len(self.walls))
        for transform, fitted_fold, held_out_fold in zip(transforms, self.folds, self.folds[::-1], strict=True):
            for fitted, held_out in zip(fitted_fold, held_out_fold, strict=True):
                evidence += _compute_evidence(
                    fitted.apply_similarity(transform), held_out.apply_similarity(transform), self.walls
                )

        # The position along a wall's normal, and the yaw, can be fitted to one line. Without a precise position, a
        # second line fixes the other axis.
        fitted_line_count = 1 if self.has_precise_position else 2
        line_evidence = _sum_over_lines(self.walls, evidence)
        transform = Similarity(*np.mean(transforms, 0).tolist())
        return WallRegistration(
            transform=transform,
            walls=[wall for wall, value in zip(self.walls, evidence, strict=True) if value > 0],
            evidence=float(evidence.sum()),
            corroboration=float(sum(line_evidence[fitted_line_count:])) + self._compute_yaw_evidence(transform),
        )

    def _compute_yaw_evidence(self, transform: Similarity) -> float:
        """Return the log-likelihood ratio of a measured yaw under `transform`, against a random yaw; at least zero.

        A random yaw is uniform over the right angle between the walls of a typical building.
        """
        yaw_sigma = self._compute_prior_residuals(transform)[:, 2]
        density = np.exp(-0.5 * yaw_sigma**2) / (math.sqrt(2 * math.pi) * self.prior_std[:, 2])
        return math.log(np.max(density * math.pi / 2, initial=1))

    def _is_feasible(self, transform: Similarity) -> bool:
        """Return whether `transform` agrees with the measured positions, and puts the route in free space."""
        is_in_free_space = self._compute_blocked_fraction(transform) < PARAMETERS.max_blocked_fraction
        return is_in_free_space and self.agrees_with_positions(transform)

    def _compute_blocked_fraction(self, transform: Similarity) -> float:
        """Return the fraction of the route that `transform` puts outside the free space."""
        return compute_blocked_fraction(self.occupancy_map, transform.transform_positions(self.route_m))

    def _compute_prior_residuals(self, transform: Similarity) -> FloatArray:
        """Return the gNBs' poses after `transform` minus their priors, [priors, 3], in standard deviations."""
        return subtract_states(transform.transform_poses(self.gnb_poses), self.prior_poses) / self.prior_std

    def _compute_prior_cost(self, transform: Similarity) -> float:
        """Return the negative log prior of `transform`, which is Gaussian in the positions and robust in the yaws."""
        squared_residuals = self._compute_prior_residuals(transform) ** 2
        return float(squared_residuals[:, :2].sum() / 2 + compute_cauchy_cost(squared_residuals[:, 2]).sum())


def _compute_evidence(fitted: LocatedReflections, held_out: LocatedReflections, walls: Sequence[Wall]) -> FloatArray:
    """Return the log-likelihood ratio of each of `walls` on `held_out`, at its detection probability on `fitted`."""
    probabilities = [match.fit_detection_probability()[0] for match in fitted.match_walls(walls)]
    pairs = zip(held_out.match_walls(walls), probabilities, strict=True)
    return np.array([match.compute_log_likelihood(probability) for match, probability in pairs])


def _sum_over_lines(walls: Sequence[Wall], evidence: FloatArray) -> list[float]:
    """Return the `evidence` of `walls` summed over each group of collinear walls, in descending order."""
    evidence_by_line: dict[Wall, float] = {}
    for index in np.argsort(-evidence):
        wall = walls[index]
        ends_m = wall.compute_ends()
        collinear_lines = (
            line
            for line in evidence_by_line
            if abs(line.convert_to_wall_frame(ends_m).real).max() < PARAMETERS.collinear_distance_m
        )
        line = next(collinear_lines, wall)
        evidence_by_line[line] = evidence_by_line.get(line, 0.0) + evidence[index]
    return sorted(evidence_by_line.values(), reverse=True)
