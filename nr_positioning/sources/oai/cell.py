"""The cell's configuration with the settings that only OAI's channel estimates need."""

from typing import Annotated, override

from pydantic import Field
from pydantic.dataclasses import dataclass

from nr_positioning.sources.cell import COMBS, CellConfig
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType, FftBinOrder


@dataclass(frozen=True)
class OaiCellConfig(CellConfig):
    """A cell of OpenAirInterface, whose events state neither the SRS comb nor the layout of their samples."""

    comb: Annotated[
        int, Field(ge=min(COMBS), le=max(COMBS), description="The SRS comb size: 2 or 4 subcarriers between pilots.")
    ] = 2  # OAI's default
    bin_order: Annotated[FftBinOrder, Field(description="The order of the FFT bins.")] = FftBinOrder.AUTO
    estimate: Annotated[ChannelEstimateType, Field(description="Which channel estimate to read.")] = (
        ChannelEstimateType.SMOOTHED
    )

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_field("comb", self.comb in COMBS, "2 or 4")
