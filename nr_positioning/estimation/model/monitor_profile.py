"""What the training run has shown about the calibration monitor's statistics at one site."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class ArrayChange(StrEnum):
    """A change after which the first path still fits the array. The values are keys of the model file."""

    PHASE_GRADIENT_Y = "phase_gradient_y"
    PHASE_GRADIENT_Z = "phase_gradient_z"
    YAW = "yaw"
    COMMON_DELAY = "common_delay"
    MOVED = "moved"
    MIRRORED = "mirrored"
    CONJUGATED = "conjugated"
    BACKWARDS = "backwards"


class EvidenceWeights(NamedTuple):
    """The factors on the log-likelihoods that the two sources of evidence give to one `ArrayChange`."""

    reflections: float = 1.0
    manifold: float = 1.0


class ChainLimits(NamedTuple):
    """The values that the statistics of single RF chains rarely exceed at this site while nothing has changed."""

    phase_variance: float = 0.0  # in rad², of one UE's average phase residual
    phase_error_power_ratio: float = 0.0  # of one snapshot
    delay_variance: float = 0.0  # in (1 / bandwidth)², of the average delay over the antennas
    phase_drift_variance: float = 0.0  # in rad², of the slow average that drift tracking follows


@dataclass(frozen=True, eq=False)
class MonitorProfile:
    """The monitor's fitted thresholds and weights. With the defaults, its assumed values apply unchanged."""

    chain_limits: ChainLimits = field(default_factory=ChainLimits)
    weights: Mapping[ArrayChange, EvidenceWeights] = field(default_factory=dict)  # of the changes that were fitted
    # The changes whose evidence is too weak to confirm in time that they have not occurred. A search can still use it.
    undetectable_changes: frozenset[ArrayChange] = frozenset()
    # The part of the reflections' coherence that remains while the UE moves, such as the ripple of a receive filter.
    coherence_floor: float = 0.0
    # The distance that the UE can move while its reflections stay coherent with one snapshot, or 0 if unknown.
    max_coherent_distance_m: float = 0.0
    # The factors on the probability that a step of the first path's u or range is a change of the array. They are below
    # 1 where obstacles cause such steps often.
    u_step_weight: float = 1.0
    range_step_weight: float = 1.0

    @property
    def is_fitted(self) -> bool:
        """Whether training has fitted this profile. Models of formats 1 and 2 have the default one."""
        return vars(self) != vars(MonitorProfile())

    def get_weights(self, change: ArrayChange) -> EvidenceWeights:
        """Return the weights of the evidence on `change`, which are 1 unless they were fitted."""
        return self.weights.get(change, _FULL_WEIGHTS)

    def has_evidence(self, change: ArrayChange) -> bool:
        """Return whether any source has a weight for `change`."""
        return any(self.get_weights(change))

    def is_detectable(self, change: ArrayChange) -> bool:
        """Return whether the monitor looks for `change`. It assumes that no other change occurs."""
        return self.has_evidence(change) and change not in self.undetectable_changes


_FULL_WEIGHTS = EvidenceWeights()
