"""Patient and lesion ids in directory and file names, for images that have none in a table."""

import re
from collections import Counter, defaultdict

from melaflow.sources.columns import FROM_DIRECTORY, NO_COLUMN, Columns
from melaflow.sources.filenames import MONTH, normalize_filename
from melaflow.sources.findings import Findings
from melaflow.sources.image_index import SourceImage
from melaflow.sources.labels import normalize_label
from melaflow.sources.parquet_images import MEMBER_LOCATION
from melaflow.sources.rows import Row
from melaflow.sources.scan_context import ScanContext
from melaflow.sources.tables import Table

_AMBIGUOUS_DIRECTORIES = (
    "These images are in many small directories, which may be patients or lesions. Set "
    "patient_column=folder if they are, or patient_column=none"
)
_ID_IN_NAME = {
    role: re.compile(rf"(?<![a-z0-9])({words})[ _-]?(id|no|nr)?[ _-]?0*(?P<number>\d+)")
    for role, words in {
        "patient": r"pa[tcz]iente?|pat|pt(?=[ _-]?\d\d)|subject|participant",
        "lesion": "lesion|case",
    }.items()
}
# Dates, months, and the numbered directories of a camera's card.
_CHRONOLOGICAL = re.compile(
    r"(19[89]|20[0-4])\d([-_. ]?[01]\d([-_. ]?[0-3]\d)?)?|dcim|[1-9]\d\d[a-z_]{5}|"
    rf"[\W\d_]*({MONTH})[\W\d_]*",
    re.IGNORECASE,
)
_MIN_DIRECTORY_COUNT = 6
_MAX_IMAGES_PER_DIRECTORY = 30


def attach_path_ids(images: list[SourceImage], context: ScanContext) -> None:
    """Add a Row with the id that each image's path contains, or refuse if that is ambiguous."""
    configured = {
        "patient": normalize_label(context.settings.patient_column),
        "lesion": normalize_label(context.settings.lesion_column),
    }
    # The ISIC Archive's images have their ids in tables, and a Parquet file has no directories.
    images = [image for image in images if not image.has_patient and not image.archive_id]
    images = [image for image in images if not MEMBER_LOCATION.fullmatch(image.file.location)]
    names, findings = _find_subject_names(images, context), context.findings
    for role, setting in configured.items():
        if setting == NO_COLUMN:
            continue
        count = 0
        for image in images:
            value = names.get(image) if setting == FROM_DIRECTORY else _find_id(image, role)
            if value and not any(getattr(row, role) for row in image.rows):
                row = Row(Table(image.file, Columns([]), []), number=0, image="", diagnosis=None)
                setattr(row, role, normalize_filename(value))
                image.rows.append(row)
                count += 1
        if count:
            findings.notes.append(f"The {role} of {count:,} images is read from their paths.")
    if not set(configured.values()) & {NO_COLUMN, FROM_DIRECTORY}:
        _check_directories(names, findings)


def _find_id(image: SourceImage, role: str) -> str:
    """Return the id in the image's path. A lesion's includes its directory's path."""
    file = image.file
    # melanoma/lesion1.jpg and nevus/lesion1.jpg are counters within their directories.
    names = [*file.parts[1:-1], file.stem] if role == "patient" else file.parts[1:-1]
    for depth, name in enumerate(names):
        if match := _ID_IN_NAME[role].search(normalize_filename(name)):
            parents = [] if role == "patient" else names[:depth]
            return "/".join([*parents, f"{role} {match['number']}"])
    return ""


def _find_subject_names(images: list[SourceImage], context: ScanContext) -> dict[SourceImage, str]:
    """Return each image's directory name at the level that is most likely the patient's.

    That is the outermost level with many names, not counting class directories and dates.
    """
    levels: dict[int, dict[int, dict[SourceImage, str]]] = defaultdict(lambda: defaultdict(dict))
    for image in images:
        file = image.file
        class_directory = context.directories.find_directory(file)
        class_name = class_directory[1][-1] if class_directory else None
        names = [n for n in file.parts[1:-1] if n != class_name and not _CHRONOLOGICAL.fullmatch(n)]
        for depth, name in enumerate(names):
            levels[file.source][depth][image] = name
    directories: dict[SourceImage, str] = {}
    for by_depth in levels.values():
        directories |= max(
            by_depth.values(), key=lambda level: min(len(set(level.values())), _MIN_DIRECTORY_COUNT)
        )
    return directories


def _check_directories(directories: dict[SourceImage, str], findings: Findings) -> None:
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for image, name in directories.items():
        if not image.has_ids:
            counts[image.file.source][name] += 1
    for sizes in counts.values():
        count = len(sizes)
        if _MIN_DIRECTORY_COUNT <= count < sizes.total() <= _MAX_IMAGES_PER_DIRECTORY * count:
            findings.problems[_AMBIGUOUS_DIRECTORIES] += [f"{name}/" for name in sizes]
