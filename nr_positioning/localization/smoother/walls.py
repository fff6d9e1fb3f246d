"""The likelihood of a gNB's reflections, given the walls of a map.

A wall mirrors the antenna's position p to p', and the gNB measures the reflection as a direct path from p'. It has the
excess path length r(p') - r(p) and the direction cosine u(p'). Positions and directions are complex numbers x + jy.

A snapshot contains a wall's reflection with the detection probability P, among clutter of the density c. As in
probabilistic data association, the likelihood ratio of its reflections z against clutter alone is

    1 - P + P Λ,    Λ = Σₖ N(zₖ - predicted) / c(zₖ)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import gaussian_filter

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX
from nr_positioning.core.se2 import Similarity
from nr_positioning.estimation.model.multipath_map import REFLECTION_EXCESS_LENGTH, REFLECTION_STRENGTH, REFLECTION_U
from nr_positioning.localization.models.array_bias_prior import evaluate_array_bias_modes
from nr_positioning.localization.models.decorrelation import compute_decorrelation_weight
from nr_positioning.localization.smoother import virtual_anchors
from nr_positioning.localization.smoother.factor_graph import FactorGraph
from nr_positioning.localization.smoother.factors import GnbParameter
from nr_positioning.localization.smoother.virtual_anchors import MultipathObservations, sample_by_distance

MAX_SQUARED_DISTANCE = 60.0  # in a normal density. Assumed: it is then negligible, and an underflow is very slow.


@dataclass(frozen=True)
class WallLikelihoodParameters:
    """Settings of the likelihood. The window and the noise of the excess path length are those of virtual anchors."""

    max_snapshot_count: int = 3000  # For each gNB. Assumed: bounds the run time.
    direction_cosine_std: float = 0.025  # Without the array's bias. Measured: 0.01 to 0.04 in ray tracing.
    max_direction_cosine: float = 0.87  # A larger |u| gives no direction. Assumed: the bias is erratic beyond ±60°.
    # The values of P among which each wall's is selected. Assumed: steps of about two, up to an unobstructed wall's.
    detection_probabilities: tuple[float, ...] = (0.0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.7)
    clutter_cell_count: int = 60  # Of the clutter's histogram, on each axis. Assumed.
    clutter_filter_std_cells: float = 4.0  # Assumed: wide enough that a wall's own reflections hardly raise c.


PARAMETERS = WallLikelihoodParameters()


class Wall(NamedTuple):
    """A straight, vertical wall."""

    centre_m: complex
    normal: complex  # of unit length, towards the free space
    length_m: float

    def convert_to_wall_frame(self, position_m: ComplexArray) -> ComplexArray:
        """Return `position_m` as its distance in front of the wall, plus j times its offset along the wall."""
        return (position_m - self.centre_m) / self.normal

    def compute_ends(self) -> ComplexArray:
        """Return the positions of the wall's two ends."""
        return np.asarray(self.centre_m + 1j * self.normal * self.length_m * np.array([-0.5, 0.5]))


class WallMatch(NamedTuple):
    """The m snapshots in which one wall can reflect, and how well their reflections fit that wall."""

    snapshot_indices: IntArray  # [m]
    weight: FloatArray  # [m]
    direction_cosine: FloatArray  # [m] the predicted u
    likelihood_ratio: FloatArray  # [m, reflections] the terms of Λ

    def compute_log_likelihood(self, detection_probability: FloatArray | float) -> FloatArray:
        """Return Σ weight · log(1 - P + P Λ) for each `detection_probability` P, in its shape."""
        return np.log1p(np.multiply.outer(detection_probability, self.likelihood_ratio.sum(1) - 1)) @ self.weight

    def fit_detection_probability(self) -> tuple[float, float]:
        """Return the most likely of `detection_probabilities`, and its log-likelihood ratio, which is at least zero."""
        log_likelihood = self.compute_log_likelihood(np.array(PARAMETERS.detection_probabilities))
        return PARAMETERS.detection_probabilities[log_likelihood.argmax()], float(log_likelihood.max())


