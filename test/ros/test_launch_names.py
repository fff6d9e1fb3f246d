"""Static checks of the launch files and config/ against the running nodes. They need no launch packages."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from aerial_agent import MockAgent
from geometry_msgs.msg import PoseStamped
from oai_gnb import MockGnb

from nr_positioning.ros.aerial_bridge import AerialBridgeNode
from nr_positioning.ros.base_pose.ekf_lifecycle import FILTER_NODE_NAME
from nr_positioning.ros.base_pose.node import BasePoseNode
from nr_positioning.ros.common.bag_parameters import PARAMETER_BY_SETTING
from nr_positioning.ros.oai_bridge import OaiBridgeNode
from nr_positioning.ros.ocudu_bridge import OcuduBridgeNode
from nr_positioning.ros.positioning.node import PositioningNode
from nr_positioning.ros.recorder.node import RecorderNode
from nr_positioning.ros.reference_view import ReferenceViewNode
from nr_positioning.ros.simulator.node import SimulatorNode
from nr_positioning.ros.site_frames import SiteFramesNode
from nr_positioning.ros.tracker import TrackerNode

ROOT = Path(__file__).parents[2]
LAUNCH_PATHS = [*(ROOT / "launch").glob("*.py"), ROOT / "nr_positioning/ros/launch_support.py"]
SYNTAX_TREES = {path.name: ast.parse(path.read_text()) for path in LAUNCH_PATHS}
ROS_PACKAGES = {"ament_index_python", "launch", "launch_ros", "rclpy", "yaml"}  # ros2launch itself depends on each
SUPPORT_MODULES = ("nr_positioning.ros.launch_support", "nr_positioning.ros.common.argument_validation")
CELL_PARAMETERS = {
    "carrier_hz": 3e9,
    "subcarrier_spacing_hz": 3e4,
    "resource_blocks": 106,
    "antennas": 4,
    "antenna_spacing_m": 0.05,
}


class NodeInterface(NamedTuple):
    parameters: set[str]
    inputs: set[str]  # subscribed topics
    outputs: set[str]  # published topics and called services


@pytest.fixture
def interfaces(ros, sim_site_path):
    """Start each node that runs without a bag, and return its interface by executable name."""
    gnb = MockGnb()
    agent = MockAgent()
    interface_by_executable = {}
    for executable, node_class, parameters in (
        ("aerial_bridge", AerialBridgeNode, agent.bridge_parameters | CELL_PARAMETERS),
        ("base_pose", BasePoseNode, {"site": sim_site_path, "drive_filter": True}),
        ("oai_bridge", OaiBridgeNode, {"host": "127.0.0.1", "port": gnb.port, **CELL_PARAMETERS}),
        ("ocudu_bridge", OcuduBridgeNode, {"dump_path": "missing", "log_path": "missing", **CELL_PARAMETERS}),
        ("positioning", PositioningNode, {}),
        ("recorder", RecorderNode, {}),
        ("reference_view", ReferenceViewNode, {}),
        ("simulator", SimulatorNode, {}),
        ("site_frames", SiteFramesNode, {}),
        ("tracker", TrackerNode, {}),
    ):
        node = ros.start_node(node_class, **parameters)
        if executable == "recorder":  # it subscribes once a publisher reveals the type
            ros.create_publisher(PoseStamped, "reference")
        published_topics = {publisher.topic_name for publisher in node.publishers}
        called_services = {f"/{client.srv_name}" for client in node.clients}
        interface_by_executable[executable] = NodeInterface(
            parameters=set(node.get_parameters_by_prefix("")),
            inputs={subscription.topic_name for subscription in node.subscriptions},
            outputs=published_topics | called_services,
        )
        ros.stop_node(node)
    gnb.close()
    agent.close()
    return interface_by_executable


def find_imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_calls(tree, *function_names):
    """Return the calls in `tree` of the functions or methods with one of `function_names`."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] in function_names]


def find_assigned_expressions(statements, variable):
    """Yield the values that `statements` assign or merge into `variable`, and the keys that they set in it."""
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value) if name == variable:
                yield value
            case ast.Assign([ast.Subscript(ast.Name(name), key)]) if name == variable:
                yield key


def find_keys(statements, expression):
    """Return the literal keys of the dictionary `expression`, whose variables are assigned in `statements`."""
    match expression:
        case ast.Constant(key):
            return {key}
        case ast.Dict(operands) | ast.Call(ast.Name("select_values"), [_, *operands]):
            pass
        case ast.BinOp(left, _, right):
            operands = [left, right]
        case ast.Name(variable) | ast.Starred(ast.Name(variable)):
            operands = find_assigned_expressions(statements, variable)
        case _:
            operands = []
    return {key for operand in operands for key in find_keys(statements, operand)}


def find_launched_nodes():
    """Return the executable and the parameter names of each of this package's nodes that a launch file starts."""
    launched_nodes = []
    for tree in SYNTAX_TREES.values():
        for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            statements = [*tree.body, *ast.walk(function)]
            for call in find_calls(function, "create_node_action", "run_query_node"):
                executable, _, parameters, *_ = call.args
                if executable.value != "ekf_node":
                    launched_nodes.append((executable.value, find_keys(statements, parameters)))
    return launched_nodes


def read_constant(file_name, variable):
    (expression,) = find_assigned_expressions(SYNTAX_TREES[file_name].body, variable)
    return ast.literal_eval(expression)


def read_config(name):
    """Return the node pattern and the parameters in config/`name`.yaml."""
    ((node_pattern, section),) = yaml.safe_load((ROOT / f"config/{name}.yaml").read_text()).items()
    return node_pattern, section["ros__parameters"]


