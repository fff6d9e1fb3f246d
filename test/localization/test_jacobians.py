"""The smoother's analytic Jacobians against central finite differences, at seeded random states."""

from dataclasses import replace

import numpy as np
import pytest

from nr_positioning.core.mounting import Mounting
from nr_positioning.core.se2 import compose_poses
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.models.array_bias_prior import ARRAY_BIAS_MODE_COUNT
from nr_positioning.localization.models.odometry_model import ODOMETRY_BIAS_STD, ODOMETRY_NOISE_LEVELS
from nr_positioning.localization.smoother.factor_graph import FactorGraph
from nr_positioning.localization.smoother.factors import (
    ANTENNA_KEY,
    ODOMETRY_BIAS_KEY,
    DirectPathFactor,
    FreeSpaceFactor,
    GnbParameter,
    MapPositionFactor,
    VirtualAnchorFactor,
    WallReflectionFactor,
)
from nr_positioning.localization.smoother.trajectory_smoother import PARAMETERS

GNB = "north"
MOUNTING = Mounting(ue_z_m=-3.0, tilt_rad=0.15, roll_rad=0.05)
MEASUREMENT_COUNT = 12
HARMONIC_COUNT = 48
ODOMETRY_PERIOD_NS = 100_000_000
STEP = 1e-6  # truncation error is about STEP², and rounding error about 1e-16 / STEP times the function's value
TOLERANCE = 1e-6

DIRECT_PATH_KEYS = [
    (GNB, GnbParameter.MEASUREMENT_OFFSETS),
    (GNB, GnbParameter.ARRAY_BIAS),
    (GNB, GnbParameter.GROUND_REFLECTION_BIAS),
]
VIRTUAL_ANCHOR_KEY = (GNB, "virtual_anchor_0")
EXCESS_OFFSET_KEY = (GNB, GnbParameter.EXCESS_LENGTH_OFFSET)
WALL_KEY = ("", "wall_0")


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def compute_numerical_jacobian(function, value, step=STEP):
    """Return (f(x + h) - f(x - h)) / 2h for each element of `value` x, with shape [*f.shape, *x.shape]."""
    perturbations = step * np.eye(value.size).reshape(-1, *value.shape)
    columns = [(function(value + delta) - function(value - delta)) / (2 * step) for delta in perturbations]
    return np.stack(columns, axis=-1).reshape(*columns[0].shape, *value.shape)


def assert_close(analytic, numerical, tolerance=TOLERANCE):
    assert abs(numerical).max() > 100 * tolerance  # a zero Jacobian would verify nothing
    np.testing.assert_allclose(analytic, numerical, rtol=0, atol=tolerance)


def create_parameters(rng):
    ground_reflection_std_m = PARAMETERS.ground_reflection_std_m
    return {
        ANTENNA_KEY: np.array([0.4, -0.1]),
        ODOMETRY_BIAS_KEY: rng.normal(scale=ODOMETRY_BIAS_STD),
        (GNB, GnbParameter.POSE): rng.normal(scale=[1, 1, 0.2]),
        (GNB, GnbParameter.CLOCK_OFFSET): rng.normal(scale=0.1, size=1),
        (GNB, GnbParameter.MEASUREMENT_OFFSETS): rng.normal(scale=0.05, size=2),
        (GNB, GnbParameter.ARRAY_BIAS): rng.normal(size=ARRAY_BIAS_MODE_COUNT),
        (GNB, GnbParameter.GROUND_REFLECTION_BIAS): rng.normal(scale=ground_reflection_std_m, size=HARMONIC_COUNT),
        EXCESS_OFFSET_KEY: rng.normal(scale=0.2, size=1),
        VIRTUAL_ANCHOR_KEY: rng.normal([0, 25, 0], [3, 3, 0.02]),
        WALL_KEY: rng.normal(scale=[0.2, 0.05]),
    }


def create_measurements(rng, axis_count):
    """Return the fields that all factors have, with stamps inside the 8 s of `create_graph`."""
    shape = (MEASUREMENT_COUNT, axis_count)
    return {
        "gnb": GNB,
        "stamp_ns": np.sort(rng.integers(10**9, 7 * 10**9, MEASUREMENT_COUNT)),
        "value": rng.normal(size=shape),
        "std": np.ones(shape),
        "weight": np.ones(MEASUREMENT_COUNT),
    }


def create_direct_path_factor(rng):
    factor = DirectPathFactor(**create_measurements(rng, axis_count=2), mounting=MOUNTING)
    return factor.add_harmonics(create_positions(rng), HARMONIC_COUNT)


