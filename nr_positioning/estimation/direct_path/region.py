"""The boundary between the angular regions of the small-angle and the large-angle network."""

import math

from nr_positioning.core.radio import Radio

BOUNDARY_SECTOR_FRACTION = 0.75  # Derived: the reference paper's boundary of 45° in a sector of ±60°.


def compute_region_boundary_u(radio: Radio) -> float:
    """Return the largest |u| of the MUSIC estimate at which a snapshot of `radio` goes to the small-angle network."""
    return math.sin(BOUNDARY_SECTOR_FRACTION * radio.sector_half_width_rad)
