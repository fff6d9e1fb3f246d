"""Subroutines that several kernels share. NumPy's equivalents take Numba seconds to compile, and run more slowly."""

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.jit import compile_subroutine


@compile_subroutine
def compute_power(value: np.complex64) -> np.float32:
    """Return |`value`|² without the square root of `abs`."""
    return value.real * value.real + value.imag * value.imag


@compile_subroutine
def multiply_complex(left: ComplexArray, right: ComplexArray, product_out: ComplexArray) -> None:
    """Fill `product_out` with the elementwise product of `left` and `right`, all contiguous complex64."""
    left_iq = left.view(np.float32)
    right_iq = right.view(np.float32)
    product_iq = product_out.view(np.float32)
    for index in range(len(product_out)):
        left_real = left_iq[2 * index]
        left_imag = left_iq[2 * index + 1]
        right_real = right_iq[2 * index]
        right_imag = right_iq[2 * index + 1]
        product_iq[2 * index] = left_real * right_real - left_imag * right_imag
        product_iq[2 * index + 1] = left_real * right_imag + left_imag * right_real


@compile_subroutine
def find_max_index(values: FloatArray) -> int:
    """Return the index of the first maximum of `values`, which are contiguous, non-negative and float32."""
    # Such floats sort as their bit patterns do, and the compiler vectorizes a maximum of integers.
    bits = values.view(np.int32)
    max_bits = bits[0]
    for index in range(len(bits)):
        max_bits = max(max_bits, bits[index])
    for index in range(len(bits)):
        if bits[index] == max_bits:
            break
    return index


@compile_subroutine
def partition_at_rank(values: FloatArray, rank: int) -> float:
    """Reorder `values` in place, as `ndarray.partition` does, and return the value at index `rank` of the sorted order.

    This is Hoare's selection algorithm. It takes linear time on average.
    """
    first = 0
    last = len(values) - 1
    while first < last:
        pivot = values[rank]
        left = first
        right = last
        while left <= right:
            while values[left] < pivot:
                left += 1
            while pivot < values[right]:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left += 1
                right -= 1
        if right < rank:
            first = left
        if rank < left:
            last = right
    return float(values[rank])


@compile_subroutine
def partition_at_median(values: FloatArray) -> float:
    """Return the median of `values`, which must not be empty, and reorder them in place."""
    upper_median = partition_at_rank(values, len(values) // 2)
    lower_median = values[0]
    for index in range((len(values) + 1) // 2):
        lower_median = max(lower_median, values[index])
    return float(lower_median + upper_median) / 2
