"""The shared decoder of images and masks, for training, evaluation and prediction."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from melaflow.errors import UnreadableFile
from melaflow.images.bit_depth import reduce_bit_depth
from melaflow.images.dicom import DICOM_REMEDY, is_dicom
from melaflow.images.jpeg import load_jpeg

MAX_PIXELS = 100_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_TIFF_PREFIXES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns from 89 megapixels on. MAX_PIXELS is the limit here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_image(content: bytes, size: int) -> np.ndarray:
    """The whole frame with EXIF orientation and ICC profile applied, as (size, size, 3) uint8.

    A JPEG is decoded at a reduced scale that has at least `size` pixels each way. That reduction
    is only a mean over blocks, so beyond a half it leaves a factor of two to the bicubic filter.
    """
    with _open_image(content) as image:
        min_side = 2 * size if min(image.size) >= 4 * size else size
        stored_size = image.size
        reduced = image.draft(None, (min_side, min_side))
        loaded = _load_pixels(image, content, is_reduced=image.size != stored_size)
        resized = _remove_transparency(reduce_bit_depth(loaded, content)).resize(
            (size, size), Image.Resampling.BICUBIC, reduced[1] if reduced else None, reducing_gap=3
        )
        resized = _convert_to_srgb(resized, image.info.get("icc_profile"))
        return np.asarray(_apply_orientation(resized, _read_orientation(image)))


def read_dimensions(content: bytes) -> tuple[int, int]:
    """The width and height with EXIF orientation applied."""
    with _open_image(content) as image:
        return (image.height, image.width) if _read_orientation(image) >= 5 else image.size


def decode_mask(content: bytes, size: int, image_content: bytes) -> np.ndarray:
    """The mask of an image as (size, size) uint8 of 0 and 1, aligned with `decode_image`."""
    with _open_image(content) as mask:
        loaded = _load_pixels(mask, content, is_reduced=False)
        orientation = _read_orientation(mask)
        if orientation == 1 and image_content.find(b"Exif\0", 0, 2**17) > 0:
            with _open_image(image_content) as image:
                # A tool that ignores EXIF writes the mask in the stored orientation.
                same_aspect = (mask.width - mask.height) * (image.width - image.height) > 0
                if same_aspect and _read_orientation(image) >= 5:
                    orientation = _read_orientation(image)
        resized = loaded.resize((size, size), Image.Resampling.NEAREST)
        resized = _apply_orientation(resized, orientation)
        if resized.mode in ("1", "L", "F") or resized.mode.startswith("I"):
            values = np.asarray(resized)
        else:
            colors = np.asarray(resized.convert("RGBA"), np.uint16)
            red, green, blue, alpha = colors.transpose(2, 0, 1)
            values = np.maximum(np.maximum(red, green), blue)  # max(axis=2) is many times slower
            values = values * alpha if values.any() or alpha.all() else alpha
        return (values > values.max() / 2).astype(np.uint8)


@contextmanager
def _open_image(content: bytes) -> Iterator[Image.Image]:
    too_large = f"larger than {MAX_PIXELS // 10**6} megapixels"
    if not content:
        raise UnreadableFile("empty file")
    if is_dicom(content):
        raise UnreadableFile(f"a DICOM file. {DICOM_REMEDY}")
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableFile(too_large)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableFile(too_large) from None
    except UnidentifiedImageError:
        if content.startswith(_TIFF_PREFIXES):
            raise UnreadableFile(
                "a TIFF that is damaged or has an unsupported sample format, such as "
                "floating-point colour. Export it with 8 bits per channel"
            ) from None
        raise UnreadableFile("not a JPEG, PNG, BMP, TIFF or WebP image") from None
    except (UnreadableFile, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many exception types on damaged files.
        raise UnreadableFile(f"damaged image: {error}") from None


def _load_pixels(image: Image.Image, content: bytes, *, is_reduced: bool) -> Image.Image:
    if image.format in ("JPEG", "MPO"):
        return load_jpeg(image, content, is_reduced)
    image.load()
    return image


def _read_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _EXIF_TRANSPOSES else 1


def _apply_orientation(square: Image.Image, orientation: int) -> Image.Image:
    return square if orientation == 1 else square.transpose(_EXIF_TRANSPOSES[orientation])


def _remove_transparency(image: Image.Image) -> Image.Image:
    """An 8-bit `image` as opaque L, RGB or CMYK, composited on white."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _build_color_transform(profile, image.mode) if profile else None
    if transform:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")  # convert() would copy it


@lru_cache(maxsize=16)
def _build_color_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From an embedded profile, such as Adobe RGB, to sRGB. An invalid profile is ignored."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # Without its cache, a transform may be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
