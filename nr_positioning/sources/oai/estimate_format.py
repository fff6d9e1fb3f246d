"""The formats in which OAI exports a channel estimate."""

from enum import StrEnum


class ChannelEstimateType(StrEnum):
    """The two SRS channel estimates that OAI exports."""

    SMOOTHED = "smoothed"
    LEAST_SQUARES = "least_squares"

    @property
    def event_name(self) -> str:
        """The name of the T tracer event that carries this estimate."""
        return "GNB_PHY_UL_FREQ_CHANNEL_ESTIMATE" if self is ChannelEstimateType.SMOOTHED else "GNB_PHY_SRS_LS_ESTIMATE"


class FftBinOrder(StrEnum):
    """The position of the carrier's subcarriers among the FFT bins of a symbol."""

    AUTO = "auto"  # detected from the data
    DC_FIRST = "dc_first"  # the middle of the carrier is bin 0, and the lower half wraps around
    CENTRED = "centred"  # the middle of the carrier is the middle bin
    LOWEST_FIRST = "lowest_first"  # the lowest subcarrier is bin 0
