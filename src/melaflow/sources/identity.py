"""The source of each image, and the links that join it to other images of its patient or lesion.

Equal ids in two sources are one patient, unless they are serial numbers that each source assigned
independently.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from melaflow.settings import DataSettings
from melaflow.sources.connected_components import find_components
from melaflow.sources.files import File
from melaflow.sources.findings import Findings
from melaflow.sources.id_checks import check_id_spellings
from melaflow.sources.image_index import SourceImage
from melaflow.sources.links import PATIENT_IDS_REMEDY, add_scope, hash_id, overlap_mostly
from melaflow.sources.rows import Row
from melaflow.sources.source_names import find_nearest_file, name_sources

_SERIAL_NUMBER = re.compile(r".*?(\d{1,12})\D{0,2}", re.DOTALL)
_MAX_SMALL_NUMBER = 9999
_MIN_SERIAL_DENSITY = 0.05
# Unrelated patients differ in sex about half of the time, and one patient's rows hardly ever do.
_MAX_SEX_MISMATCH_RATE = 0.2
_MIN_PATIENTS_OF_EACH_SEX = 5


class Identity(NamedTuple):
    source: str
    links: list[str]


class _IdCell(NamedTuple):
    kind: str
    value: str
    link: str
    source: str
    row: Row
    image: SourceImage


@dataclass
class _Numbering:
    """One source's serial ids, with the images and sexes that each has."""

    images: dict[str, set[SourceImage]] = field(default_factory=lambda: defaultdict(set))
    sexes: dict[str, str] = field(default_factory=dict)
    is_named_clinic: bool = False
    """Whether a column called clinic or hospital names this source."""


def resolve_identities(
    images: list[SourceImage], settings: DataSettings, findings: Findings
) -> dict[SourceImage, Identity]:
    """Sources whose numbering is ambiguous are added to `findings` as a problem."""
    names = name_sources(images, settings)
    cells = _list_id_cells(images, names)
    check_id_spellings(((cell.source, cell.row) for cell in cells), findings)
    scoped = _select_scoped_cells(cells, settings.patient_ids)
    if settings.patient_ids == "per_source":
        scopes = {cell.source: cell.source for cell in scoped}
    else:
        scopes = _merge_numberings(scoped, findings)

    identities = {}
    for image in images:
        source = names[min(image.files, key=lambda file: file.source)]
        links = [hash_id("isic", image.archive_id)] if image.archive_id else []
        if image.original_name:
            links.append(hash_id("name", f"{source}/{image.original_name}"))
        identities[image] = Identity(source, links)
    scoped_cells = set(scoped)
    for cell in cells:
        link = add_scope(cell.link, scopes[cell.source]) if cell in scoped_cells else cell.link
        identities[cell.image].links.append(link)
    return {i: Identity(source, sorted(set(links))) for i, (source, links) in identities.items()}


def _count_patients(rows: Iterable[tuple[Hashable, Row]]) -> Counter[tuple[Hashable, str]]:
    """Count the distinct patients of each (scope, lesion id). `rows` are (scope, row) pairs.

    A lesion id that two patients share may be one lesion filed twice, and links them. It is a
    per-patient counter if more patients share it, or if its table has several such numbers.
    """
    triples = {(scope, row.lesion, row.patient) for scope, row in rows if row.patient}
    return Counter((scope, lesion) for scope, lesion, _ in triples)


def discard_reused_lesion_numbers(matches: dict[Row, list[SourceImage]]) -> None:
    """Blank the lesion numbers that a table repeatedly gives to two patients, as in PAD-UFES-20."""
    counts = _count_patients((row.table, row) for row in matches if row.lesion.isdigit())
    reuse_counts = Counter(table for (table, _), count in counts.items() if count > 1)
    for row, images in matches.items():
        if row.patient and reuse_counts[row.table] > 1 and counts[row.table, row.lesion] > 1:
            for other in [r for image in images for r in image.rows if r.lesion == row.lesion]:
                other.lesion = ""


