"""Launch one robot's nodes: positioning, the recorder, the site's static frames, and tracking or fusion."""

import posixpath

import yaml
from launch.action import Action
from launch.actions import Shutdown
from launch.launch_description import LaunchDescription
from launch_ros.actions import Node

from nr_positioning.core.errors import Refusal
from nr_positioning.ros import launch_support
from nr_positioning.ros.launch_support import (
    CONFIG_DIRECTORY,
    OUTPUT_TOPICS,
    LaunchArgument,
    ValuesByName,
    create_bool_argument,
    create_node_action,
    run_query_node,
    select_values,
)

INPUT_TOPICS = {"csi_topic": "csi", "odom_topic": "odom", "reference_topic": "reference"}
ARGUMENTS = {
    "site": LaunchArgument("Path of the site file. Without it, fixes have angles but no positions."),
    "model": LaunchArgument("Path of the model file. If empty, the default model."),
    "method": LaunchArgument("The direct-path estimator: transformer, first-path or music."),
    "namespace": LaunchArgument("The robot's namespace."),
    "ue_id": LaunchArgument("This robot's UE, if several are active."),
    "gnb": LaunchArgument("The only gNB to use. If empty, all gNBs on the CSI topic."),
    "require_calibration": create_bool_argument(
        "Set it to false to get fixes without a site model or `calibrated: true`. They may be metres wrong.", ""
    ),
    "calibration_file": LaunchArgument("The file for the calibration corrections. If empty, it is under ROS_HOME."),
    "record": create_bool_argument("Record from the start, to drive_<date>_<time> unless bag is set."),
    "bag": LaunchArgument("Record from the start, to this directory."),
    "positioning": create_bool_argument(
        "Run the positioning node. Set it to false if cell.launch.py publishes this robot's fixes.", "true"
    ),
    "static_tf": create_bool_argument("Publish the site file's transforms: map to gNB, and gNB to array.", "true"),
    "local_tf": create_bool_argument("Use tf and tf_static in the namespace, as a namespaced Nav2 does."),
    "fuse": create_bool_argument("Fuse fixes and odometry in robot_localization, which publishes fused/odometry."),
    "map_to_odom": create_bool_argument(
        "With track or fuse, publish the map to odom transform. Disable any other publisher of it, such as AMCL."
    ),
    "amcl_interface": create_bool_argument(
        "Let the tracker offer amcl/get_state and amcl_pose, for which Nav2's clients wait. AMCL must not run.", ""
    ),
    "alert_limit_m": LaunchArgument("The protection level from which the state is degraded, if not 1 m.", float),
    "filter_topic": LaunchArgument("The output topic of your own map-frame filter. Starts base_pose for that filter."),
    "track": create_bool_argument(
        "Run the tracker. By default it runs with fuse, to initialize the EKF, and when recording with a site.", ""
    ),
    "rviz": create_bool_argument("Show the map, the gNBs, the training coverage, the fixes and the poses in RViz."),
    "params": LaunchArgument("A parameter file that overrides those in config/."),
    "sim": create_bool_argument("Simulate the gNBs and an AGV. All topics, including tf, are then under sim/."),
    "scenario": LaunchArgument("With sim, the simulator's parameters, as in '{hall: warehouse, restart_at_s: 30}'."),
    "use_sim_time": create_bool_argument("Use the time on /clock."),
    **launch_support.create_topic_arguments(INPUT_TOPICS | OUTPUT_TOPICS),
}
# The EKF's topics and services that are remapped into fused/, because a robot's other EKFs have the same names.
# Later releases of robot_localization use the private names.
EKF_INTERFACE_NAMES = ("set_pose", "reset", "enable", "toggle", "~/enable", "~/toggle")


def generate_launch_description() -> LaunchDescription:
    """Return the description that `ros2 launch` runs."""
    return launch_support.create_launch_description(__file__, ARGUMENTS, create_actions)


