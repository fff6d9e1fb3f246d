"""Detects where the reflections no longer fit a gNB's multipath map, as after goods or walls have been moved.

A stale map often fits a wrong position almost as well as a current one fits the true position, so the other sources
contradict it only weakly. The map is therefore tested against itself: the reflections are scored as they are, and with
an offset on the excess path lengths from one side or both. Where walls face in several directions, no change of the
position imitates that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.se2 import transform_points
from nr_positioning.estimation.model.multipath_map import REFLECTION_U, MultipathMap
from nr_positioning.localization.filter.map_update import compute_map_exponent, compute_map_likelihood
from nr_positioning.localization.filter.observation import Observation


@dataclass(frozen=True)
class MapStalenessParameters:
    """The parameters of `MapStalenessDetector`."""

    # The offsets of the excess path length that the stale hypotheses assume. Assumed: a smaller offset moves the pose
    # by less than half a metre, and the map's peaks are about as wide as this spacing.
    length_offsets_m: tuple[float, ...] = (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)
    # The map is evaluated this far from the tracked position along the bearing, since that position may have followed
    # the stale map. Derived: an offset moves the best position by about half its size.
    max_range_error_m: float = 1.8
    # The number of those positions. Assumed: they are closer together than the width of the map's peaks.
    position_count: int = 13
    # The factor on the map's exponent, since its errors recur over several metres. Assumed.
    tempering_exponent: float = 0.5
    # The rate at which the offset changes, for each independent measurement. Assumed.
    offset_change_rate: float = 0.02
    # The side of the square areas. Assumed: an aisle and its racks.
    area_size_m: float = 5.0
    # An area is stale above this log-likelihood ratio. Derived: odds of 1000, the inverse of the integrity risk.
    stale_log_ratio: float = math.log(1000)
    # The limit on an area's log-likelihood ratios, so that one further pass can reverse the result. Assumed.
    max_log_ratio: float = 10.0


STALENESS_PARAMETERS = MapStalenessParameters()
# [1 + offsets, 2] the offsets of the reflections from the left and from the right: none, then both sides or one.
OFFSETS_M = np.vstack([(0, 0), np.kron([(1, 1), (1, 0), (0, 1)], np.c_[list(STALENESS_PARAMETERS.length_offsets_m)])])
RANGE_ERRORS_M = STALENESS_PARAMETERS.max_range_error_m * np.linspace(-1, 1, STALENESS_PARAMETERS.position_count)
MAX_LISTED_AREA_COUNT = 6  # in a message. Assumed.

type _AreaIndex = tuple[int, int]


class MapStalenessDetector:
    """Accumulates the evidence that one gNB's map is stale, along the path and by area."""

    def __init__(self) -> None:
        offset_count = len(OFFSETS_M) - 1
        self._offset_probabilities = np.full(offset_count, 1 / offset_count)  # if the map is stale at the robot
        self._area_log_ratios: dict[_AreaIndex, FloatArray] = {}  # of each offset against a current map
        self._stale_areas: set[_AreaIndex] = set()

    @property
    def has_stale_areas(self) -> bool:
        """Whether the map is stale anywhere."""
        return bool(self._stale_areas)

    @property
    def stale_area_centres_m(self) -> FloatArray:
        """The [areas, 2] centres of the squares in which the map is stale, in the gNB frame."""
        indices = np.reshape(sorted(self._stale_areas), (-1, 2))
        return np.asarray((indices + 0.5) * STALENESS_PARAMETERS.area_size_m)

    def test_observation(
        self, observation: Observation, position_m: FloatArray, travel_m: float, is_map_excluded: bool
    ) -> Observation:
        """Test the reflections of `observation`, measured near the world position `position_m` [2].

        `travel_m` is the distance since the previous test. Return `observation` with its `stale_map_log_ratio`, and
        without its maps if this area is stale. An area becomes stale only while `is_map_excluded` by the filter,
        since a small error of the map recurs at each pass and would add up.
        """
        gnb_model = observation.direct_path.gnb_model
        assert gnb_model.multipath_map is not None
        assert observation.reflections is not None
        position_in_gnb_m = gnb_model.transform_to_gnb_frame(position_m)
        likelihood = _compute_offset_likelihoods(gnb_model.multipath_map, observation.reflections, position_in_gnb_m)
        exponent = gnb_model.map_tempering * compute_map_exponent(travel_m, observation.u_std, outlier_probability=0.0)
        log_ratios = STALENESS_PARAMETERS.tempering_exponent * exponent * np.log(likelihood[1:] / likelihood[0])

        x_index, y_index = position_in_gnb_m // STALENESS_PARAMETERS.area_size_m
        area = (int(x_index), int(y_index))
        self._update_area(area, log_ratios, is_map_excluded)
        stale_map_log_ratio = self._update_offset_probabilities(log_ratios, exponent)
        observation = replace(observation, stale_map_log_ratio=stale_map_log_ratio)
        return observation.remove_maps() if area in self._stale_areas else observation

    def _update_area(self, area: _AreaIndex, log_ratios: FloatArray, is_map_excluded: bool) -> None:
        """Add the `log_ratios` [offsets] to those of `area`, which can become stale if `is_map_excluded`.

        It then stays stale while any offset is likelier than none.
        """
        parameters = STALENESS_PARAMETERS
        total = self._area_log_ratios.get(area, 0.0) + log_ratios
        self._area_log_ratios[area] = total.clip(-parameters.max_log_ratio, parameters.max_log_ratio)
        if is_map_excluded and total.max() > parameters.stale_log_ratio:
            self._stale_areas.add(area)
        elif total.max() < 0:
            self._stale_areas.discard(area)

    def _update_offset_probabilities(self, log_ratios: FloatArray, exponent: float) -> float:
        """Run a step of the forward algorithm with the `log_ratios` [offsets] of a measurement of weight `exponent`.

        Return the log-likelihood ratio of a stale map against a current one: log Σ p(δ) exp(`log_ratios`(δ)).
        """
        change_probability = STALENESS_PARAMETERS.offset_change_rate * exponent
        prior = (1 - change_probability) * self._offset_probabilities + change_probability / len(log_ratios)
        posterior = prior * np.exp(log_ratios)
        evidence = posterior.sum()
        self._offset_probabilities = posterior / evidence
        return math.log(evidence)


