"""Heat maps and masks drawn on an image. Images are (S, S, 3) uint8 RGB."""

from collections.abc import Sequence

import cv2
import numpy as np

PREDICTED_MASK_COLOR = (0, 229, 255)
TRUE_MASK_COLOR = (255, 255, 255)


def draw_heat_map(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """`heat` is (S, S) in 0..1. Low values are more transparent."""
    colors = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    opacity = 0.2 + 0.4 * heat[..., None]
    return (pixels * (1 - opacity) + colors * opacity).astype(np.uint8)


def draw_outline(
    pixels: np.ndarray, mask: np.ndarray, color: tuple[int, int, int] = PREDICTED_MASK_COLOR
) -> np.ndarray:
    contours, thickness = _find_contours(mask), max(1, len(pixels) // 200)
    return cv2.drawContours(np.array(pixels), contours, -1, color, thickness, cv2.LINE_AA)


def trace_outline(mask: np.ndarray) -> str:
    """The outline of `mask` as SVG path data in pixel indexes. Blank for an empty mask."""
    polygons = (cv2.approxPolyDP(each, 0.8, closed=True) for each in _find_contours(mask))
    return "".join(f"M{' '.join(map(str, polygon.ravel()))}Z" for polygon in polygons)


def _find_contours(mask: np.ndarray) -> Sequence[np.ndarray]:
    return cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
