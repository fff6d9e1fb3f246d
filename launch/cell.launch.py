"""Launch one cell's nodes, on a host wired to its gNB: the bridge, and positioning for a robot or a fleet."""

from launch.action import Action
from launch.launch_description import LaunchDescription

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.ros import launch_support
from nr_positioning.ros.launch_support import (
    OUTPUT_TOPICS,
    LaunchArgument,
    ValuesByName,
    create_node_action,
    select_values,
)

ADDRESS_PARAMETERS = {
    "host": LaunchArgument("Name or address of the gNB's host. Required for OAI, here or in params."),
    "port": LaunchArgument("OAI's --T_port, if not 2021, or Aerial's e3_rep_port, if not 5555.", int),
}
GRID_PARAMETERS = {"cell_id": LaunchArgument("Aerial's physical cell id or OCUDU's sector, if there are several.", int)}
OAI_PARAMETERS = {
    "comb": LaunchArgument("For OAI, the SRS comb size, if not 2.", int),
    "bin_order": LaunchArgument("For OAI, the order of the FFT bins: auto, dc_first, centred or lowest_first."),
    "estimate": LaunchArgument("For OAI, the channel estimate to read: smoothed or least_squares."),
} | ADDRESS_PARAMETERS
AERIAL_PARAMETERS = {
    "indication_port": LaunchArgument("For Aerial, its e3_pub_port, if not 5556.", int),
    "command_port": LaunchArgument("For Aerial, its e3_sub_port, if not 5557.", int),
    "tai_offset_s": LaunchArgument("For Aerial, the seconds by which it is ahead of the robots, if not 37.", float),
} | (ADDRESS_PARAMETERS | GRID_PARAMETERS)
OCUDU_PARAMETERS = {
    "dump_path": LaunchArgument("For OCUDU, its phy_rx_symbols_filename, on a tmpfs. Required."),
    "log_path": LaunchArgument("For OCUDU, the filename of its log. Required."),
} | GRID_PARAMETERS
PARAMETERS_BY_SOURCE = {"oai": OAI_PARAMETERS, "aerial": AERIAL_PARAMETERS, "ocudu": OCUDU_PARAMETERS}
BRIDGE_PARAMETERS = {
    "carrier_hz": LaunchArgument("Centre frequency of the uplink carrier. Required.", float),
    "subcarrier_spacing_hz": LaunchArgument("Uplink subcarrier spacing. Required.", float),
    "resource_blocks": LaunchArgument("Width of the uplink carrier. Required.", int),
    "antennas": LaunchArgument("Number of antenna positions in each row. Required.", int),
    "antenna_spacing_m": LaunchArgument("Distance between adjacent antennas. Required.", float),
    "rows": LaunchArgument("Number of antenna rows, if not 1.", int),
    "row_spacing_m": LaunchArgument("Distance between adjacent rows, if not antenna_spacing_m.", float),
    "polarisations": LaunchArgument("Number of antennas at each position, if not 1.", int),
    "antenna_order": LaunchArgument("The gNB's antenna numbers by y, row and polarisation, if not 0,1,2 and so on."),
    "ue_port": LaunchArgument("The UE's SRS port, if not 0.", int),
    "timing": LaunchArgument("What the CSI's absolute delay measures: unknown, one_way or round_trip."),
    "single_ue": LaunchArgument("The id of the only UE that can join the cell."),
    "auto_bind": LaunchArgument("Set to false to bind the fleet's RNTIs manually.", bool),
    "binding_timeout_s": LaunchArgument("An RNTI without SRS for longer loses its binding.", float),
    "max_clock_error_s": LaunchArgument("Warn if the gNB's clock and this host's differ by more.", float),
}
POSITIONING_PARAMETERS = {
    "ue_id": LaunchArgument("Without fleet, the UE to locate, if several are bound."),
    "fleet": LaunchArgument("Locate every UE of the site file's fleet, and publish in each robot's namespace.", bool),
}
COMMON_PARAMETERS = {
    "model": LaunchArgument("Path of the model file. If empty, the default model."),
    "method": LaunchArgument("The direct-path estimator: transformer, first-path or music."),
    "site": LaunchArgument("Path of the site file. Without it, fixes have angles but no positions."),
    "gnb": LaunchArgument("The gNB's name in the site file, if that lists several."),
}
TOPICS = {"csi_topic": "csi"} | select_values(
    OUTPUT_TOPICS,
    "pose_topic",
    "fix_topic",
    "paths_topic",
    "measurement_topic",
    "calibration_topic",
    "sector_topic",
    "tracked_pose_topic",
)
ARGUMENTS = {
    "source": LaunchArgument("The gNB's software: oai, aerial or ocudu.", default="oai"),
    **BRIDGE_PARAMETERS,
    **OAI_PARAMETERS,
    **AERIAL_PARAMETERS,
    **OCUDU_PARAMETERS,
    **POSITIONING_PARAMETERS,
    **COMMON_PARAMETERS,
    "namespace": LaunchArgument("The namespace of both nodes."),
    "params": LaunchArgument("A parameter file that overrides those in config/."),
    **launch_support.create_topic_arguments(TOPICS),
}


def generate_launch_description() -> LaunchDescription:
    """Return the description that `ros2 launch` runs."""
    return launch_support.create_launch_description(__file__, ARGUMENTS, create_actions)


def create_actions(arguments: ValuesByName) -> list[Action]:
    """Create the source's bridge node and the positioning node from the launch `arguments`."""
    check_source(arguments)
    remappings = launch_support.build_remappings(arguments, TOPICS)
    if arguments["source"] == "aerial":
        aerial_parameters = select_values(arguments, *AERIAL_PARAMETERS, *BRIDGE_PARAMETERS, *COMMON_PARAMETERS)
        bridge = create_node_action("aerial_bridge", arguments, aerial_parameters, remappings)
    elif arguments["source"] == "ocudu":
        ocudu_parameters = select_values(arguments, *OCUDU_PARAMETERS, *BRIDGE_PARAMETERS, *COMMON_PARAMETERS)
        bridge = create_node_action("ocudu_bridge", arguments, ocudu_parameters, remappings)
    else:
        oai_parameters = select_values(arguments, *OAI_PARAMETERS, *BRIDGE_PARAMETERS, *COMMON_PARAMETERS)
        bridge = create_node_action("oai_bridge", arguments, oai_parameters, remappings)
    positioning_parameters = select_values(arguments, *POSITIONING_PARAMETERS, *COMMON_PARAMETERS)
    positioning_parameters["require_calibration"] = True  # a real gNB's RF chains have arbitrary phases
    return [bridge, create_node_action("positioning", arguments, positioning_parameters, remappings)]


def check_source(arguments: ValuesByName) -> None:
    """Raise Refusal unless `arguments` name a live source, and set no parameter of another source."""
    source = arguments["source"]
    launch_support.check_known_names([source], PARAMETERS_BY_SOURCE, "source")
    for other_source, parameters in PARAMETERS_BY_SOURCE.items():
        for name in parameters:
            if name not in PARAMETERS_BY_SOURCE[source] and arguments[name] != "":
                raise ConfigurationError(f"{name} applies with source:={other_source}, but source is {source}")
