"""The typed form of summary.json, data.json and the output of `melaflow inspect --json`."""

from pathlib import Path
from typing import Self

from melaflow.records import JsonModel, Record
from melaflow.sources.listing import TableSummary

FILE = "summary.json"


class CaseCounts(JsonModel):
    images: int
    melanomas: int
    groups: int
    melanoma_groups: int
    masks: int


class DuplicateCounts(JsonModel):
    copies: int
    identical: int
    near: int


class Exclusion(JsonModel):
    reason: str
    count: int
    images: list[str]


class DataSummary(CaseCounts, Record):
    """Only data.json, which the split step writes, has `split_by` and `splits`."""

    skipped: int
    synthetic: bool
    diagnoses: dict[str, int]
    sources: dict[str, int]
    grouped_by: list[str]
    duplicates: DuplicateCounts
    tables: list[TableSummary]
    labelled_by_folder: int
    ham10000_without_lesion: int
    left_out: list[Exclusion]
    notes: list[str]
    mask_source_images: int
    split_by: str | None = None
    splits: dict[str, CaseCounts] | None = None

    @classmethod
    def load(cls, dataset: Path) -> Self:
        """The summary that ingest wrote to the directory `dataset`."""
        return cls.from_bytes((dataset / FILE).read_bytes(), FILE)
