"""How the error of a gNB's fixes is correlated along the robot's path, relative to the fixes' stated uncertainty."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import FloatArray


class ErrorStdFractions(NamedTuple):
    """The standard deviations of the three parts of a fix's error, relative to the one that the fix states."""

    white_noise: float  # independent between fixes
    local_multipath: float  # changes quickly with the position
    regional_multipath: float  # persists over an area


# For a gNB without a fit. Assumed.
ERROR_STD_FRACTIONS = ErrorStdFractions(white_noise=0.65, local_multipath=0.55, regional_multipath=0.25)
# Each parameter of a `FixErrorModel` lies between these; any other value is corrupt. Both are assumed.
MIN_PARAMETER_VALUE = 1e-3
MAX_PARAMETER_VALUE = 1e3
EDGE_EXPONENT = 5  # of u in the bias at the sector's edge. Assumed: odd, and small within ±40°.


@dataclass(frozen=True)
class FixErrorModel:
    """The error on each axis of (u, v, range): Student's t noise plus two Gauss-Markov processes in the distance.

    `train` fits it for each gNB. The defaults apply without a fit.
    """

    u: ErrorStdFractions = ERROR_STD_FRACTIONS
    v: ErrorStdFractions = ERROR_STD_FRACTIONS
    range: ErrorStdFractions = ERROR_STD_FRACTIONS
    # The correlation distance of the local multipath error. Measured: fits at several sites give 0.2 to 1.2 m.
    local_distance_m: float = 0.6
    # That of the regional multipath error. Assumed.
    regional_distance_m: float = 8.0
    # Of the white noise. Assumed: above the 2 to 4 of fits, since the default `white_noise` is above the fitted ones.
    degrees_of_freedom: float = 5.0
    # A further local error of u, as a lateral distance, so that it matters only near the gNB. Assumed: negligible.
    lateral_std_m: float = 0.01
    # The ratio of the mean measured u to the true one at the boresight, and at ±90°. An uncertain estimate is biased
    # towards the boresight, as is the selection of fixes inside the sector. Derived: no bias.
    boresight_gain: float = 1.0
    edge_gain: float = 1.0

    @classmethod
    def from_array(cls, values: FloatArray) -> Self:
        """Create the model whose `to_array` is `values`. Raise `ValueError` if their count or range is wrong."""
        if not np.all((values >= MIN_PARAMETER_VALUE) & (values <= MAX_PARAMETER_VALUE)):
            raise ValueError(f"an error model's values must be from {MIN_PARAMETER_VALUE} to {MAX_PARAMETER_VALUE}")
        u, v, slant_range, shape, (lateral_std_m, boresight_gain, edge_gain) = values.reshape(5, 3).tolist()
        local_distance_m, regional_distance_m, degrees_of_freedom = shape
        return cls(
            u=ErrorStdFractions(*u),
            v=ErrorStdFractions(*v),
            range=ErrorStdFractions(*slant_range),
            local_distance_m=local_distance_m,
            regional_distance_m=regional_distance_m,
            degrees_of_freedom=degrees_of_freedom,
            lateral_std_m=lateral_std_m,
            boresight_gain=boresight_gain,
            edge_gain=edge_gain,
        )

    def to_array(self) -> FloatArray:
        """Return the [15] parameters in the order of the fields, as model files and messages store them."""
        return np.hstack(list(vars(self).values()))

    def predict_mean_u(self, true_u: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the mean of the u that is measured at `true_u` [...], and its derivative, which is at least zero.

        The mean is g u + (`edge_gain` - g) u⁵, with g = `boresight_gain`.
        """
        edge_term = (self.edge_gain - self.boresight_gain) * (true_u * true_u) ** (EDGE_EXPONENT // 2)
        derivative = np.maximum(self.boresight_gain + EDGE_EXPONENT * edge_term, 0)
        return (self.boresight_gain + edge_term) * true_u, derivative

    @property
    def std_fractions(self) -> FloatArray:
        """The fractions as [parts, axes], with the parts in the order of `ErrorStdFractions`."""
        return np.array([self.u, self.v, self.range]).T


DEFAULT_ERROR_MODEL = FixErrorModel()
