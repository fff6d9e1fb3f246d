"""The cell's configuration, which the user must provide because no gNB exports all of it."""

from dataclasses import MISSING, fields
from functools import cache, lru_cache
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError, ValidationInfo, ValidatorFunctionWrapHandler, field_validator
from pydantic.dataclasses import dataclass

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.messages import Setting
from nr_positioning.core.radio import MAX_ANTENNA_COUNT, MIN_ANTENNA_COUNT, SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import DEFAULT_GNB, Timing

SUBCARRIERS_PER_RESOURCE_BLOCK = 12  # Specified by TS 38.211.
MIN_RESOURCE_BLOCKS = 4  # Specified by TS 38.211, 6.4.1.4: the narrowest SRS.
MAX_RESOURCE_BLOCKS = 275  # Specified by TS 38.331, as maxNrofPhysicalResourceBlocks: the widest carrier.
SUBCARRIER_SPACINGS_HZ = (15e3, 30e3, 60e3, 120e3, 240e3)  # The first five numerologies of TS 38.211, table 4.2-1.
COMBS = (2, 4)  # The supported comb sizes, of those in TS 38.211, 6.4.1.4.
MAX_UE_PORTS = 8  # Specified by TS 38.331, as nrofSRS-Ports-n8: the most SRS ports.
MAX_ROW_COUNT = MAX_ANTENNA_COUNT // MIN_ANTENNA_COUNT

# Plausibility limits, which detect a value in the wrong unit. All are assumed.
MIN_CARRIER_HZ = 2e8
MAX_CARRIER_HZ = 1e11
MIN_SPACING_M = 1e-4  # between adjacent antennas, as are the limits below
MAX_SPACING_M = 10
MIN_SPACING_WAVELENGTHS = 0.1
MAX_SPACING_WAVELENGTHS = 3.9


