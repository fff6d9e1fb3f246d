"""The serving cell of a commercial UE, which sends its SRS to one gNB at a time."""

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray

HYSTERESIS_DB = 3.0  # Assumed: a typical offset of the A3 event of TS 38.331.
INTERRUPTION_S = 0.3  # Assumed: random access and the configuration of the SRS in the new cell.
# The element pattern, specified by TR 38.901, table 7.3-1.
BEAMWIDTH_RAD = np.radians(65)
MAX_ATTENUATION_DB = 30


def compute_link_loss_db(ue_m: FloatArray, gnb_yaw_rad: float, blockage_loss_db: FloatArray) -> FloatArray:
    """Compute the loss [snapshots], up to a constant, to `ue_m` [snapshots, 3] from a gNB facing `gnb_yaw_rad`.

    It is the sum of the free-space loss, the antenna's attenuation in azimuth and `blockage_loss_db`.
    """
    azimuth_rad = np.angle((ue_m[:, 0] + 1j * ue_m[:, 1]) * np.exp(-1j * gnb_yaw_rad))
    attenuation_db = np.minimum(12 * (azimuth_rad / BEAMWIDTH_RAD) ** 2, MAX_ATTENUATION_DB)
    return np.asarray(20 * np.log10(np.linalg.norm(ue_m, axis=1)) + attenuation_db + blockage_loss_db)


def select_serving_cells(time_s: FloatArray, loss_db: FloatArray) -> BoolArray:
    """Return whether each gNB receives the UE at each of `time_s`, given `loss_db`. Both are [gNBs, snapshots].

    The UE changes to a gNB whose loss is HYSTERESIS_DB lower, and then sends nothing for INTERRUPTION_S.
    """
    is_served = np.zeros(loss_db.shape, bool)
    best_indices = loss_db.argmin(axis=0)
    serving_index = best_indices[0]
    resume_s = time_s[0]
    for step, best_index in enumerate(best_indices):
        if loss_db[best_index, step] + HYSTERESIS_DB < loss_db[serving_index, step]:
            serving_index = best_index
            resume_s = time_s[step] + INTERRUPTION_S
        is_served[serving_index, step] = time_s[step] >= resume_s
    return is_served
