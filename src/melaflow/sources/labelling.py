"""Resolution of each image's diagnosis from corrections, tables and class directories, in order."""

from collections import defaultdict

from melaflow.sources.findings import NO_LABEL, NO_ROW, Findings, format_truncated_list
from melaflow.sources.image_index import SourceImage
from melaflow.sources.labels import UNLABELLED, merge_diagnoses
from melaflow.sources.rows import InvalidLabel, Label
from melaflow.sources.scan_context import ScanContext

_MAX_LISTED_LABELS = 500
_CONFLICT = (
    "These images are labelled both melanoma and not. Give their correct labels in a table "
    "with the columns image_id and label, as the setting corrections"
)
_INCONSISTENT_ROW = (
    "These rows have label columns that contradict each other or hold neither 0 nor 1. "
    "Correct them, or choose one column with label_column"
)
_UNKNOWN = (
    "These labels are not known. Correct them, or map each to a diagnosis with label_map, as in "
    "-p label_map=LABEL=melanoma (or =nevus, =other, =skip). The entry *=other covers every "
    "unknown label that does not resemble melanoma"
)
_SECONDARY_CONFLICT = (
    "The column {column!r} of {table} disagrees with the label about melanoma. Choose the correct "
    "column with label_column, or correct these rows"
)

# A label, and its position in the data.
type Annotation = tuple[Label, str]


def resolve_diagnoses(images: list[SourceImage], context: ScanContext) -> dict[SourceImage, str]:
    """Return the diagnosis of each image that has one. Report the others in `context.findings`."""
    candidates = [image for image in images if not all(map(context.is_mask_source, image.files))]
    annotations = _collect_annotations(candidates, context)
    by_content = defaultdict(list)
    for image in candidates:
        by_content[image.content].append(image)

    findings = context.findings
    diagnoses: dict[SourceImage, str] = {}
    unknown: dict[str, dict[str, None]] = defaultdict(dict)
    for copies in by_content.values():
        # A correction applies to every copy of the same bytes, but `skip` only to its own id.
        rows = [row for image in copies for row in image.corrections if row.diagnosis != UNLABELLED]
        corrections = [(row.diagnosis, row.position) for row in rows if row.diagnosis]
        valid = []
        for image in copies:
            is_skipped = {row.diagnosis for row in image.corrections} == {UNLABELLED}
            entries = [(UNLABELLED, "")] if is_skipped else corrections or annotations[image]
            for label, position in entries:
                if isinstance(label, InvalidLabel) and label.value is not None:
                    unknown[label.value][position] = None
                elif isinstance(label, InvalidLabel):
                    findings.problems[_INCONSISTENT_ROW].append(f"{position} ({label.cells})")
                elif label != UNLABELLED:
                    valid.append((label, image.file.stem, position))
            diagnosis = merge_diagnoses(label for label, _ in entries if isinstance(label, str))
            if diagnosis and not corrections:
                _check_secondary_labels(image, diagnosis, findings)
            if all(label == UNLABELLED for label, _ in entries):
                findings.left_out[NO_LABEL if entries else NO_ROW].append(image.file.name)
            elif diagnosis and diagnosis != UNLABELLED:
                diagnoses[image] = diagnosis
        if merge_diagnoses(label for label, _, _ in valid) is None:
            examples = (f"{stem} is {label} in {position}" for label, stem, position in valid)
            findings.problems[_CONFLICT].append(f"[{format_truncated_list(examples, 4)}]")

    if unknown:
        values = [f"{v!r} ({format_truncated_list(unknown[v], 1)})" for v in sorted(unknown)]
        findings.problems[f"{_UNKNOWN}: {format_truncated_list(values, _MAX_LISTED_LABELS)}."] = []
    return diagnoses


def _check_secondary_labels(image: SourceImage, diagnosis: str, findings: Findings) -> None:
    for row in image.rows:
        for column, secondary in row.secondary_labels:
            if merge_diagnoses([diagnosis, secondary]) is None:
                message = _SECONDARY_CONFLICT.format(column=column, table=row.table.file.name)
                findings.problems[message].append(f"row {row.number}")


def _collect_annotations(
    images: list[SourceImage], context: ScanContext
) -> dict[SourceImage, list[Annotation]]:
    classes = context.directories
    annotations: dict[SourceImage, list[Annotation]] = {image: [] for image in images}
    for image, entries in annotations.items():
        rows = [row for row in image.rows if not context.is_mask_source(row.table.file)]
        entries += [(row.diagnosis, row.position) for row in rows if row.diagnosis is not None]
    # In a directory whose images a table labels, an image without a row has no label.
    with_table = {classes.find_directory(f) for i in images if annotations[i] for f in i.files}
    for image, entries in annotations.items():
        in_table = any(label != UNLABELLED for label, _ in entries)
        for file in image.files:
            if not (directory := classes.find_directory(file)) or context.is_mask_source(file):
                continue
            position = "/".join(directory[1]) + "/"
            if directory not in with_table:
                diagnosis = classes.get_diagnosis(directory)
                entries.append((diagnosis or InvalidLabel(classes.get_label(directory)), position))
            elif in_table and (diagnosis := classes.get_confirmed_class(file)):
                entries.append((diagnosis, position))
    return annotations
