"""Locates the skin inside a frame: a dermatoscope's ring, a border or letterboxing."""

from typing import NamedTuple

import numpy as np

# Fractions of the skin's grey level. The weight of a pixel rises from 0 to 1 between them.
_DARK_RAMP = (0.35, 0.6)
# The same, as fractions of the contrast between the skin and a white or grey frame.
_LIGHT_RAMP = (0.2, 0.6)
# In grey levels: the most that JPEG compression changes a uniform area.
_NOISE_LEVEL = 8
# The skin's grey level is that of the brightest 3% of the image, so a small field suffices.
_SKIN_FRACTION = 0.03
# A smaller uniform area may be pale skin, and as a frame would not reach the image's centre.
_MIN_LIGHT_FRAME_FRACTION = 0.12
# An image has no frame if its outermost pixels have at least this mean weight.
_MIN_FRAMELESS_EDGE = 0.85
_MIN_STANDARD_DEVIATION = 0.03


class Extent(NamedTuple):
    """The moments of the field of view along one axis, as fractions of the image's side."""

    mean: float
    standard_deviation: float


_FULL_EXTENT = Extent(0.5, 12**-0.5)


def locate_field_of_view(thumbnail: np.ndarray, grey: np.ndarray) -> tuple[Extent, Extent]:
    """The vertical and horizontal extent, from an (N, N, 3) RGB `thumbnail` and its (N, N) `grey`.

    They are moments of continuous weights, so compression and resizing barely move them.
    """
    import cv2  # imported on use, to keep the CLI's start-up fast

    weights = _exclude_light_frame(thumbnail, grey)
    rank = int(grey.size * (1 - _SKIN_FRACTION))
    skin_level = float(np.partition(grey * weights, rank, axis=None)[rank])
    weights = weights * _apply_ramp(grey, _DARK_RAMP, skin_level + 1)
    last = len(grey) - 1
    if weights[::last].sum() + weights[:, ::last].sum() >= _MIN_FRAMELESS_EDGE * 4 * len(grey):
        return _FULL_EXTENT, _FULL_EXTENT
    # The opening removes text on the frame, and the seam between two nested frames.
    weights = _fill_holes(cv2.morphologyEx(weights, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)))
    return _compute_extent(weights.sum(axis=1)), _compute_extent(weights.sum(axis=0))


def _exclude_light_frame(thumbnail: np.ndarray, grey: np.ndarray) -> np.ndarray | float:
    """Weights that are 0 at the level of a white or grey frame, which two corners must show."""
    last = len(grey) - 1
    corners = thumbnail[::last, ::last].reshape(4, 3).tolist()
    levels = [rgb[1] for rgb in corners if max(rgb) - min(rgb) <= _NOISE_LEVEL]
    if len(levels) < 2 or max(levels) - min(levels) > _NOISE_LEVEL:
        return 1.0
    level = sum(levels) / len(levels)
    if level < _DARK_RAMP[0] * grey.max():
        return 1.0
    contrast = np.abs(grey - level)
    # Skin can have the grey level of a grey frame, but not its lack of colour.
    contrast = np.maximum(contrast, np.abs(thumbnail[..., 0] - grey))
    is_skin = contrast > _NOISE_LEVEL
    if not is_skin.any() or np.mean(contrast <= _NOISE_LEVEL / 4) < _MIN_LIGHT_FRAME_FRACTION:
        return 1.0
    return _apply_ramp(contrast, _LIGHT_RAMP, float(np.median(contrast[is_skin])))


def _apply_ramp(values: np.ndarray, ramp: tuple[float, float], unit: float) -> np.ndarray:
    low, high = ramp[0] * unit, ramp[1] * unit
    return ((values - low) / (high - low)).clip(0, 1)


def _fill_holes(weights: np.ndarray) -> np.ndarray:
    """The orthogonal convex hull of `weights`, which includes a lesion as dark as the frame."""
    running_max = np.maximum.accumulate
    vertical = np.minimum(running_max(weights), running_max(weights[::-1])[::-1])
    horizontal = np.minimum(running_max(weights, 1), running_max(weights[:, ::-1], 1)[:, ::-1])
    return np.minimum(vertical, horizontal)


def _compute_extent(profile: np.ndarray) -> Extent:
    total = profile.sum()
    if total < 1:
        return _FULL_EXTENT
    positions = (np.arange(len(profile)) + 0.5) / len(profile)
    mean = float(profile @ positions / total)
    variance = float(profile @ (positions - mean) ** 2 / total)
    return Extent(mean, max(variance**0.5, _MIN_STANDARD_DEVIATION))
