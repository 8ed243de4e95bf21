"""Normalization and parsing of file names and paths."""

import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote

from melaflow.sources.files import File
from melaflow.sources.layouts import ISIC_ID, join_patterns

MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|"
    "oct(ober)?|nov(ember)?|dec(ember)?"
)
_ISIC_ID = re.compile(rf"{ISIC_ID}(?!\d)")
_RESIZED = re.compile(f"({ISIC_ID}){join_patterns('resized_suffix')}")
_AUGMENTED = r"([_ -]+(aug(mented)?|[hv]?flip(ped)?[hv]?|mirror(ed)?|rot(ated?)?|copy)[_ -]?\d*)+"
_COPY = re.compile(f"(.+?)({join_patterns('copy_suffix')}|{_AUGMENTED})")
_URL_PREFIX = re.compile(f"^{join_patterns('url_prefix')}")
_NAME_PREFIX = re.compile(f"(?<![^/]){join_patterns('name_prefix')}(?=[^/]+$)")

type Parts = tuple[str, ...]


def normalize_filename(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def normalize_stem(stem: str) -> str:
    """Return the key under which an image with the file name `stem` is indexed."""
    key = normalize_filename(stem)
    return match[1] if (match := _RESIZED.fullmatch(key)) else key


def find_isic_id(key: str) -> str:
    """Return the ISIC Archive id contained in `key`, or an empty string."""
    return match[0] if (match := _ISIC_ID.search(key)) else ""


def find_original_key(key: str) -> str:
    """Return the key of the image that `key` is an augmented copy of, or an empty string."""
    original = key
    while match := _COPY.fullmatch(original):  # An export of an export has two suffixes.
        original = match[1]
    return "" if original == key else normalize_stem(original)


def iterate_path_candidates(reference: str) -> Iterator[str]:
    """Yield the paths that a table cell may denote: literally, as a URL, and without a prefix."""
    yield (path := reference.replace("\\", "/"))
    yield (decoded := unquote(_URL_PREFIX.sub("", path).partition("?")[0]))
    yield _NAME_PREFIX.sub("", decoded)


def get_directories(file: File) -> Parts:
    """Return the directories of `file.location`, with a zip named as its unzipped copy would be."""
    return tuple(normalize_filename(file.location).replace(".zip!/", "/").split("/")[:-1])


def list_prefixes(path: Parts) -> list[Parts]:
    """Return `path` and its ancestors, from the longest to the empty one."""
    return [path[:depth] for depth in range(len(path), -1, -1)]


def get_common_prefix(first: Parts, second: Parts) -> Parts:
    return next(prefix for prefix in list_prefixes(first) if prefix == second[: len(prefix)])
