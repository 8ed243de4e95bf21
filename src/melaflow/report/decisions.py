"""The label table that a review page downloads, in the form that `sources` reads.

The page's script appends a label to each row, so `label` is the last column.
"""

import csv
import io
import re
from collections import Counter
from urllib.parse import quote

from melaflow.report.escaping import escape_line
from melaflow.report.spreadsheet import escape_formula
from melaflow.sources.files import File, escape_name
from melaflow.sources.rows import UNKNOWN
from melaflow.sources.subjects import Subject

HEADER = "image_id,patient_id,lesion_id,label"
LABELS = {"melanoma": "Melanoma", "other": "Not melanoma"}
"""Each decision's caption, by the label that it writes."""
_ARCHIVE_SEPARATOR = re.compile(r"\.zip!/", re.IGNORECASE)


def list_relative_paths(files: list[File]) -> list[str]:
    """Each file's path from its source's directory down, or from higher where that isn't unique.

    A name alone wouldn't do, since cameras repeat their file names.
    """
    locations = (_ARCHIVE_SEPARATOR.sub("/", escape_name(file.location)) for file in files)
    parts = [tuple(location.split("/")) for location in locations]
    paths = {full: full[-max(2, len(f.parts)) :] for full, f in zip(parts, files, strict=True)}
    while True:
        counts = Counter(paths.values())
        if len(counts) == len(paths):
            return ["/".join(paths[full]) for full in parts]
        paths |= {full: full[-len(p) - 1 :] for full, p in paths.items() if counts[p] > 1}


def format_row_prefix(path: str, subject: Subject) -> str:
    """The CSV cells of an image before its label, with their last comma."""
    text = io.StringIO()
    ids = map(_format_id, (subject.patient, subject.lesion))
    csv.writer(text, lineterminator="").writerow([_format_path(path), *ids, ""])
    return text.getvalue()


def _format_path(path: str) -> str:
    if "\\" in path or escape_line(path) != path:
        return f"./{quote(path)}"  # A table's paths are also read as URLs.
    # An apostrophe would make the path name another file.
    return path if escape_formula(path) == path else f"./{path}"


def _format_id(value: str) -> str:
    """A blank could mean "as above", and `'-1` would be refused as a respelling of `-1`."""
    is_formula = escape_formula(value) != escape_line(value)
    return escape_line(f"id {value}" if is_formula else value or UNKNOWN)
