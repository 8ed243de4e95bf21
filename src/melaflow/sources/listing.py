"""The labelled images of a run's sources, parsed and validated without decoding any."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from melaflow.errors import Refusal
from melaflow.records import JsonModel
from melaflow.settings import DataSettings
from melaflow.sources import layouts
from melaflow.sources.columns import FROM_DIRECTORY, NO_COLUMN
from melaflow.sources.discovery import discover_files
from melaflow.sources.files import MAX_BYTES, TOO_LARGE, FileReader, encode_location
from melaflow.sources.findings import UNREADABLE, format_truncated_list
from melaflow.sources.identity import Identity, resolve_identities
from melaflow.sources.image_index import SourceImage
from melaflow.sources.labelling import resolve_diagnoses
from melaflow.sources.labels import normalize_label
from melaflow.sources.rows import UNKNOWN
from melaflow.sources.tables import Table

FORMAT_VERSION = 1


class ImageRecord(NamedTuple):
    """One image. `links` are hashes of its patient, lesion and ISIC id, each after its kind."""

    image_id: str
    location: str
    checksum: str
    mask_location: str
    mask_checksum: str
    diagnosis: str
    source: str
    sex: str
    age: float | None
    site: str
    histology: bool
    links: list[str]


class TableSummary(JsonModel):
    name: str
    rows: int
    columns: dict[str, str]


class ListingSummary(JsonModel):
    """The part of `DataSummary` that is known before decoding, and the ids of corrected images."""

    tables: list[TableSummary]
    labelled_by_folder: int
    copies: int
    ham10000_without_lesion: int
    corrected: list[str]
    left_out: dict[str, list[str]]
    notes: list[str]


@dataclass(frozen=True)
class Listing:
    """`mask_records` are the unlabelled images of `masks`."""

    records: list[ImageRecord]
    mask_records: list[ImageRecord]
    summary: ListingSummary
    ignored_columns: dict[str, list[str]] = field(default_factory=dict, compare=False)
    """By table. They change no result, so they are neither stored nor fingerprinted."""

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @property
    def sources(self) -> list[str]:
        """The values that `deciding_source` may take."""
        return sorted({record.source for record in self.records})

    def to_bytes(self) -> bytes:
        summary = self.summary.model_dump()
        return json.dumps([FORMAT_VERSION, self.records, self.mask_records, summary]).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        version, *parts = json.loads(content)
        if version != FORMAT_VERSION:
            raise Refusal("Another version of melaflow listed this data. Start the run again.")
        records, mask_records = ([ImageRecord(*row) for row in rows] for rows in parts[:2])
        return cls(records, mask_records, ListingSummary(**parts[2]))


def scan_sources(settings: DataSettings) -> Listing:
    """List the sources and read their tables, refusing with every problem at once."""
    with FileReader() as reader:
        context, images, tables, unused_tables = discover_files(settings, reader)
    findings = context.findings
    diagnoses = resolve_diagnoses(images, context)
    for image in [i for i in diagnoses if i.file.size == 0 or i.file.size > MAX_BYTES]:
        del diagnoses[image]
        reason = TOO_LARGE if image.file.size else "empty file"
        findings.left_out[UNREADABLE].append(f"{image.file.stem} ({reason})")
    table_texts = [*(table.describe_columns() for table in tables), *unused_tables]
    for setting in find_missing_columns(tables, settings):
        message = f"{setting} is in no table that has an image and a label column"
        findings.problems[message] += table_texts
    if not diagnoses and not findings.problems and not findings.left_out[UNREADABLE]:
        findings.problems[_explain_no_labels(len(images), table_texts, settings)] = []
    unlabelled = [image for image in images if image not in diagnoses]
    # Images with an invalid label exist, so they must not inflate the fraction that is lost.
    invalid_count = sum(bool(image.rows) for image in unlabelled) if findings.problems else 0
    findings.check_losses(len(diagnoses) + invalid_count)
    is_mask_source = context.is_mask_source
    mask_only = [i for i in unlabelled if i.masks and any(map(is_mask_source, i.files + i.masks))]
    masks = (mask for image in [*diagnoses, *mask_only] for mask in image.masks)
    if settings.masks and not any(map(is_mask_source, masks)):
        names = format_truncated_list(settings.masks)
        findings.problems[f"No mask in {names} fits an image. Masks are ID_segmentation.png."] = []
    kept = _merge_copies(list(diagnoses))
    identities = resolve_identities([*kept, *mask_only], settings, findings)
    findings.raise_problems()

    ids = _assign_unique_ids(kept)
    records = [_build_record(i, ids[i], diagnoses[i], identities[i]) for i in kept]
    records.sort(key=lambda record: record.location)  # So that zips are read sequentially.
    findings.add_note("Tables that are not used", unused_tables, 10)
    summary = ListingSummary(
        tables=[
            TableSummary(name=table.file.name, rows=len(table.rows), columns=table.columns.used)
            for table in tables
        ],
        labelled_by_folder=sum(all(row.diagnosis is None for row in i.rows) for i in kept),
        copies=sum(len(image.files) - 1 for image in kept),
        ham10000_without_lesion=_count_missing_lesion_ids(kept),
        corrected=sorted(ids[image] for image in kept if image.corrections),
        left_out={reason: names for reason, names in findings.left_out.items() if names},
        notes=findings.notes,
    )
    mask_records = sorted(_build_record(i, i.file.name, "", identities[i]) for i in mask_only)
    ignored = {table.file.name: table.columns.ignored for table in tables}
    return Listing(records, mask_records, summary, ignored)


def find_missing_columns(tables: list[Table], settings: DataSettings) -> Iterator[str]:
    """Yield `NAME=VALUE` for each column setting whose value is in none of `tables`."""
    names = {name for table in tables for name in table.columns.names}
    for role in ("image", "label", "patient", "lesion"):
        value = getattr(settings, f"{role}_column")
        keywords = (NO_COLUMN, FROM_DIRECTORY) if role in ("patient", "lesion") else ()
        if value and normalize_label(value) not in {*names, *keywords}:
            yield f"{role}_column={value!r}"


def _explain_no_labels(image_count: int, tables: list[str], settings: DataSettings) -> str:
    sources = format_truncated_list(settings.data)
    if not image_count:
        return f"There are no JPEG, PNG, BMP or TIFF images in {sources}."
    return (
        f"None of the {image_count:,} images in {sources} has a label. Put them in directories "
        "named by class, or add a table with the columns image_id and label (or name its columns "
        "with image_column and label_column). Give images that have only masks as masks."
        + (f" Tables found: {format_truncated_list(tables)}." if tables else "")
    )


def _merge_copies(images: list[SourceImage]) -> list[SourceImage]:
    """The same bytes in a later source are a copy, whatever their name. Their ids still link."""
    first: dict[str, SourceImage] = {}
    kept = []
    for image in images:
        original = first.setdefault(image.content, image)
        if original.file.source == image.file.source:
            kept.append(image)
        else:
            original.files += image.files
            original.rows += image.rows
            original.masks += image.masks
    return kept


def _assign_unique_ids(images: list[SourceImage]) -> dict[SourceImage, str]:
    """A file's stem or, where that is taken, as much of its path as it needs."""
    ids = {image: image.file.stem for image in images}
    for get_name in (
        lambda file: "/".join(file.parts[1:]),
        lambda file: file.name,
        lambda file: encode_location(file.location),
    ):
        counts = Counter(ids.values())
        ids = {i: get_name(i.file) if counts[name] > 1 else name for i, name in ids.items()}
    return ids


def _build_record(image: SourceImage, name: str, diagnosis: str, identity: Identity) -> ImageRecord:
    def get_value(field: str, default: Any) -> Any:
        return min(filter(None, (getattr(row, field) for row in image.rows)), default=default)

    mask = image.masks[0] if image.masks else None
    return ImageRecord(
        name,
        encode_location(image.file.location),
        image.file.checksum,
        encode_location(mask.location) if mask else "",
        mask.checksum if mask else "",
        diagnosis,
        source=identity.source,
        sex=get_value("sex", UNKNOWN),
        age=get_value("age", None),
        site=get_value("site", UNKNOWN),
        histology=any(row.histology for row in image.rows),
        links=identity.links,
    )


def _count_missing_lesion_ids(images: list[SourceImage]) -> int:
    """Count the images in a layout's `id_range` that lack ids, if that is most of them."""
    ranges = layouts.list_values("id_range")
    in_range = [i for first, last in ranges for i in images if first <= i.archive_id <= last]
    with_ids = {image.archive_id for image in in_range if image.has_ids}
    count = sum(image.archive_id not in with_ids for image in in_range)
    return count if count > max(1, len(in_range) / 2) else 0
