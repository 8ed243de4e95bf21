"""Turns PIL images and arrays into the bytes of a lossless file, for the shared decoder."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageFile

from melaflow.errors import Refusal, UnreadableFile

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "F", "I", "I;16B")


def convert_array(array: np.ndarray) -> Image.Image:
    """Other types are refused, since their range and normalisation would be a guess."""
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not has_image_shape or not array.size:
        raise Refusal(
            "An image array must be uint8 RGB or RGBA of shape (height, width, channels), or grey "
            f"of shape (height, width). This one is {array.dtype} of shape {array.shape}."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def serialize_image(image: Image.Image) -> bytes:
    """The file of an image that is opened but not yet loaded, and otherwise its current pixels."""
    try:
        if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp and not image.tell():
            image.fp.seek(0)
            return image.fp.read()
        image.load()
        exif, content = Image.Exif(), io.BytesIO()
        exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        if image.mode not in (*_PNG_MODES, *_TIFF_MODES):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.mode in _PNG_MODES:
            image.save(content, "PNG", exif=exif, compress_level=0)
        else:
            image.save(content, "TIFF", exif=exif, compression="raw")
        return content.getvalue()
    # Pillow asserts that the file of an image is still open.
    except (OSError, ValueError, AssertionError) as error:
        raise UnreadableFile(f"a closed or damaged PIL image ({error!r})") from None
