"""The fields that describe a cell's SRS slot, which Aerial's indications and its trace files have in common."""

from typing import Annotated

from pydantic import BaseModel, Field
from pydantic.dataclasses import dataclass

from nr_positioning.sources.cell import SUBCARRIERS_PER_RESOURCE_BLOCK
from nr_positioning.sources.srs.estimator import MAX_UES_PER_SLOT, GridCellConfig
from nr_positioning.sources.srs.grid import ResourceGrid, SrsSlot
from nr_positioning.sources.srs.resource import FULL_BANDWIDTH_BLOCKS, SrsResource

# Specified by Aerial: the grid has this size for any carrier. Its samples are float16, although the agent advertises
# them as int16.
GRID_SYMBOL_COUNT = 6
GRID_SUBCARRIER_COUNT = 3276
GRID_COMPONENT_TYPE = "<f2"
GRID_BYTES_PER_ANTENNA = GRID_SYMBOL_COUNT * GRID_SUBCARRIER_COUNT * 4
TAI_MINUS_UTC_S = 37.0  # Specified by the leap seconds of UTC, since 2017.

UInt16 = Annotated[int, Field(ge=0, lt=2**16)]  # pydantic 2.7 cannot resolve a `type` statement here


@dataclass(frozen=True)
class AerialCellConfig(GridCellConfig):
    """A cell of NVIDIA Aerial, whose slots are stamped in International Atomic Time (TAI)."""

    tai_offset_s: Annotated[
        float,
        Field(  # The limits are assumed.
            ge=0,
            le=60,
            description="Seconds to subtract from Aerial's stamps: 37 if the robots keep UTC, or 0 if they keep TAI.",
        ),
    ] = TAI_MINUS_UTC_S

    @property
    def tai_offset_ns(self) -> int:
        """`tai_offset_s` in nanoseconds."""
        return round(self.tai_offset_s * 1e9)


class UeReport(BaseModel):
    """One UE's SRS configuration, under the keys of the E3 agent. Counts are plain numbers, not FAPI's codes."""

    rnti: UInt16
    srs_ant_ports: UInt16
    srs_n_syms: UInt16
    srs_comb_size: UInt16
    srs_comb_offset: UInt16
    srs_start_sym: UInt16
    srs_cyclic_shift: UInt16
    srs_freq_shift: UInt16  # the lowest resource block
    srs_freq_hopping: UInt16  # b_hop
    srs_sequence_id: UInt16
    srs_config_idx: UInt16  # C_SRS
    srs_bandwidth_idx: UInt16  # B_SRS
    srs_group_seq_hopping: UInt16

    def create_resource(self) -> SrsResource:
        """Convert the configuration to an SrsResource, which has no resource blocks if C_SRS is invalid."""
        is_index_valid = self.srs_config_idx < len(FULL_BANDWIDTH_BLOCKS)
        block_count = FULL_BANDWIDTH_BLOCKS[self.srs_config_idx] if is_index_valid else 0
        return SrsResource(
            symbols=range(self.srs_start_sym, self.srs_start_sym + self.srs_n_syms),
            blocks=range(self.srs_freq_shift, self.srs_freq_shift + block_count),
            comb=self.srs_comb_size,
            comb_offset=self.srs_comb_offset,
            sequence_id=self.srs_sequence_id,
            cyclic_shift=self.srs_cyclic_shift,
            port_count=self.srs_ant_ports,
            bandwidth_index=self.srs_bandwidth_idx,
            has_frequency_hopping=self.srs_freq_hopping < self.srs_bandwidth_idx,
            has_sequence_hopping=self.srs_group_seq_hopping != 0,
        )


class CellReport(BaseModel):
    """One cell's SRS slot without its samples, under the keys of the E3 agent."""

    cell_id: UInt16
    n_rx_ant_srs: UInt16
    n_prb_ul_bwp: UInt16
    srs_cell_start_sym: UInt16  # the slot's symbol that is first in the grid
    ues: Annotated[list[UeReport], Field(max_length=MAX_UES_PER_SLOT)] = []

    def create_slot(self, stamp_ns: int, file_descriptor: int, offset_bytes: int, size_bytes: int) -> SrsSlot:
        """Create the slot at `stamp_ns`, whose grid is in the `size_bytes` at `offset_bytes` of `file_descriptor`.

        The grid has only the antennas that fit in `size_bytes`, since Aerial exports at most four.
        """
        antenna_count = min(self.n_rx_ant_srs, size_bytes // GRID_BYTES_PER_ANTENNA)
        grid = ResourceGrid(
            file_descriptor,
            offset_bytes,
            GRID_COMPONENT_TYPE,
            shape=(antenna_count, GRID_SYMBOL_COUNT, GRID_SUBCARRIER_COUNT),
            symbols=range(self.srs_cell_start_sym, self.srs_cell_start_sym + GRID_SYMBOL_COUNT),
        )
        return SrsSlot(
            stamp_ns,
            self.cell_id,
            SUBCARRIERS_PER_RESOURCE_BLOCK * self.n_prb_ul_bwp,
            grid if antenna_count else None,
            resources=tuple((ue.rnti, ue.create_resource()) for ue in self.ues),
        )
