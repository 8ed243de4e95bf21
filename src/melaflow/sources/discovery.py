"""Discovery of the sources' images, masks and tables, and of which belong together."""

import re
from typing import NamedTuple

from melaflow import events
from melaflow.errors import Refusal, UnreadableFile
from melaflow.images.dicom import DICOM_REMEDY, is_dicom
from melaflow.parallel import map_ordered
from melaflow.settings import DataSettings
from melaflow.sources import file_types, id_checks, matching
from melaflow.sources.class_directories import ClassDirectories
from melaflow.sources.files import MAX_BYTES, File, FileReader, compute_checksum
from melaflow.sources.findings import NOT_AN_IMAGE, NOT_DERMOSCOPY, Findings
from melaflow.sources.identity import discard_reused_lesion_numbers
from melaflow.sources.image_index import ImageIndex, SourceImage, compute_content_keys
from melaflow.sources.labels import Vocabulary
from melaflow.sources.modality import find_excluded_rows
from melaflow.sources.path_ids import attach_path_ids
from melaflow.sources.scan_context import ScanContext
from melaflow.sources.table_selection import TableSet, promote_secondary_labels
from melaflow.sources.tables import TABLE_SUFFIXES, Table

_IGNORED_NAME = re.compile(r"(licen[cs]e|attribution|readme)\b.*|thumbs\.db|desktop\.ini", re.I)


class Discovery(NamedTuple):
    context: ScanContext
    images: list[SourceImage]
    tables: list[Table]
    unused_tables: list[str]


def discover_files(settings: DataSettings, reader: FileReader) -> Discovery:
    """Find the images of `settings.data` and `settings.masks`, and attach their rows and masks."""
    if not settings.data:
        raise Refusal("No data was given. Set data to a directory, a zip or an s3:// prefix.")
    findings, vocabulary = Findings(), Vocabulary(settings.label_map)
    correction_files = list(reader.walk([settings.corrections])) if settings.corrections else []
    by_location = {file.location: file for file in correction_files}
    sources = reader.walk([*settings.data, *settings.masks])
    files = [file for file in sources if by_location.setdefault(file.location, file) is file]

    file_types.detect_images(files, reader)
    image_files = _select_image_files(files, reader, findings)
    masks = [file for file in files if file_types.is_mask(file) and file.size <= MAX_BYTES]
    _check_nested_zips(files, findings)
    _compute_checksums([file for file in [*image_files, *masks] if not file.checksum], reader)
    directories = ClassDirectories(image_files, vocabulary)
    index = ImageIndex(compute_content_keys(image_files, reader), directories.get_confirmed_class)
    context = ScanContext(settings, reader, vocabulary, findings, directories, index)

    table_set = TableSet(files, context)
    matches = matching.attach_rows(table_set.select_useful(), context)
    promote_secondary_labels(matches, context)
    rows = [row for row in matches if not context.is_mask_source(row.table.file)]
    excluded_rows = find_excluded_rows(rows, findings)
    unmatched_rows = [row for row in rows if not matches[row] and row not in excluded_rows]
    matching.report_unmatched_rows(unmatched_rows, context)
    matching.attach_masks(masks, context)
    if settings.corrections:
        corrections = TableSet(correction_files, context)
        corrections.report_errors(is_required=True)
        matching.attach_corrections(corrections.tables, context)

    excluded = {image for row in excluded_rows for image in matches[row]}
    findings.left_out[NOT_DERMOSCOPY] += sorted(image.file.name for image in excluded)
    images = [image for image in index.images if image not in excluded]
    tables = list(dict.fromkeys(row.table for row in matches))
    for table in tables:
        id_checks.check_id_columns(table, findings)
    for table in table_set.tables:
        id_checks.check_unread_columns(table, context)
    discard_reused_lesion_numbers(matches)
    labelled = {image for row in rows if row.diagnosis for image in matches[row]}
    labelled |= {image for image in images if directories.find_directory(image.file)}
    labelled |= {image for image in images if image.corrections}
    attach_path_ids([image for image in images if image in labelled], context)
    table_set.report_errors(is_required=False)
    used_files = {table.file for table in tables}
    _report_other_files([file for file in files if file not in used_files], context)
    return Discovery(context, images, tables, table_set.describe_unused(used_files))


def _report_other_files(files: list[File], context: ScanContext) -> None:
    """Count the files that are neither images, masks nor tables."""
    others = []
    for file in files:
        if file.suffix in file_types.IMAGE_SUFFIXES or _IGNORED_NAME.fullmatch(file.parts[-1]):
            continue
        if context.directories.contains_file(file):
            context.findings.left_out[NOT_AN_IMAGE].append(file.name)
        elif file.suffix not in TABLE_SUFFIXES:
            others.append(file.name)
    context.findings.add_note(f"{len(others):,} files are not images or tables", others, 3)


def _select_image_files(files: list[File], reader: FileReader, findings: Findings) -> list[File]:
    """DICOM files are allowed only as duplicates of other images, as on Kaggle."""
    suffixes = file_types.DICOM_SUFFIXES
    images = [file for file in files if file_types.is_image(file) and file.suffix not in suffixes]
    stems = {file.stem for file in images}
    dicom = [file for file in files if file.suffix in suffixes and file.stem not in stems]
    if not images and not dicom:
        untyped = [file for file in files if not file.suffix and file.size > 132][:20]
        dicom = [file for file in untyped if is_dicom(reader.read(file.location, 132))]
    if dicom:
        findings.problems[DICOM_REMEDY] += [file.name for file in dicom]
    return images


def _check_nested_zips(files: list[File], findings: Findings) -> None:
    unpacked = {part.removesuffix(".zip") for file in files for part in file.parts[:-1]}
    for file in files:
        if file.suffix == ".zip" and file.stem not in unpacked:
            findings.problems["These zips are inside a zip. Unzip the outer one"].append(file.name)


def _compute_checksums(files: list[File], reader: FileReader) -> None:
    def set_checksum(file: File) -> None:
        try:
            file.checksum = compute_checksum(reader.read(file.location))
        except UnreadableFile:
            file.size = -1  # The error is reported when the file is decoded.

    if files:
        with events.track_progress("Checking files", len(files)) as advance:
            for _ in map_ordered(set_checksum, files):
                advance(1)
