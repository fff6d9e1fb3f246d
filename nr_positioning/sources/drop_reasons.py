"""The reasons for which an SRS occasion gives no snapshot."""

from enum import StrEnum


class DropReason(StrEnum):
    """The cause of a dropped occasion. The bridge's diagnostics count each under the key `dropped_<value>`."""

    INCOMPLETE = "incomplete"
    DUPLICATED_ANTENNA = "duplicated_antenna"
    ANTENNA_0_ONLY = "antenna_0_only"
    MORE_ANTENNAS = "more_antennas"
    NO_UE_PORT = "no_ue_port"
    WRONG_SIZE = "wrong_size"
    WRONG_BAND = "wrong_band"
    AMBIGUOUS_BIN_ORDER = "ambiguous_bin_order"
    EMPTY = "empty"
    TOO_WEAK = "too_weak"
    UNKNOWN_RNTI = "unknown_rnti"
    OVERLOAD = "overload"
    # The remaining reasons apply only to sources that export received symbols.
    FREQUENCY_HOPPING = "frequency_hopping"
    SEQUENCE_HOPPING = "sequence_hopping"
    PARTIAL_BANDWIDTH = "partial_bandwidth"
    SHORT_SEQUENCE = "short_sequence"
    INVALID_RESOURCE = "invalid_resource"
    OVERLAPPING_SRS = "overlapping_srs"
    MASKED = "masked"
    AMBIGUOUS_DELAY = "ambiguous_delay"
    NOT_FINITE = "not_finite"
    BAD_STAMP = "bad_stamp"
    MISSING_GRID = "missing_grid"
    OVERWRITTEN = "overwritten"
    UNREADABLE_ENTRY = "unreadable_entry"

    @property
    def explanation(self) -> str:
        """The message for the user, with the cause and the remedy."""
        return _EXPLANATIONS[self]


class OccasionDroppedError(Exception):
    """Aborts the processing of one occasion for `reason`. The stream remains readable."""

    def __init__(self, reason: DropReason) -> None:
        super().__init__(reason.explanation)
        self.reason = reason


_EXPLANATIONS = {
    DropReason.INCOMPLETE: (
        "an antenna is missing: check antennas, rows, polarisations and antenna_order "
        "against the gNB's receive antennas (nb_rx in OAI)"
    ),
    DropReason.DUPLICATED_ANTENNA: (
        "an antenna was received twice, or two carry the same samples: check the gNB's radio units"
    ),
    DropReason.ANTENNA_0_ONLY: (
        "this gNB exports antenna 0 only, which gives no angle. OAI does so up to release v2.4.0: "
        "use 2026.w03 or later, with nb_rx of 2 or more. In OCUDU, set phy_rx_symbols_port to all"
    ),
    DropReason.MORE_ANTENNAS: (
        "the gNB has more antennas than stated: correct antennas, rows and polarisations, "
        "or select some with antenna_order"
    ),
    DropReason.NO_UE_PORT: "the UE sends no SRS on this port: lower ue_port, which counts from 0",
    DropReason.WRONG_SIZE: "the number of samples does not fit this carrier: check resource_blocks",
    DropReason.WRONG_BAND: "the samples do not form one band inside the carrier: check resource_blocks and bin_order",
    DropReason.AMBIGUOUS_BIN_ORDER: (
        "a narrow SRS fits several bin orders, so its frequency is unknown: set bin_order. "
        "The least_squares estimate is dc_first up to OAI 2026.w36, and lowest_first from 2026.w37"
    ),
    DropReason.EMPTY: "the estimate is all zeros: check that the UE sends SRS",
    DropReason.TOO_WEAK: (
        "the estimate is lost in OAI's rounding or in noise: the UE has faded, or the receive gain is too low"
    ),
    DropReason.UNKNOWN_RNTI: (
        "an RNTI is bound to no UE: find it under unknown_rntis in the diagnostics, and call bind_ue"
    ),
    DropReason.OVERLOAD: "occasions arrive faster than they can be published: free a core on the bridge's host",
    DropReason.FREQUENCY_HOPPING: "the SRS uses frequency hopping: configure a fixed band, with B_SRS = 0",
    DropReason.SEQUENCE_HOPPING: "the SRS uses group or sequence hopping: set groupOrSequenceHopping to neither",
    DropReason.PARTIAL_BANDWIDTH: "the SRS sounds only a part of its configured bandwidth: set B_SRS to 0",
    DropReason.SHORT_SEQUENCE: (
        "the SRS has under 36 pilots, or too few to separate the cyclic shifts in use: sound more resource blocks"
    ),
    DropReason.INVALID_RESOURCE: (
        "the SRS resource is invalid or unsupported, or it hops and so OCUDU logs no band: "
        "use a fixed band and sequence, comb 2 or 4, up to 4 ports and up to 4 symbols"
    ),
    DropReason.OVERLAPPING_SRS: (
        "two UEs share pilots, and differ in more than their cyclic shifts, or not at all: give each its own slot, "
        "symbol or comb offset. OCUDU logs cyclic shifts only with phy_level set to debug"
    ),
    DropReason.MASKED: (
        "a much stronger signal has another cyclic shift on the UE's pilots: check the UEs' power control. "
        "In OCUDU it can be the UE's own, whose cyclic shift is logged only with phy_level set to debug"
    ),
    DropReason.AMBIGUOUS_DELAY: (
        "a path can belong to another cyclic shift on the UE's pilots: give each UE its own slot, symbol or "
        "comb offset, and check the timing advance. OCUDU logs cyclic shifts only with phy_level set to debug"
    ),
    DropReason.NOT_FINITE: "the samples contain NaN, infinity or huge values: they are damaged or overflowed",
    DropReason.BAD_STAMP: "the stamp is not between 1970 and 2038: check the gNB's clock, and tai_offset_s for Aerial",
    DropReason.MISSING_GRID: (
        "the received symbols are missing: they were not exported, or their file is cut short or from another run"
    ),
    DropReason.OVERWRITTEN: (
        "Aerial can have overwritten the samples before they were read: "
        "free a core on the bridge's host, or raise num_rows_srs_iq"
    ),
    DropReason.UNREADABLE_ENTRY: (
        "an SRS or RX_SYMBOL entry in the log reports a failure, or is not from OCUDU 26.12: check the log"
    ),
}
