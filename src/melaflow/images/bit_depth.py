"""Conversion of 16-bit, 32-bit and floating-point samples to 8 bits.

Cameras store 10, 12 or 14 bits in 16-bit samples, and arrays are saved as floats from 0 to 1 or to
255, mostly without a tag that says so. A photograph of skin reaches a quarter of its white level,
and these levels are at least a factor of 4 apart, so the largest sample identifies the level.
"""

import numpy as np
from PIL import ExifTags, Image

from melaflow.errors import UnreadableFile

_INTEGER_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
# Resampling and colour correction leave floats outside their nominal range.
_MAX_UNIT_FLOAT = 2
_FLOAT_OVERSHOOT = 1.1
_PNG_BIT_DEPTH_OFFSET = 24


def reduce_bit_depth(image: Image.Image, content: bytes) -> Image.Image:
    """`image`, loaded from `content`, with 8-bit samples. Raises UnreadableFile if ambiguous."""
    if image.mode == "F" or image.mode.startswith("I"):
        samples = np.asarray(image)
        return Image.fromarray(_scale_samples(samples, _infer_white_level(samples, image)))
    tiff_depth = _read_tiff_tag(image, ExifTags.Base.BitsPerSample)
    bit_depth = content[_PNG_BIT_DEPTH_OFFSET] if image.format == "PNG" else tiff_depth
    if image.mode in ("RGB", "RGBA") and bit_depth == 16:
        return _rescale_color_image(image, content)
    return image


def _read_tiff_tag(image: Image.Image, tag: int) -> int:
    """The largest of the tag's values, of which there is one per channel. 0 if it is absent."""
    return int(np.max(getattr(image, "tag_v2", {}).get(tag, 0)))


def _rescale_color_image(image: Image.Image, content: bytes) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, so OpenCV reads the full samples."""
    high_bytes = np.asarray(image)[..., :3]
    if high_bytes.max() > _INTEGER_WHITE_LEVELS[-2] >> 8:
        return image
    import cv2  # imported on use, to keep the CLI's start-up fast

    stored = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if stored is None or not np.array_equal(stored[..., 2::-1] >> 8, high_bytes):
        raise _build_error("its 16-bit samples use at most 14 bits, in an unsupported layout")
    colors = stored[..., 2::-1]
    white_level = _infer_white_level(colors, image)
    if white_level == _INTEGER_WHITE_LEVELS[-1]:
        return image
    rescaled = Image.fromarray(_scale_samples(colors, white_level))
    if image.mode == "RGBA":
        alpha = stored[..., 3]
        opaque_level = white_level if alpha.max() <= white_level else _INTEGER_WHITE_LEVELS[-1]
        rescaled.putalpha(Image.fromarray(_scale_samples(alpha, opaque_level)))
    return rescaled


def _infer_white_level(samples: np.ndarray, image: Image.Image) -> int:
    low, high = float(samples.min()), float(samples.max())
    is_float = samples.dtype.kind == "f"
    if not np.isfinite([low, high]).all():
        raise _build_error("it has samples that are NaN or infinite")
    if is_float and low >= -0.25 and high <= _MAX_UNIT_FLOAT:
        return 1
    if not is_float and low >= 0:
        declared_levels = (
            _read_tiff_tag(image, ExifTags.Base.MaxSampleValue),
            2 ** _read_tiff_tag(image, ExifTags.Base.BitsPerSample) - 1,
        )
        for level in declared_levels:
            if level in _INTEGER_WHITE_LEVELS[:-1] and high <= level:
                return level
        # Samples that were widened from 8 bits are on the 16-bit scale, however dark they are.
        step = int(np.gcd.reduce(samples, axis=None))
        if high <= _INTEGER_WHITE_LEVELS[-1] and (step % 257 == 0 or step % 256 == 0):
            return _INTEGER_WHITE_LEVELS[-1]
    overshoot = _FLOAT_OVERSHOOT if is_float else 1
    level = next((level for level in _INTEGER_WHITE_LEVELS if high <= level * overshoot), 0)
    # A few bright outliers don't determine the range of the other samples.
    is_exposed = high > level / 4 and np.mean(samples > level / 16) > 0.001
    if not (level and is_exposed and low >= -level / 10):
        raise _build_error(f"its samples, from {low:g} to {high:g}, have no clear white level")
    return level


def _scale_samples(samples: np.ndarray, white_level: int) -> np.ndarray:
    scaled = samples.astype(np.float32) * (255 / white_level)
    return scaled.round().clip(0, 255).astype(np.uint8)


def _build_error(cause: str) -> UnreadableFile:
    return UnreadableFile(f"ambiguous bit depth: {cause}. Export it with 8 bits per channel")
