"""Parsing of a table's rows into the diagnosis, ids and metadata of their images."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache, lru_cache

from melaflow.sources import labels, layouts
from melaflow.sources.columns import Columns
from melaflow.sources.labels import UNLABELLED, Vocabulary, merge_diagnoses, normalize_label
from melaflow.sources.tables import Table

UNKNOWN = "unknown"
_BLANKS = {"", "na", "nan", "null", "none", "nil", "unknown", "missing", "?", "-"}
_NEGATION = re.compile(r"\b(no|non|not|kein\w*|excl\w*|negative|rule\w*|r/o|vs)\b|\?", re.I)
_IMPLIED_CLASSES = dict(layouts.list_items("implied_classes"))
_CHECK_MARKS = {"x", "X", "✓", "✔"}
_SEXES = {
    **dict.fromkeys(["m", "male", "man", "mannlich", "homme"], "male"),
    **dict.fromkeys(["f", "w", "female", "woman", "weiblich", "femme"], "female"),
}


@dataclass(frozen=True, slots=True)
class InvalidLabel:
    """A label that can't be used: an unknown `value`, or else `cells` that are inconsistent."""

    value: str | None = None
    cells: str = ""


type Label = str | InvalidLabel


@dataclass(slots=True, eq=False)
class Row:
    """`diagnosis` is None in a table without labels. Other fields are blank when not known."""

    table: Table
    number: int
    image: str
    diagnosis: Label | None
    patient: str = ""
    lesion: str = ""
    sex: str = ""
    age: float | None = None
    site: str = ""
    source: str = ""
    histology: bool = False
    modality: str = ""
    secondary_labels: tuple[tuple[str, str], ...] = ()
    """The column name and the diagnosis of each secondary label that is known."""

    @property
    def position(self) -> str:
        return f"{self.table.file.name} row {self.number}"


def get_field_values(table: Table, field: str | int) -> list[str]:
    """Return the cells of a column, given by role or index, with missing values as blanks."""
    index = table.columns.fields.get(field) if isinstance(field, str) else field
    if index is None:
        return [""] * len(table.rows)
    values = table.get_values(index)
    blanks = {v for v in set(values) if len(v) < 10 and normalize_label(v) in _BLANKS}
    return ["" if value in blanks else value for value in values]


def read_rows(table: Table, vocabulary: Vocabulary) -> list[Row]:
    columns, indexes = table.columns, table.columns.label_columns
    # In a column of class numbers, 1 need not mean melanoma.
    numbered = {i for i in columns.labels if any(map(_is_class_number, set(table.get_values(i))))}

    @cache
    def parse_labels(*values: str) -> Label:
        cells = dict(zip(indexes, values, strict=True))
        if (diagnosis := _parse_cells(cells, columns, numbered, vocabulary)) != InvalidLabel():
            return diagnosis
        marked = [index for index in cells if normalize_label(cells[index]) not in ("", "0")]
        return InvalidLabel(cells=" ".join(f"{columns.header[i]}={cells[i]}" for i in marked))

    binary = {i for i in columns.secondary_labels if labels.is_binary(table.get_values(i))}

    @cache
    def parse_secondary_labels(*values: str) -> tuple[tuple[str, str], ...]:
        return tuple(
            (columns.header[index], meaning)
            for index, value in zip(columns.secondary_labels, values, strict=True)
            if (meaning := _parse_secondary_label(value, index in binary, vocabulary))
        )

    fields = ("patient", "lesion", "sex", "age", "site", "source", "confirmation", "modality")
    image_index = columns.fields.get("image")
    return [
        Row(
            table,
            number,
            image="" if image_index is None else cells[image_index],
            diagnosis=parse_labels(*(cells[index] for index in indexes)) if indexes else None,
            patient=labels.normalize_integer(patient).casefold(),
            lesion=labels.normalize_integer(lesion).casefold(),
            sex=_SEXES.get(normalize_label(sex), ""),
            age=_parse_age(age),
            site=" ".join(unicodedata.normalize("NFKC", site).casefold().rstrip(".").split()),
            source=source,
            histology=normalize_label(confirmation).startswith(("histo", "biops", "patholog")),
            modality=modality,
            secondary_labels=parse_secondary_labels(*(cells[i] for i in columns.secondary_labels)),
        )
        for (number, cells), patient, lesion, sex, age, site, source, confirmation, modality in zip(
            table.rows, *(get_field_values(table, field) for field in fields), strict=True
        )
    ]


