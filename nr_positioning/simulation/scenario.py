"""The settings of a simulated recording."""

from dataclasses import dataclass, field
from enum import StrEnum

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import DEFAULT_GNB, Timing
from nr_positioning.simulation.fault_injection import InjectedFault

# The limits of a scenario. All but MAX_RATE_HZ are assumed.
MIN_SNAPSHOT_COUNT = 2
MAX_SNAPSHOT_COUNT = 5_000_000
MAX_RATE_HZ = 8000  # Derived: one SRS in each slot of 0.125 ms, at 120 kHz subcarrier spacing
MAX_ABS_SNR_DB = 200  # keeps the noise power within single precision
MAX_ABS_CLOCK_OFFSET_S = 1e8  # about three years
ANTENNA_HEIGHT_LIMITS_M = (0.1, 2.4)  # above the floor, and below the gNB of every environment


class Environment(StrEnum):
    """A simulated building. `environments.build_layout` gives its geometry."""

    ROOM = "room"  # an open floor with a pillar, under a gNB at 2.5 m
    WAREHOUSE = "warehouse"  # racked aisles under a gNB at 6 m; the robot reverses, and leaves coverage for 60 s
    LARGE_WAREHOUSE = "large_warehouse"  # those aisles under the gNB "west", and an open floor under "south"


@dataclass(frozen=True)
class Scenario:
    """Everything that determines a simulated recording. Times count from its start, and None means never.

    All defaults are assumed.
    """

    duration_s: float = 60.0
    rate_hz: float = 10.0  # of the CSI, the odometry and the reference
    seed: int = 0  # of the route, the odometry errors and the noise
    site_seed: int = 0  # of the array errors and the scatterers: the same value gives the same site
    hall: Environment = Environment.ROOM
    has_dense_multipath: bool = False  # as in a furnished room: many weak reflections, and weaker walls
    moved_fraction: float = 0.0  # of the site's scatterers, which have other positions, as after racks have moved
    timing: Timing = Timing.ONE_WAY
    radio: Radio = field(default_factory=Radio.create_uniform)
    tilt_rad: float = 0.0  # of the array, as in `Mounting`
    roll_rad: float = 0.0  # of the array, as in `Mounting`
    snr_db: tuple[float, float] = (0.0, 25.0)  # limits of each snapshot's uniformly distributed SNR
    antenna_in_base: tuple[float, float] = (0.0, 0.0)  # x and y of the UE's antenna in the base frame, in metres
    antenna_height_m: float = 0.6  # of the UE's antenna above the floor
    delay_offset_s: float = 0.0  # added to every delay; the site file states it only if it is zero
    clock_offset_s: float = 0.0  # by which the gNB's clock lags the robot's; the site file does not state it
    restart_at_s: float | None = None  # the RF chains get random phases; 0 gives an uncalibrated array
    restart_seed: int = 0  # of those phases
    injected_fault: InjectedFault = InjectedFault.NONE
    fault_at_s: float = 0.0  # the injected fault begins
    park_at_s: float | None = None  # the robot stops for the rest of the recording
    carry_at_s: float | None = None  # the robot is kidnapped: its pose jumps, and its odometry does not
    odometry_reset_at_s: float | None = None  # the odometry restarts from zero
    handover: bool = False  # of several gNBs, only the UE's serving cell receives it
    gnb: str = DEFAULT_GNB  # the gNB's name
    ue_id: str = "agv"
    start_ns: int = 1_800_000_000 * 10**9  # the first timestamp, on the robot's clock

    def __post_init__(self) -> None:
        if not (self.rate_hz > 0 and MIN_SNAPSHOT_COUNT <= self.duration_s * self.rate_hz <= MAX_SNAPSHOT_COUNT):
            raise ConfigurationError(
                f"duration_s ({self.duration_s:g}) and rate_hz ({self.rate_hz:g}) must be positive, "
                f"and give {MIN_SNAPSHOT_COUNT} to {MAX_SNAPSHOT_COUNT} snapshots"
            )
        if self.rate_hz > MAX_RATE_HZ:
            raise ConfigurationError(
                f"rate_hz ({self.rate_hz:g}) must be within {MAX_RATE_HZ} Hz, "
                "which is one SRS in each of the shortest slots"
            )
        if max(map(abs, self.snr_db)) > MAX_ABS_SNR_DB:
            raise ConfigurationError(f"snr_db {self.snr_db} must be within ±{MAX_ABS_SNR_DB} dB")
        if abs(self.clock_offset_s) > MAX_ABS_CLOCK_OFFSET_S:
            raise ConfigurationError(
                f"clock_offset_s ({self.clock_offset_s:g}) must be within ±{MAX_ABS_CLOCK_OFFSET_S:g} s"
            )
        min_height_m, max_height_m = ANTENNA_HEIGHT_LIMITS_M
        if not min_height_m <= self.antenna_height_m <= max_height_m:
            raise ConfigurationError(
                f"antenna_height_m ({self.antenna_height_m:g}) must lie between {min_height_m} and {max_height_m}"
            )
        if not 0 <= self.moved_fraction <= 1:
            raise ConfigurationError(f"moved_fraction ({self.moved_fraction:g}) must lie between 0 and 1")
        if min(self.seed, self.site_seed, self.restart_seed) < 0:
            raise ConfigurationError(
                f"seeds must not be negative, but seed is {self.seed}, site_seed is {self.site_seed} "
                f"and restart_seed is {self.restart_seed}"
            )
        if self.hall is Environment.LARGE_WAREHOUSE and self.gnb != DEFAULT_GNB:
            raise ConfigurationError(
                f"the large warehouse has its own gNBs, west and south: omit the gNB name {self.gnb!r}"
            )
