"""Validation of the cell's configuration."""

from dataclasses import replace

import pytest
from oai_streams import CELL

from nr_positioning.core.errors import ConfigurationError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("carrier_hz", 2565.0),
        ("carrier_hz", float("nan")),
        ("subcarrier_spacing_hz", 30.0),
        ("resource_blocks", 10**9),
        ("antennas", 1),
        ("antenna_spacing_m", 58.4),
        ("antenna_spacing_m", 5.84),
        ("antenna_order", (0, 1, 1, 2)),
        ("comb", 3),
        ("ue_port", 8),
        ("rows", 17),
        ("polarisations", 3),
        ("row_spacing_m", 58.4),
    ],
)
def test_invalid_field_is_named_in_error(name, value):
    with pytest.raises(ConfigurationError, match=f"^{name} must be") as error:
        replace(CELL, **{name: value})

    assert error.value.parameter == name


def test_wrong_type_is_named_in_error():
    with pytest.raises(ConfigurationError, match=r"^resource_blocks is 27\.5: .*integer"):
        replace(CELL, resource_blocks=27.5)