def _is_class_number(value: str) -> bool:
    return bool(re.fullmatch(r"[2-9]|[1-9]\d+", normalize_label(value)))


def _parse_secondary_label(value: str, is_binary: bool, vocabulary: Vocabulary) -> str | None:
    """Return the diagnosis in `value`. Free text that asserts a melanoma counts as one."""
    binary = labels.parse_binary_label(value) if is_binary else None
    meaning = vocabulary.parse_diagnosis(value) or binary
    if meaning is None and "melanom" in value.casefold() and not _NEGATION.search(value):
        return "mel"
    return None if meaning == UNLABELLED else meaning


@lru_cache(maxsize=1024)
def _parse_age(text: str) -> float | None:
    number = normalize_label(re.sub(r"\s*(\+|y\w*)$", "", text, flags=re.IGNORECASE))
    years = float(number) if re.fullmatch(r"\d+(\.\d+)?", number) else 0
    return years if 0 < years < 125 else None


def _parse_cells(
    cells: dict[int, str], columns: Columns, numbered: set[int], vocabulary: Vocabulary
) -> Label:
    """Merge the diagnoses of all label columns, which must agree on melanoma."""
    top, category, detail = (cells.get(columns.hierarchy.get(n, -1), "") for n in (1, 2, 3))
    if category:
        # Level 2 decides on melanoma, and level 3 refines the other diagnoses.
        if not (family := vocabulary.parse_diagnosis(category) or _parse_category(category)):
            return InvalidLabel(category)
        if family == UNLABELLED:
            return family
        diagnosis = merge_diagnoses([family, vocabulary.parse_diagnosis(detail) or UNLABELLED])
        # The hierarchy supersedes only the legacy column `diagnosis` and a yes or no.
        others = [cells[index] for index in columns.labels if columns.names[index] != "diagnosis"]
        others += [] if normalize_label(top) == "benign" else [top]
        known = filter(None, map(vocabulary.parse_diagnosis, others))
        return diagnosis if diagnosis and merge_diagnoses([diagnosis, *known]) else InvalidLabel()
    results = [_parse_one_hot(cells, columns, vocabulary)] if columns.one_hot else []
    for index in columns.labels:
        if vocabulary.get_mapping(value := cells[index]) == UNLABELLED:
            return UNLABELLED
        results.append(vocabulary.parse_label(value, index not in numbered) or InvalidLabel(value))
    if detail:
        results.append(vocabulary.parse_label(detail) or InvalidLabel(detail))
    elif diagnosis := vocabulary.parse_diagnosis(top):
        results.append(diagnosis)
    invalid = next((result for result in results if isinstance(result, InvalidLabel)), None)
    return invalid or merge_diagnoses(map(str, results)) or InvalidLabel()


def _parse_category(name: str) -> str | None:
    rules = layouts.list_items("categories")
    return next((code for pattern, code in rules if re.search(pattern, name, re.I | re.S)), None)


def _parse_one_hot(cells: dict[int, str], columns: Columns, vocabulary: Vocabulary) -> Label:
    marked = []
    for index in [*columns.one_hot, *columns.unknown_classes]:
        name, value = columns.header[index], cells[index]
        binary = "mel" if value in _CHECK_MARKS else labels.parse_binary_label(value)
        if value and binary is None:
            return InvalidLabel()
        if binary == "mel":
            diagnosis = vocabulary.parse_diagnosis(name) or columns.one_hot.get(index)
            if not (diagnosis := diagnosis or vocabulary.parse_label(name)):
                return InvalidLabel(name)
            marked.append(diagnosis)
    if marked:
        return merge_diagnoses(marked) or InvalidLabel()
    classes = frozenset(columns.one_hot.values())
    if {"nv", "other"} & classes or not all(cells[index] for index in columns.one_hot):
        return UNLABELLED
    return _IMPLIED_CLASSES.get(classes, "other")
