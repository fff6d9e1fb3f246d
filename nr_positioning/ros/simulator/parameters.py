"""The ROS parameters that define a simulated scenario, and thereby the simulated site."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from nr_positioning.core.radio import MAX_ANTENNA_COUNT, MAX_TONE_COUNT, MIN_ANTENNA_COUNT, MIN_TONE_COUNT, Radio
from nr_positioning.core.snapshot import DEFAULT_GNB, Timing
from nr_positioning.ros.common.node import BaseNode
from nr_positioning.simulation.fault_injection import InjectedFault
from nr_positioning.simulation.scenario import ANTENNA_HEIGHT_LIMITS_M, Environment, Scenario

DAY_S = 86_400.0
DISABLED_EVENT_TIME_S = -1.0  # ROS parameters cannot be None

# The limits that several parameters share. All are assumed.
SEED_LIMITS = (0, 2**31 - 1)
SNR_LIMITS_DB = (-40, 60)
LEVER_ARM_LIMITS_M = (-5, 5)


class ScenarioParameter(NamedTuple):
    """The arguments of `BaseNode.declare_and_get_parameter` that follow the name."""

    default: Any
    description: str
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()


def _create_event_parameter(event: str) -> ScenarioParameter:
    """Describe the parameter for the time of `event`, which is disabled by default."""
    description = f"Time at which {event}. A negative value disables this."
    return ScenarioParameter(DISABLED_EVENT_TIME_S, description, (DISABLED_EVENT_TIME_S, DAY_S))


# The defaults repeat those of `Scenario`, except for the duration. They and the limits that are set here are assumed.
SCENARIO_PARAMETERS = {
    "duration_s": ScenarioParameter(3600.0, "Duration of the simulation, after which the node exits.", (0.1, DAY_S)),
    "rate_hz": ScenarioParameter(10.0, "Rate of the CSI, the odometry and the reference.", (0.1, 500)),
    "seed": ScenarioParameter(0, "Random seed of the route, the odometry errors and the noise.", SEED_LIMITS),
    "site_seed": ScenarioParameter(0, "Random seed of the array errors and the scatterers.", SEED_LIMITS),
    "hall": ScenarioParameter(Environment.ROOM.value, "The simulated environment.", choices=tuple(Environment)),
    "dense": ScenarioParameter(False, "Whether the environment has dense multipath and weaker walls."),
    "moved_fraction": ScenarioParameter(0.0, "Fraction of the scatterers that have moved.", (0, 1)),
    "timing": ScenarioParameter(Timing.ONE_WAY.value, "What the CSI's absolute delay measures.", choices=tuple(Timing)),
    "gnb": ScenarioParameter(DEFAULT_GNB, "The gNB's name."),
    "ue_id": ScenarioParameter("agv", "The UE's id."),
    "carrier_hz": ScenarioParameter(2.565e9, "Centre frequency of the band.", (4e8, 1e11)),
    "antennas": ScenarioParameter(
        4, "Number of antennas in each row, at half-wavelength spacing.", (MIN_ANTENNA_COUNT, MAX_ANTENNA_COUNT)
    ),
    "rows": ScenarioParameter(1, "Number of antenna rows. Two or more form a panel.", (1, MAX_ANTENNA_COUNT // 2)),
    "polarisations": ScenarioParameter(1, "Number of polarisations. Two are slanted by ±45°.", (1, 2)),
    "tilt_deg": ScenarioParameter(0.0, "Downtilt of the array.", (-90, 90)),
    "roll_deg": ScenarioParameter(0.0, "Rotation of the array about its boresight.", (-180, 180)),
    "tones": ScenarioParameter(1632, "Number of tones in a snapshot.", (MIN_TONE_COUNT, MAX_TONE_COUNT)),
    "tone_spacing_hz": ScenarioParameter(60e3, "Frequency step between tones.", (1e3, 1e7)),
    "min_snr_db": ScenarioParameter(0.0, "Lower limit of each snapshot's random SNR.", SNR_LIMITS_DB),
    "max_snr_db": ScenarioParameter(25.0, "Upper limit of each snapshot's random SNR.", SNR_LIMITS_DB),
    "antenna_x_m": ScenarioParameter(0.0, "Offset of the UE's antenna ahead of the base.", LEVER_ARM_LIMITS_M),
    "antenna_y_m": ScenarioParameter(0.0, "Offset of the UE's antenna to the left of the base.", LEVER_ARM_LIMITS_M),
    "antenna_height_m": ScenarioParameter(0.6, "Height of the UE's antenna above the floor.", ANTENNA_HEIGHT_LIMITS_M),
    "delay_offset_ns": ScenarioParameter(0.0, "Offset of every delay, which the site file omits.", (-1e4, 1e4)),
    "clock_offset_s": ScenarioParameter(0.0, "Lag of the gNB's clock, which the site file omits.", (-DAY_S, DAY_S)),
    "restart_at_s": _create_event_parameter("the gNB's RF chains get random phases; 0 gives an uncalibrated array"),
    "restart_seed": ScenarioParameter(0, "Random seed of the phases after the restart.", SEED_LIMITS),
    "trouble": ScenarioParameter(
        InjectedFault.NONE.value, "A fault to inject into the gNB or the channel.", choices=tuple(InjectedFault)
    ),
    "trouble_at_s": ScenarioParameter(0.0, "Time at which the injected fault begins.", (0, DAY_S)),
    "park_at_s": _create_event_parameter("the robot stops permanently"),
    "carry_at_s": _create_event_parameter("the robot is moved without any change in its odometry"),
    "odometry_reset_at_s": _create_event_parameter("the odometry is reset to zero"),
    "handover": ScenarioParameter(False, "Of several gNBs, only the UE's serving cell receives it."),
}


def declare_scenario_parameters(node: BaseNode) -> Scenario:
    """Declare SCENARIO_PARAMETERS on `node`, and return the scenario that their values define."""
    values = {name: node.declare_and_get_parameter(name, *parameter) for name, parameter in SCENARIO_PARAMETERS.items()}
    return build_scenario(values)


def build_scenario(values: Mapping[str, Any]) -> Scenario:
    """Build a scenario whose stamps start at zero from `values`, which has every key of SCENARIO_PARAMETERS."""
    radio = Radio.create_uniform(
        carrier_hz=values["carrier_hz"],
        column_count=values["antennas"],
        tone_count=values["tones"],
        tone_spacing_hz=values["tone_spacing_hz"],
        row_count=values["rows"],
        polarisation_count=values["polarisations"],
    )
    min_snr_db, max_snr_db = sorted([values["min_snr_db"], values["max_snr_db"]])
    return Scenario(
        start_ns=0,
        duration_s=values["duration_s"],
        rate_hz=values["rate_hz"],
        seed=values["seed"],
        site_seed=values["site_seed"],
        hall=Environment(values["hall"]),
        has_dense_multipath=values["dense"],
        moved_fraction=values["moved_fraction"],
        timing=Timing(values["timing"]),
        gnb=values["gnb"],
        ue_id=values["ue_id"],
        radio=radio,
        tilt_rad=math.radians(values["tilt_deg"]),
        roll_rad=math.radians(values["roll_deg"]),
        snr_db=(min_snr_db, max_snr_db),
        antenna_in_base=(values["antenna_x_m"], values["antenna_y_m"]),
        antenna_height_m=values["antenna_height_m"],
        delay_offset_s=values["delay_offset_ns"] / 1e9,
        clock_offset_s=values["clock_offset_s"],
        restart_at_s=_parse_event_time(values["restart_at_s"]),
        restart_seed=values["restart_seed"],
        injected_fault=InjectedFault(values["trouble"]),
        fault_at_s=values["trouble_at_s"],
        park_at_s=_parse_event_time(values["park_at_s"]),
        carry_at_s=_parse_event_time(values["carry_at_s"]),
        handover=values["handover"],
        odometry_reset_at_s=_parse_event_time(values["odometry_reset_at_s"]),
    )


def _parse_event_time(time_s: float) -> float | None:
    """Return `time_s`, or None if it is negative, which disables the event."""
    return None if time_s < 0 else time_s
