"""The base class of batches that are stored as a structure of arrays."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np


class ArrayBatch:
    """A base for dataclasses whose fields are all arrays with the same first dimension: one row per element."""

    def __len__(self) -> int:
        first_column = next(iter(vars(self).values()))
        return len(first_column)

    def __getitem__(self, rows: Any) -> Self:
        """Apply the NumPy index `rows` (a slice, indices or a mask) to every field."""
        if isinstance(rows, slice) and rows.step is not None:
            rows = np.arange(len(self))[rows]  # copies, since Numba would compile each kernel again for a strided view
        return type(self)(*(column[rows] for column in vars(self).values()))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return one batch with the rows of all `batches`, of which there must be at least one."""
        columns_by_field = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*(np.concatenate(columns) for columns in columns_by_field))