def test_launch_files_import_nothing_from_pip():
    """`ros2` runs them on the system's Python, which is represented here by a Python without site-packages."""
    validation_tree = ast.parse((ROOT / "nr_positioning/ros/common/argument_validation.py").read_text())
    names = {
        name
        for tree in (*SYNTAX_TREES.values(), validation_tree)
        for name in find_imported_names(tree)
        if name.partition(".")[0] not in ROS_PACKAGES and not name.startswith(SUPPORT_MODULES)
    }
    code = f"import nr_positioning.ros.common, pkgutil; list(map(pkgutil.resolve_name, {sorted(names)}))"

    result = subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=ROOT, capture_output=True, text=True)

    assert "nr_positioning.core.errors.Refusal" in names
    assert result.returncode == 0, result.stderr


def test_launched_executables_are_the_installed_executables():
    node_lists = re.findall(r"foreach\(node ([^)]*)\)", (ROOT / "CMakeLists.txt").read_text())

    assert {executable for executable, _ in find_launched_nodes()} == set(" ".join(node_lists).split())


def test_launch_files_and_config_set_only_declared_parameters(interfaces):
    replay_start_tree = ast.parse((ROOT / "nr_positioning/ros/replay_start.py").read_text())  # it needs rosbag2 to run
    bag_parameters = {"bag", *PARAMETER_BY_SETTING.values()}
    declared_names = {executable: interface.parameters for executable, interface in interfaces.items()} | {
        "replay_start": {call.args[0].value for call in find_calls(replay_start_tree, "declare_and_get_parameter")},
        "describe_bag": bag_parameters,
        "bag_poses": bag_parameters | {"roles"},
        "describe_site": {"site", "sim"},
    }

    launched_nodes = find_launched_nodes()

    all_set_names = {name for _, names in launched_nodes for name in names}
    assert {"drive_filter", "csi_standby", "model", "nodes", "host", "roles"} <= all_set_names
    for executable, names in launched_nodes:
        assert names <= declared_names[executable]
        if (ROOT / f"config/{executable}.yaml").exists():
            node_pattern, parameters = read_config(executable)
            assert node_pattern == f"/**/{executable}"
            assert set(parameters) <= declared_names[executable]


def test_warm_up_is_installed_after_the_python_package():
    """On Lyrical, ament_package() adds the rule that installs the Python package."""
    cmake_source = (ROOT / "CMakeLists.txt").read_text()
    assert cmake_source.index("\nament_package()") < cmake_source.index(".warm_up")


def test_topics_in_launch_files_and_config_match_the_nodes(interfaces):
    inputs = {topic for interface in interfaces.values() for topic in interface.inputs}
    outputs = {name for interface in interfaces.values() for name in interface.outputs}

    # Every input argument remaps a real input, and every public output has an argument.
    assert {f"/{topic}" for topic in read_constant("agv.launch.py", "INPUT_TOPICS").values()} <= inputs
    internal_names = {"/fused/twist", "/fused/set_pose", "/fused/reset", "/nr_reference_view", "/csi"}
    internal_names |= {"/fused_filter/get_state", "/fused_filter/change_state"}
    standard_names = {"/diagnostics", "/parameter_events", "/tf_static"}
    public_outputs = {name for name in outputs - internal_names - standard_names if not name.startswith("/sim/")}
    remappable_outputs = {f"/{topic}" for topic in read_constant("launch_support.py", "OUTPUT_TOPICS").values()}
    assert remappable_outputs == public_outputs | {"/fused/odometry"}

    # base_pose is connected to the EKF and to the tracker.
    base_pose = interfaces["base_pose"]
    _, ekf = read_config("ekf_node")
    assert {f"/{ekf['pose0']}", f"/{ekf['twist0']}", "/fused/set_pose", "/fused/reset"} <= base_pose.outputs
    assert f"/{FILTER_NODE_NAME}/change_state" in base_pose.outputs
    assert {"set_pose", "reset"} <= set(read_constant("agv.launch.py", "EKF_INTERFACE_NAMES"))
    assert {"/fused/odometry", "/nr_tracked_pose"} <= base_pose.inputs
    assert "/nr_tracked_pose" in interfaces["tracker"].outputs

    # RViz displays only topics that exist.
    rviz_topics = re.findall(r"Topic:\s+Value: (\S+)", (ROOT / "config/positioning.rviz").read_text())
    assert len(rviz_topics) == 8
    assert {f"/{topic}" for topic in rviz_topics} <= outputs | {"/fused/odometry", "/initialpose", "/map"}


def test_ekf_has_the_same_node_name_everywhere():
    node_pattern, _ = read_config("ekf_node")

    assert node_pattern == f"/**/{FILTER_NODE_NAME}"
    assert f"name='{FILTER_NODE_NAME}'" in ast.unparse(SYNTAX_TREES["agv.launch.py"])


def test_ekf_fuses_each_input_once_and_publishes_no_transform_by_default():
    _, ekf = read_config("ekf_node")

    assert {name for name in ekf if re.fullmatch(r"(odom|pose|twist|imu)\d+", name)} == {"twist0", "pose0"}
    assert ekf["pose0"] == "base_pose"
    assert ekf["publish_tf"] is False
    assert {len(value) for value in ekf.values() if isinstance(value, list)} == {15}


def test_ekf_fragment_is_a_subset_of_the_ekf_configuration():
    _, ekf = read_config("ekf_node")
    fragment = yaml.safe_load((ROOT / "config/ekf_fragment.yaml").read_text())

    assert fragment.pop("pose0_config") == [True, True] + [False] * 13  # only the bundled EKF gets the tracker's yaw
    assert fragment.items() <= ekf.items()