def _list_id_cells(images: list[SourceImage], names: dict[File, str]) -> list[_IdCell]:
    rows = [(names[find_nearest_file(i, r.table.file)], r, i) for i in images for r in i.rows]
    patient_counts = _count_patients((source, row) for source, row, _ in rows)
    cells = []
    for source, row, image in rows:
        is_index = patient_counts[source, row.lesion] > 2 and image.has_patient
        for kind, value in (("patient", row.patient), ("lesion", "" if is_index else row.lesion)):
            if value:
                cells.append(_IdCell(kind, value, hash_id(kind, value), source, row, image))
    return cells


def _select_scoped_cells(cells: list[_IdCell], patient_ids: str) -> list[_IdCell]:
    """The cells whose ids may be unique only within a source. The ISIC Archive's are global."""
    local = [cell for cell in cells if not cell.image.archive_id and patient_ids != "shared"]
    if patient_ids == "per_source":
        return local
    values = defaultdict(set)
    for cell in local:
        values[cell.source, cell.kind].add(cell.value)
    serial = {key for key, ids in values.items() if _are_serial_numbers(ids)}
    # An id that is global in one source must stay equal to itself in the others.
    global_links = {cell.link for cell in local if (cell.source, cell.kind) not in serial}
    return [cell for cell in local if cell.link not in global_links]


def _are_serial_numbers(ids: set[str]) -> bool:
    """Whether most ids end in a small number, or in numbers that nearly fill their range."""
    numbers = sorted(int(match[1]) for text in ids if (match := _SERIAL_NUMBER.fullmatch(text)))
    if len(numbers) <= len(ids) / 2 or any(len(text) >= 32 for text in ids):  # UUIDs and hashes
        return False
    lower_half = numbers[: len(numbers) // 2 + 1]
    density = len(lower_half) / (lower_half[-1] - lower_half[0] + 1)
    return lower_half[-1] <= _MAX_SMALL_NUMBER or (len(ids) > 1 and density >= _MIN_SERIAL_DENSITY)


def _merge_numberings(cells: list[_IdCell], findings: Findings) -> dict[str, str]:
    """For each source, the first source in alphabetical order that has the same numbering."""
    numberings: dict[str, _Numbering] = defaultdict(_Numbering)
    for cell in cells:
        numbering = numberings[cell.source]
        numbering.images[cell.link].add(cell.image)
        if cell.row.sex:
            numbering.sexes[cell.link] = cell.row.sex
        if cell.row.source:
            columns = cell.row.table.columns
            name = columns.names[columns.fields["source"]]
            numbering.is_named_clinic |= name in ("clinic", "hospital")
    sources = sorted(numberings)
    results = {
        (a, b): _is_same_numbering(numberings[a], numberings[b])
        for a, b in combinations(sources, 2)
        if not numberings[a].images.keys().isdisjoint(numberings[b].images.keys())
    }
    same = [pair for pair, is_same in results.items() if is_same]
    roots = find_components([[pair for pair in same if source in pair] for source in sources])
    scopes = {source: sources[root] for source, root in zip(sources, roots, strict=True)}
    for (a, b), is_same in results.items():
        is_merged = scopes[a] == scopes[b]
        if (is_same is None and not is_merged) or (is_same is False and is_merged):
            message = f"{PATIENT_IDS_REMEDY}. These sources use the same patient or lesion numbers"
            findings.problems[message].append(f"{a} and {b}")
    return scopes


def _is_same_numbering(first: _Numbering, second: _Numbering) -> bool | None:
    """Whether an id denotes one patient in both sources. None if the data is inconclusive."""
    shared = first.images.keys() & second.images.keys()
    if any(first.images[link] & second.images[link] for link in shared):
        return True
    with_sex = first.sexes.keys() & second.sexes.keys()
    sexes = Counter((first.sexes[link], second.sexes[link]) for link in with_sex)
    mismatches = sum(count for (a, b), count in sexes.items() if a != b)
    if mismatches > max(1, _MAX_SEX_MISMATCH_RATE * sexes.total()):
        return False
    if not overlap_mostly(first.images.keys(), second.images.keys()):
        return True
    if min(sexes["male", "male"], sexes["female", "female"]) >= _MIN_PATIENTS_OF_EACH_SEX:
        return True
    return False if first.is_named_clinic and second.is_named_clinic else None
