"""Finds the band of an SRS that covers only some of the listed tones, if the others hold noise.

Such tones must be excluded. The pulse would otherwise be taken as too narrow, and its flank as an earlier path.
"""

import math

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_subroutine
from nr_positioning.estimation.frontend.csi_checks import CSI_CHECK_PARAMETERS, EPSILON


@compile_subroutine
def find_sounded_subbands(
    power: FloatArray, noise: FloatArray, tone_counts: FloatArray, antenna_count: int
) -> tuple[int, int]:
    """Return the start and stop index of the sub-bands that hold a channel. They span all unless the rest is noise.

    `power`, `noise` and `tone_counts` are [sub-bands]. A sub-band's coherence is c = 1 - noise / power. Without a
    channel, its mean over n tones is zero, with the variance 1 / (2 n `antenna_count`). The band is the one that
    maximizes (Σ c)² / n. It must be significantly more coherent than the rest, and the rest no more than noise.
    """
    parameters = CSI_CHECK_PARAMETERS
    subband_count = len(power)
    total_count = 0.0
    strong_count = 0.0
    for subband in range(subband_count):
        total_count += tone_counts[subband]
        if power[subband] >= parameters.empty_noise_ratio * noise[subband]:
            strong_count += tone_counts[subband]
    max_count = parameters.max_sounded_fraction * total_count
    if strong_count > max_count:  # the common case, which skips the search
        return 0, subband_count

    cumulative_coherence = np.zeros(subband_count + 1)  # of c times the tone count
    cumulative_count = np.zeros(subband_count + 1)
    for subband in range(subband_count):
        coherence = 1 - noise[subband] / (power[subband] + EPSILON)
        cumulative_coherence[subband + 1] = cumulative_coherence[subband] + coherence * tone_counts[subband]
        cumulative_count[subband + 1] = cumulative_count[subband] + tone_counts[subband]
    start, stop = _find_most_coherent_band(cumulative_coherence, cumulative_count)
    inside_count = cumulative_count[stop] - cumulative_count[start]
    if not 0 < inside_count <= max_count:
        return 0, subband_count

    outside_count = total_count - inside_count
    inside_sum = cumulative_coherence[stop] - cumulative_coherence[start]
    outside_mean = (cumulative_coherence[subband_count] - inside_sum) / outside_count
    outside_std = 1 / math.sqrt(2 * outside_count * antenna_count)
    contrast_std = outside_std * math.sqrt(total_count / inside_count)
    has_contrast = inside_sum / inside_count - outside_mean > parameters.min_sounded_contrast_stds * contrast_std
    if has_contrast and outside_mean < parameters.max_unsounded_coherence_stds * outside_std:
        return start, stop
    return 0, subband_count


@compile_subroutine
def _find_most_coherent_band(cumulative_coherence: FloatArray, cumulative_count: FloatArray) -> tuple[int, int]:
    """Return the start and stop index that maximize s² / n for s > 0, or an empty band.

    s and n are the differences of `cumulative_coherence` and `cumulative_count`, [sub-bands + 1], at those indices.
    """
    best_band = (0, 0)
    best_score = 0.0
    for start in range(len(cumulative_count)):
        for stop in range(start + 1, len(cumulative_count)):
            coherence_sum = cumulative_coherence[stop] - cumulative_coherence[start]
            count = cumulative_count[stop] - cumulative_count[start]
            if coherence_sum > 0 and coherence_sum**2 > best_score * count:
                best_band = (start, stop)
                best_score = coherence_sum**2 / count
    return best_band