def create_virtual_anchor_factor(rng):
    centered_excess_m = rng.normal(size=(MEASUREMENT_COUNT, 1))
    measurements = create_measurements(rng, axis_count=1)
    return VirtualAnchorFactor(
        **measurements, name=VIRTUAL_ANCHOR_KEY[1], ue_z_m=MOUNTING.ue_z_m, centered_excess_path_m=centered_excess_m
    )


def create_wall_factor(rng):
    wall = {"centre_m": 30 + 4j, "normal": np.exp(1j * rng.normal(np.pi, 0.2))}
    return WallReflectionFactor(**create_measurements(rng, axis_count=2), mounting=MOUNTING, wall_key=WALL_KEY, **wall)


def create_map_position_factor(rng):
    return MapPositionFactor(**create_measurements(rng, axis_count=2))


def create_free_space_factor(rng):
    """Return the factor of a free space that is a disc of 2 m radius about the origin."""
    return FreeSpaceFactor(
        **create_measurements(rng, axis_count=1), compute_distance=lambda xy_m: np.linalg.norm(xy_m, axis=1) - 2
    )


GNB_RELATIVE_FACTORIES = [create_direct_path_factor, create_virtual_anchor_factor, create_wall_factor]
FACTOR_FACTORIES = [*GNB_RELATIVE_FACTORIES, create_map_position_factor, create_free_space_factor]


def create_positions(rng):
    return rng.uniform([4, -4], [15, 4], size=(MEASUREMENT_COUNT, 2))


def test_ground_reflection_bias_gives_no_information_on_the_position():
    """With such information, the smoother stretches a route in a small room by some percent."""
    rng = np.random.default_rng(0)
    position_m = create_positions(rng)

    prediction = create_direct_path_factor(rng).predict_measurement(position_m, create_parameters(rng))

    _, geometric_jacobian = MOUNTING.linearize_measurement(position_m)
    np.testing.assert_allclose(prediction.position_jacobian[:, -1], geometric_jacobian[:, -1])


def create_graph(rng):
    """Return the graph of 8 s on a circular arc in front of the gNB, with an estimate that has nonzero residuals."""
    stamp_ns = np.arange(81) * ODOMETRY_PERIOD_NS
    speed_m_s = rng.choice([-1, 1]) * rng.uniform(0.4, 0.7)
    yaw_rate_rad_s = rng.uniform(0.1, 0.3)
    yaw_rad = yaw_rate_rad_s * stamp_ns / 1e9
    radius_m = speed_m_s / yaw_rate_rad_s
    odometry = np.column_stack([radius_m * np.sin(yaw_rad), radius_m * (1 - np.cos(yaw_rad)), yaw_rad])
    nodes = Trajectory(stamp_ns[::10], odometry[::10])
    start_pose = np.array([12.0, 0.0, rng.uniform(-np.pi, np.pi)])
    return FactorGraph(
        input_trajectory=Trajectory(stamp_ns, odometry),
        nodes=nodes,
        odometry_noise=ODOMETRY_NOISE_LEVELS[2],
        node_poses=compose_poses(start_pose, nodes.pose) + rng.normal(scale=0.05, size=nodes.pose.shape),
        factors=(),
        priors={},
        static_parameters=create_parameters(rng),
    )


def replace_parameter(graph, key, value):
    return replace(graph, static_parameters=graph.static_parameters | {key: value})


def expand_node_jacobian(residuals, node_count):
    """Return the dense Jacobian by all node poses, [residuals, axes, node_count, 3]."""
    residual_count, axis_count, width = residuals.node_jacobian.shape
    dense = np.zeros((residual_count, axis_count, 3 * node_count))
    for row, node_index in enumerate(residuals.node_index):
        dense[row, :, 3 * node_index : 3 * node_index + width] = residuals.node_jacobian[row]
    return dense.reshape(residual_count, axis_count, node_count, 3)


def differentiate_by_positions(factor, positions, parameters):
    """Return the derivative of each prediction by its position, [positions, axes, 2]."""
    return np.einsum(
        "nanx->nax",
        compute_numerical_jacobian(lambda value: factor.predict_measurement(value, parameters).value, positions),
    )


@pytest.mark.parametrize("create_factor", FACTOR_FACTORIES)
def test_factor_jacobian_by_positions(create_factor, rng):
    factor = create_factor(rng)
    positions = create_positions(rng)
    parameters = create_parameters(rng)

    _, analytic, _ = factor.predict_measurement(positions, parameters)

    assert_close(analytic, differentiate_by_positions(factor, positions, parameters))