def create_actions(arguments: ValuesByName) -> list[Action]:
    """Validate the launch `arguments`, and create the nodes that they ask for."""
    if arguments["map_to_odom"] and not (arguments["fuse"] or arguments["track"]):
        raise Refusal("map_to_odom:=true needs a node to publish the transform: add track:=true or fuse:=true")
    if arguments["amcl_interface"] and not should_run_tracker(arguments):
        raise Refusal("amcl_interface:=true needs the tracker: add track:=true")
    if arguments["filter_topic"] and arguments["fuse"]:
        raise Refusal("fuse:=true starts the bundled EKF, and filter_topic names your own: give only one of them")

    actions = []
    frames = {}  # the site's frame names. Reading them takes a process, so that is done only if they are needed
    if arguments["sim"]:
        simulator, site_description = create_simulator(arguments)
        actions.append(simulator)
        frames = site_description["frames"]
        namespace = posixpath.join(arguments["namespace"], "sim")
        arguments = arguments | {"site": site_description["site"], "namespace": namespace, "local_tf": True}
    elif arguments["fuse"] or arguments["rviz"]:
        frames = run_query_node("describe_site", arguments, select_values(arguments, "site"))["frames"]

    if arguments["positioning"]:
        actions.append(create_positioning(arguments))
    actions.append(create_recorder(arguments))
    if should_run_tracker(arguments):
        actions.append(create_tracker(arguments))
    if arguments["fuse"] or arguments["filter_topic"]:
        actions.append(create_base_pose(arguments))
    if arguments["fuse"]:
        actions.append(create_ekf(arguments, frames))
    actions += create_site_frames(arguments)
    if arguments["rviz"]:
        actions += create_visualization(arguments, frames)
    return actions


def build_remappings(arguments: ValuesByName) -> dict[str, str]:
    """Return the remappings that the launch `arguments` define for every node but the simulator."""
    remappings = launch_support.build_remappings(arguments, INPUT_TOPICS | OUTPUT_TOPICS)
    remappings["fused/odometry"] = arguments["filter_topic"] or arguments["fused_topic"]
    if arguments["local_tf"]:
        remappings |= {"/tf": "tf", "/tf_static": "tf_static"}
    return remappings


def create_positioning(arguments: ValuesByName) -> Action:
    """Create the positioning node from the launch `arguments`."""
    parameters = select_values(
        arguments, "site", "ue_id", "model", "method", "gnb", "require_calibration", "calibration_file"
    )
    if arguments["sim"] and arguments["require_calibration"] == "":  # the simulated array is calibrated at any site
        parameters["require_calibration"] = False
    return create_node_action("positioning", arguments, parameters, build_remappings(arguments))


def create_recorder(arguments: ValuesByName) -> Action:
    """Create the recorder node from the launch `arguments`."""
    parameters = select_values(arguments, "site", "ue_id", "bag")
    if arguments["record"] or arguments["bag"]:
        parameters["record"] = True
    if not arguments["positioning"]:
        parameters["csi_standby"] = False  # the CSI comes from the cell's host, over the radio link
    return create_node_action("recorder", arguments, parameters, build_remappings(arguments))


def should_run_tracker(arguments: ValuesByName) -> bool:
    """Return `track` if the launch `arguments` set it, and otherwise whether the EKF or the coverage map needs it."""
    if arguments["track"] != "":
        return bool(arguments["track"])
    is_recording = arguments["record"] or arguments["bag"]
    needs_coverage_in_map = arguments["site"] and is_recording
    return bool(arguments["fuse"] or needs_coverage_in_map)


def create_tracker(arguments: ValuesByName) -> Action:
    """Create the tracker node from the launch `arguments`."""
    parameters = select_values(arguments, "site", "ue_id", "model", "alert_limit_m", "amcl_interface")
    if arguments["map_to_odom"] and arguments["fuse"]:
        parameters["remember_pose"] = True  # the transform is the EKF's, which starts from the tracker's pose
    elif arguments["map_to_odom"]:
        parameters["map_to_odom"] = True
    return create_node_action("tracker", arguments, parameters, build_remappings(arguments))


def create_base_pose(arguments: ValuesByName) -> Action:
    """Create the base_pose node from the launch `arguments`."""
    parameters = select_values(arguments, "site", "ue_id")
    if arguments["fuse"]:
        parameters["drive_filter"] = True
        parameters["map_to_odom"] = arguments["map_to_odom"]
    return create_node_action("base_pose", arguments, parameters, build_remappings(arguments))


