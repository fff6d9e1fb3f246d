"""Adapts the direct path's factor to dense multipath, whose errors differ from those in an open hall.

In an open hall, the error of u is small, and all passes through an area share it. Scatterers add an error of two kinds.
One near the gNB has nearly the same excess path length along a whole bearing, so it causes interference fringes: an
error that oscillates with the angle and that no number of passes averages out. A fringe at the boresight would
otherwise rotate the frame. The other scatterers' error changes within a wavelength, so each pass has its own.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.localization.models.decorrelation import compute_decorrelation_weight
from nr_positioning.localization.smoother.factor_graph import FactorGraph, GaussianPrior
from nr_positioning.localization.smoother.factors import DIRECT_PATH_U_COLUMN, DirectPathFactor, GnbParameter


@dataclass(frozen=True)
class ScatteringParameters:
    """The model of the errors of u. `Fitted` refers to the label errors of 17 simulated runs."""

    # The std that all passes through an area share. Measured: the total is below it in halls without scatterers.
    shared_std: float = 0.005
    fringe_std_ratio: float = 0.7  # The fringes' std over that of the error in excess of `shared_std`. Fitted.
    # The std of each Gaussian basis function of the fringes. Derived: a sixth of their period λ / (d Δu), for a
    # scatterer at d = 2 m that is Δu = 0.4 off the bearing.
    fringe_width: float = 0.02
    fringe_spacing: float = 0.028  # Of those functions. Derived: √2 times their width, so that they overlap smoothly.
    # The std of the relative error that scattering causes in the scale that the elevation gives. Fitted.
    elevation_scale_std: float = 0.015


PARAMETERS = ScatteringParameters()


def add_scattering_model(graph: FactorGraph, factor: DirectPathFactor) -> FactorGraph | None:
    """Return the solved `graph` with its only radio `factor` adapted to scattering; None without scattering.

    The std σ of `factor` must match its residuals, of whose variance ρ = (`shared_std` / σ)² is common to all passes.
    Each of n passes then has the weight 1 / (1 + (n - 1) ρ) instead of 1 / n. The result is not solved.
    """
    std = float(np.median(factor.std[:, DIRECT_PATH_U_COLUMN]))
    shared_fraction = (PARAMETERS.shared_std / std) ** 2  # ρ
    if shared_fraction >= 1:
        return None
    position_m = graph.compute_antenna_positions(factor.gnb, factor.stamp_ns)
    single_pass_weight = compute_decorrelation_weight(factor.stamp_ns, position_m, revisit_radius_m=0)
    pass_count = single_pass_weight / compute_decorrelation_weight(factor.stamp_ns, position_m)
    weight = single_pass_weight / (1 + (pass_count - 1) * shared_fraction)

    # The modes stay at the current estimate, since their oscillation would give the cost many local minima.
    direction_cosine, _, range_m = factor.mounting.predict_measurement(position_m).T
    modes = np.column_stack(
        [
            PARAMETERS.fringe_std_ratio * std * _evaluate_fringe_basis(direction_cosine),
            # The derivative of u by the logarithm of the trajectory's scale.
            PARAMETERS.elevation_scale_std * direction_cosine * (factor.mounting.ue_z_m / range_m) ** 2,
        ]
    )
    factor = replace(factor, weight=weight, scattering_modes=math.sqrt(1 - shared_fraction) * np.nan_to_num(modes))
    prior = GaussianPrior(np.zeros(modes.shape[1]), np.ones(modes.shape[1]))
    return replace(graph, factors=(factor,)).merge_priors({(factor.gnb, GnbParameter.SCATTERING_BIAS): prior})


def _evaluate_fringe_basis(direction_cosine: FloatArray) -> FloatArray:
    """Return Gaussian functions, [n, functions], that span `direction_cosine`, [n]. Each row has a norm of 1."""
    spacing = PARAMETERS.fringe_spacing
    centres = np.arange(np.nanmin(direction_cosine), np.nanmax(direction_cosine) + spacing, spacing)
    basis = np.exp(-0.5 * ((direction_cosine[:, None] - centres) / PARAMETERS.fringe_width) ** 2)
    return np.asarray(basis / np.linalg.norm(basis, axis=1, keepdims=True))
