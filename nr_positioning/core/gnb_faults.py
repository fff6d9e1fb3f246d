"""The reasons for an invalid fix that describe the gNB, so that they last until somebody or its monitor corrects it."""

from nr_positioning.core.fix import Reason

GNB_FAULT_REASONS = (
    Reason.REPEATED_CSI,
    Reason.UNDECLARED,
    Reason.UNCALIBRATED,
    Reason.PHASES_CHANGED,
    Reason.MIRRORED,
    Reason.CONJUGATED,
    Reason.MOVED,
    Reason.EXCLUDED_GNB,
)
