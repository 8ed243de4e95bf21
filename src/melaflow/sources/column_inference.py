"""The role of each column of a table, as far as its cells determine it."""

import re

from melaflow.sources import labels, layouts
from melaflow.sources.columns import list_layout_roles, rank_column_name
from melaflow.sources.file_types import has_image_suffix
from melaflow.sources.image_index import SourceImage
from melaflow.sources.labels import UNLABELLED, Vocabulary, normalize_label, parse_binary_label
from melaflow.sources.modality import is_modality
from melaflow.sources.scan_context import ScanContext
from melaflow.sources.tables import Table

_AMBIGUOUS_IMAGE_COLUMN = (
    "These columns name different images in the same row. Choose one with image_column"
)
# Ranks in FIELD_PATTERNS["image"]. Lower ranks are explicit names such as image_id.
_GENERIC_RANK = 3
_ROW_INDEX_NAME = re.compile(r"|index|idx|row(no|nr|number)?|unnamed\d+")
_DIAGNOSIS_NAME = re.compile(r"diagnos|dx|histo|patholog|label|biopsy|class|choice|befund|disease")
# Columns that mention a diagnosis without stating this lesion's confirmed one.
_UNRELATED_NAME = re.compile(
    r"history|hx|family|previous|prior|pred|differential|ddx|model|suspect|suspicion|referr|"
    r"clinical|provisional|presum|tentative|working|impression|verdacht"
)
_BINARY_LABEL_NAME = re.compile(
    r"(?!target$)(?=.*(melanom|label|target))(melanoma?|label|target|is|has|final|corrected|"
    r"revised|new|old|true|binary|consensus|histo(logy)?|v?\d+|y(es)?no?)+|"
    r"(confirmed)?melanoma(confirmed)?"
)


def infer_columns(table: Table, context: ScanContext) -> None:
    """Complete `table.columns`. A table that describes no image ends without an image column."""
    columns, settings, fields = table.columns, context.settings, table.columns.fields
    # A column called "lesion" may hold the diagnosis.
    is_inferred = fields.get("lesion") not in (None, columns.find_index(settings.lesion_column))
    if is_inferred and _holds_diagnoses(table, fields["lesion"], Vocabulary()):
        del fields["lesion"]
    # A column called "clinic" may hold the clinical photograph's path, as in Derm7pt.
    if "source" in fields and any(map(has_image_suffix, table.sample_values(fields["source"]))):
        del fields["source"]
    is_configured = columns.find_index(settings.image_column) is not None
    conflicts = [] if is_configured else _select_image_column(table, context)
    for index in columns.unassigned:
        if columns.names[index] == "type" and any(map(is_modality, table.sample_values(index))):
            fields.setdefault("modality", index)
    if columns.find_index(settings.label_column) is None:
        _discard_non_labels(table)
        _find_unknown_classes(table, context.vocabulary)
        columns.secondary_labels = [
            i for i in columns.unassigned if _is_secondary_label(table, i, context.vocabulary)
        ]
    if conflicts and len(columns.used) > 1:
        names = " and ".join(repr(columns.header[i]) for i in [fields["image"], *conflicts])
        context.findings.problems[_AMBIGUOUS_IMAGE_COLUMN].append(f"{names} in {table.file.name}")


def _select_image_column(table: Table, context: ScanContext) -> list[int]:
    """Assign the column that names the image files. Return the columns that contradict it."""
    columns = table.columns
    named_index = columns.fields.pop("image", None)
    ranks = {index: rank_column_name("image", name) for index, name in enumerate(columns.header)}
    matches = {index: _match_column(table, index, context) for index in columns.unassigned}
    counts = {index: len(set(filter(None, images))) for index, images in matches.items()}

    def is_candidate(index: int) -> bool:
        if ranks[index] is not None:
            return True
        # An image name in the header position means that the table has no header.
        if context.image_index.find_by_reference(columns.header[index], table.file):
            return False
        if not _is_numeric(values := table.sample_values(index)):
            return 2 * sum(map(bool, matches[index])) >= sum(map(bool, values))
        # Numbers match numbered files by chance. They count only as an alternative to a bare `id`.
        is_alternative = named_index is not None and counts[index] >= 0.9 * counts[named_index] > 0
        return is_alternative and not _ROW_INDEX_NAME.fullmatch(columns.names[index])

    def has_conflict(first: int, second: int) -> bool:
        pairs = zip(matches[first], matches[second], strict=True)
        return any(a and b and a is not b for a, b in pairs)

    candidates = [index for index in matches if counts[index] and is_candidate(index)]
    if not candidates:
        if (index := _select_unmatched_column(table, named_index, context)) is not None:
            columns.fields["image"] = index
        return []
    candidates = [i for i in candidates if 2 * counts[i] >= max(counts[c] for c in candidates)]
    # A full file name beats a bare id, and a column called image_id beats one called id.
    with_suffix = [i for i in candidates if any(map(has_image_suffix, table.sample_values(i)))]
    candidates = with_suffix or candidates
    candidates = [i for i in candidates if ranks[i] in range(_GENERIC_RANK)] or candidates
    best, *others = sorted(candidates, key=lambda i: (-counts[i], ranks[i] is None, ranks[i] or 0))
    columns.fields["image"] = best
    return [index for index in others if has_conflict(best, index)]