def describe_stale_areas(gnb: str, centres_m: FloatArray, pose_in_map: Sequence[float] | None) -> str:
    """Return a clause for the user on the stale areas of the multipath map of `gnb`.

    `centres_m` [areas, 2] are in that gNB's frame. The clause gives them in the map if it has a `pose_in_map`.
    """
    frame = "its frame"
    if pose_in_map:
        frame = "the map"
        centres_m = transform_points(np.array(pose_in_map), centres_m)
    centres = ", ".join(f"({x_m:.1f}, {y_m:.1f})" for x_m, y_m in centres_m[:MAX_LISTED_AREA_COUNT])
    if len(centres_m) > MAX_LISTED_AREA_COUNT:
        centres += f" and {len(centres_m) - MAX_LISTED_AREA_COUNT} more"
    return (
        f"the multipath map of gNB {gnb!r} is stale in the {STALENESS_PARAMETERS.area_size_m:g} m squares at {centres} "
        f"in {frame}: drive there again, and run nr-positioning update"
    )


def _compute_offset_likelihoods(
    multipath_map: MultipathMap, reflections: FloatArray, position_m: FloatArray
) -> FloatArray:
    """Return the likelihoods of `reflections` under `multipath_map` without an offset, and then with each offset.

    Each is the mean over positions on the bearing of `position_m` [2], within `max_range_error_m` of it.
    """
    is_from_left = reflections[:, REFLECTION_U] > 0
    length_offsets_m = np.where(is_from_left, OFFSETS_M[:, :1], OFFSETS_M[:, 1:])

    bearing_rad = math.atan2(position_m[1], position_m[0])
    positions_m = position_m + RANGE_ERRORS_M[:, None] * (math.cos(bearing_rad), math.sin(bearing_rad))
    likelihood = compute_map_likelihood(
        multipath_map,
        reflections[None].repeat(len(OFFSETS_M), axis=0),
        positions_m[None].repeat(len(OFFSETS_M), axis=0),
        length_offsets_m,
    )
    return np.asarray(likelihood.sum(1) / len(positions_m))
