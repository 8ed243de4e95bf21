"""Recognises outputs that have no checksum, such as those of melaflow 0.1, by their exact form."""

import ast
import csv
import hashlib
import io
import json
import re
import struct
from pathlib import Path, PurePosixPath

_PAGE_START = (
    '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta name="viewport"'
)
_PAGE_TITLE = re.compile(r"<title>[^<]*( · [^<]+| on other data) · melaflow</title>")
_PAGE_END = (
    "<footer>melaflow is a research tool, not a medical device. An image that is not flagged for "
    "melanoma may still show a melanoma or another cancer.</footer>\n</main>\n</body>\n</html>"
)
_INPUT_COMMENT = re.compile(r"^#    (\w+): \w+ \[Default: (.*)\]\n", re.MULTILINE)
# `_compute_pipeline_digest` of the training and the ablation pipeline of melaflow 0.1.
_PIPELINE_DIGESTS = (
    "382d997e9def4dfe63ef3855fa27eb3e17cd9682f6d7b6b9de752222ce2d0598",
    "11797be2b9bc5af12085d947a9331ab617aef3db511f6993240942a59bc535dc",
)
_SCORES_HEADER = "path,image_id,probability,flagged,error,unfamiliar"
_SCORES_COLUMNS = _SCORES_HEADER.split(",")
"""Those of release 0.1. Later releases append `run` and `threshold`."""
_BOOLEANS = ("False", "True")


def is_page(path: Path) -> bool:
    """Whether `path` starts, is titled and ends as a page of `compare` or `evaluate` in 0.1."""
    text = _read_text(path, _PAGE_START)
    return text.endswith(_PAGE_END) and bool(_PAGE_TITLE.search(text))


def is_pipeline(path: Path) -> bool:
    """Whether `path` is what `compile` in 0.1 writes for some settings and image."""
    import yaml

    try:
        text = _read_text(path, "# PIPELINE DEFINITION\n")
        return _compute_pipeline_digest(text) in _PIPELINE_DIGESTS
    except (yaml.YAMLError, ValueError, SyntaxError, LookupError, TypeError, AttributeError):
        return False


def is_scores(path: Path) -> bool:
    """Whether each cell is as `predict` formats it, and one threshold explains every flag."""
    text = _read_text(path, _SCORES_HEADER)
    try:
        rows, rewritten = _parse_csv(text), io.StringIO()
        csv.writer(rewritten, lineterminator="\n").writerows(rows)
        width = len(_SCORES_COLUMNS)
        header, *rows = rows
        if (
            rewritten.getvalue() != text
            or header not in (_SCORES_COLUMNS, [*_SCORES_COLUMNS, "run", "threshold"])
            or {len(row) for row in rows} != {len(header)}
            or len({tuple(row[width:]) for row in rows}) != 1
            or not all(_is_score_row(row[:width]) for row in rows)
        ):
            return False
    except (csv.Error, ValueError, OverflowError):
        return False
    unflagged, flagged = ([float(row[2]) for row in rows if row[3] == flag] for flag in _BOOLEANS)
    return max(unflagged, default=-1) < min(flagged, default=2)


def has_edited_scores(existing: Path, replacement: Path) -> bool:
    """Whether a row has the same path and probability in both files, but differs otherwise."""
    tables = (_parse_csv(_read_text(path, _SCORES_HEADER)) for path in (existing, replacement))
    existing_rows, new_rows = (
        {(row[0], row[2]): row[: len(_SCORES_COLUMNS)] for row in rows if row[2]} for rows in tables
    )
    return any(new_rows.get(key, row) != row for key, row in existing_rows.items())


def _read_text(path: Path, prefix: str) -> str:
    """The text of `path`, or "" unless it starts with `prefix`."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return prefix + file.read() if file.read(len(prefix)) == prefix else ""


def _parse_csv(text: str) -> list[list[str]]:
    return list(csv.reader(io.StringIO(text, newline="")))


def _is_score_row(row: list[str]) -> bool:
    """Raises ValueError for a probability that is not a number."""
    location, image_id, probability, flagged, error, is_outlier = row
    if PurePosixPath(location).stem not in (image_id, image_id.removeprefix("'")):
        return False
    if error:
        return probability == flagged == is_outlier == ""
    # The model computes in float32, which few typed or rounded decimals equal exactly.
    [float32] = struct.unpack("f", struct.pack("f", float(probability)))
    return probability == repr(float32) and flagged in _BOOLEANS and is_outlier in _BOOLEANS


def _compute_pipeline_digest(text: str) -> str | None:
    """The SHA-256 of all that doesn't depend on the options of `compile`. None if inconsistent.

    KFP writes each default twice, in a comment and in the body, and the image once for each step.
    """
    import yaml

    documents = list(yaml.safe_load_all(text))
    header = text.removesuffix(yaml.safe_dump_all(documents))
    specification = documents[0]
    parameters = specification["root"]["inputDefinitions"]["parameters"]
    defaults = {name: parameter.pop("defaultValue") for name, parameter in parameters.items()}
    commented = {name: ast.literal_eval(value) for name, value in _INPUT_COMMENT.findall(header)}
    executors = specification["deploymentSpec"]["executors"].values()
    images = {executor["container"].pop("image") for executor in executors}
    if commented != defaults or len(images) != 1:
        return None
    del specification["sdkVersion"]
    invariant = json.dumps([_INPUT_COMMENT.sub("", header), documents], sort_keys=True)
    return hashlib.sha256(invariant.encode()).hexdigest()
