"""Attachment of each table row, mask and correction to the image that it denotes."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from melaflow.sources import filenames
from melaflow.sources.filenames import Parts, get_directories, normalize_filename
from melaflow.sources.files import File
from melaflow.sources.findings import NO_IMAGE, UNUSED_MASK
from melaflow.sources.image_index import SourceImage
from melaflow.sources.labels import UNLABELLED
from melaflow.sources.rows import Row, read_rows
from melaflow.sources.scan_context import ScanContext
from melaflow.sources.tables import Table

type Matches = dict[Row, list[SourceImage]]

_AMBIGUOUS = "These rows each match several different images. Name each image with its directory"
_AMBIGUOUS_LESION = (
    "These rows have a lesion id that several patients have. Add the patient column to the table"
)
_LOST_ZEROS = (
    "These ids lack their files' leading zeros, which a spreadsheet drops from numbers. Restore "
    "them, and save the column as text"
)


def attach_rows(tables: list[Table], context: ScanContext) -> Matches:
    """Attach each row to its images, by image name or else by lesion id. Return the matches."""
    directories = {get_directories(table.file) for table in tables if table.columns.label_columns}
    ancestors = {prefix for path in directories for prefix in filenames.list_prefixes(path)}

    @cache
    def is_nearer_other_table(table: File, image_path: Parts) -> bool:
        path = get_directories(table)
        nearest = next(p for p in filenames.list_prefixes(image_path) if p in ancestors)
        return image_path[: len(path)] != path and nearest != path[: len(nearest)]

    all_matches: Matches = {}
    # Tables of images come first, since they determine which images a lesion has.
    for table in sorted(tables, key=lambda table: "image" not in table.columns.fields):
        rows = read_rows(table, context.vocabulary)
        if "image" in table.columns.fields:
            matches = _match_references(rows, context)
            _discard_mismatches(matches, _names_other_directory)
            if table.columns.label_columns:
                _discard_mismatches(matches, lambda r, p: is_nearer_other_table(r.table.file, p))
        else:
            matches = _match_lesions(table, rows, context)
        for row, images in matches.items():
            for image in images:
                image.rows.append(row)
        all_matches |= matches
    return all_matches


def _match_lesions(table: Table, rows: list[Row], context: ScanContext) -> Matches:
    """Match rows through the nearest image table, or else by directory or file name."""
    lesions, images = {row.lesion for row in rows} - {""}, context.image_index.images
    candidates: dict[Table, list[tuple[Row, SourceImage]]] = defaultdict(list)
    for image in images:
        for row in image.rows:
            if row.image and row.lesion in lesions:
                candidates[row.table].append((row, image))
    path, paths = get_directories(table.file), {t: get_directories(t.file) for t in candidates}
    depths = {t: len(filenames.get_common_prefix(path, paths[t])) for t in candidates}
    by_lesion: dict[str, dict[SourceImage, str]] = defaultdict(dict)
    for other in [other for other in candidates if depths[other] == max(depths.values())]:
        for row, image in candidates[other]:
            by_lesion[row.lesion][image] = row.patient
    for image in [] if candidates else images:
        if (file := image.file).source == table.file.source:
            for name in lesions & {normalize_filename(file.stem), *get_directories(file)[-1:]}:
                by_lesion[name][image] = ""
    matches = {}
    for row in rows if by_lesion else []:
        patients = by_lesion.get(row.lesion, {})
        if not row.patient and len(set(patients.values()) - {""}) > 1:
            context.findings.problems[_AMBIGUOUS_LESION].append(row.position)
        matches[row] = [i for i in patients if not row.patient or patients[i] in ("", row.patient)]
    return matches


def report_unmatched_rows(rows: list[Row], context: ScanContext) -> None:
    """Count `rows`, which match no image. Those with a label are missing images."""
    findings = context.findings
    missing: dict[str, Row] = {}
    blank = []
    for row in rows:
        if row.diagnosis in (None, UNLABELLED):
            blank.append(row.position)
        else:
            missing.setdefault(row.image or row.position, row)
    findings.add_note(f"{len(blank):,} rows have neither an image nor a label", blank, 3)
    for file in (image.file for image in context.image_index.images if not image.rows):
        if file.stem.isdigit() and file.stem[0] == "0":
            number = file.stem.lstrip("0") or "0"
            if number in missing and missing[number].table.file.source == file.source:
                example = f"{number} ({missing.pop(number).position}) for {file.parts[-1]}"
                findings.problems[_LOST_ZEROS].append(example)
    names = (f"{row.image} ({row.position})".strip() for row in missing.values())
    findings.left_out[NO_IMAGE] += sorted(names)


def attach_masks(masks: list[File], context: ScanContext) -> None:
    ambiguous: list[str] = []
    for mask in masks:
        images = context.image_index.find_by_mask(mask)
        if len(images) == 1:
            images[0].masks.append(mask)
        else:
            (ambiguous if images else context.findings.left_out[UNUSED_MASK]).append(mask.name)
    context.findings.add_note("Masks that fit several images are not used", ambiguous)


def attach_corrections(tables: list[Table], context: ScanContext) -> None:
    problems = context.findings.problems
    tables = [t for t in tables if t.columns.label_columns and "image" in t.columns.fields]
    if not tables:
        problems["corrections must be a table with the columns image_id and label."] = []
    for table in tables:
        pairs = zip(read_rows(table, context.vocabulary), table.rows, strict=True)
        indexes = table.columns.label_columns
        filled = [row for row, (_, cells) in pairs if any(cells[index] for index in indexes)]
        for row, images in _match_references(filled, context).items():
            for image in images:
                image.corrections.append(row)
            if not images:
                message = "These corrections name no image in the data. Correct or remove them"
                problems[message].append(f"{row.image} ({row.position})")


def _match_references(rows: list[Row], context: ScanContext) -> Matches:
    matches = {}
    for row in rows:
        images = context.image_index.find_by_reference(row.image, row.table.file)
        # Several matches are one image if they have an ISIC id or are augmented copies.
        if len(images) > 1 and not images[0].archive_id and not _are_copies(images):
            names = f"{images[0].file.name}, {images[1].file.name}"
            context.findings.problems[_AMBIGUOUS].append(f"{row.position} ({names})")
        else:
            matches[row] = images
    return matches


def _are_copies(images: list[SourceImage]) -> bool:
    originals = {image.original_name for image in images}
    stems = {normalize_filename(image.file.stem) for image in images}
    return len(originals) == 1 and "" not in originals and len(stems) == len(images)


def _discard_mismatches(matches: Matches, is_mismatch: Callable[[Row, Parts], bool | None]) -> None:
    """Unmatch each row whose image is missing and has the name of one in another directory.

    If all rows mismatch, the images were only moved. `is_mismatch` returns None if it can't tell.
    """
    results = {
        row: {is_mismatch(row, get_directories(file)) for file in images[0].files}
        for row, images in matches.items()
        if images and not images[0].archive_id
    }
    if any(False in result for result in results.values()):
        matches |= {row: [] for row, result in results.items() if result == {True}}


def _names_other_directory(row: Row, image_path: Parts) -> bool | None:
    parent = row.image.replace("\\", "/").rpartition("/")[0].rpartition("/")[2]
    return None if parent in (".", "") else normalize_filename(parent) != image_path[-1]
