"""Classical lesion masks, for data that comes without any."""

import tempfile

import cv2
import numpy as np


def compute_pseudo_masks(pixels: np.ndarray) -> np.ndarray:
    """The masks of (N, S, S, 3) images, memory-mapped from a temporary file."""
    with tempfile.TemporaryFile() as file:
        masks = np.memmap(file, np.uint8, "w+", shape=pixels.shape[:3])
    for row, image in enumerate(pixels):
        masks[row] = compute_pseudo_mask(image)
    return masks


def compute_pseudo_mask(pixels: np.ndarray) -> np.ndarray:
    """(S, S, 3) uint8 to 0 and 1: the most central dark region by Otsu's threshold, filled in."""
    size = len(pixels)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size // 32 | 1,) * 2)
    # Pigment is darkest in blue, and closing removes hairs.
    blue = cv2.morphologyEx(np.ascontiguousarray(pixels[:, :, 2]), cv2.MORPH_CLOSE, kernel)
    blue = cv2.GaussianBlur(blue, (0, 0), size / 80)
    radii = np.hypot(*(np.indices((size, size)) * 2 / (size - 1) - 1))
    # The corners are excluded: many dermatoscopes leave them black.
    field_of_view = radii < 1.05
    threshold, _ = cv2.threshold(blue[field_of_view], 0, 1, cv2.THRESH_OTSU)
    _, regions = cv2.connectedComponents(((blue <= threshold) & field_of_view).astype(np.uint8))
    centrality = np.bincount(regions.ravel(), np.exp(-4 * radii.ravel() ** 2))
    centrality[0] = 0
    lesion = ((regions == centrality.argmax()) & (regions > 0)).astype(np.uint8)
    contours, _ = cv2.findContours(lesion, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(lesion, contours, -1, (1,), cv2.FILLED)
