"""Photographs and heat maps as the data URIs that pages embed."""

import base64
import io

import cv2
import numpy as np
from PIL import Image

from melaflow.images.decoder import decode_image, read_dimensions

_HEAT_MAP_SIZE = 56  # A Grad-CAM map has at most a few cells each way, which the browser smooths.


def decode_photograph(content: bytes, max_side: int) -> Image.Image:
    """An image file in its own proportions, and never enlarged."""
    width, height = read_dimensions(content)
    scale = min(1, max_side / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return Image.fromarray(decode_image(content, max(size))).resize(size)


def encode_image(image: Image.Image, quality: int = 80) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=quality, method=2)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_heat_map(heat: np.ndarray) -> str | None:
    """`heat`, from 0 to 1, as a translucent layer for its photograph. None if it is all zero."""
    if not heat.any():
        return None
    small = cv2.resize(heat, (_HEAT_MAP_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    levels = (255 * small).astype(np.uint8)
    colors = cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[..., ::-1]
    return encode_image(Image.fromarray(np.dstack([colors, np.minimum(levels, 144) & 0xF8])))