@dataclass(frozen=True, eq=False)
class LocatedReflections:
    """One gNB's reflections in n snapshots, with the positions of the antenna and of the gNB in one frame."""

    observations: MultipathObservations
    gnb_pose: FloatArray  # [3]
    position_m: ComplexArray  # [n]
    weight: FloatArray  # [n] from `compute_decorrelation_weight`
    inverse_clutter_density: FloatArray  # [n, reflections] 1 / c in metres; zero for an unusable reflection

    @classmethod
    def from_graph(cls, graph: FactorGraph, observations: MultipathObservations) -> Self:
        """Locate a sample of `observations`, evenly spaced along the route, with the estimate of `graph`."""
        position_m = graph.compute_antenna_positions(observations.gnb, observations.stamp_ns)
        indices = np.flatnonzero(np.isfinite(position_m[:, 0]))
        indices = indices[sample_by_distance(position_m[indices], PARAMETERS.max_snapshot_count)]
        observations = observations.select_snapshots(indices)
        gnb_pose = graph.static_parameters[observations.gnb, GnbParameter.POSE]
        return cls(
            observations=observations,
            gnb_pose=gnb_pose,
            position_m=complex(*gnb_pose[:2]) + np.exp(1j * gnb_pose[2]) * (position_m[indices] @ [1, 1j]),
            weight=compute_decorrelation_weight(observations.stamp_ns, position_m[indices]),
            inverse_clutter_density=_compute_inverse_clutter_density(observations),
        )

    @property
    def excess_std_m(self) -> float:
        """The standard deviation of a reflection's excess path length."""
        return virtual_anchors.PARAMETERS.excess_std_bins * self.observations.range_resolution_m

    def select_snapshots(self, indices: IntArray) -> Self:
        """Return the snapshots at `indices`."""
        return replace(
            self,
            observations=self.observations.select_snapshots(indices),
            position_m=self.position_m[indices],
            weight=self.weight[indices],
            inverse_clutter_density=self.inverse_clutter_density[indices],
        )

    def apply_similarity(self, similarity: Similarity) -> Self:
        """Return a copy with the antenna and the gNB transformed by `similarity`."""
        position_m = similarity.transform_positions(self.position_m)
        return replace(self, gnb_pose=similarity.transform_poses(self.gnb_pose), position_m=position_m)

    def predict_reflections(self, position_m: ComplexArray, image_m: ComplexArray) -> tuple[FloatArray, FloatArray]:
        """Return the excess path length and u of antennas at `position_m` whose mirror images are at `image_m`."""
        mounting = self.observations.mounting
        image_in_gnb_m = self._convert_to_gnb_frame(image_m)
        reflected = mounting.predict_measurement(np.stack([image_in_gnb_m.real, image_in_gnb_m.imag], -1))
        direct_length_m = np.hypot(abs(self._convert_to_gnb_frame(position_m)), mounting.ue_z_m)
        return reflected[..., RANGE_INDEX] - direct_length_m, reflected[..., U_INDEX]

    def compute_excess_density(self, excess_m: FloatArray) -> FloatArray:
        """Return N(measured - `excess_m`) / c, [n, reflections, values], for predictions [n or 1, values]."""
        error_m = self.observations.multipath_components[..., REFLECTION_EXCESS_LENGTH, None] - excess_m[:, None]
        return self.inverse_clutter_density[..., None] * _compute_normal_density(error_m, self.excess_std_m)

    def compute_direction_density(self, direction_cosine: FloatArray) -> FloatArray:
        """Return N(measured - `direction_cosine`), [n, reflections, values], for predictions [n or 1, values].

        Its variance includes the prior of the array's bias, which is large near endfire.
        """
        measured = self.observations.multipath_components[..., REFLECTION_U, None]
        error = self.observations.wrap_direction_error(measured - direction_cosine[:, None])
        bias_std = np.linalg.norm(evaluate_array_bias_modes(direction_cosine), axis=-1)
        return _compute_normal_density(error, np.hypot(PARAMETERS.direction_cosine_std, bias_std)[:, None])

    def match_walls(self, walls: Sequence[Wall]) -> list[WallMatch]:
        """Compare the reflections with each of `walls`, in the snapshots whose reflection point lies on it."""
        centre_m, normal, length_m = np.array(walls, complex).reshape(-1, 3, 1).swapaxes(0, 1)  # [walls, 1] each
        antenna_m = (self.position_m - centre_m) / normal  # in each wall's frame, [walls, n]
        gnb_m = (complex(*self.gnb_pose[:2]) - centre_m) / normal
        # The reflection point's offset along the wall is (x₁ y₂ + x₂ y₁) / (x₁ + x₂), for points (x, y) in its frame.
        is_on_wall = abs((antenna_m * gnb_m).imag) < (antenna_m + gnb_m).real * length_m.real / 2
        is_visible = is_on_wall & (antenna_m.real > 0) & (gnb_m.real > 0)
        wall_indices, indices = np.nonzero(is_visible)

        image_m = (self.position_m - 2 * antenna_m.real * normal)[is_visible]
        excess_m, direction_cosine = self.predict_reflections(self.position_m[indices], image_m)
        is_detectable = self.observations.is_in_excess_window(excess_m)
        indices = indices[is_detectable]
        direction_cosine = direction_cosine[is_detectable]
        visible = self.select_snapshots(indices)
        excess_density = visible.compute_excess_density(excess_m[is_detectable, None])
        likelihood_ratio = (excess_density * visible.compute_direction_density(direction_cosine[:, None]))[..., 0]
        row_bounds = np.searchsorted(wall_indices[is_detectable], np.arange(len(walls) + 1))
        return [
            WallMatch(indices[rows], visible.weight[rows], direction_cosine[rows], likelihood_ratio[rows])
            for rows in starmap(slice, pairwise(row_bounds))
        ]

    def compute_reflection_points(self, array_bias: FloatArray) -> ComplexArray:
        """Return the point at which each usable reflection in the sector would have bounced, if it bounced once.

        With the antenna at p and its mirror image at p' in the gNB frame, that is the point on the way to p' which is
        equally far from both: p' (|p'|² - |p|²) / (2 Re((p' - p) conj(p'))). `array_bias` holds the weights of
        the modes of the bias in u, which is removed.
        """
        components = self.observations.multipath_components
        true_u = np.linspace(-PARAMETERS.max_direction_cosine, PARAMETERS.max_direction_cosine)
        biased_u = true_u + evaluate_array_bias_modes(true_u) @ array_bias
        direction_cosine = np.interp(components[..., REFLECTION_U], biased_u, true_u, left=np.nan, right=np.nan)
        is_selected = (self.inverse_clutter_density > 0) & np.isfinite(direction_cosine)
        antenna_m = self._convert_to_gnb_frame(self.position_m)[np.nonzero(is_selected)[0]]
        mounting = self.observations.mounting
        length_m = np.hypot(abs(antenna_m), mounting.ue_z_m) + components[is_selected, REFLECTION_EXCESS_LENGTH]
        angle_rad = np.arcsin(direction_cosine[is_selected])
        image_m = mounting.compute_position(angle_rad, length_m) @ [1, 1j]
        fraction = (abs(image_m) ** 2 - abs(antenna_m) ** 2) / (2 * ((image_m - antenna_m) * image_m.conj()).real)
        return np.asarray(complex(*self.gnb_pose[:2]) + np.exp(1j * self.gnb_pose[2]) * fraction * image_m)

    def _convert_to_gnb_frame(self, position_m: ComplexArray) -> ComplexArray:
        """Return `position_m` in the gNB frame."""
        return (position_m - complex(*self.gnb_pose[:2])) * complex(np.exp(-1j * self.gnb_pose[2]))


