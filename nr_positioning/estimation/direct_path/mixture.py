"""The output of every direct path estimator."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Region


@dataclass(eq=False)
class DirectPathMixture:
    """For each snapshot, a mixture of diagonal Gaussians over the direct path's (u, v, slant range in metres).

    u and v are the direction cosines along the array's y and z axes. An unmeasured quantity has an infinite standard
    deviation, and its mean is a nominal value or NaN.
    """

    weight: FloatArray  # [snapshots, components]; one minus their sum is the NLOS probability
    mean: FloatArray  # [snapshots, components, 3]
    std: FloatArray  # [snapshots, components, 3]
    region: list[Region]  # the angular region of the network that was used
    is_site_trained: list[bool]  # whether that network was fine-tuned for the site

    @classmethod
    def from_gaussian(cls, mean: FloatArray, std: FloatArray) -> Self:
        """Create mixtures with a single component of weight one from `mean` and `std`, both [snapshots, 3]."""
        snapshot_count = len(mean)
        return cls(
            weight=np.ones((snapshot_count, 1)),
            mean=mean[:, None],
            std=std[:, None],
            region=[Region.NONE] * snapshot_count,
            is_site_trained=[False] * snapshot_count,
        )
