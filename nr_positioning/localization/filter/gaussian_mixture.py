"""The filter's state: a weighted sum of Gaussians over the state vector x, each with discrete modes.

    Index of x        Name            Content
    0, 1              POSITION        the position of the UE's antenna, in metres
    2                 YAW             the robot's heading, in radians; it is not wrapped
    3 to 7            ODOMETRY_BIAS   the odometry bias b: see `OdometryBiasIndex`
    8                 CLOCK_OFFSET    the time by which the fixes are stamped too late: see `clock_offset.py`
    9 onwards         gNB blocks      the bias vector e of each gNB: see `BiasIndex`

Every bias is divided by its prior standard deviation, so its prior is N(0, 1). A gNB's block is appended at its first
fix, and removed when it loses its slot (see `GnbSlots`). The blocks end before `BiasIndex.ARRAY_MODES` unless a gNB
needs those states, since the filter's cost grows with the square of the length of x.
The discrete modes are the odometry's noise level, the `FaultMode`, and the sources that a component excludes. The
sources are numbered: the odometry, the clock, and then the direct path and the multipath map of each gNB block.

Shapes in this package count components as c, states as n, and a measurement's axes as k.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.error_model import FixErrorModel
from nr_positioning.core.jit import compile_kernel
from nr_positioning.localization.models.measurement_model import (
    GNB_BIAS_COUNT,
    BiasIndex,
    compute_correlation_distances,
)
from nr_positioning.localization.models.odometry_model import (
    BIAS_CORRELATION_DISTANCE_M,
    INITIAL_NOISE_LEVEL,
    ODOMETRY_BIAS_STD,
)

POSITION = slice(0, 2)
YAW = 2
POSE = slice(0, 3)
ODOMETRY_BIAS_COUNT = len(ODOMETRY_BIAS_STD)
ODOMETRY_BIAS = slice(POSE.stop, POSE.stop + ODOMETRY_BIAS_COUNT)
MOTION_STATE_COUNT = ODOMETRY_BIAS.stop
MOTION_STATES = slice(0, MOTION_STATE_COUNT)  # the pose and the odometry bias, on which the motion model depends
CLOCK_OFFSET = MOTION_STATE_COUNT
CLOCK_OFFSET_STD_S = 0.01  # without a fault. Assumed: that of NTP over a wireless link.
COMMON_STATE_COUNT = CLOCK_OFFSET + 1  # the states before the gNB blocks

ODOMETRY_SOURCE = 0
CLOCK_SOURCE = 1
ODOMETRY_SOURCE_NAME = "odometry"
CLOCK_SOURCE_NAME = "clock"
COMMON_SOURCE_NAMES = (ODOMETRY_SOURCE_NAME, CLOCK_SOURCE_NAME)
GNB_SOURCE_NAMES = ("direct_path", "multipath_map")
SOURCES_PER_GNB = len(GNB_SOURCE_NAMES)
NEW_STATE = -1  # in the indices of `_select_states`


class FaultMode(IntEnum):
    """The fault that a component assumes."""

    NOMINAL = 0
    DELAY_BIAS = 1  # the gNBs' delay offsets are wrong or drift
    MIRRORED_ARRAY = 2  # the antenna order is reversed, so the fixes show the mirror image of the motion


class GnbBlock(NamedTuple):
    """The indices that belong to one gNB."""

    states: slice  # of its bias vector in x
    direct_path_source: int  # in `GaussianMixture.is_excluded`
    map_source: int  # likewise


@dataclass(eq=False)
class GaussianMixture(ArrayBatch):
    """The components, as a structure of arrays.

    It is mutable, since the covariances take megabytes. A function that returns a mixture leaves its argument as it is;
    the others say what they change in place. Indexing by an array copies the selected components.
    """

    weight: FloatArray  # [c]
    mean: FloatArray  # [c, n]
    covariance: FloatArray  # [c, n, n]
    odometry_noise_level: IntArray  # [c] indices into ODOMETRY_NOISE_LEVELS
    fault_mode: IntArray  # [c] values of FaultMode
    is_excluded: BoolArray  # [c, sources] whether the component assumes that the source is faulty

    @classmethod
    def from_poses(cls, poses: FloatArray, pose_covariances: FloatArray) -> Self:
        """Create equally weighted, nominal components at `poses` [c, 3] with `pose_covariances` [c, 3, 3]."""
        component_count = len(poses)
        covariance = np.tile(np.eye(COMMON_STATE_COUNT), (component_count, 1, 1))
        covariance[:, POSE, POSE] = pose_covariances
        return cls(
            weight=np.full(component_count, 1 / component_count),
            mean=np.pad(poses, ((0, 0), (0, COMMON_STATE_COUNT - POSE.stop))),
            covariance=covariance,
            odometry_noise_level=np.full(component_count, INITIAL_NOISE_LEVEL, np.int64),
            fault_mode=np.full(component_count, FaultMode.NOMINAL, np.int64),
            is_excluded=np.zeros((component_count, len(COMMON_SOURCE_NAMES)), bool),
        )

    @property
    def state_count(self) -> int:
        """The length n of the state vector."""
        return int(self.mean.shape[1])

    @property
    def gnb_count(self) -> int:
        """The number of gNB blocks."""
        return int(self.is_excluded.shape[1] - len(COMMON_SOURCE_NAMES)) // SOURCES_PER_GNB

    @property
    def block_length(self) -> int:
        """The number of states in each gNB block."""
        return (self.state_count - COMMON_STATE_COUNT) // self.gnb_count if self.gnb_count else GNB_BIAS_COUNT

    def get_gnb_block(self, block_index: int) -> GnbBlock:
        """Return the indices of the states and the sources of the gNB block `block_index`."""
        length = self.block_length
        start = COMMON_STATE_COUNT + block_index * length
        first_source = len(COMMON_SOURCE_NAMES) + block_index * SOURCES_PER_GNB
        return GnbBlock(slice(start, start + length), direct_path_source=first_source, map_source=first_source + 1)


def append_gnb_block(mixture: GaussianMixture) -> GaussianMixture:
    """Return `mixture` with one more gNB block at the end of x, distributed as N(0, I)."""
    states = np.pad(np.arange(mixture.state_count), (0, mixture.block_length), constant_values=NEW_STATE)
    is_excluded = np.pad(mixture.is_excluded, ((0, 0), (0, SOURCES_PER_GNB)))
    return replace(_select_states(mixture, states), is_excluded=is_excluded)


def remove_gnb_block(mixture: GaussianMixture, block_index: int) -> GaussianMixture:
    """Return `mixture` with the gNB block `block_index` marginalized out."""
    block = mixture.get_gnb_block(block_index)
    states = np.delete(np.arange(mixture.state_count), block.states)
    is_excluded = np.delete(mixture.is_excluded, [block.direct_path_source, block.map_source], axis=1)
    # The kernels are compiled for C order, which `np.delete` does not keep.
    return replace(_select_states(mixture, states), is_excluded=np.ascontiguousarray(is_excluded))


def resize_gnb_blocks(mixture: GaussianMixture, has_array_modes: bool) -> GaussianMixture:
    """Return `mixture` with `BiasIndex.ARRAY_MODES` in every gNB block if `has_array_modes`, and else in none."""
    length = GNB_BIAS_COUNT if has_array_modes else BiasIndex.ARRAY_MODES.start
    if length == mixture.block_length:
        return mixture
    block_states = np.full((mixture.gnb_count, GNB_BIAS_COUNT), NEW_STATE)
    block_states[:, : mixture.block_length].flat = np.arange(COMMON_STATE_COUNT, mixture.state_count)
    return _select_states(mixture, np.append(np.arange(COMMON_STATE_COUNT), block_states[:, :length]))


def _select_states(mixture: GaussianMixture, states: IntArray) -> GaussianMixture:
    """Return the marginal of `mixture` over the indices `states`, with an independent N(0, 1) for each NEW_STATE."""
    selected = replace(
        mixture,
        mean=mixture.mean.take(states, axis=1),
        covariance=mixture.covariance.take(states, axis=1).take(states, axis=2),
    )
    propagate_gauss_markov(selected, states == NEW_STATE, correlation=0)
    return selected


def build_correlation_distances(error_models: Iterable[FixErrorModel], block_length: int) -> FloatArray:
    """Return the [n] correlation distances of x in metres, for gNB blocks of `block_length` with `error_models`.

    Over that distance travelled, the mean of a bias state decays by the factor 1 / e. The pose's are infinite.
    """
    return np.concatenate(
        [
            np.full(POSE.stop, np.inf),
            np.full(COMMON_STATE_COUNT - POSE.stop, BIAS_CORRELATION_DISTANCE_M),
            *(compute_correlation_distances(error_model)[:block_length] for error_model in error_models),
        ]
    )


def propagate_gauss_markov(
    mixture: GaussianMixture, states: slice | int | BoolArray, correlation: FloatArray | float
) -> None:
    """Apply x ← a x + √(1 - a²) w, with w ~ N(0, 1) and a = `correlation`, to the `states` of `mixture` in place.

    A correlation of 1 leaves a state as it is, and 0 resets it to its prior.
    """
    decay = np.ones(mixture.state_count)
    decay[states] = correlation
    mixture.mean *= decay
    _decay_covariances(mixture.covariance, decay)


@compile_kernel
def _decay_covariances(covariance: FloatArray, decay: FloatArray) -> None:
    """Apply P ← A P A + I - A² to each `covariance` [c, n, n] in place, where A is the diagonal matrix `decay` [n]."""
    for component in range(len(covariance)):
        for row in range(len(decay)):
            for column in range(len(decay)):
                covariance[component, row, column] *= decay[row] * decay[column]
            covariance[component, row, row] += 1 - decay[row] ** 2


def transform_pose_covariance(mixture: GaussianMixture, jacobian: FloatArray) -> None:
    """Apply P ← F P Fᵀ to `mixture` in place, where F is the identity except in the rows of the pose.

    `jacobian` [c, 3, MOTION_STATE_COUNT] is the derivative of the new pose by the old pose and the odometry bias.
    """
    _transform_pose_rows(mixture.covariance, jacobian)


@compile_kernel
def _transform_pose_rows(covariance: FloatArray, jacobian: FloatArray) -> None:
    """Implement `transform_pose_covariance` for `covariance` [c, n, n] and `jacobian`."""
    component_count, pose_count, motion_count = jacobian.shape
    state_count = covariance.shape[1]
    pose_rows = np.empty((pose_count, state_count))  # of F P
    for component in range(component_count):
        pose_rows.fill(0)
        for row in range(pose_count):
            for inner in range(motion_count):
                factor = jacobian[component, row, inner]
                if factor != 0:
                    for column in range(state_count):
                        pose_rows[row, column] += factor * covariance[component, inner, column]
        for row in range(pose_count):
            for column in range(pose_count, state_count):
                covariance[component, row, column] = pose_rows[row, column]
                covariance[component, column, row] = pose_rows[row, column]
            for column in range(pose_count):
                element = 0.0
                for inner in range(motion_count):
                    element += pose_rows[row, inner] * jacobian[component, column, inner]
                covariance[component, column, row] = element


def transpose_matrices(matrices: FloatArray) -> FloatArray:
    """Return a view of `matrices` [..., i, j] with the shape [..., j, i]."""
    return matrices.swapaxes(-1, -2)


def compute_outer_products(vectors: FloatArray) -> FloatArray:
    """Return the [c, k, k] products v vᵀ of `vectors` [c, k]."""
    return vectors[:, None] * vectors[..., None]
