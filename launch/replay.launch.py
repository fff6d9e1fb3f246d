"""Replay a bag through the live nodes, with its own clock and namespace. It also accepts agv.launch.py's arguments."""

import os
from pathlib import Path

from launch.action import Action
from launch.actions import ExecuteProcess, GroupAction, IncludeLaunchDescription, LogInfo, Shutdown, TimerAction
from launch.launch_description import LaunchDescription
from launch.launch_description_sources import get_launch_description_from_python_launch_file
from launch_ros.actions import SetRemap

from nr_positioning.core.errors import Refusal
from nr_positioning.ros import launch_support
from nr_positioning.ros.launch_support import (
    OUTPUT_TOPICS,
    LaunchArgument,
    ValuesByName,
    create_bool_argument,
    create_node_action,
    run_query_node,
    select_values,
)

AGV_LAUNCH_PATH = str(Path(__file__).with_name("agv.launch.py"))
BAG_PARAMETERS = {
    "bag": LaunchArgument("The bag's directory, or one of its files.", default=None),
    "site": LaunchArgument("Path of a site file that replaces the site stored in the bag."),
    "ue_id": LaunchArgument("The UE to locate, if the bag has several."),
    "gnb": LaunchArgument("The gNB to use, if the bag has several."),
    "csi_topic": LaunchArgument("The bag's CSI topic, if it has several."),
    "odom_topic": LaunchArgument("The bag's odometry topic, if it has several, or none."),
    "reference_topic": LaunchArgument("The bag's reference pose topic, if it has several, or none."),
}
ARGUMENTS = BAG_PARAMETERS | {
    "model": LaunchArgument("Path of the model file. If empty, the default model."),
    "namespace": LaunchArgument("The namespace of all topics, including clock, tf and diagnostics.", default="replay"),
    "rate": LaunchArgument("Playback speed, as a multiple of real time.", float, "1.0"),
    "start_offset": LaunchArgument("Seconds to skip at the start of the bag.", float, "0.0"),
    "loop": create_bool_argument("Restart the bag when it ends."),
    "fuse": create_bool_argument("Fuse fixes and odometry in robot_localization."),
    "track": create_bool_argument("Run the tracker. By default it runs with fuse.", ""),
    "rviz": create_bool_argument("Show the replay in RViz."),
    "record": create_bool_argument("Record the replay, to drive_<date>_<time>."),
    "params": LaunchArgument("A parameter file that overrides those in config/."),
    **launch_support.create_topic_arguments(OUTPUT_TOPICS),
}
# Both are assumed.
SHUTDOWN_DELAY_S = 1.0  # after the bag's end, so that its last snapshots are still located
ACKNOWLEDGEMENT_TIMEOUT_MS = 5000  # Fast DDS requests acknowledgements only every 3 s


def generate_launch_description() -> LaunchDescription:
    """Return the description that `ros2 launch` runs."""
    agv_arguments = get_launch_description_from_python_launch_file(AGV_LAUNCH_PATH).get_launch_arguments()
    return launch_support.create_launch_description(
        __file__, ARGUMENTS, create_actions, forwarded_arguments=[argument.name for argument in agv_arguments]
    )


