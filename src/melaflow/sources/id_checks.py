"""Checks for patient and lesion ids that could be read in two ways, giving different groups."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby, pairwise

from melaflow.sources.columns import ID_WORD, NO_COLUMN, PATIENT_WORD, rank_column_name
from melaflow.sources.findings import Findings
from melaflow.sources.labels import Vocabulary, normalize_label, split_words
from melaflow.sources.layouts import join_patterns
from melaflow.sources.rows import Row, get_field_values
from melaflow.sources.scan_context import ScanContext
from melaflow.sources.tables import Table

_UNREAD_COLUMN = (
    "These columns are not read, but their repeated values look like the ids of patients or "
    "lesions. Name the column with patient_column or lesion_column, or set patient_column=none"
)
_NOT_FILLED_DOWN = (
    "These id columns seem to be filled in only on the first row of each patient or lesion. "
    "Repeat the id on every row, and write 'unknown' where there is none"
)
_SPELLING_VARIANTS = (
    "These ids differ only in leading zeros or punctuation. Spell one patient or lesion in one "
    "way, or give different ones clearly different ids"
)
_ROUNDED_IDS = (
    "These ids were rounded to scientific notation by a spreadsheet. Export the column as text"
)
_PERSON_WORD = re.compile(
    f"{PATIENT_WORD}.*|pat|pt|subj(ect)?|participant|person|individual|client|donor|mrn|"
    "(sur|last|full|nach)name|initials|dob|birthdate|geburtsdatum"
)
_ATTRIBUTE_WORD = re.compile(
    "annotat.*|reviewer|rater|reader|doctor|physician|dermatologist|clinician|operator|by|batch|"
    "k?fold|split|set|class|label|category|target|diagnos.*|dx|icd.*|snomed|morph.*|type|device|"
    "camera|scope|project|site|location|region|cent(er|re)|country|city|zip|post(al|code)?|"
    "licen[cs]e|age|sex|gender|size|width|height|weight|diam.*|area|pixels?|mm|count|score|scale|"
    "grade|stage|year|month|day|date|time|at|colou?r|skin|tone|history|hx|notes?|comments?|"
    r"description|version|tfrecord|image|img|photo|frame|view|md5|sha\d*|checksum"
)
_KEY_WORD = re.compile(rf"{ID_WORD}|hash(ed)?|md5|sha\d*")
# Such as caseid, but no ordinary word that ends in "id", such as liquid or spitzoid.
_ID_NAME = re.compile(rf"{ID_WORD}|(?!.*(liqu|flu|val|sol|lip|rap|hybr|morb|o)id$).*id")
_LONG_FRACTION = re.compile(r"-?\d*[.,]\d{4,}(e-?\d+)?")
_TUMOR_STAGE = re.compile(r"p?t(is|[0-4x][a-d]?)", re.IGNORECASE)
_CODE = re.compile(r"(?=.*\d)(?=.*[^\W\d])[\w-]+|0\d+")
_DATE_OR_DECIMAL = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?|-?\d*[.,]\d+(e-?\d+)?")
_DITTO = re.compile(r"[\"”″〃]|''|-\"-|ditto|dito|idem|same( as above)?|as above|s\.o\.", re.I)
_OPTIONAL_ID = re.compile(join_patterns("optional_id"))
_MIN_DISTINCT_IDS = 4
_MIN_DISTINCT_RUNS = 8
# Scores and scales seldom have this many steps.
_MIN_SERIAL_COUNT = 12
_MAX_ROWS_PER_ID = 30


def check_unread_columns(table: Table, context: ScanContext) -> None:
    """Refuse a column that is not read although it would join images that are now separate."""
    columns, setting = table.columns, context.settings.patient_column
    is_configured = normalize_label(setting) == NO_COLUMN or columns.find_index(setting) is not None
    if "image" not in columns.fields or is_configured:
        return
    for index in columns.unassigned:
        name = columns.header[index]
        is_eligible = "patient" not in columns.fields or rank_column_name("patient", name) in (0, 1)
        if is_eligible and _looks_like_ids(table, index) and _joins_groups(table, index, context):
            context.findings.problems[_UNREAD_COLUMN].append(f"{name!r} in {table.file.name}")


def _joins_groups(table: Table, index: int, context: ScanContext) -> bool:
    """Return whether column `index` has one value for images whose known ids differ."""
    find_images = context.image_index.find_by_reference
    references = table.get_values(table.columns.fields["image"])
    values = (get_field_values(table, column) for column in (index, "patient", "lesion"))
    first_groups: dict[str, str] = {}
    for reference, value, patient, lesion in zip(references, *values, strict=True):
        group = patient or lesion or reference
        if not value or first_groups.setdefault(value, group) == group:
            continue
        images = find_images(reference, table.file)
        has_patient = any(r.patient and r.table is not table for i in images for r in i.rows)
        if images and not has_patient and (value.isdigit() or not find_images(value, table.file)):
            return True
    return False


def _looks_like_ids(table: Table, index: int) -> bool:
    name = table.columns.header[index]
    words = split_words(name) or [""]
    if rank_column_name("patient", name) is not None:
        return True
    is_birth_date = {"birth", "date"} <= set(words)
    is_person_id = any(map(_PERSON_WORD.fullmatch, words)) and any(map(_KEY_WORD.fullmatch, words))
    if any(map(_ATTRIBUTE_WORD.fullmatch, words)) and not (is_birth_date or is_person_id):
        return False
    values = [value for value in get_field_values(table, index) if value]
    distinct = set(values)
    if len(distinct) < _MIN_DISTINCT_IDS or all(map(_TUMOR_STAGE.fullmatch, distinct)):
        return False
    if sum(1 for value in distinct if _LONG_FRACTION.fullmatch(value)) > len(distinct) / 2:
        return False
    if any(map(Vocabulary().parse_diagnosis, sorted(distinct)[:1000])):
        return False
    if is_birth_date or is_person_id or words == ["name"] or _PERSON_WORD.fullmatch(words[-1]):
        return True
    has_id_name = _ID_NAME.fullmatch(words[-1]) or words[0] == "id"
    is_measurement = not has_id_name and any(map(_DATE_OR_DECIMAL.fullmatch, distinct))
    if is_measurement or _varies_in_sex(table, index):
        return False
    if any(map(_PERSON_WORD.fullmatch, words)) and any(map(str.isdigit, values[0])):
        return True
    if len(values) > _MAX_ROWS_PER_ID * len(distinct):
        return False
    return bool(has_id_name) or all(map(_CODE.fullmatch, distinct)) or _repeats_like_ids(values)


def _repeats_like_ids(values: list[str]) -> bool:
    """Return whether values repeat often, and are adjacent, long numbers or serial numbers."""
    distinct = set(values)
    if len(distinct) > 0.9 * len(values):
        return False
    if sum(1 for _ in groupby(values)) == len(distinct) >= _MIN_DISTINCT_RUNS:
        return True
    if not all(re.fullmatch(r"\d{1,18}", value) for value in distinct):
        return False
    numbers = sorted(map(int, distinct))
    return numbers[0] >= 10_000 or len(numbers) >= max(_MIN_SERIAL_COUNT, 0.8 * numbers[-1])


def _varies_in_sex(table: Table, index: int) -> bool:
    """Return whether many values occur with two sexes, as no patient id does."""
    pairs = zip(get_field_values(table, index), get_field_values(table, "sex"), strict=True)
    distinct = {(value, normalize_label(sex)[:1]) for value, sex in pairs if value and sex}
    sex_counts = Counter(value for value, _ in distinct)
    return sum(count > 1 for count in sex_counts.values()) > 0.1 * len(sex_counts)


def check_id_columns(table: Table, findings: Findings) -> None:
    """Refuse id columns that are not filled down, or that a spreadsheet has rounded."""
    for role in ("patient", "lesion"):
        if (index := table.columns.fields.get(role)) is None:
            continue
        values = table.get_values(index)
        example = f"{table.columns.header[index]!r} in {table.file.name}"
        if any(map(_DITTO.fullmatch, set(values))) or _is_filled_on_first_rows(values):
            findings.problems[_NOT_FILLED_DOWN].append(example)
        if rounded := [v for v in values if re.fullmatch(r"\d([.,]\d{1,5})?[Ee]\+\d\d", v)]:
            findings.problems[_ROUNDED_IDS].append(f"{rounded[0]} under {example}")


def _is_filled_on_first_rows(values: list[str]) -> bool:
    ids = [value for value in values if value]
    if not values[0] or len(ids) == len(values) or _OPTIONAL_ID.fullmatch(values[0]):
        return False
    # An id that is typed on two adjacent rows shows that blanks do not mean "as above".
    if any(a and a == b for a, b in pairwise(values)) or len(set(ids)) < 0.8 * len(ids):
        return False
    gap_count = sum(bool(a and not b) for a, b in pairwise(values))
    return gap_count >= max(2, len(ids) / 3)


def check_id_spellings(rows: Iterable[tuple[str, Row]], findings: Findings) -> None:
    """Refuse ids such as 00001 and 1 within one source. `rows` are pairs of source and row."""
    spellings: dict[tuple[object, ...], dict[str, Row]] = defaultdict(dict)
    for source, row in rows:
        if value := row.patient or row.lesion:
            spellings[source, bool(row.patient), _normalize_id(value)].setdefault(value, row)
    for variants in spellings.values():
        if len(variants) > 1:
            examples = (f"{value!r} ({row.position})" for value, row in variants.items())
            findings.problems[_SPELLING_VARIANTS].append(" and ".join(examples))


def _normalize_id(value: str) -> tuple[str, ...]:
    # Separators distinguish short ids such as 1-11 and 11-1, and only format long numbers.
    if re.fullmatch(r"(\d[ ./-]?){8,}", value):
        value = re.sub(r"\D", "", value)
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\W\d_]+", value))