@dataclass(frozen=True)
class CellConfig:
    """The carrier, the antenna array and the UE's port. An invalid field raises ConfigurationError on construction.

    A subclass adds the settings of one source. The fields' defaults, limits and descriptions also define the
    parameters of that source's bridge node.
    """

    carrier_hz: Annotated[
        float,
        Field(
            ge=MIN_CARRIER_HZ,
            le=MAX_CARRIER_HZ,
            description="Centre frequency of the uplink carrier in Hz, such as 2.565e9.",
        ),
    ]
    subcarrier_spacing_hz: Annotated[
        float,
        Field(
            ge=min(SUBCARRIER_SPACINGS_HZ),
            le=max(SUBCARRIER_SPACINGS_HZ),
            description="Uplink subcarrier spacing in Hz, such as 30e3.",
        ),
    ]
    resource_blocks: Annotated[
        int,
        Field(
            ge=MIN_RESOURCE_BLOCKS, le=MAX_RESOURCE_BLOCKS, description="Width of the uplink carrier, not of the SRS."
        ),
    ]
    antennas: Annotated[
        int, Field(ge=MIN_ANTENNA_COUNT, le=MAX_ANTENNA_COUNT, description="Number of antenna positions in each row.")
    ]
    antenna_spacing_m: Annotated[
        float, Field(ge=MIN_SPACING_M, le=MAX_SPACING_M, description="Distance between adjacent antennas in metres.")
    ]
    antenna_order: Annotated[  # see `antenna_indices`; empty means 0, 1, 2 and so on
        tuple[int, ...], Field(description="The gNB's antenna numbers by y, row and polarisation, such as '3,2,1,0'.")
    ] = ()
    ue_port: Annotated[
        int, Field(ge=0, le=MAX_UE_PORTS - 1, description="The SRS port, and thus the UE's antenna, to locate.")
    ] = 0
    timing: Annotated[Timing, Field(description="What the CSI's absolute delay measures.")] = Timing.UNKNOWN
    rows: Annotated[
        int, Field(ge=1, le=MAX_ROW_COUNT, description="Number of antenna rows. Two or more form a panel.")
    ] = 1
    polarisations: Annotated[int, Field(ge=1, le=2, description="Number of antennas at each position.")] = 1
    row_spacing_m: Annotated[
        float,
        Field(ge=0, le=MAX_SPACING_M, description="Distance between adjacent rows in metres. If 0, antenna_spacing_m."),
    ] = 0.0

    @classmethod
    def get_field_description(cls, name: str) -> str:
        """Return the description of the field `name`."""
        return str(_get_field_schemas(cast(type, cls))[name]["description"])

    @classmethod
    def get_field_limits(cls, name: str) -> tuple[float, float] | None:
        """Return the inclusive minimum and maximum of the field `name`, or None if it is not a number."""
        schema = _get_field_schemas(cast(type, cls))[name]
        return (schema["minimum"], schema["maximum"]) if "minimum" in schema else None

    @field_validator("*", mode="wrap")
    @classmethod
    def _translate_field_error(cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """Return `validate(value)`, or raise a ConfigurationError with the field's limits and description."""
        try:
            return validate(value)
        except ValidationError as error:
            name = str(info.field_name)
            details = error.errors()[0]
            limits = cls.get_field_limits(name)
            if limits and details["type"] in ("greater_than_equal", "less_than_equal"):
                problem = f"must be between {limits[0]:g} and {limits[1]:g}, not {value}"
            else:
                problem = f"is {value!r}: {details['msg']}"
            raise ConfigurationError(f"{name} {problem}. {cls.get_field_description(name)}", parameter=name) from None

    def __post_init__(self) -> None:
        """Validate what the fields' limits cannot express: discrete values, and relations between fields."""
        self._validate_field(
            "subcarrier_spacing_hz",
            self.subcarrier_spacing_hz in SUBCARRIER_SPACINGS_HZ,
            "an NR subcarrier spacing in Hz, such as 30e3",
        )
        self._validate_array()
        narrowest_srs = range(0, SUBCARRIERS_PER_RESOURCE_BLOCK * MIN_RESOURCE_BLOCKS, max(COMBS))
        create_pilot_radio(self, narrowest_srs)  # Radio rejects an unsupported array geometry

    @property
    def antenna_indices(self) -> tuple[int, ...]:
        """The gNB's antenna number for each row of the CSI.

        The order is by ascending y, then array row by array row upwards, then the second polarisation likewise.
        """
        return self.antenna_order or tuple(range(self.antennas * self.rows * self.polarisations))

    @property
    def subcarrier_count(self) -> int:
        """The width of the carrier in subcarriers."""
        return SUBCARRIERS_PER_RESOURCE_BLOCK * self.resource_blocks

    def _validate_array(self) -> None:
        """Raise ConfigurationError if the antenna count, the spacings or the antenna order are inconsistent."""
        antenna_count = self.antennas * self.rows * self.polarisations
        self._validate_field(
            "rows", antenna_count <= MAX_ANTENNA_COUNT, f"1 or more, with up to {MAX_ANTENNA_COUNT} antennas in all"
        )
        self._validate_spacing("antenna_spacing_m", self.antenna_spacing_m)
        if self.row_spacing_m:
            self._validate_spacing("row_spacing_m", self.row_spacing_m)
        if order := self.antenna_order:
            self._validate_field(
                "antenna_order",
                len(set(order)) == len(order) == antenna_count and min(order) >= 0,
                f"{antenna_count} different antenna numbers: "
                "by ascending y, then row by row upwards, then by polarisation",
            )

    def _validate_spacing(self, name: str, spacing_m: float) -> None:
        """Raise ConfigurationError unless `spacing_m`, the value of the field `name`, is a plausible spacing."""
        self._validate_field(
            name,
            MIN_SPACING_WAVELENGTHS < spacing_m * self.carrier_hz / SPEED_OF_LIGHT_M_PER_S < MAX_SPACING_WAVELENGTHS,
            "the distance between adjacent antennas in metres, "
            f"between {MIN_SPACING_WAVELENGTHS} and {MAX_SPACING_WAVELENGTHS} wavelengths",
        )

    def _validate_field(self, name: str, is_valid: bool, requirement: str) -> None:
        """Raise ConfigurationError with `requirement` and the value of the field `name`, unless `is_valid`."""
        if not is_valid:
            raise ConfigurationError(f"{name} must be {requirement}, not {getattr(self, name)}", parameter=name)


REQUIRED_CELL_PARAMETERS = tuple(field.name for field in fields(CellConfig) if field.default is MISSING)


@cache
def _get_field_schemas(cell_class: type) -> dict[str, dict[str, Any]]:
    """Return the JSON schema of each field of `cell_class`, by name."""
    return dict(TypeAdapter(cell_class).json_schema()["properties"])


def parse_antenna_order(text: str) -> tuple[int, ...]:
    """Parse the antenna numbers in `text`, separated by commas or spaces and optionally in brackets."""
    try:
        return tuple(map(int, text.strip("[] ").replace(",", " ").split()))
    except ValueError:
        raise ConfigurationError(
            f"antenna_order must list antenna numbers, such as 3,2,1,0, not {text!r}", parameter="antenna_order"
        ) from None


def resolve_gnb_name(site: Site, requested_name: str) -> str:
    """Return `requested_name`. If it is empty, return the name of the only gNB in `site`, or the default name."""
    if not requested_name and len(site.gnbs) > 1:
        raise ConfigurationError(
            f"the site file lists the gNBs {', '.join(site.gnbs)}: select one with ", Setting.GNB, parameter="gnb"
        )
    return requested_name or next(iter(site.gnbs), DEFAULT_GNB)


@lru_cache(maxsize=64)
def create_pilot_radio(cell: CellConfig, pilot_subcarriers: range) -> Radio:
    """Create the Radio with the array of `cell` and tones at `pilot_subcarriers`, counted from the carrier's lowest."""
    offset_hz = (np.array(pilot_subcarriers) - cell.subcarrier_count // 2) * cell.subcarrier_spacing_hz
    uniform_radio = Radio.create_uniform(
        cell.carrier_hz,
        cell.antennas,
        antenna_spacing_m=cell.antenna_spacing_m,
        row_count=cell.rows,
        polarisation_count=cell.polarisations,
    )
    vertical_scale = cell.row_spacing_m / cell.antenna_spacing_m if cell.row_spacing_m else 1
    return Radio(cell.carrier_hz + offset_hz, uniform_radio.antenna_position_m * [1, 1, vertical_scale])
