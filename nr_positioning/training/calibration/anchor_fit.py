"""Finds a site's virtual anchors in labelled reflections, and fits an `AnchorMap` by expectation-maximization (EM)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter, maximum_filter

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.mounting import RANGE_INDEX, Mounting
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.estimation.model.anchor_map import (
    ANCHOR_AXIS_X,
    ANCHOR_AXIS_Y,
    ANCHOR_EXTRA_LENGTH,
    ANCHOR_LENGTH_SCALE,
    ANCHOR_U_OFFSET,
    ANCHOR_U_SCALE,
    ANCHOR_X,
    ANCHOR_Y,
    DEGREES_OF_FREEDOM,
    MAX_ANCHOR_COUNT,
    AnchorGrid,
    AnchorMap,
    compute_residuals,
    find_clutter_bin,
)
from nr_positioning.estimation.model.multipath_map import PARAMETERS as TABLE_PARAMETERS
from nr_positioning.estimation.model.multipath_map import REFLECTION_EXCESS_LENGTH, REFLECTION_U, FingerprintSamples
from nr_positioning.localization.smoother.factors import compute_slant_range
from nr_positioning.localization.smoother.virtual_anchors import PARAMETERS as SEARCH_PARAMETERS
from nr_positioning.localization.smoother.virtual_anchors import (
    MultipathObservations,
    find_anchor_candidates,
    sample_by_distance,
)


@dataclass(frozen=True)
class AnchorFitParameters:
    """Settings of the fit. `Measured` refers to held-out data of three ray-traced sites."""

    max_sample_count: int = 3000  # Evenly spaced along the route. Assumed: it bounds the time and the memory.
    search_sample_count: int = 750  # Likewise, for the search for mirror images. Assumed.
    samples_per_candidate: int = 80  # Of each kind of anchor. Measured: half as many candidates lose up to 0.5 nats.
    iteration_count: int = 14  # Of EM. Measured: 8 lose up to 0.2 nats.
    min_log_likelihood_gain: float = 32.0  # Of an anchor. Derived: the BIC's penalty for 8 parameters and 3000 samples.

    # The weight of the previous values in each update of an anchor, in reflections. Assumed.
    damping_count: float = 0.1
    # The weight of the smoother's stds in an anchor's scales, in reflections. Assumed.
    scale_prior_count: float = 5.0

    cell_size_m: float = 0.5  # Derived: half the narrowest kernel.
    # The stds of the Gaussian kernels that smooth the detection rates, each of which is the prior of the next.
    kernel_stds_m: tuple[float, ...] = (3.0, 1.0)  # Measured against 1.5 and 2.5 times these.
    rate_prior_count: float = 2.0  # The weight of that prior, in samples. Assumed.
    initial_rate: float = 0.05  # Assumed.
    max_distance_m: float = 3.0  # From a sample to a mapped cell. Derived: the std of the widest kernel.
    # The probability that an anchor's visibility differs on another day, as when cars or goods have moved; it then has
    # its mean rate. Assumed, since a training run cannot show it. Held-out data of the same day lose 0.01 nats by it.
    change_probability: float = 0.3

    # The bins of the clutter's intensity. The excess path length extends to 40 range resolutions. Assumed.
    clutter_bin_counts: tuple[int, int] = (240, 20)
    length_bins_per_resolution: float = 6.0
    clutter_kernel_std_bins: float = 2.0  # Assumed.
    clutter_prior_count: float = 0.05  # Reflections that are added to each bin. Assumed.

    # The votes for scatterers by u and distance: the bins, the stds of their errors and of the filter that estimates
    # their background, and the window in which a peak is the maximum. Assumed.
    vote_bin_counts: tuple[int, int] = (100, 400)
    vote_kernel_std_bins: tuple[float, float] = (2.0, 1.5)
    background_kernel_std_bins: tuple[float, float] = (4.0, 8.0)
    peak_window_bins: int = 7


PARAMETERS = AnchorFitParameters()

EPSILON = 1e-6  # Assumed: prevents a logarithm of zero.

# Groups of the columns of an anchor. Each of the first two is updated by one Gauss-Newton step.
LENGTH_COLUMNS = [ANCHOR_X, ANCHOR_Y, ANCHOR_EXTRA_LENGTH]
DIRECTION_COLUMNS = [ANCHOR_AXIS_X, ANCHOR_AXIS_Y, ANCHOR_U_OFFSET]
SCALE_COLUMNS = [ANCHOR_LENGTH_SCALE, ANCHOR_U_SCALE]
COLUMN_COUNT = len(LENGTH_COLUMNS + DIRECTION_COLUMNS + SCALE_COLUMNS)


class _Fit(NamedTuple):
    """The result of EM."""

    anchors: FloatArray  # [anchors, 8]
    detection_rate: FloatArray  # [x cells, y cells, anchors]
    clutter_intensity: FloatArray  # [length bins, u bins]
    clutter_probability: FloatArray  # [samples, reflections] that no anchor caused each; zero if it is unusable


def fit_anchor_map(
    samples: FingerprintSamples, radio: Radio, mounting: Mounting, previous_map: AnchorMap | None = None
) -> AnchorMap | None:
    """Return the anchors that explain `samples` of `radio` with `mounting`, or None if none is significant.

    The candidates are the anchors of `previous_map`. Without it they are mirror images of the gNB and scatterers.
    """
    fitter = _AnchorFitter(samples, radio, mounting)
    return fitter.build_map(fitter.fit_anchors(previous_map.anchors if previous_map else fitter.find_candidates()))


def extend_anchor_map(
    samples: FingerprintSamples, radio: Radio, mounting: Mounting, previous_map: AnchorMap
) -> AnchorMap | None:
    """Return `fit_anchor_map` of the arguments, with further anchors for the reflections that it leaves unexplained."""
    fitter = _AnchorFitter(samples, radio, mounting)
    fit = fitter.fit_anchors(previous_map.anchors)
    candidates = fitter.find_candidates(fit.clutter_probability)
    return fitter.build_map(fitter.fit_anchors(np.vstack([fit.anchors, candidates])))


class _AnchorFitter:
    """The steps of `fit_anchor_map` for its `samples`, `radio` and `mounting`."""

    def __init__(self, samples: FingerprintSamples, radio: Radio, mounting: Mounting) -> None:
        samples = samples[sample_by_distance(samples.position_m.astype(float), PARAMETERS.max_sample_count)]
        self._position_m = samples.position_m.astype(float)
        self._reflections = samples.reflections.astype(np.float32)
        self._mounting = mounting
        self._resolution_m = SPEED_OF_LIGHT_M_PER_S / radio.bandwidth_hz
        self._initial_scales = np.array(
            [SEARCH_PARAMETERS.excess_std_bins * self._resolution_m, SEARCH_PARAMETERS.direction_cosine_std]
        )
        origin_m = self._position_m.min(0) - PARAMETERS.max_distance_m
        self._grid = AnchorGrid(
            origin_x_m=float(origin_m[0]),
            origin_y_m=float(origin_m[1]),
            cell_size_m=PARAMETERS.cell_size_m,
            ue_z_m=float(mounting.ue_z_m),
            u_period=2 * radio.max_unambiguous_u,
            min_excess_length_m=TABLE_PARAMETERS.min_excess_resolutions * self._resolution_m,
            length_bin_m=self._resolution_m / PARAMETERS.length_bins_per_resolution,
        )
        cells = ((self._position_m - origin_m) / PARAMETERS.cell_size_m).astype(int)
        self._cells = tuple(cells.T)
        self._sample_count = np.zeros(cells.max(0) + round(PARAMETERS.max_distance_m / PARAMETERS.cell_size_m) + 1)
        np.add.at(self._sample_count, self._cells, 1)
        clutter_bins = [
            find_clutter_bin(reflection, self._grid, PARAMETERS.clutter_bin_counts)
            for reflection in self._reflections.reshape(-1, 3)
        ]
        self._clutter_bin = np.reshape(clutter_bins, self._reflections.shape[:2])
        self._is_usable = self._clutter_bin >= 0

    def find_candidates(self, clutter_probability: FloatArray | float = 1.0) -> FloatArray:
        """Return candidates, [candidates, 8], for the reflections whose `clutter_probability` is over a half.

        The columns are those of an anchor in `anchor_map.py`. The mirror images of the gNB precede the scatterers.
        """
        count = len(self._position_m) // PARAMETERS.samples_per_candidate
        is_searched = self._is_usable & (clutter_probability > 1 / 2)
        return np.vstack([self._find_mirror_images(count, is_searched), self._find_scatterers(count, is_searched)])

    def _find_mirror_images(self, count: int, is_searched: BoolArray) -> FloatArray:
        """Return `count` candidates, [count, 8], for the reflections in `is_searched`, by the smoother's search."""
        indices = sample_by_distance(self._position_m, PARAMETERS.search_sample_count)
        observations = MultipathObservations(
            gnb="",
            mounting=self._mounting,
            range_resolution_m=self._resolution_m,
            grating_lobe_period=self._grid.u_period,
            stamp_ns=indices,  # the search uses no stamps
            multipath_components=np.where(is_searched[..., None], self._reflections.astype(float), 0)[indices],
        )
        anchors = self._create_anchors(count)
        candidates = find_anchor_candidates(observations, self._position_m[indices], count)
        for index, (anchor, _) in enumerate(candidates):
            anchors[index, [ANCHOR_X, ANCHOR_Y]] = np.array([anchor.x_m, anchor.y_m]) / anchor.trajectory_scale
            heading = np.array([math.cos(anchor.axis_angle_rad), math.sin(anchor.axis_angle_rad)])
            anchors[index, [ANCHOR_AXIS_X, ANCHOR_AXIS_Y]] = math.hypot(*self._mounting.y_axis[:2]) * heading
        return anchors

    def _find_scatterers(self, count: int, is_searched: BoolArray) -> FloatArray:
        """Return up to `count` candidates, [candidates, 8], for which the reflections in `is_searched` vote.

        A path of the length L arrives from the direction d, which its u gives. A scatterer at s d, at the gNB's height,
        then has s = (L² - r²) / (2 (L - d · p)), where r is the range of the antenna at p. The candidates are the peaks
        of the histogram over u and s, in standard deviations of its background.
        """
        range_m = self._mounting.predict_measurement(self._position_m)[:, RANGE_INDEX, None]
        u = self._reflections[..., REFLECTION_U].astype(float)
        length_m = range_m + np.maximum(
            self._reflections[..., REFLECTION_EXCESS_LENGTH], self._grid.min_excess_length_m
        )
        projection_m = np.einsum("srx,sx->sr", self._compute_direction(u), self._position_m)
        distance_m = (length_m**2 - range_m**2) / (2 * (length_m - projection_m))

        max_u = self._grid.u_period / 2
        limits = ((-max_u, max_u), (0, TABLE_PARAMETERS.max_excess_resolutions * self._resolution_m))
        votes, u_edges, distance_edges_m = np.histogram2d(
            u.ravel(), distance_m.ravel(), PARAMETERS.vote_bin_counts, limits, weights=is_searched.ravel()
        )
        background = gaussian_filter(votes, PARAMETERS.background_kernel_std_bins)
        excess_votes = gaussian_filter(votes, PARAMETERS.vote_kernel_std_bins) - background
        score = excess_votes / np.sqrt(background + PARAMETERS.clutter_prior_count)
        peak_score = np.where(score == maximum_filter(score, PARAMETERS.peak_window_bins), score, -np.inf)
        u_bin, distance_bin = np.unravel_index(np.argsort(-peak_score, axis=None)[:count], score.shape)

        peak_u = (u_edges[u_bin] + u_edges[u_bin + 1]) / 2
        peak_distance_m = (distance_edges_m[distance_bin] + distance_edges_m[distance_bin + 1]) / 2
        anchors = self._create_anchors(count)
        anchors[:, [ANCHOR_X, ANCHOR_Y]] = peak_distance_m[:, None] * self._compute_direction(peak_u)
        anchors[:, ANCHOR_EXTRA_LENGTH] = peak_distance_m
        anchors[:, ANCHOR_U_OFFSET] = peak_u
        return anchors

    def fit_anchors(self, anchors: FloatArray) -> _Fit:
        """Run EM from `anchors`, [anchors, 8]. Its second half removes those that add too little likelihood."""
        detection_rate = np.full((*self._sample_count.shape, len(anchors)), PARAMETERS.initial_rate, np.float32)
        clutter_probability = self._is_usable.astype(float)
        clutter_intensity = self._estimate_clutter_intensity(clutter_probability)
        for iteration in range(PARAMETERS.iteration_count):
            length_residual, u_residual, density = compute_residuals(
                anchors, self._grid, self._reflections, self._position_m
            )
            intensity = density * detection_rate[self._cells][:, None] * self._is_usable[..., None]
            clutter = clutter_intensity.ravel()[self._clutter_bin]
            total_intensity = clutter + intensity.sum(-1)
            probability = intensity / total_intensity[..., None]  # [samples, reflections, anchors]
            clutter_probability = self._is_usable * clutter / total_intensity

            anchors = self._update_anchors(anchors, probability, length_residual, u_residual)
            detection_count = probability.sum(1)
            if iteration >= PARAMETERS.iteration_count // 2:
                # The log-likelihood that is lost if an anchor is removed and nothing else changes.
                gain = -np.log(np.maximum(1 - probability, EPSILON)).sum((0, 1)) - detection_count.sum(0)
                best_indices = np.argsort(-gain)[:MAX_ANCHOR_COUNT]
                significant_indices = best_indices[gain[best_indices] > PARAMETERS.min_log_likelihood_gain]
                anchors = anchors[significant_indices]
                detection_count = detection_count[:, significant_indices]
            detection_rate = self._estimate_detection_rate(detection_count)
            clutter_intensity = self._estimate_clutter_intensity(clutter_probability)
        return _Fit(anchors, detection_rate, clutter_intensity, clutter_probability)

    def build_map(self, fit: _Fit) -> AnchorMap | None:
        """Return the map of `fit`, or None if it has no anchor."""
        if len(fit.anchors) == 0:
            return None
        mean_rate = fit.detection_rate[self._cells].mean(0)
        detection_rate = fit.detection_rate + PARAMETERS.change_probability * (mean_rate - fit.detection_rate)
        distance_m = distance_transform_edt(self._sample_count == 0, sampling=PARAMETERS.cell_size_m)
        detection_rate[distance_m > PARAMETERS.max_distance_m] = np.nan
        return AnchorMap(fit.anchors, detection_rate, fit.clutter_intensity, self._grid)

    def _create_anchors(self, count: int) -> FloatArray:
        """Return `count` anchors, [count, 8], with the initial scales and with zero in all other columns."""
        anchors = np.zeros((count, COLUMN_COUNT))
        anchors[:, SCALE_COLUMNS] = self._initial_scales
        return anchors

    def _compute_direction(self, u: FloatArray) -> FloatArray:
        """Return the horizontal unit vectors, [..., 2], in front of the array that have the direction cosines `u`."""
        level_mounting = Mounting(0.0, self._mounting.tilt_rad, self._mounting.roll_rad)
        direction = level_mounting.compute_position(np.arcsin(u), np.ones_like(u))
        return np.asarray(direction / np.linalg.norm(direction, axis=-1, keepdims=True))

    def _update_anchors(
        self, anchors: FloatArray, probability: FloatArray, length_residual: FloatArray, u_residual: FloatArray
    ) -> FloatArray:
        """Return `anchors` after a damped Gauss-Newton step, with new scales.

        `probability` is that of each reflection's coming from each anchor, and `length_residual` and `u_residual` are
        from `compute_residuals`. With f = ((p - g) / r, 1), the length is linear in (-g, b) with the Jacobian f, and so
        is u in (a, u₀).
        """
        squared_distance = length_residual**2 + u_residual**2
        weight = probability * (DEGREES_OF_FREEDOM + 2) / (DEGREES_OF_FREEDOM + squared_distance)  # of Student's t
        offset_m = self._position_m[:, None] - anchors[:, [ANCHOR_X, ANCHOR_Y]]
        range_m = compute_slant_range(offset_m, self._grid.ue_z_m)[..., None]
        jacobian = np.concatenate([offset_m / range_m, np.ones_like(range_m)], -1)  # [samples, anchors, 3]
        information = np.einsum("sa,sai,saj->aij", weight.sum(1), jacobian, jacobian)
        information += PARAMETERS.damping_count * np.eye(3)

        residuals = np.stack([length_residual, u_residual], -1)  # [samples, reflections, anchors, 2]
        scales = anchors[:, SCALE_COLUMNS]
        weighted_residuals = np.einsum("sra,srak->sak", weight, residuals)
        gradient = np.einsum("sak,sai->aik", weighted_residuals * scales, jacobian)
        length_step, u_step = np.moveaxis(np.linalg.solve(information, gradient), -1, 0)  # [anchors, 3] each

        squared_error = np.einsum("sra,srak->ak", weight, residuals**2, dtype=float) * scales**2
        squared_error += PARAMETERS.scale_prior_count * self._initial_scales**2
        count = probability.sum((0, 1))[:, None] + PARAMETERS.scale_prior_count

        updated = anchors.copy()
        updated[:, LENGTH_COLUMNS] += length_step * [-1, -1, 1]
        updated[:, DIRECTION_COLUMNS] += u_step
        updated[:, SCALE_COLUMNS] = np.sqrt(squared_error / count)
        return updated

    def _estimate_detection_rate(self, detection_count: FloatArray) -> FloatArray:
        """Return the kernel regression of `detection_count`, [samples, anchors], as [x cells, y cells, anchors]."""
        cell_count = np.zeros((*self._sample_count.shape, detection_count.shape[1]), np.float32)
        np.add.at(cell_count, self._cells, detection_count)
        rate = detection_count.mean(0)
        for std_m in PARAMETERS.kernel_stds_m:
            std_cells = std_m / PARAMETERS.cell_size_m
            prior_density = PARAMETERS.rate_prior_count / (math.tau * std_cells**2)
            detections = gaussian_filter(cell_count, (std_cells, std_cells, 0), mode="constant")
            samples = gaussian_filter(self._sample_count, std_cells, mode="constant")[..., None]
            rate = (detections + prior_density * rate) / (samples + prior_density)
        return np.asarray(rate, np.float32)

    def _estimate_clutter_intensity(self, clutter_probability: FloatArray) -> FloatArray:
        """Return the kernel density estimate, [length bins, u bins], of the reflections with `clutter_probability`.

        It is averaged with a density that is uniform in u, which limits the ratio of a rare reflection.
        """
        bin_counts = PARAMETERS.clutter_bin_counts
        count = np.bincount(
            self._clutter_bin[self._is_usable], clutter_probability[self._is_usable], math.prod(bin_counts)
        ).astype(float)
        count = gaussian_filter(count.reshape(bin_counts), PARAMETERS.clutter_kernel_std_bins, mode=("nearest", "wrap"))
        count = (count + count.mean(1, keepdims=True)) / 2 + PARAMETERS.clutter_prior_count
        bin_area = self._grid.length_bin_m * self._grid.u_period / bin_counts[1]
        return np.asarray(count / (len(self._position_m) * bin_area), np.float32)
