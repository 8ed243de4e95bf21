"""Decoding a listing's images once, into a Partition."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from melaflow import events
from melaflow.dataset.decode_cache import DecodeCache
from melaflow.dataset.duplicate_labels import check_duplicate_labels
from melaflow.dataset.groups import name_groups
from melaflow.dataset.partition import write_table
from melaflow.dataset.row_files import RowFiles, create_row_files
from melaflow.dataset.row_loader import RowDigests, RowTask, load_rows
from melaflow.dataset.summary import FILE as SUMMARY_FILE
from melaflow.dataset.summary import DataSummary, DuplicateCounts, Exclusion
from melaflow.settings import IngestSettings
from melaflow.sources import synthetic
from melaflow.sources.connected_components import find_components
from melaflow.sources.findings import UNREADABLE, Findings
from melaflow.sources.labels import DIAGNOSES
from melaflow.sources.listing import ImageRecord, Listing

MASK_SOURCE = "mask_source"
_LISTED = ["image_id", "location", "diagnosis", "source", "sex", "age", "site", "histology"]
_DECODED = ["links", "content_hash", "signature", "has_mask"]
_TYPES = dict.fromkeys(_LISTED + _DECODED, "str")
_TYPES |= {"age": "float64", "histology": "bool", "has_mask": "bool"}


class _LoadedImage(NamedTuple):
    record: ImageRecord
    digests: RowDigests
    has_mask: bool


def ingest_listing(
    listing: Listing,
    settings: IngestSettings,
    output_directory: Path,
    cache: DecodeCache | None = None,
) -> None:
    """Write a Partition and summary.json, and the mask sources' Partition in a subdirectory.

    With `cache`, images that an earlier ingest decoded are copied. The output is the same.
    """

    def write_partition(records: list[ImageRecord], name: str, findings: Findings) -> pd.DataFrame:
        directory, size = output_directory / name, settings.image_size
        create_row_files(directory, size, len(records))
        images = _load_images(records, size, findings, directory, cache)
        with RowFiles(directory, size, "r+b") as files:
            files.pixels.keep_rows(list(images))
            files.masks.keep_rows(list(images))
        table = _build_table(images.values())
        write_table(table, directory)
        if cache:
            cache.write_index(name, [(image.record, image.digests) for image in images.values()])
        return table

    findings = _copy_findings(listing)
    table = write_partition(listing.records, "", findings)
    _validate_table(table, listing, findings)
    mask_findings = Findings(notes=findings.notes)
    mask_table = write_partition(listing.mask_records, MASK_SOURCE, mask_findings)
    findings.left_out["unreadable mask source"] = mask_findings.left_out[UNREADABLE]
    summary = _build_summary(listing, table, findings, len(mask_table))
    (output_directory / SUMMARY_FILE).write_bytes(summary.to_bytes())
    if summary.skipped:
        reasons = (f"{entry.reason} ({entry.count:,})" for entry in summary.left_out)
        events.emit_note(f"Left out: {'; '.join(reasons)}.")


def inspect_listing(listing: Listing, settings: IngestSettings) -> DataSummary:
    """The summary that `ingest_listing` writes, but with masks counted and not decoded."""
    findings = _copy_findings(listing)
    images = _load_images(listing.records, settings.image_size, findings, None, None)
    table = _build_table(images.values())
    _validate_table(table, listing, findings)
    return _build_summary(listing, table, findings, len(listing.mask_records))


def _validate_table(table: pd.DataFrame, listing: Listing, findings: Findings) -> None:
    findings.check_losses(len(table))
    check_duplicate_labels(table, listing.summary.corrected, findings)
    findings.raise_problems()


def _copy_findings(listing: Listing) -> Findings:
    summary = listing.summary.model_copy(deep=True)
    return Findings(defaultdict(list, summary.left_out), notes=summary.notes)


def _load_images(
    records: list[ImageRecord],
    size: int,
    findings: Findings,
    directory: Path | None,
    cache: DecodeCache | None,
) -> dict[int, _LoadedImage]:
    """The readable images, by their row in `records`. Without `directory`, masks aren't read."""
    cached_rows = cache.find_rows(records) if cache else [None] * len(records)
    tasks = [
        RowTask(
            row,
            record.location,
            record.checksum,
            record.mask_location if directory else "",
            record.mask_checksum,
            cached_rows[row],
        )
        for row, record in enumerate(records)
    ]
    images, reused_count = {}, 0
    with events.track_progress("Reading images", len(records)) as advance:
        for row, result in enumerate(load_rows(tasks, size, directory)):
            advance(1)
            record = records[row]
            if result.digests is None:
                findings.left_out[UNREADABLE].append(f"{record.image_id} ({result.error})")
                continue
            if result.error:
                findings.notes.append(f"The mask of {record.image_id} is not used: {result.error}.")
            has_mask = bool(record.mask_location and not result.error)
            images[row] = _LoadedImage(record, result.digests, has_mask)
            reused_count += result.is_reused
    if reused_count:
        events.emit_note(f"Reused {reused_count:,} of {len(images):,} images from earlier runs.")
    return images


def _build_table(images: Iterable[_LoadedImage]) -> pd.DataFrame:
    get_listed = attrgetter(*_LISTED)
    rows = [
        (*get_listed(record), " ".join(record.links), digests.content_hash, digests.signature, mask)
        for record, digests, mask in images
    ]
    table = pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES)
    table.insert(2, "label", (table["diagnosis"] == "mel").astype("int64"))
    table.insert(4, "group", pd.Series(name_groups(table), dtype="str"))
    return table


def count_cases(table: pd.DataFrame) -> dict[str, int]:
    melanomas = table[table["label"] == 1]
    return {
        "images": len(table),
        "melanomas": len(melanomas),
        "groups": table["group"].nunique(),
        "melanoma_groups": melanomas["group"].nunique(),
        "masks": int(table["has_mask"].sum()),
    }


def _build_summary(
    listing: Listing, table: pd.DataFrame, findings: Findings, mask_source_count: int
) -> DataSummary:
    hashes = table["content_hash"].tolist()
    exact_groups = find_components(
        [[*links.split(), h] for links, h in zip(table["links"].tolist(), hashes, strict=True)]
    )
    diagnoses = table["diagnosis"].value_counts()
    return DataSummary(
        **count_cases(table),
        **listing.summary.model_dump(exclude={"copies", "corrected", "left_out", "notes"}),
        skipped=sum(map(len, findings.left_out.values())),
        synthetic=bool((table["source"] == synthetic.SOURCE).any()),
        diagnoses={code: int(diagnoses[code]) for code in DIAGNOSES if code in diagnoses},
        sources={name: int(n) for name, n in sorted(table["source"].value_counts().items())},
        grouped_by=[k for k in ("patient", "lesion") if table["links"].str.contains(k).any()],
        duplicates=DuplicateCounts(
            copies=listing.summary.copies,
            identical=len(hashes) - len(set(hashes)),
            near=len(set(exact_groups)) - table["group"].nunique(),
        ),
        left_out=[
            Exclusion(reason=reason, count=len(names), images=names)
            for reason, names in findings.left_out.items()
            if names
        ],
        notes=findings.notes,
        mask_source_images=mask_source_count,
    )
