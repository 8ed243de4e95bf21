import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from melaflow.images.decoder import decode_image
from melaflow.images.in_memory import serialize_image
from tests.samples import encode_image, make_image


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "PNG"), ("P", "PNG"), ("LA", "PNG"), ("I;16", "PNG"), ("CMYK", "TIFF"), ("F", "TIFF")],
)
def test_a_loaded_image_decodes_as_its_file_with_orientation_and_transparency(mode, kind):
    exif, image = Image.Exif(), make_image(0)
    exif[0x0112] = 6
    image = (image.convert("L") if mode == "I;16" else image).convert(mode)
    content = encode_image(image, kind, exif=exif, **({"transparency": 3} if mode == "P" else {}))
    loaded = Image.open(io.BytesIO(content))
    loaded.load()
    actual, expected = decode_image(serialize_image(loaded), 32), decode_image(content, 32)
    # A TIFF is rotated as it loads, which changes the order of the resize's two passes.
    np.testing.assert_allclose(actual, expected, atol=0 if kind == "PNG" else 2)


def test_a_loaded_image_keeps_its_edits_and_its_color_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image = Image.open(io.BytesIO(encode_image(make_image(0), "JPEG", icc_profile=profile)))
    image.paste("red", (0, 0, 8, 8))
    restored = Image.open(io.BytesIO(serialize_image(image)))
    assert restored.getpixel((0, 0)) == (255, 0, 0)
    assert restored.info["icc_profile"] == profile