def compute_wall_scores(reflections: Sequence[LocatedReflections], walls: Sequence[Wall]) -> FloatArray:
    """Return the log-likelihood ratio, [gNBs, walls], of `reflections` and `walls`, each at its best P."""
    return np.array([[match.fit_detection_probability()[1] for match in gnb.match_walls(walls)] for gnb in reflections])


def _compute_normal_density(error: FloatArray, std: FloatArray | float) -> FloatArray:
    """Return the density of a zero-mean normal distribution with `std` at `error`."""
    return np.asarray(np.exp(-0.5 * np.minimum((error / std) ** 2, MAX_SQUARED_DISTANCE)) / (np.sqrt(2 * np.pi) * std))


def _compute_inverse_clutter_density(observations: MultipathObservations) -> FloatArray:
    """Return 1 / c at each reflection of `observations`, or zero for one without strength or outside the window.

    c is a smoothed histogram of all snapshots' reflections over the excess path length and u. Without that division,
    a fit would drift towards the short delays, where most of the clutter is.
    """
    components = observations.multipath_components
    excess_m = components[..., REFLECTION_EXCESS_LENGTH]
    is_usable: BoolArray = observations.is_in_excess_window(excess_m) & (components[..., REFLECTION_STRENGTH] > 0)
    cell_count = PARAMETERS.clutter_cell_count
    excess_step_m = observations.max_excess_m / cell_count
    direction_step = observations.grating_lobe_period / cell_count
    rows = (excess_m[is_usable] / excess_step_m).astype(int).clip(max=cell_count - 1)
    columns = (components[is_usable, REFLECTION_U] // direction_step).astype(int) % cell_count

    histogram = np.zeros((cell_count, cell_count))
    np.add.at(histogram, (rows, columns), 1)
    # Dividing by the smoothed window keeps the density from falling at the window's edge.
    is_in_window = observations.is_in_excess_window((np.arange(cell_count) + 0.5) * excess_step_m)
    filter_std = PARAMETERS.clutter_filter_std_cells
    counts = gaussian_filter(histogram, filter_std, mode=("reflect", "wrap"))
    window_fraction = gaussian_filter(is_in_window.astype(float), filter_std)
    inverse_density = np.zeros(excess_m.shape)
    exposure = len(components) * excess_step_m * direction_step * window_fraction[rows]
    inverse_density[is_usable] = exposure / counts[rows, columns]
    return inverse_density
