"""Perceptual hashes, which match copies that were resized, re-encoded, mirrored or rotated.

A hash is the signs of 256 DCT coefficients of the grey image. Skin images all share a dark centre,
so it takes this much detail to tell lesions apart. A colour correction does not change it.

A signature has three hexadecimal fields, separated by colons:

1. The image hash, of the whole image. A version 1 signature is this field alone.
2. The interior hash, of the centre of the field of view. A frame, such as a dermatoscope's ring,
   can determine nearly all of the image hash, but none of this one.
3. The tolerance: how many bits of the image hash may differ where no interior hash confirms the
   match. It shrinks with the number of bits that the field of view determines.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from melaflow.dataset.field_of_view import Extent, locate_field_of_view
from melaflow.dataset.hash_search import HASH_SIDE, HashIndex

MAX_DIFFERING_BITS = 32
# The interior hash is of fewer pixels, so compression changes more of its bits.
MAX_DIFFERING_INTERIOR_BITS = 56
# Image hashes within the tolerance need less confirmation.
_MAX_TOLERATED_INTERIOR_BITS = 88
# Those within two thirds of it need none, if either image has at least this tolerance. That covers
# a copy in which a faint frame is located differently.
_MIN_CONCLUSIVE_TOLERANCE = 24
_THUMBNAIL_SIDE = 48
# In grey levels. A blank image's signs are noise, so it gets no signature.
_MIN_DETAIL = 0.05
# In standard deviations of the field of view, where a circle's radius is 2: the half-width of the
# interior, and the radii between which the window for the tolerance falls from 1 to 0.
_INTERIOR_HALF_WIDTH = 1.15
_WINDOW_RADII = (1.2, 1.6)
_OUTLIER_FRACTION = 0.1

_FREQUENCIES = np.pi * np.arange(1, HASH_SIDE + 1)[:, None]
_PHASES = _FREQUENCIES * (np.arange(_THUMBNAIL_SIDE) + 0.5) / _THUMBNAIL_SIDE
_BASIS = (np.cos(_PHASES) / _THUMBNAIL_SIDE).astype(np.float32)
_GREY = np.array([0.299, 0.587, 0.114], np.float32)


def compute_signature(pixels: np.ndarray) -> str:
    """The signature of decoded (S, S, 3) pixels. Empty for a blank image."""
    import cv2  # imported on use, to keep the CLI's start-up fast

    thumbnail = cv2.resize(pixels, (_THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    grey = thumbnail @ _GREY
    coefficients = _BASIS @ grey @ _BASIS.T
    if np.abs(coefficients).max() < _MIN_DETAIL:
        return ""
    vertical, horizontal = locate_field_of_view(thumbnail, grey)
    rows, row_basis = _build_interior_basis(vertical, pixels.shape[0])
    columns, column_basis = _build_interior_basis(horizontal, pixels.shape[1])
    interior = _clip_outliers(cv2.cvtColor(pixels[rows, columns], cv2.COLOR_RGB2GRAY))
    interior_hash = _encode_signs(row_basis @ interior @ column_basis.T)
    tolerance = _compute_tolerance(grey, coefficients, _build_window(vertical, horizontal))
    return f"{_encode_signs(coefficients)}:{interior_hash}:{tolerance:02x}"


def _clip_outliers(grey: np.ndarray) -> np.ndarray:
    """Without this, a small dark lesion outweighs the skin, and all such lesions look alike."""
    step = max(len(grey) // _THUMBNAIL_SIDE, 1)
    levels = np.sort(grey[::step, ::step], axis=None, kind="stable")
    margin = int(len(levels) * _OUTLIER_FRACTION)
    low, high = max(int(levels[margin]) - 1, 0), min(int(levels[-1 - margin]) + 1, 255)
    return grey.clip(low, high).astype(np.float32)


def _encode_signs(coefficients: np.ndarray) -> str:
    return np.packbits(coefficients > 0).tobytes().hex()


@lru_cache(maxsize=16)  # images without a frame all have the same extent
def _build_interior_basis(extent: Extent, side: int) -> tuple[slice, np.ndarray]:
    """The interior's P pixels along one axis, and its (16, P) DCT basis integrated over each."""
    half_width = _INTERIOR_HALF_WIDTH * extent.standard_deviation
    start, stop = side * max(extent.mean - half_width, 0), side * min(extent.mean + half_width, 1)
    pixel_edges = np.arange(int(start), np.ceil(stop) + 1)
    phases = _FREQUENCIES * ((pixel_edges - start) / (stop - start)).clip(0, 1)
    basis = np.diff(np.sin(phases.astype(np.float32)), axis=1)
    return slice(int(pixel_edges[0]), int(pixel_edges[-1])), basis