def create_ekf(arguments: ValuesByName, frames: dict[str, str]) -> Action:
    """Create robot_localization's EKF from the launch `arguments` and the site's `frames`."""
    parameters = {
        "map_frame": frames["map"],
        "odom_frame": frames["odom"],
        "base_link_frame": frames["base"],
        "base_link_frame_output": frames["base"],  # robot_localization 3.11 defaults to base_link
        "world_frame": frames["map"],
        "publish_tf": False,  # base_pose publishes the transform
    }
    remappings = build_remappings(arguments)
    remappings["odometry/filtered"] = arguments["fused_topic"]
    remappings |= {name: f"fused/{name.removeprefix('~/')}" for name in EKF_INTERFACE_NAMES}
    # The EKF reports an error while it waits for its initial pose. base_pose reports that state on /diagnostics.
    remappings["/diagnostics"] = "fused/diagnostics"
    return create_node_action(
        "ekf_node", arguments, parameters, remappings, package="robot_localization", name="fused_filter"
    )


def create_site_frames(arguments: ValuesByName) -> list[Action]:
    """Return a list with the site_frames node, or an empty one if the launch `arguments` need none of its frames."""
    should_publish_gnbs = arguments["static_tf"] and bool(arguments["site"])
    is_map_to_odom_derived = arguments["map_to_odom"] or bool(arguments["filter_topic"])
    if not should_publish_gnbs and not is_map_to_odom_derived:
        return []
    parameters = {"site": arguments["site"], "gnbs": should_publish_gnbs, "mark_fed": is_map_to_odom_derived}
    return [create_node_action("site_frames", arguments, parameters, build_remappings(arguments))]


def create_visualization(arguments: ValuesByName, frames: dict[str, str]) -> list[Action]:
    """Create RViz, in the map frame of `frames`, and the reference_view node from the launch `arguments`."""
    remappings = build_remappings(arguments)
    rviz = Node(  # without an exit handler, so that closing the window does not stop the robot's localization
        package=launch_support.require_package("rviz2"),
        executable="rviz2",
        namespace=arguments["namespace"] or None,
        arguments=["-d", str(CONFIG_DIRECTORY / "positioning.rviz"), "-f", frames["map"]],
        parameters=[select_values(arguments, "use_sim_time")],
        remappings=list(remappings.items()),
    )
    return [rviz, create_node_action("reference_view", arguments, {}, remappings)]


def create_simulator(arguments: ValuesByName) -> tuple[Action, ValuesByName]:
    """Create the simulator node from the launch `arguments`. Also return describe_site's response for its scenario."""
    launch_support.check_output_topics_relative(arguments, "sim:=true")
    for name, default_topic in INPUT_TOPICS.items():
        if arguments[name] != default_topic:
            raise Refusal(f"sim:=true keeps every topic under sim/, away from a live robot: leave out {name}")
    parameters = parse_scenario(arguments["scenario"]) | select_values(arguments, "site")
    site_description = run_query_node("describe_site", arguments, parameters | {"sim": True}, name="simulator")
    shutdown = Shutdown(reason="the simulation ended")
    return create_node_action("simulator", arguments, parameters, success_actions=[shutdown]), site_description


def parse_scenario(text: str) -> ValuesByName:
    """Parse the YAML mapping `text` as simulator parameters, with the names and types of config/simulator.yaml."""
    (node_section,) = yaml.safe_load((CONFIG_DIRECTORY / "simulator.yaml").read_bytes()).values()
    defaults = node_section["ros__parameters"]
    try:
        overrides = yaml.load(text, yaml.BaseLoader) or {}  # this loader leaves every scalar a string
    except yaml.YAMLError:
        overrides = None
    if not isinstance(overrides, dict):
        raise Refusal("scenario must be like '{hall: warehouse, restart_at_s: 30}'")
    launch_support.check_known_names(overrides, defaults, "scenario key")
    return {
        name: launch_support.parse_argument_value(name, type(defaults[name]), str(value))
        for name, value in overrides.items()
    }
