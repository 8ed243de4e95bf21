"""Saves overlays without replacing a user's file or the overlay of another image."""

import hashlib
import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from melaflow.store.directory import write_atomically

_CHECKSUM_KEY = "melaflow-sha256"


def save_overlay(overlay: np.ndarray, pixels: np.ndarray, directory: Path, stem: str) -> Path:
    """Write the `overlay` of the image `pixels` to `stem`.png, or else to `stem`.2.png and so on.

    Only an unmodified overlay of the same `pixels` is replaced. Returns the file's path.
    """
    metadata, content = PngInfo(), io.BytesIO()
    metadata.add_text(_CHECKSUM_KEY, _compute_checksum(overlay, pixels))
    Image.fromarray(overlay).save(content, "PNG", compress_level=1, pnginfo=metadata)
    content.seek(0)
    path, indices = directory / f"{stem}.png", itertools.count(2)
    while not _create_file(path, content.getvalue()):
        if _is_replaceable(path, overlay, pixels):
            write_atomically(content, path)
            break
        path = directory / f"{stem}.{next(indices)}.png"
    return path


def _create_file(path: Path, content: bytes) -> bool:
    """Write only if `path` is absent, and return whether it was. No symlink is followed."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True


def _is_replaceable(path: Path, overlay: np.ndarray, pixels: np.ndarray) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with Image.open(path, formats=["PNG"]) as image:
            existing, metadata = np.asarray(image), image.info
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
    if not metadata:  # melaflow 0.1 wrote no checksum
        return np.array_equal(existing, overlay)
    return metadata == {_CHECKSUM_KEY: _compute_checksum(existing, pixels)}


def _compute_checksum(overlay: np.ndarray, pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes() + overlay.tobytes()).hexdigest()
