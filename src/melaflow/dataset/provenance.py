"""Hashes of the images and ids that a model used in training, validation or as a mask source."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from melaflow.dataset.groups import IDENTITY, compute_group_ids
from melaflow.errors import Refusal
from melaflow.sources.links import align_scopes, apply_key

FILE = "seen.parquet"
# Version 1 has unkeyed links.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class TrainingProvenance:
    """`key_ids` names the keys of the links in `table`, and `keys` has those that are available.

    There are several if a run was adapted in a store that lacked its key.
    """

    table: pd.DataFrame
    key_ids: tuple[str, ...] = ()
    keys: tuple[bytes, ...] = ()

    @classmethod
    def from_tables(cls, *tables: pd.DataFrame, key_ids: tuple[str, ...] = ()) -> Self:
        rows = pd.concat([table[IDENTITY] for table in tables])
        return cls(rows.sort_values(IDENTITY, ignore_index=True), key_ids)

    @classmethod
    def load(cls, source: Path | str | BinaryIO) -> Self:
        try:
            table = pd.read_parquet(source)
            if table.attrs.get("format_version", 1) > FORMAT_VERSION:
                raise Refusal("This model's seen.parquet is from a newer melaflow. Upgrade it.")
            return cls(table[IDENTITY], tuple(table.attrs.get("key_id", "").split()))
        except (pa.ArrowException, OSError, KeyError):
            raise Refusal("This model's seen.parquet is missing or damaged. Restore it.") from None

    def save(self, path: Path) -> None:
        table = self.table.copy()
        table.attrs = {"format_version": FORMAT_VERSION, "key_id": " ".join(self.key_ids)}
        table.to_parquet(path, index=False)

    def find_overlap(self, table: pd.DataFrame, patient_ids: str = "per_source") -> np.ndarray:
        """Which rows of `table` are in a group with an image of this provenance.

        `patient_ids` says whether an equal serial number from another source is the same patient.
        """
        if self.keys:
            by_key = (pseudonymize(table, key)["links"].tolist() for key in self.keys)
            table = table.assign(links=[" ".join(each) for each in zip(*by_key, strict=True)])
        known, queried = compute_group_ids(self.table, align_links(self.table, table, patient_ids))
        return np.isin(queried, known)


def align_links(reference: pd.DataFrame, table: pd.DataFrame, patient_ids: str) -> pd.DataFrame:
    """`table`, with the links of `reference` that denote the same patients added to its own."""
    known, queried = (
        zip(rows["content_hash"].tolist(), map(str.split, rows["links"].tolist()), strict=True)
        for rows in (reference, table)
    )
    links = [" ".join(each) for each in align_scopes(known, queried, patient_ids)]
    # A group's own name comes from an id without its scope, and would join other clinics' groups.
    return table.assign(links=links, group=name_groups_by_content(table))


def name_groups_by_content(table: pd.DataFrame) -> pd.Series:
    """Group names that depend on no id: the start of each group's lowest content hash."""
    return table.groupby("group")["content_hash"].transform("min").str[:16]


def pseudonymize(table: pd.DataFrame, key: bytes) -> pd.DataFrame:
    """`table` in a form from which no patient or lesion id can be guessed without `key`."""
    links = [
        " ".join(sorted(apply_key(link, key) for link in text.split()))
        for text in table["links"].tolist()
    ]
    return table.assign(group=name_groups_by_content(table), links=links)