def _select_unmatched_column(table: Table, named: int | None, context: ScanContext) -> int | None:
    """Return the column `named` although its images are missing, or one of patient ids."""
    columns, parse = table.columns, context.vocabulary.parse_diagnosis
    if named is not None:
        is_generic = rank_column_name("image", columns.header[named]) == _GENERIC_RANK
        values = {v for index in columns.label_columns for v in table.sample_values(index) if v}
        has_labels = any(parse(v) or parse_binary_label(v) for v in values)
        is_ambiguous = any(_match_column(table, named, context))
        if is_ambiguous or not is_generic or (has_labels and "lesion" not in columns.fields):
            return named
    index = columns.fields.get("patient")
    if index is None or _is_numeric(table.sample_values(index)):
        return None
    return index if any(_match_column(table, index, context)) else None


def _match_column(table: Table, index: int, context: ScanContext) -> list[SourceImage | None]:
    """Return, for each sampled row, the first image that its cell in column `index` names."""
    values = table.sample_values(index)
    images = {v: context.image_index.find_by_reference(v, table.file) for v in set(values)}
    return [images[value][0] if images[value] else None for value in values]


def _is_numeric(values: list[str]) -> bool:
    return all(value.isdigit() for value in values if value)


def _holds_diagnoses(table: Table, index: int, vocabulary: Vocabulary) -> bool:
    """Return whether most filled cells are known diagnoses, not all of them `other`."""
    values = [value for value in table.sample_values(index) if not _is_numeric([value])]
    diagnoses = [code for code in map(vocabulary.parse_diagnosis, values) if code != UNLABELLED]
    known = list(filter(None, diagnoses))
    return 2 * len(known) >= len(diagnoses) and bool(set(known) - {"other"})


def _discard_non_labels(table: Table) -> None:
    columns, markers = table.columns, list(table.columns.names)
    if "modality" in columns.fields:
        markers += map(normalize_label, table.sample_values(columns.fields["modality"]))
    for name, pattern in layouts.list_items("non_labels"):
        if any(re.match(pattern, marker) for marker in markers):
            columns.labels = [index for index in columns.labels if columns.names[index] != name]


def _find_unknown_classes(table: Table, vocabulary: Vocabulary) -> None:
    """Add the 0/1 columns that complete a one-hot encoding, whatever their names."""
    columns, header = table.columns, table.columns.header
    melanoma = {i: "mel" for i in columns.labels if vocabulary.parse_diagnosis(header[i]) == "mel"}
    if not (known := columns.one_hot or melanoma):
        return
    for index in columns.unassigned:
        is_unrelated = _UNRELATED_NAME.search(columns.names[index])
        if is_unrelated or not labels.is_binary(table.sample_values(index)):
            continue
        name = header[index]
        is_suspect = labels.may_be_melanoma(name) or vocabulary.get_mapping(name) == "mel"
        marked_rows = [row for _, row in table.rows if parse_binary_label(row[index]) == "mel"]
        # A class excludes the other classes, and an attribute such as "biopsied" does not.
        # "Melanoma, ulcerated" overlaps the melanoma column, and is a class only if it exceeds it.
        overlaps = [any(parse_binary_label(row[i]) == "mel" for i in known) for row in marked_rows]
        if overlaps and (not all(overlaps) if is_suspect else len(known) > 1 and not any(overlaps)):
            columns.unknown_classes.append(index)
    if columns.unknown_classes:
        columns.one_hot = known
        columns.labels = [index for index in columns.labels if index not in known]


def has_diagnosis_name(name: str) -> bool:
    return bool(_DIAGNOSIS_NAME.search(normalize_label(name)))


def _is_secondary_label(table: Table, index: int, vocabulary: Vocabulary) -> bool:
    name, normalized = table.columns.header[index], table.columns.names[index]
    is_detail = table.columns.hierarchy and "label_detail" in list_layout_roles(normalized)
    if is_detail or any(map(_UNRELATED_NAME.match, labels.split_words(name))):
        return False
    if _BINARY_LABEL_NAME.fullmatch(normalized) and labels.is_binary(table.sample_values(index)):
        return True
    if has_diagnosis_name(name):
        return any(
            vocabulary.parse_diagnosis(value) not in (None, UNLABELLED)
            or "melanom" in value.casefold()
            for value in set(table.get_values(index))
            if not _is_numeric([value])
        )
    return _holds_diagnoses(table, index, vocabulary)