@pytest.mark.parametrize(
    ("create_factor", "expected_keys"),
    [
        (create_direct_path_factor, DIRECT_PATH_KEYS),
        (create_virtual_anchor_factor, [VIRTUAL_ANCHOR_KEY]),
        (create_wall_factor, [*DIRECT_PATH_KEYS[:2], (GNB, GnbParameter.POSE), EXCESS_OFFSET_KEY, WALL_KEY]),
        (create_map_position_factor, [(GNB, GnbParameter.POSE)]),
        (create_free_space_factor, [(GNB, GnbParameter.POSE)]),
    ],
)
def test_factor_jacobian_by_parameters(create_factor, expected_keys, rng):
    factor = create_factor(rng)
    positions = create_positions(rng)
    parameters = create_parameters(rng)

    _, _, analytic = factor.predict_measurement(positions, parameters)

    assert set(analytic) == set(expected_keys)
    for key in expected_keys:
        numerical = compute_numerical_jacobian(
            lambda value, key=key: factor.predict_measurement(positions, parameters | {key: value}).value,
            parameters[key],
        )
        assert_close(analytic[key], numerical)


@pytest.mark.parametrize("create_factor", FACTOR_FACTORIES)
def test_measurement_jacobian_by_node_poses(create_factor, rng):
    graph = create_graph(rng)
    factor = create_factor(rng)

    analytic = expand_node_jacobian(graph.linearize_radio_factor(factor), len(graph.node_poses))

    assert_close(
        analytic,
        compute_numerical_jacobian(
            lambda pose: replace(graph, node_poses=pose).linearize_radio_factor(factor).residual, graph.node_poses
        ),
    )


@pytest.mark.parametrize("key", [(GNB, GnbParameter.POSE), ANTENNA_KEY], ids=["gnb_pose", "antenna_in_base"])
@pytest.mark.parametrize("create_factor", GNB_RELATIVE_FACTORIES)
def test_measurement_jacobian_by_mounting(create_factor, key, rng):
    graph = create_graph(rng)
    factor = create_factor(rng)

    analytic = graph.linearize_radio_factor(factor).parameter_jacobians[key]

    numerical = compute_numerical_jacobian(
        lambda value: replace_parameter(graph, key, value).linearize_radio_factor(factor).residual,
        graph.static_parameters[key],
    )
    assert_close(analytic, numerical)


@pytest.mark.parametrize("create_factor", FACTOR_FACTORIES)
def test_measurement_jacobian_by_clock_offset(create_factor, rng):
    """The Jacobian uses the antenna's mean velocity over ±50 ms, and the odometry is interpolated linearly.

    That velocity is within ω Δt / 2 ≤ 1.5% of the instantaneous one, for the yaw rate ω and the sampling period Δt.
    """
    graph = create_graph(rng)
    factor = create_factor(rng)
    key = (GNB, GnbParameter.CLOCK_OFFSET)

    analytic = graph.linearize_radio_factor(factor).parameter_jacobians[key]

    numerical = compute_numerical_jacobian(
        lambda value: replace_parameter(graph, key, value).linearize_radio_factor(factor).residual,
        graph.static_parameters[key],
        step=1e-4,
    )
    for axis in range(numerical.shape[1]):
        error = abs(analytic[:, axis] - numerical[:, axis]).max()
        assert error < 0.03 * abs(numerical[:, axis]).max()


def test_odometry_jacobian_by_node_poses(rng):
    graph = create_graph(rng)

    analytic = expand_node_jacobian(graph.linearize_odometry(), len(graph.node_poses))

    assert_close(
        analytic,
        compute_numerical_jacobian(
            lambda pose: replace(graph, node_poses=pose).linearize_odometry().residual, graph.node_poses
        ),
    )


def test_odometry_jacobian_by_bias(rng):
    """The standard deviation σ depends on the bias b, so the Jacobian is σ ∂(e / σ)/∂b, for the residual e."""
    graph = create_graph(rng)
    residuals = graph.linearize_odometry()

    def compute_whitened_residuals(bias):
        perturbed = replace_parameter(graph, ODOMETRY_BIAS_KEY, bias).linearize_odometry()
        return perturbed.residual / perturbed.std

    numerical = (
        compute_numerical_jacobian(compute_whitened_residuals, graph.static_parameters[ODOMETRY_BIAS_KEY])
        * residuals.std[..., None]
    )
    assert_close(residuals.parameter_jacobians[ODOMETRY_BIAS_KEY], numerical)
