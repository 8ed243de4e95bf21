"""The name of the source (clinic or data set) that each image comes from.

A table's source column takes precedence. Otherwise a source is a directory or zip that holds both
images and their labels: the location that was given, or one directly below it.
"""

import re
import statistics
from collections import Counter, defaultdict
from functools import cache
from itertools import takewhile

from melaflow.settings import DataSettings
from melaflow.sources.filenames import MONTH, Parts, get_common_prefix, normalize_filename
from melaflow.sources.files import File
from melaflow.sources.image_index import SourceImage
from melaflow.sources.labels import Vocabulary
from melaflow.sources.layouts import join_patterns
from melaflow.sources.tables import Table

_CLINIC_LESION_ID = re.compile(join_patterns("clinic_lesion_id"))
# Names such as train, export-2025 or batch 3 denote a part of a source.
_PART_NAME = re.compile(
    r"(?:[\W\d_]|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|holdout|fold|split|part|batch"
    r"|export|upload|download|archive|data|sets?|images?|photos?|old|new|week|[qvw](?=\d)"
    rf"|{MONTH})*"
)
# More subdirectories than this, typically with fewer images than that, are patients or visits.
_MAX_SMALL_SOURCES, _MIN_SOURCE_SIZE = 10, 20


def name_sources(images: list[SourceImage], settings: DataSettings) -> dict[File, str]:
    """The source name of each file of `images`."""
    names = _name_directories(images, settings)
    prefixes = {
        image: match[0].upper()
        for image in images
        for row in image.rows
        if image.archive_id and (match := _CLINIC_LESION_ID.match(row.lesion))
    }
    clinics = defaultdict(set)
    for image, prefix in prefixes.items():
        clinics[names[image.file]].add(prefix)
    declaring_tables = _find_declaring_tables(images)
    for image in images:
        rows = [row for row in image.rows if row.source and row.table in declaring_tables]
        is_mixed = len(clinics[names[image.file]]) > 1
        for row in sorted(rows, key=lambda row: row.source, reverse=True):
            names[find_nearest_file(image, row.table.file)] = row.source
        if declared := min((row.source for row in rows), default=""):
            if image.archive_id:  # One ISIC id is one clinic's image, in every release.
                names |= dict.fromkeys(image.files, declared)
        elif is_mixed and image in prefixes:
            names |= dict.fromkeys(image.files, prefixes[image])
    # Of several spellings of a name, the most frequent is used.
    counts = Counter(names.values())
    ascending = sorted(counts, key=lambda name: (counts[name], name))
    spellings = {normalize_filename(name): name for name in ascending}
    canonical = {name: spellings[normalize_filename(name)] for name in counts}
    return {file: canonical[name] for file, name in names.items()}


def _find_declaring_tables(images: list[SourceImage]) -> set[Table]:
    """The tables whose source column names clinics, and not a URL or a remark for each image."""
    sizes: dict[Table, Counter[str]] = defaultdict(Counter)
    for row in (row for image in images for row in image.rows if row.source):
        sizes[row.table][row.source] += 1
    return {
        table
        for table, counts in sizes.items()
        if len(counts) <= max(_MAX_SMALL_SOURCES, counts.total() / _MIN_SOURCE_SIZE)
    }


def find_nearest_file(image: SourceImage, table: File) -> File:
    """The copy of `image` that a row of `table` describes."""
    if len(image.files) == 1:
        return image.file
    return max(image.files, key=lambda file: (len(_get_common_parts(file, table)), -file.source))


def _get_common_parts(file: File, table: File) -> Parts:
    is_same_source = file.source == table.source
    return get_common_prefix(file.parts[:-1], table.parts[:-1]) if is_same_source else ()


def _name_directories(images: list[SourceImage], settings: DataSettings) -> dict[File, str]:
    vocabulary = Vocabulary(entry for entry in settings.label_map if not entry.startswith("*"))

    @cache
    def find_source_directory(parts: Parts) -> str:
        names = (part.removesuffix(".zip") for part in parts)
        above_classes = takewhile(lambda name: not vocabulary.parse_diagnosis(name), names)
        return next((name for name in above_classes if not _is_part_name(name)), "")

    by_location: dict[int, dict[File, str]] = defaultdict(dict)
    patients: dict[tuple[int, str], set[str]] = defaultdict(set)
    labelled_by_table: set[File] = set()
    for image in images:
        tables = {row.table.file for row in image.rows if row.diagnosis is not None}
        labelled_by_table.update(image.files if tables else ())
        patient = min((row.patient for row in image.rows if row.patient), default="")
        for file in image.files:
            # Without a table, the directory that holds the file is its class.
            prefixes = (_get_common_parts(file, table) for table in tables)
            directory = max(prefixes, key=len, default=file.parts[:-2])
            name = by_location[file.source][file] = find_source_directory(directory[1:])
            patients[file.source, name].add(patient)

    samples = [next(iter(files)) for files in by_location.values()]
    shallow = [f for f in samples if len(f.parts) <= 2 and f not in labelled_by_table]
    in_classes = {f for f in shallow if vocabulary.parse_diagnosis(f.parts[0].removesuffix(".zip"))}
    roots = _name_roots(samples, in_classes)
    names = {}
    for root, subdirectories in zip(roots, by_location.values(), strict=True):
        sizes = Counter(subdirectories.values())
        is_wrapper = len(sizes) == 1 and not _is_part_name(root)
        are_small = statistics.median(sizes.values()) < _MIN_SOURCE_SIZE
        are_patients = are_small and len(sizes) > _MAX_SMALL_SOURCES
        for file, name in subdirectories.items():
            is_one_patient = len(ids := patients[file.source, name]) == 1 and "" not in ids
            names[file] = root if is_wrapper or are_patients or is_one_patient or not name else name
    return names


def _name_roots(files: list[File], in_classes: set[File]) -> list[str]:
    """A name for the location of each file: its own, or its parent's where that is a class.

    Locations with equal names, such as north/export and south/export, get their parents' too.
    """
    paths = []
    for file in files:
        path = file.location.replace(".zip!/", "/").split("/")
        path = path[: len(path) - len(file.parts)]
        name = file.parts[0].removesuffix(".zip")
        paths.append(tuple(path) if file in in_classes and path[-1] else (*path, name))
    counts = Counter(path[-1] for path in set(paths))
    return ["/".join(path[-2 if counts[path[-1]] > 1 else -1 :]) for path in paths]


def _is_part_name(name: str) -> bool:
    return bool(_PART_NAME.fullmatch(name.casefold()))
