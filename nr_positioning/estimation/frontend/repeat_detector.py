"""Detection of channel estimates that a gNB sends again under new stamps.

Two measurements have independent noise, even if the UE is stationary. A repeat has the noise of its original, so
only rounding errors remain once a common complex gain is removed.
"""

import math
from collections import OrderedDict

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.snapshot import Snapshot

# The sizes of the history, and the tests for noise and quantization. All values are assumed.
HISTORY_LENGTH = 32  # estimates per UE, and so the longest ring buffer whose replay is detected
MAX_UE_COUNT = 1024  # over all gNBs, at 17 kB each; one node cannot process that many UEs at 2 Hz
SAMPLE_COUNT = 64  # per fingerprint; a residual of so many samples has a relative standard deviation of 1/8
DIFFERENCE_KERNEL = (1.0, -4.0, 6.0, -4.0, 1.0)  # the fourth difference across tones: a high-pass filter
DIFFERENCE_NOISE_GAIN = sum(coefficient**2 for coefficient in DIFFERENCE_KERNEL)
MAX_GRID_ERROR = 0.05  # in quantization steps: far above float32's error, and 1/5 of the mean for unquantized values
MIN_GAP_COUNT = 8  # between distinct values; fewer random values could lie on a grid

# These tolerances are power ratios. All are assumed.
FLOAT_TOLERANCE = 1e-12  # of the CSI's power: 100 times the error of a complex gain applied in float32
ROUNDING_TOLERANCE = 1e-5  # of the CSI's power: measurements differ by more, up to an SNR of 50 dB
QUANTIZATION_MARGIN = 2.0  # of the expected quantization error, where the step is known: 8 standard deviations above it
GAIN_TOLERANCE = 1e-4  # of a unit power: far above float32's error in the squared inner product of two fingerprints
MAX_NOISE_FRACTION = 0.3  # of one estimate's noise power; two measurements differ by 2

_NO_MATCH = -1
_UNUSABLE = -2


class RepeatDetector:
    """Stores fingerprints of the last `HISTORY_LENGTH` measurements of each UE at each gNB."""

    def __init__(self) -> None:
        self._histories: OrderedDict[tuple[str, str], _History] = OrderedDict()  # least recently used first
        # Compile here, so that `warm_up_kernels` does it and no fix waits for it.
        for is_writeable in (True, False):  # Numba compiles for each
            csi = np.zeros((1, 1), np.complex64)
            csi.flags.writeable = is_writeable
            _match_fingerprint(csi, _History().fingerprints, 0)

    def check_repeat(self, snapshot: Snapshot) -> bool:
        """Return whether `snapshot.csi`, [antennas, tones], repeats an estimate with another stamp. Store it if new.

        The same estimate under its original stamp, as in a looped bag, is no repeat: its fix is true of that time.
        """
        history = self._get_history(snapshot.gnb, snapshot.ue_id)
        dtype = np.complex64 if snapshot.csi.dtype == np.complex64 else np.complex128
        csi: ComplexArray = np.ascontiguousarray(snapshot.csi, dtype)
        match_index = _match_fingerprint(csi, history.fingerprints, history.next_index)
        if match_index == _UNUSABLE:
            return False
        if match_index != _NO_MATCH:
            return history.stamps_ns[match_index] != snapshot.stamp_ns
        history.stamps_ns[history.next_index] = snapshot.stamp_ns
        history.next_index = (history.next_index + 1) % len(history.stamps_ns)
        return False

    def _get_history(self, gnb: str, ue_id: str) -> "_History":
        """Return the history of `ue_id` at `gnb`. A new one beyond `MAX_UE_COUNT` evicts the least recently used."""
        key = (gnb, ue_id)
        if key not in self._histories:
            self._histories[key] = _History()
            if len(self._histories) > MAX_UE_COUNT:
                self._histories.popitem(last=False)
        self._histories.move_to_end(key)
        return self._histories[key]


class _History:
    """One UE's ring buffer. The row at `next_index` is scratch space for the estimate under test."""

    def __init__(self) -> None:
        row_count = HISTORY_LENGTH + 1
        self.fingerprints = np.zeros((row_count, 2, SAMPLE_COUNT), np.float32)  # I and Q; zero in unused rows
        self.stamps_ns = [0] * row_count
        self.next_index = 0


@compile_subroutine
def _extract_windows(csi: ComplexArray) -> ComplexArray:
    """Return windows of adjacent tones, [SAMPLE_COUNT, 5], spread evenly over `csi`, [antennas, tones]."""
    antenna_count, tone_count = csi.shape
    windows = np.empty((SAMPLE_COUNT, len(DIFFERENCE_KERNEL)), np.complex128)
    last_start = max(tone_count - len(DIFFERENCE_KERNEL), 0)
    for row in range(SAMPLE_COUNT):
        start = row * last_start // (SAMPLE_COUNT - 1)
        for offset in range(len(DIFFERENCE_KERNEL)):
            windows[row, offset] = csi[row % antenna_count, min(start + offset, tone_count - 1)]
    return windows