@lru_cache(maxsize=16)
def _build_window(vertical: Extent, horizontal: Extent) -> np.ndarray:
    """A tapered ellipse inside the field of view, as weights for the thumbnail's pixels."""
    positions = (np.arange(_THUMBNAIL_SIDE, dtype=np.float32) + 0.5) / _THUMBNAIL_SIDE
    y, x = ((positions - axis.mean) / axis.standard_deviation for axis in (vertical, horizontal))
    inner, outer = _WINDOW_RADII
    return ((outer - np.hypot(y[:, None], x)) / (outer - inner)).clip(0, 1)


def _compute_tolerance(grey: np.ndarray, coefficients: np.ndarray, window: np.ndarray) -> int:
    """A quarter of the bits in which the detail inside `window` outweighs the rest of the image.

    Another lesion in the same frame changes about half of them, and a copy a tenth or fewer.
    """
    detail = window * (grey - np.vdot(window, grey) / window.sum())
    inside = _BASIS @ detail @ _BASIS.T
    bit_count = np.count_nonzero(np.abs(inside) > np.abs(coefficients - inside))
    return min(int(bit_count) // 4, MAX_DIFFERING_BITS)


def find_near_duplicates(signatures: Sequence[str]) -> set[tuple[int, int]]:
    """Pairs of rows whose signatures are near but not equal: enough to join each cluster."""
    rows = {text: row for row, text in enumerate(signatures) if text}
    row_numbers = list(rows.values())
    return {(row_numbers[a], row_numbers[b]) for a, b in _PairSearch(list(rows)).find_pairs()}


class _PairSearch:
    """The matching rules, for distinct signatures of either version."""

    def __init__(self, signatures: list[str]) -> None:
        fields = [text.split(":") for text in signatures]
        self._is_version_1 = np.array([len(parts) == 1 for parts in fields], bool)
        fields = [parts if len(parts) > 1 else [*parts, *parts, "ff"] for parts in fields]
        self._image_hashes = HashIndex([parts[0] for parts in fields])
        self._interior_hashes = HashIndex([parts[1] for parts in fields])
        self._tolerances = np.array([int(parts[2], 16) for parts in fields], int)
        self._pairs: set[tuple[int, int]] = set()
        # For a version 1 signature, the distance and index of the nearest current one.
        self._nearest: dict[int, tuple[int, int]] = {}

    def find_pairs(self) -> set[tuple[int, int]]:
        self._image_hashes.search(np.arange(len(self._tolerances)), self._match_pairs)
        # Images in one frame crowd the buckets of the image hash, but not those of the interior.
        framed = np.flatnonzero(self._tolerances < MAX_DIFFERING_BITS)
        self._interior_hashes.search(framed, self._match_pairs)
        return self._pairs | {(old, new) for old, (_, new) in self._nearest.items()}

    def _match_pairs(
        self, a: np.ndarray, a_symmetry: np.ndarray, b: np.ndarray, b_symmetry: np.ndarray
    ) -> np.ndarray:
        """Record the matches among candidate pairs. Return those of equal versions as a mask."""
        distances = self._image_hashes.compute_distances(a, a_symmetry, b, b_symmetry)
        is_near = distances <= MAX_DIFFERING_BITS
        if not is_near.any():
            return is_near
        tolerances = np.minimum(self._tolerances[a], self._tolerances[b])
        is_tolerated = distances <= tolerances
        a_is_old, b_is_old = self._is_version_1[a], self._is_version_1[b]

        # A version 1 signature joins only its nearest image, so it never links two different ones.
        for index in np.flatnonzero(is_tolerated & (a_is_old != b_is_old)):
            old, new = (a[index], b[index]) if a_is_old[index] else (b[index], a[index])
            candidate = (int(distances[index]), int(new))
            self._nearest[int(old)] = min(candidate, self._nearest.get(int(old), candidate))

        interior_distances = self._interior_hashes.compute_distances(a, a_symmetry, b, b_symmetry)
        is_confirmed = interior_distances <= np.where(
            is_tolerated, _MAX_TOLERATED_INTERIOR_BITS, MAX_DIFFERING_INTERIOR_BITS
        )
        larger_tolerances = np.maximum(self._tolerances[a], self._tolerances[b])
        is_conclusive = larger_tolerances >= _MIN_CONCLUSIVE_TOLERANCE
        is_confirmed |= is_conclusive & (3 * distances <= 2 * tolerances)
        # Two version 1 signatures may share a frame, so symmetries would add false matches.
        is_match = is_near & (a_is_old == b_is_old)
        is_match &= np.where(a_is_old, a_symmetry == b_symmetry, is_confirmed)
        self._pairs.update(zip(a[is_match].tolist(), b[is_match].tolist(), strict=True))
        return is_match
