"""Cross-validation folds of whole groups, and the rows that one fold's networks train on."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from melaflow.dataset.partition import Partition

ADAPTATION_FOLD_COUNT = 5
NO_FOLD = -1
"""In the column `fold`, a row that is never scored out of fold."""
OUT_OF_FOLD_FILE = "out_of_fold.parquet"
_INDEX_FILE = "fold.txt"


def assign_folds(table: pd.DataFrame, units: pd.Series, fold_count: int, seed: int) -> pd.Series:
    """Each row's fold. Each class's `units` are spread evenly, also within each source."""
    keys = table.groupby(units).agg(label=("label", "max"), source=("source", "min"))
    keys["digest"] = [hashlib.sha256(f"fold {seed} {u}".encode()).hexdigest() for u in keys.index]
    ordered = keys.sort_values(["label", "source", "digest"]).index
    return pd.Series(ordered.get_indexer(pd.Index(units)) % fold_count, table.index)


@contextmanager
def exclude_fold(train: Path, fold: int) -> Iterator[Path]:
    """A temporary Partition without the rows of `fold`, so that no method can train on them."""
    data = Partition.open(train)
    table = data.table[data.table["fold"] != fold]
    with TemporaryDirectory(prefix="melaflow-") as directory:
        data.copy_rows(table.assign(holdout=table[f"holdout_{fold}"]), Path(directory))
        yield Path(directory)


def write_fold_index(member: Path, fold: int) -> None:
    (member / _INDEX_FILE).write_text(str(fold))


def read_fold_index(member: Path) -> int:
    """The fold that the member in this directory was trained without."""
    file = member / _INDEX_FILE
    return int(file.read_text()) if file.exists() else NO_FOLD
