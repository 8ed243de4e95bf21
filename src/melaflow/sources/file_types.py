"""Classification of files as images and masks, by name and else by content."""

import re
from collections import defaultdict
from functools import lru_cache

import numpy as np

from melaflow.errors import UnreadableFile
from melaflow.images.decoder import decode_image
from melaflow.parallel import map_ordered
from melaflow.sources.filenames import Parts, normalize_stem
from melaflow.sources.files import File, FileReader
from melaflow.sources.layouts import join_patterns
from melaflow.sources.tables import TABLE_SUFFIXES

DECODABLE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
DICOM_SUFFIXES = {".dcm", ".dicom"}
# These are reported as unreadable images, so that they are not ignored silently.
_UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".avif", ".gif", ".dng", ".cr2", ".nef"}
IMAGE_SUFFIXES = DECODABLE_SUFFIXES | DICOM_SUFFIXES | _UNSUPPORTED_SUFFIXES
_MASK_NAME = re.compile(r"(.+)[_-](segmentation|mask|seg)", re.I)
_MASK_PARENT = re.compile(r"((lesion|train|test|val)[_ -])?(masks?|segmentations?)(\.zip)?", re.I)
_OVERLAY_NAME = re.compile(f".+{join_patterns('overlay_suffix')}", re.I)
_SIGNATURES = {
    ".jpg": rb"\xff\xd8\xff",
    ".png": rb"\x89PNG",
    ".tif": rb"II\*\0|MM\0\*",
    ".bmp": rb"BM....\0\0\0\0",
    ".webp": rb"RIFF....WEBP",
}
_THUMBNAIL_SIZE = 64
# A mask's two most frequent colors cover at least this fraction of its pixels.
_MIN_MASK_UNIFORMITY = 0.6


def has_image_suffix(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return f"{dot}{suffix.lower()}" in IMAGE_SUFFIXES


def is_image(file: File) -> bool:
    is_annotation = _OVERLAY_NAME.fullmatch(file.stem) or is_mask(file)
    return file.suffix in IMAGE_SUFFIXES and not is_annotation


def is_mask(file: File) -> bool:
    if file.suffix not in DECODABLE_SUFFIXES or file.is_photograph:
        return False
    return bool(_MASK_NAME.fullmatch(file.stem)) or _is_mask_directory(file.parts[:-1])


@lru_cache(maxsize=1024)
def _is_mask_directory(parts: Parts) -> bool:
    names = parts[1:][-2:]  # A source that is itself called "masks" may also hold images.
    return any(map(_MASK_PARENT.fullmatch, names)) and names[-1].casefold() != "images"


def get_image_key(file: File) -> str:
    """Return the normalized stem of an image, or of the image that a mask belongs to."""
    match = _MASK_NAME.fullmatch(file.stem) if is_mask(file) else None
    return normalize_stem(match[1] if match else file.stem)


def detect_images(files: list[File], reader: FileReader) -> None:
    """Update `files` so that `is_image` holds for each photograph, whatever its name."""
    tabular = TABLE_SUFFIXES - {""}
    untyped = [f for f in files if not (has_image_suffix(f.parts[-1]) or f.suffix in tabular)]
    suffixes = map_ordered(lambda file: _detect_suffix(file, reader), untyped)
    for file, suffix in zip(untyped, suffixes, strict=True):
        if suffix:
            file.stem, file.suffix = file.parts[-1], suffix
    unpaired = _find_unpaired_masks(files)
    results = map_ordered(lambda file: _is_photograph(file, reader), unpaired)
    for file, is_photograph in zip(unpaired, results, strict=True):
        file.is_photograph = is_photograph


def _detect_suffix(file: File, reader: FileReader) -> str:
    try:
        head = reader.read(file.location, 16)
    except UnreadableFile:
        return ""
    return next((s for s, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), "")


def _find_unpaired_masks(files: list[File]) -> list[File]:
    """Return the files named as masks whose image is not found."""
    keys = defaultdict(set)
    for file in filter(is_image, files):
        keys[file.source, file.parts[:-1]].add(get_image_key(file))
    all_keys = set().union(*keys.values())
    return [
        file
        for file in filter(is_mask, files)
        if get_image_key(file) not in keys.get((file.source, file.parts[:-1]), all_keys)
        and not _is_mask_directory(file.parts[:-1])
    ]


def _is_photograph(file: File, reader: FileReader) -> bool:
    try:
        pixels = decode_image(reader.read(file.location), _THUMBNAIL_SIZE)
    except UnreadableFile:
        return False
    _, counts = np.unique(pixels.reshape(-1, 3) @ [65536, 256, 1], return_counts=True)
    return bool(np.sort(counts)[-2:].sum() < _MIN_MASK_UNIFORMITY * counts.sum())