@compile_kernel
def _match_fingerprint(csi: ComplexArray, fingerprints: FloatArray, free_index: int) -> int:
    """Write the fingerprint x of `csi` to row `free_index` of `fingerprints`, and return the row that it matches.

    x holds `SAMPLE_COUNT` samples at unit norm. With the energies n of its noise and q of quantization, the nearest
    row y matches if rounding explains the residual and independent noise does not:

        ‖x - (yᴴx) y‖² < max(FLOAT_TOLERANCE,
                             min(ROUNDING_TOLERANCE + QUANTIZATION_MARGIN (q_x + q_y), MAX_NOISE_FRACTION n))

    Otherwise return `_NO_MATCH`, or `_UNUSABLE` for samples that are all zero or not finite.
    """
    windows = _extract_windows(csi)
    samples = windows[:, len(DIFFERENCE_KERNEL) // 2]
    energy = 0.0
    for sample in samples:
        energy += sample.real**2 + sample.imag**2
    if not 0 < energy < math.inf:
        return _UNUSABLE
    scale = 1 / math.sqrt(energy)
    for index, sample in enumerate(samples):
        fingerprints[free_index, 0, index] = sample.real * scale
        fingerprints[free_index, 1, index] = sample.imag * scale

    nearest_index, residual = _find_nearest_row(fingerprints, free_index)
    if residual < FLOAT_TOLERANCE:
        return nearest_index
    if residual >= MAX_NOISE_FRACTION * _estimate_noise_energy(windows) / energy:
        return _NO_MATCH
    quantization_energy = _estimate_quantization_energy(fingerprints[free_index])
    quantization_energy += _estimate_quantization_energy(fingerprints[nearest_index])
    return nearest_index if residual < ROUNDING_TOLERANCE + QUANTIZATION_MARGIN * quantization_energy else _NO_MATCH


@compile_subroutine
def _find_nearest_row(fingerprints: FloatArray, query_index: int) -> tuple[int, float]:
    """Return the index of the other row y that minimizes ‖x - (yᴴx) y‖² for x at `query_index`, and that residual.

    `fingerprints` is [rows, 2, samples]: separate I and Q let the compiler vectorize the loops.
    """
    nearest_index = _NO_MATCH
    min_residual = math.inf
    for row in range(len(fingerprints)):
        gain_real = np.float32(0)
        gain_imag = np.float32(0)
        for index in range(fingerprints.shape[2]):
            gain_real += fingerprints[row, 0, index] * fingerprints[query_index, 0, index]
            gain_real += fingerprints[row, 1, index] * fingerprints[query_index, 1, index]
            gain_imag += fingerprints[row, 0, index] * fingerprints[query_index, 1, index]
            gain_imag -= fingerprints[row, 1, index] * fingerprints[query_index, 0, index]
        if row == query_index or (gain_real == 0 and gain_imag == 0):
            continue
        if 1 - gain_real * gain_real - gain_imag * gain_imag > min_residual + GAIN_TOLERANCE:
            continue  # that is the residual of unit vectors, but too imprecise to replace the sum below
        residual = np.float32(0)
        for index in range(fingerprints.shape[2]):
            fitted_real = gain_real * fingerprints[row, 0, index] - gain_imag * fingerprints[row, 1, index]
            fitted_imag = gain_real * fingerprints[row, 1, index] + gain_imag * fingerprints[row, 0, index]
            error_real = fingerprints[query_index, 0, index] - fitted_real
            error_imag = fingerprints[query_index, 1, index] - fitted_imag
            residual += error_real * error_real + error_imag * error_imag
        if residual < min_residual:
            nearest_index = row
            min_residual = float(residual)
    return nearest_index, min_residual


@compile_subroutine
def _estimate_quantization_energy(fingerprint: FloatArray) -> float:
    """Return N Δ² / 6 if the I and Q values in `fingerprint`, [2, N], lie on a grid of step Δ, or else 0.

    Uniform quantization adds the variance Δ² / 12 to each of the 2 N values.
    """
    values = np.unique(fingerprint)
    gaps = values[1:] - values[:-1]
    if len(gaps) < MIN_GAP_COUNT:
        return 0.0
    step = gaps.min()
    for gap in gaps:
        if abs(gap / step - np.rint(gap / step)) > MAX_GRID_ERROR:
            return 0.0
    return float(fingerprint.shape[1] * step**2 / 6)


@compile_subroutine
def _estimate_noise_energy(windows: ComplexArray) -> float:
    """Estimate the noise energy in one column of `windows` w, [samples, 5], as Σ |Σₖ cₖ ρ⁻ᵏ wₖ|² / Σₖ cₖ².

    c is `DIFFERENCE_KERNEL`, and the unit phasor ρ is the mean phase rotation from one tone to the next.
    """
    lag_product = 0j
    for row in range(len(windows)):
        for tone in range(1, len(DIFFERENCE_KERNEL)):
            lag_product += windows[row, tone] * windows[row, tone - 1].conjugate()
    rotation = lag_product / abs(lag_product) if lag_product else 1 + 0j
    energy = 0.0
    for row in range(len(windows)):
        difference = 0j
        for tone, coefficient in enumerate(DIFFERENCE_KERNEL):
            difference = difference * rotation + coefficient * windows[row, tone]  # Horner's method
        energy += difference.real**2 + difference.imag**2
    return energy / DIFFERENCE_NOISE_GAIN
