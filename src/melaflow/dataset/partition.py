"""Decoded images on disk: a table and two arrays whose rows correspond."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from melaflow.dataset.row_files import RowFiles, create_row_files

_TABLE_FILE = "table.parquet"


@dataclass(frozen=True)
class Partition:
    """The ingested data set, or one of its splits.

    `pixels` is (N, S, S, 3) uint8 RGB. `masks` is (N, S, S) uint8 of 0 and 1, and means something
    only in rows with `has_mask`. Both are memory-mapped and read-only.
    """

    table: pd.DataFrame
    pixels: np.ndarray
    masks: np.ndarray

    @classmethod
    def open(cls, directory: Path) -> Self:
        return cls(
            pd.read_parquet(directory / _TABLE_FILE),
            np.load(directory / "pixels.npy", mmap_mode="r"),
            np.load(directory / "masks.npy", mmap_mode="r"),
        )

    def copy_rows(self, table: pd.DataFrame, out: Path) -> None:
        """Write the rows that `table`'s index names, with `table` as their table."""
        mapped: Any = self.pixels
        directory, size = Path(mapped.filename).parent, self.pixels.shape[1]
        create_row_files(out, size, len(table))
        with RowFiles(directory, size, "rb") as source, RowFiles(out, size, "r+b") as target:
            rows = table.index.tolist()
            target.pixels.copy_rows(source.pixels, rows)
            for row in np.flatnonzero(table["has_mask"]).tolist():
                target.masks.write_row(row, source.masks.read_row(rows[row]))
        write_table(table, out)


def write_table(table: pd.DataFrame, directory: Path) -> None:
    table.to_parquet(directory / _TABLE_FILE, index=False)
