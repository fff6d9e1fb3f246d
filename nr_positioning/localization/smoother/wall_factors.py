"""Adds a map to a factor graph: its free space, and its walls' reflections by expectation-maximization."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.estimation.model.multipath_map import REFLECTION_EXCESS_LENGTH, REFLECTION_U
from nr_positioning.localization.models.decorrelation import DECORRELATION_SPACING_M
from nr_positioning.localization.smoother import walls as wall_likelihood
from nr_positioning.localization.smoother.factor_graph import FactorGraph, GaussianPrior
from nr_positioning.localization.smoother.factors import (
    FreeSpaceFactor,
    GnbParameter,
    ParameterKey,
    RadioFactor,
    WallReflectionFactor,
)
from nr_positioning.localization.smoother.virtual_anchors import MultipathObservations
from nr_positioning.localization.smoother.walls import LocatedReflections, Wall


@dataclass(frozen=True)
class WallFactorParameters:
    """Settings of the factors of a map."""

    round_count: int = 5  # Of association and solving. Assumed.
    iterations_per_round: int = 4  # Of the solver. Assumed.
    # The error of a wall's position at each of its ends, interpolated between two lengths. Assumed: a short one can be
    # a vehicle that has moved since the mapping. A long one is off by a pixel of a typical map, and by as much again
    # from the unresolved reflections off floor and ceiling.
    wall_lengths_m: tuple[float, float] = (5.0, 15.0)
    wall_position_std_m: tuple[float, float] = (0.3, 0.07)
    # The prior of a gNB's excess length offset. Fitted to the label errors of six ray-traced training runs.
    excess_length_offset_std_m: float = 0.2
    min_association_probability: float = 0.1  # A less probable reflection gets no factor. Assumed.
    # The route's length that counts as one measurement of the free space. Assumed: the size of a pallet.
    free_space_spacing_m: float = 1.0


PARAMETERS = WallFactorParameters()


def add_free_space(
    graph: FactorGraph, observations: MultipathObservations, compute_distance: Callable[[FloatArray], FloatArray]
) -> FactorGraph:
    """Return `graph`, which is in the map frame, with a factor that keeps the route in free space. It is not solved.

    The factor applies at the stamps of `observations`. See `FreeSpaceFactor` for `compute_distance`. An obstacle on the
    route has probably moved since the mapping, so its standard deviation is that of the shortest wall.
    """
    route = LocatedReflections.from_graph(graph, observations)
    shape = (len(route.weight), 1)
    factor = FreeSpaceFactor(
        gnb=observations.gnb,
        stamp_ns=route.observations.stamp_ns,
        value=np.zeros(shape),
        std=np.full(shape, max(PARAMETERS.wall_position_std_m)),
        weight=route.weight * DECORRELATION_SPACING_M / PARAMETERS.free_space_spacing_m,
        compute_distance=compute_distance,
    )
    return replace(graph, factors=(*graph.factors, factor))


def refine_with_walls(
    graph: FactorGraph, observations: Sequence[MultipathObservations], walls: Sequence[Wall]
) -> FactorGraph:
    """Return `graph`, which is in the frame of `walls`, solved with their reflections in each gNB's `observations`.

    Each wall gets a block of parameters for its own error, which all gNBs share. Each gNB gets an offset of its
    excess path lengths, which all walls share.
    """
    keys = [("", f"wall_{index}") for index in range(len(walls))]
    graph = graph.merge_priors(dict(zip(keys, map(_build_wall_prior, walls), strict=True)))
    offset_prior = GaussianPrior(np.zeros(1), np.array([PARAMETERS.excess_length_offset_std_m]))
    graph = graph.merge_priors({(item.gnb, GnbParameter.EXCESS_LENGTH_OFFSET): offset_prior for item in observations})
    other_factors = graph.factors
    for _ in range(PARAMETERS.round_count):
        factors: list[RadioFactor] = []
        for gnb_observations in observations:
            reflections = LocatedReflections.from_graph(graph, gnb_observations)
            factors += [
                _build_wall_factor(reflections, wall, key, graph.static_parameters[key])
                for key, wall in zip(keys, walls, strict=True)
            ]
        graph = replace(graph, factors=(*other_factors, *(factor for factor in factors if len(factor.weight))))
        graph = graph.solve_graph(PARAMETERS.iterations_per_round)
    return graph


def _build_wall_prior(wall: Wall) -> GaussianPrior:
    """Return the prior of the shift and the rotation of `wall`."""
    std_m = np.interp(wall.length_m, PARAMETERS.wall_lengths_m, PARAMETERS.wall_position_std_m)
    rotation_std_rad = np.sqrt(2) * std_m / wall.length_m
    return GaussianPrior(np.zeros(2), np.array([std_m, rotation_std_rad]))


def _build_wall_factor(
    reflections: LocatedReflections, wall: Wall, key: ParameterKey, wall_error: FloatArray
) -> WallReflectionFactor:
    """Build the factor of `wall`, whose block `key` has the estimate `wall_error`, [2], from `reflections`.

    Each snapshot contributes its best reflection k, weighted by the probability P Λₖ / (1 - P + P Λ) that it is the
    wall's.
    """
    centre_m, normal = WallReflectionFactor.correct_wall(wall.centre_m, wall.normal, wall_error)
    (match,) = reflections.match_walls([Wall(centre_m, normal, wall.length_m)])
    detection_probability, _ = match.fit_detection_probability()
    ratio = detection_probability * match.likelihood_ratio
    probability = ratio.max(1) / (1 - detection_probability + ratio.sum(1))
    is_associated = probability > PARAMETERS.min_association_probability
    snapshot_indices = match.snapshot_indices[is_associated]

    observations = reflections.observations
    components = observations.multipath_components[snapshot_indices, ratio.argmax(1)[is_associated]]
    predicted_u = match.direction_cosine[is_associated]
    direction_cosine = predicted_u + observations.wrap_direction_error(components[:, REFLECTION_U] - predicted_u)
    is_in_sector = abs(predicted_u) < wall_likelihood.PARAMETERS.max_direction_cosine
    direction_cosine_std = np.where(is_in_sector, wall_likelihood.PARAMETERS.direction_cosine_std, np.inf)
    return WallReflectionFactor(
        gnb=observations.gnb,
        stamp_ns=observations.stamp_ns[snapshot_indices],
        value=np.c_[direction_cosine, components[:, REFLECTION_EXCESS_LENGTH]],
        std=np.c_[direction_cosine_std, np.full(len(components), reflections.excess_std_m)],
        weight=(match.weight * probability)[is_associated],
        mounting=observations.mounting,
        wall_key=key,
        centre_m=wall.centre_m,
        normal=wall.normal,
    )
