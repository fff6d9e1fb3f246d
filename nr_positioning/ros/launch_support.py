"""Argument handling and node creation for the launch files.

Launch files run inside `ros2`, on the system's Python, which cannot import packages from pip. So this module imports
only what ROS provides, and leaves it to nodes to read site files, models and bags.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from ament_index_python import get_package_prefix, get_package_share_path, get_packages_with_prefixes
from launch.action import Action
from launch.actions import DeclareLaunchArgument, OpaqueFunction, TimerAction
from launch.events.process import ProcessExited
from launch.launch_context import LaunchContext
from launch.launch_description import LaunchDescription
from launch.logging import launch_config
from launch_ros.actions import Node

from nr_positioning.core.errors import ConfigurationError, Refusal
from nr_positioning.ros.common.argument_validation import validate_ros_arguments
from nr_positioning.ros.common.topic_names import derive_measurement_topic

type ValuesByName = dict[str, Any]  # launch arguments or node parameters; the value "" means unset

PACKAGE = "nr_positioning"
CONFIG_DIRECTORY = get_package_share_path(PACKAGE) / "config"
OUTPUT_TOPICS = {  # by the launch argument that remaps each
    "pose_topic": "nr_pose",
    "fix_topic": "nr_fix",
    "paths_topic": "nr_paths",
    "measurement_topic": "nr_measurement",
    "calibration_topic": "nr_calibration",
    "sector_topic": "sector",
    "tracked_pose_topic": "nr_tracked_pose",
    "state_topic": "nr_state",
    "status_topic": "nr_status",
    "wheel_noise_topic": "nr_wheel_noise",
    "base_pose_topic": "base_pose",
    "fused_topic": "fused/odometry",
    "score_topic": "score",
    "coverage_topic": "nr_coverage",
}
SHUTDOWN_GRACE_PERIOD_S = 1.0  # Between a node's unexpected clean exit and the failure of the launch. Assumed.
_BUILT_IN_ARGUMENTS = {"launch-prefix", "launch-prefix-filter", "sigterm_timeout", "sigkill_timeout", "emulate_tty"}
_DESCRIPTION_BY_TYPE = {int: "an integer", float: "a number", bool: "true or false"}


class LaunchArgument(NamedTuple):
    """The declaration of a launch argument."""

    description: str
    value_type: type = str
    default: str | None = ""  # None makes the argument required


def create_bool_argument(description: str, default: str = "false") -> LaunchArgument:
    """Declare a true or false argument with `description` and `default`. A default of "" leaves it unset."""
    return LaunchArgument(description, bool, default)


def create_topic_arguments(topics: Mapping[str, str]) -> dict[str, LaunchArgument]:
    """Declare a remapping argument for each entry of `topics`, which maps argument names to topic names.

    `measurement_topic` is unset by default, so that `build_remappings` can derive it.
    """
    declarations = {name: LaunchArgument(f"Remaps {topic}.", default=topic) for name, topic in topics.items()}
    declarations["measurement_topic"] = LaunchArgument(
        "Remaps nr_measurement. By default it follows a remapped paths_topic, or else a remapped fix_topic."
    )
    return declarations


def create_launch_description(
    launch_file: str,
    declarations: Mapping[str, LaunchArgument],
    create_actions: Callable[[ValuesByName], list[Action]],
    forwarded_arguments: Collection[str] = (),
) -> LaunchDescription:
    """Describe a launch that parses the arguments in `declarations` and passes their values to `create_actions`.

    If `launch_file` is run directly, an unknown argument is an error. `forwarded_arguments` are also accepted,
    because an included launch file reads them.
    """

    def create_actions_from_context(context: LaunchContext) -> list[Action]:
        """Validate and parse the arguments in `context`, and return the actions."""
        if _is_top_level_launch_file(Path(launch_file)):  # otherwise the command line belongs to the including file
            supplied_names = [assignment.partition(":=")[0] for assignment in context.argv]
            check_known_names(supplied_names, {*declarations, *forwarded_arguments, *_BUILT_IN_ARGUMENTS})
        arguments = {
            name: parse_argument_value(name, declaration.value_type, context.launch_configurations[name])
            for name, declaration in declarations.items()
        }
        return create_actions(arguments)

    declare_actions = [
        DeclareLaunchArgument(name, default_value=declaration.default, description=declaration.description)
        for name, declaration in declarations.items()
    ]
    return LaunchDescription([*declare_actions, OpaqueFunction(function=create_actions_from_context)])


def _is_top_level_launch_file(path: Path) -> bool:
    """Return whether the `ros2 launch` command line names the file at `path`, by its path or by package and name."""
    candidate_paths = [Path(argument).resolve() for argument in sys.argv if argument.endswith(path.name)]
    return path.resolve() in candidate_paths or {PACKAGE, path.name} <= set(sys.argv)


def check_known_names(names: Collection[str], known_names: Collection[str], category: str = "argument") -> None:
    """Raise Refusal if any of `names` is not in `known_names`. The message calls it a `category`, and gives a hint."""
    for name in names:
        if name in known_names:
            continue
        if similar_names := get_close_matches(name, known_names, n=1):
            hint = f"did you mean {similar_names[0]}?"
        else:
            hint = f"there are {', '.join(sorted(known_names))}"
        raise ConfigurationError(f"there is no {category} {name}: {hint}")


def parse_argument_value(name: str, value_type: type, text: str) -> Any:
    """Convert the `text` of the argument `name` to `value_type`, or raise Refusal. An empty text stays unset."""
    if not text:
        return ""
    try:
        if value_type is bool:
            return {"true": True, "false": False}[text.lower()]
        return value_type(text)
    except (KeyError, ValueError):
        raise ConfigurationError(f"{name} is {text!r}, but must be {_DESCRIPTION_BY_TYPE[value_type]}") from None


def select_values(values: ValuesByName, *names: str) -> ValuesByName:
    """Return the entries of `values` with the given `names`."""
    return {name: values[name] for name in names}


def check_output_topics_relative(arguments: ValuesByName, mode: str) -> None:
    """Raise Refusal, naming `mode`, if `arguments` remap an output to an absolute topic.

    Simulated or replayed poses must stay in their namespace, so that they cannot reach a live robot.
    """
    for name in OUTPUT_TOPICS:
        if arguments[name].startswith("/"):
            raise ConfigurationError(f"{mode} keeps its topics in its namespace: give {name} without a leading /")


def build_remappings(arguments: ValuesByName, topics: Mapping[str, str]) -> dict[str, str]:
    """Map each topic in `topics`, which are keyed by argument name, to that argument's value in `arguments`.

    An unset `measurement_topic` is derived from `paths_topic` and `fix_topic`.
    """
    remappings = {topic: arguments[name] for name, topic in topics.items()}
    if not arguments["measurement_topic"]:
        remappings["nr_measurement"] = derive_measurement_topic(arguments["paths_topic"], arguments["fix_topic"])
    return remappings


def create_exit_handler(
    success_actions: Sequence[Action] | None = None,
) -> Callable[[ProcessExited, LaunchContext], Sequence[Action]]:
    """Create an `on_exit` handler that fails the launch if its process exits before the shutdown.

    If `success_actions` is not None, the process is expected to finish, and exit code 0 runs those actions instead.
    """

    def handle_exit(event: ProcessExited, context: LaunchContext) -> Sequence[Action]:
        """Return the actions that follow the exit `event` in `context`, or raise Refusal."""

        def fail_launch(_context: LaunchContext) -> None:
            """Raise Refusal, because only an exception makes `ros2 launch` exit with a nonzero code."""
            raise ConfigurationError(f"{event.process_name} ended with exit code {event.returncode}")

        if context.is_shutdown:
            return []
        if event.returncode:
            fail_launch(context)
        if success_actions is not None:
            return success_actions
        # On Ctrl-C, a node may exit before the launch handles the signal. The shutdown then cancels this timer.
        return [TimerAction(period=SHUTDOWN_GRACE_PERIOD_S, actions=[OpaqueFunction(function=fail_launch)])]

    return handle_exit


def require_package(package: str) -> str:
    """Return the name `package`, or raise Refusal if that ROS package is not installed.

    Call this before any process starts, because a launch that fails between two actions leaves its processes running.
    """
    if package not in get_packages_with_prefixes():
        raise ConfigurationError(f"the ROS package {package} is not installed: run rosdep install, as in the README")
    return package


def create_node_action(
    executable: str,
    arguments: ValuesByName,
    parameters: ValuesByName,
    remappings: Mapping[str, str] = {},
    success_actions: Sequence[Action] | None = None,
    package: str = PACKAGE,
    name: str | None = None,
) -> Node:
    """Create the action that runs `executable` of `package` with `parameters` and `remappings`, as the node `name`.

    Of the launch `arguments`, it applies `namespace`, `params` and `use_sim_time`. For `success_actions`, see
    `create_exit_handler`.
    """
    parameters = parameters | {"use_sim_time": arguments.get("use_sim_time", "")}
    return Node(
        package=require_package(package),
        executable=executable,
        name=name,
        namespace=arguments["namespace"] or None,
        ros_arguments=_build_parameter_options(executable, arguments["params"], parameters),
        remappings=list(remappings.items()),
        output="screen",
        on_exit=create_exit_handler(success_actions),
    )


def run_query_node(
    executable: str, arguments: ValuesByName, parameters: ValuesByName, name: str | None = None
) -> ValuesByName:
    """Run the `LaunchQueryNode` `executable` with `parameters` until it exits, and return its response.

    Of the launch `arguments`, it applies `namespace` and `params`. With `name`, it runs as that node and so reads that
    node's parameter files. The response, and any generated site file, are stored in the launch's log directory.
    """
    node_name = name or executable
    response_path = Path(mkdtemp(prefix=f"{executable}_", dir=launch_config.log_dir), "answer.json")
    command = [f"{get_package_prefix(PACKAGE)}/lib/{PACKAGE}/{executable}", "--ros-args"]
    command += ["-r", f"__ns:=/{arguments['namespace'].strip('/')}", "-r", f"__node:={node_name}"]
    command += _build_parameter_options(node_name, arguments["params"], parameters | {"answer": str(response_path)})
    command += ["--log-level", "error"]
    if subprocess.run(command, check=False).returncode:
        raise Refusal(f"{executable} failed, for the reason above")
    return dict(json.loads(response_path.read_bytes()))


def _build_parameter_options(config_name: str, user_file: str, parameters: ValuesByName) -> list[str]:
    """Return the ROS options that load config/`config_name`.yaml, then `user_file`, then the `parameters` that are set.

    Later values override earlier ones. Values are passed as JSON, because launch_ros would write an id such as 008
    without quotes, and ROS would read it as a number.
    """
    paths = list(CONFIG_DIRECTORY.glob(f"{config_name}.yaml"))  # not every node has one
    if user_file:
        user_path = Path(user_file).expanduser()
        if not user_path.is_file():
            raise ConfigurationError(f"params is {user_file}, but there is no such file")
        paths.append(user_path)

    options = []
    for path in paths:
        options += ["--params-file", str(path)]
    validate_ros_arguments(["--ros-args", *options])
    for name, value in parameters.items():
        if value != "":
            options += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
    return options