def create_actions(arguments: ValuesByName) -> list[Action]:
    """Validate the launch `arguments`, inspect the bag, and create the nodes and the player."""
    namespace = "/" + arguments["namespace"].strip("/")
    if namespace == "/":
        raise Refusal("a replay needs a namespace, which keeps it away from a live robot: leave namespace out")
    launch_support.check_output_topics_relative(arguments, "a replay")
    should_track = arguments["fuse"] if arguments["track"] == "" else arguments["track"]
    arguments = arguments | {"namespace": namespace, "track": should_track}

    bag_parameters = select_values(arguments, *BAG_PARAMETERS)
    bag_description = run_query_node("describe_bag", arguments, bag_parameters)
    # The node writes to this file, so it is always a temporary one, and never that of a live robot.
    arguments["calibration_file"] = bag_description.get("calibration_file", "")
    derived_roles = list(bag_description["derived"])
    topic_by_role = bag_description["played"] | bag_description["derived"]
    if (should_track or arguments["fuse"]) and "odom" not in topic_by_role:
        raise Refusal(f"fuse:=true and track:=true need odometry, and {bag_description['path']} has none")

    node_actions = [
        # The first matching rule applies, so the general rule for /diagnostics below would override agv.launch.py's
        # rule for the EKF. This repeats that rule ahead of it.
        SetRemap("fused_filter:/diagnostics", "fused/diagnostics"),
        SetRemap("/clock", f"{namespace}/clock"),
        SetRemap("/diagnostics", f"{namespace}/diagnostics"),
        include_agv_launch(arguments, bag_description["site"]),
        create_replay_start(arguments, has_bag_poses=bool(derived_roles)),
    ]
    if derived_roles:
        parameters = bag_parameters | {"roles": derived_roles}
        node_actions.append(create_node_action("bag_poses", arguments | {"use_sim_time": True}, parameters))
    inputs = ", ".join(f"{topic} as {namespace}/{role}" for role, topic in topic_by_role.items())
    player = create_player(arguments, bag_description["path"], bag_description["played"])
    return [LogInfo(msg=f"playing {inputs}"), GroupAction(node_actions), player]


def include_agv_launch(arguments: ValuesByName, site_path: str) -> Action:
    """Include agv.launch.py with the site file at `site_path`. It inherits the launch `arguments` not set here."""
    overrides = {
        "site": site_path,
        "namespace": arguments["namespace"],
        "calibration_file": arguments["calibration_file"],
        "use_sim_time": "true",
        "local_tf": "true",
        "sim": "false",
        "map_to_odom": "false",
        "positioning": "true",
        "track": str(arguments["track"]),
        # These four select inputs from the bag here, and have another meaning in agv.launch.py.
        "bag": "",
        "csi_topic": "csi",
        "odom_topic": "odom",
        "reference_topic": "reference",
    }
    return IncludeLaunchDescription(AGV_LAUNCH_PATH, launch_arguments=overrides.items())


def create_replay_start(arguments: ValuesByName, has_bag_poses: bool) -> Action:
    """Create the node that resumes the player once the nodes for `arguments` and `has_bag_poses` are running."""
    node_names = ["positioning", "recorder"]
    if arguments["track"]:
        node_names.append("tracker")
    if arguments["fuse"]:
        node_names.append("base_pose")
    if has_bag_poses:
        node_names.append("bag_poses")
    return create_node_action("replay_start", arguments, {"nodes": node_names}, success_actions=[])


def create_player(arguments: ValuesByName, bag_path: str, topic_by_role: dict[str, str]) -> Action:
    """Create a paused player of `bag_path` from the launch `arguments`. When it finishes, the launch shuts down.

    It plays only the input topics in `topic_by_role`, so neither recorded outputs nor commands to the robot.
    """
    namespace = arguments["namespace"]
    remappings = {"__ns": namespace, "/clock": f"{namespace}/clock"}
    remappings |= {topic: f"{namespace}/{role}" for role, topic in topic_by_role.items()}
    command = ["ros2", "bag", "play", bag_path, "--clock", "--start-paused", "--disable-keyboard-controls"]
    command += ["--rate", str(arguments["rate"]), "--start-offset", str(arguments["start_offset"])]
    command += ["--wait-for-all-acked", str(ACKNOWLEDGEMENT_TIMEOUT_MS)]
    if os.environ.get("ROS_DISTRO", "") > "jazzy":  # later players draw a progress bar among the logs
        command += ["--progress-bar-update-rate", "0"]
    if arguments["loop"]:
        command.append("--loop")
    command += ["--topics", *topic_by_role.values()]
    command += ["--remap", *(f"{source}:={target}" for source, target in remappings.items())]

    delayed_shutdown = TimerAction(period=SHUTDOWN_DELAY_S, actions=[Shutdown(reason="the bag ended")])
    exit_handler = launch_support.create_exit_handler(success_actions=[delayed_shutdown])
    return ExecuteProcess(cmd=command, name="player", output="screen", on_exit=exit_handler)
