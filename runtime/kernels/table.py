"""Which ranges of its tensors a kernel call touches."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from zfx.errors import OptionError
from zfx.ir.state import MOMENT_BLOCK

UPDATE_WIDTH, FULL_UPDATE_WIDTH = 5, 7
GRADIENT_COLUMN, STEP_COLUMN, MOMENT_COLUMN = 2, 4, 5


class Table:
    """Immutable rows of `(length, offset, ...)`, in elements. Build it once: backends keep their own forms in it.

    `extents[c]` is the number of elements that the tensor indexed by column `c + 1` must have.
    """

    __slots__ = ("_rows", "extents", "forms")

    def __init__(self, rows: Sequence[tuple[int, ...]]) -> None:
        try:
            self._rows = tuple(tuple(map(operator.index, row)) for row in rows)
        except TypeError as error:
            raise OptionError(f"a table's rows must be tuples of integers: {error}") from None
        width = len(self._rows[0]) if self._rows else UPDATE_WIDTH
        for row in self._rows:
            if len(row) != width or width not in (2, 3, 4, UPDATE_WIDTH, FULL_UPDATE_WIDTH) or min(row) < 0:
                raise OptionError(
                    f"a table's rows must all have one width, from 2 to {UPDATE_WIDTH} or {FULL_UPDATE_WIDTH}, and no "
                    f"negative entry; got {row} in a table that starts with {self._rows[0]}"
                )
        self.extents = tuple(
            max((row[column] + (1 if column == STEP_COLUMN else row[0]) for row in self._rows if row[0]), default=0)
            for column in range(1, width)
        )
        self.forms: dict[Hashable, Any] = {}

    @property
    def rows(self) -> tuple[tuple[int, ...], ...]:
        return self._rows

    def split(self, limit: int) -> np.ndarray:
        """The same ranges as int64 rows of 1 to `limit` elements. An update's split no block, and are widened."""
        rows = np.array(self._rows, dtype=np.int64).reshape(-1, len(self.extents) + 1)
        if rows.shape[1] == UPDATE_WIDTH:
            rows = rows[:, [*range(UPDATE_WIDTH), GRADIENT_COLUMN, GRADIENT_COLUMN]]
        is_update = rows.shape[1] == FULL_UPDATE_WIDTH
        skipped = rows[:, MOMENT_COLUMN] % MOMENT_BLOCK * (rows[:, 0] > 0) if is_update else np.zeros_like(rows[:, 0])
        counts = -(-(rows[:, 0] + skipped) // limit)
        pieces = np.repeat(rows, counts, axis=0)
        numbers = np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)
        borders = numbers * limit - np.repeat(skipped, counts)
        done = np.maximum(borders, 0)
        pieces[:, 0] = np.minimum(pieces[:, 0], borders + limit) - done
        pieces[:, 1:STEP_COLUMN] += done[:, None]
        pieces[:, MOMENT_COLUMN:] += done[:, None]
        return pieces

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._rows,)  # the forms hold addresses, which must not outlive their owner

    def __repr__(self) -> str:
        return f"Table({len(self._rows)} rows, {sum(row[0] for row in self._rows)} elements)"
