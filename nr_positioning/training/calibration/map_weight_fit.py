"""Fits the weights of the multipath map's table and anchors in a snapshot's range likelihood, on held-out data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import ttest_1samp

from nr_positioning.core.array_types import FloatArray
from nr_positioning.estimation.model.model import GnbModel
from nr_positioning.estimation.model.multipath_map import UNINFORMATIVE_ODDS, MapWeights, MultipathMap
from nr_positioning.training.sequences import TrainingSequence


@dataclass(frozen=True)
class MapWeightFitParameters:
    """Settings of the fit of `GnbModel.map_weights`."""

    # The candidates, in ascending order from zero. Assumed: none exceeds 1, because objects move after the day on which
    # the labels were recorded.
    weights: tuple[float, ...] = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
    range_count: int = 64  # Of the alternatives to each label, along its bearing. Assumed.
    block_count: int = 10  # Of consecutive snapshots, whose mean gains count as independent. Assumed.
    significance_level: float = 0.05  # The probability that an uninformative source gets a weight. Assumed.
    # In nats for each snapshot. Assumed: anchors also widen the mapped area, which a smaller gain does not make up for.
    min_anchor_gain: float = 0.05


PARAMETERS = MapWeightFitParameters()


def fit_map_weights(model: GnbModel, held_out_sequences: Sequence[TrainingSequence]) -> MapWeights:
    """Return the weights of the multipath maps of `model` that best predict the ranges of `held_out_sequences`."""
    weight_count = len(PARAMETERS.weights)
    gain_batches: list[FloatArray] = [np.empty((0, weight_count, weight_count))]
    for sequence in held_out_sequences:
        multipath_map = model.get_multipath_map(sequence.mounting.ue_z_m)
        if multipath_map:
            fingerprints = sequence.build_fingerprint_samples(model.calibration)
            gain_batches.append(
                compute_information_gain(multipath_map, fingerprints.reflections, fingerprints.position_m)
            )
    return select_map_weights(np.concatenate(gain_batches))


def select_map_weights(gain: FloatArray) -> MapWeights:
    """Return the weights with the largest mean `gain`, a result of `compute_information_gain` in time order.

    The table alone must be significantly better than no map, and the best pair better than that choice by
    `min_anchor_gain`, in t-tests over blocks of snapshots.
    """
    if len(gain) < PARAMETERS.block_count:
        return MapWeights(table=0.0, anchors=0.0)
    mean_gain = gain.mean(0)
    best_table_only = (int(mean_gain[:, 0].argmax()), 0)
    best_pair = divmod(int(mean_gain.argmax()), len(PARAMETERS.weights))
    selected = (0, 0)
    for candidate, min_gain in ((best_table_only, 0.0), (best_pair, PARAMETERS.min_anchor_gain)):
        improvement = gain[:, *candidate] - gain[:, *selected]
        block_means = [block.mean() for block in np.array_split(improvement, PARAMETERS.block_count)]
        p_value = ttest_1samp(block_means, min_gain, alternative="greater").pvalue if any(block_means) else 1.0
        if p_value < PARAMETERS.significance_level:
            selected = candidate
    return MapWeights(*(PARAMETERS.weights[index] for index in selected))


def compute_information_gain(multipath_map: MultipathMap, reflections: FloatArray, label_m: FloatArray) -> FloatArray:
    """Return log(L(label) / mean of L(p)) for each mapped label and all `weights`, [labels, table's, anchors'].

    L = `UNINFORMATIVE_ODDS` + exp(ℓ) is the likelihood that a single fix uses, with the weighted log-likelihood ratio ℓ
    of `reflections`, [snapshots, reflections, 3], in `multipath_map`. The positions p are the mapped ones on the
    bearing of each of `label_m`, [snapshots, 2].
    """
    min_range_m, _, max_range_m = multipath_map.ground_range_quantiles_m
    ground_range_m = np.linspace(min_range_m, max_range_m, PARAMETERS.range_count)
    unit_bearing = label_m / np.linalg.norm(label_m, axis=1, keepdims=True)
    # The label is the first of the positions, so that the mean is never empty.
    position_m = np.hstack([label_m[:, None], unit_bearing[:, None] * ground_range_m[:, None]])
    table_ratio = multipath_map.compute_table_log_likelihood(reflections, position_m)
    anchor_ratio = np.full_like(table_ratio, np.nan)
    if multipath_map.anchor_map:
        multipath_map.anchor_map.add_log_likelihood(reflections, position_m, 1.0, anchor_ratio)
    is_mapped = np.isfinite(table_ratio) | np.isfinite(anchor_ratio)
    has_label = is_mapped[:, 0]

    table_likelihood, anchor_likelihood = (
        np.exp(np.nan_to_num(ratio[has_label, :, None]) * PARAMETERS.weights) for ratio in (table_ratio, anchor_ratio)
    )  # [labels, positions, weights] each
    prior = is_mapped[has_label] / is_mapped[has_label].sum(1, keepdims=True)
    mean_likelihood = (prior[..., None] * table_likelihood).swapaxes(1, 2) @ anchor_likelihood
    label_likelihood = table_likelihood[:, 0, :, None] * anchor_likelihood[:, 0, None]
    return np.asarray(np.log((UNINFORMATIVE_ODDS + label_likelihood) / (UNINFORMATIVE_ODDS + mean_likelihood)))
