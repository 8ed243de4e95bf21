"""Decoding of colour modes, orientations, bit depths and damaged files, and mask alignment."""

import io
import re
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from melaflow.images.decoder import decode_image, decode_mask
from tests.samples import (
    MASK,
    capture_refusal,
    encode_image,
    make_clinic_files,
    make_corner_mask,
    make_image,
    make_jpeg,
)

RGB = make_image(0)
GREY = RGB.convert("L")
QUARTER = make_corner_mask((32, 32))


def resize_with_pillow(image, size=32):
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC), int)


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(
    ("stored", "image_format", "expected"),
    [
        (RGB, "BMP", RGB),
        (RGB, "TIFF", RGB),
        (GREY, "PNG", GREY),
        (RGB.quantize(), "PNG", RGB.quantize()),
        (RGB.convert("RGBA"), "PNG", RGB),
        (Image.new("RGBA", (40, 40), (9, 9, 9, 0)), "PNG", Image.new("RGB", (40, 40), "white")),
        (RGB.convert("CMYK"), "JPEG", RGB),
        (RGB.convert("CMYK"), "TIFF", RGB),
        (Image.fromarray(np.asarray(GREY, np.uint16) * 257), "PNG", GREY),
        (Image.fromarray(np.asarray(GREY, np.uint16) * 257), "TIFF", GREY),
        (Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF", GREY),
    ],
)
def test_every_color_mode_decodes_to_rgb(stored, image_format, expected):
    pixels = decode_image(
        encode_image(stored, image_format, **({"quality": 100} if image_format == "JPEG" else {})),
        32,
    )
    assert (pixels.shape, pixels.dtype) == ((32, 32, 3), np.uint8)
    assert np.abs(pixels - resize_with_pillow(expected)).max() <= 2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(orientation, image_format):
    tagged = GREY.copy()
    tagged.info["exif"] = build_exif(orientation).tobytes()
    pixels = decode_image(encode_image(GREY, image_format, exif=build_exif(orientation)), 32)
    assert np.abs(pixels - resize_with_pillow(ImageOps.exif_transpose(tagged))).mean() < 3


def test_a_color_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert (
        np.abs(
            decode_image(encode_image(RGB, icc_profile=swapped), 32)
            - resize_with_pillow(RGB)[..., ::-1]
        ).max()
        <= 2
    )
    assert (
        decode_image(encode_image(RGB, icc_profile=b"junk"), 32) == resize_with_pillow(RGB)
    ).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(600, 450), (1801, 1203)])
def test_resizing_preserves_low_frequencies_without_aliasing(size, image_format):
    def measure_contrast(cycles):
        wave = 128 + 100 * np.sin(2 * np.pi * cycles * np.arange(size[0]) / size[0])
        image = Image.fromarray(np.tile(wave, (size[1], 1)).astype(np.uint8))
        return decode_image(encode_image(image, image_format), 128).std() / wave.std()

    assert measure_contrast(32) > 0.88
    assert measure_contrast(150) < 0.05


def test_reduced_decoding_does_not_shift_or_crop_the_frame():
    image = make_image(1, (1001, 753)).convert("L")
    assert (
        np.abs(
            decode_image(encode_image(image, "JPEG", quality=98), 64)
            - resize_with_pillow(image, 64)
        ).mean()
        < 1
    )


def build_png_header(width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + MASK[24:29]
    return MASK[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + MASK[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"text", "not a JPEG"),
        (make_jpeg(0)[:-200], "truncated"),
        (encode_image(RGB)[:-900], "truncated"),
        (bytes(128) + b"DICM", "JPEG release"),
        (build_png_header(10_001, 10_000), "100 megapixels"),
        (build_png_header(60_000, 60_000), "100 megapixels"),
    ],
    ids=range(7),
)
def test_an_invalid_file_is_unreadable(content, cause):
    assert cause in capture_refusal(decode_image, content, 32)


def build_palette_mask():
    mask = Image.fromarray(make_corner_mask().astype(np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0])
    return mask


WHITE = Image.fromarray(make_corner_mask((640, 480))).convert("L")
MASKS = {
    "1 bit": MASK,
    "0 and 1": encode_image(Image.fromarray(make_corner_mask().astype(np.uint8))),
    "0 and 255": encode_image(WHITE),
    "16 bits": encode_image(Image.fromarray(make_corner_mask().astype(np.uint16) * 65535)),
    "palette": encode_image(build_palette_mask()),
    "RGB": encode_image(WHITE.convert("RGB")),
    "alpha alone": encode_image(Image.merge("LA", [Image.new("L", WHITE.size), WHITE])),
    "anti-aliased": encode_image(WHITE.resize((100, 76), Image.Resampling.LANCZOS)),
    "JPEG": encode_image(WHITE.resize((250, 190)), "JPEG", quality=40),
    "squashed": encode_image(WHITE.resize((20, 20))),
}


@pytest.mark.parametrize("encoding", MASKS)
def test_every_mask_encoding_decodes_to_the_same_binary_mask(encoding):
    assert decode_mask(MASKS[encoding], 32, make_jpeg(0)).tolist() == QUARTER.astype(int).tolist()


def test_an_empty_mask_stays_empty():
    assert not decode_mask(encode_image(Image.new("RGB", (9, 9)), "JPEG"), 32, make_jpeg(0)).any()


def test_a_mask_in_display_or_stored_orientation_aligns_with_a_rotated_image():
    photo = encode_image(WHITE, "JPEG", exif=build_exif(6))
    lesion = decode_image(photo, 32)[..., 0] > 127
    for mask in (WHITE, WHITE.transpose(Image.Transpose.ROTATE_270)):
        assert (decode_mask(encode_image(mask), 32, photo) == lesion).all()


def test_ingest_aligns_pixels_and_optional_masks(source, read):
    data = read(
        source(make_clinic_files() | {"a1_segmentation.png": MASK, "a2_segmentation.png": b"junk"})
    )
    assert data.table["has_mask"].tolist() == [False, True, False, False]
    assert (data.masks[1] == QUARTER).all()
    assert all((data.pixels[n] == decode_image(make_jpeg(n), 32)).all() for n in range(4))
    assert "mask of a2" in data.summary["notes"][0]


def encode_samples(samples, extension):
    """Pillow can't write 16-bit or floating-point colour."""
    return cv2.imencode(extension, samples[..., ::-1] if samples.ndim == 3 else samples)[
        1
    ].tobytes()


def scale_samples(image, white_level, dtype=np.uint16):
    return (np.asarray(image, float) * white_level / 255).astype(dtype)


@pytest.mark.parametrize("extension", [".png", ".tif"])
@pytest.mark.parametrize("image", [GREY, RGB], ids=["grey", "colour"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
def test_fewer_bits_in_16_bit_samples_are_rescaled(bit_count, image, extension):
    content = encode_samples(scale_samples(image, 2**bit_count - 1), extension)
    assert np.abs(decode_image(content, 32) - resize_with_pillow(image)).max() <= 2


@pytest.mark.parametrize("opaque_level", [4095, 65535])
def test_12_bit_color_with_alpha_is_rescaled(opaque_level):
    bgr = scale_samples(RGB, 4095)[..., ::-1]
    bgra = np.dstack([bgr, np.full(bgr.shape[:2], opaque_level, np.uint16)])
    assert (
        np.abs(
            decode_image(cv2.imencode(".png", bgra)[1].tobytes(), 32) - resize_with_pillow(RGB)
        ).max()
        <= 2
    )


@pytest.mark.parametrize(
    ("white_level", "dtype"),
    [(255, np.float32), (4095, np.float32), (65535, np.float32), (255, np.int32)],
)
def test_32_bit_samples_in_each_usual_range_are_rescaled(white_level, dtype):
    content = encode_image(Image.fromarray(scale_samples(GREY, white_level, dtype)), "TIFF")
    assert np.abs(decode_image(content, 32) - resize_with_pillow(GREY)).max() <= 2


def test_a_dark_image_stays_dark_if_its_range_is_evident():
    dark = GREY.point(lambda level: level // 5)
    widened = encode_image(Image.fromarray(np.asarray(dark, np.uint16) * 257))
    tags = {ExifTags.Base.MaxSampleValue: 4095}
    declared = encode_image(Image.fromarray(scale_samples(dark, 4095)), "TIFF", tiffinfo=tags)
    for content in (widened, declared):
        assert np.abs(decode_image(content, 32) - resize_with_pillow(dark)).max() <= 1


def set_first_sample(samples, value):
    samples[0, 0] = value
    return samples


AMBIGUOUS_SAMPLES = {
    "floats up to 10": scale_samples(GREY, 10, np.float32),
    "floats around 0": scale_samples(GREY, 4, np.float32) - 2,
    "floats up to a million": scale_samples(GREY, 10**6, np.float32),
    "NaN": set_first_sample(scale_samples(GREY, 1, np.float32), np.nan),
    "12 bits and a hot pixel": set_first_sample(scale_samples(GREY, 4095), 65535),
    "floating-point colour": scale_samples(RGB, 255, np.float32),
}


@pytest.mark.parametrize("name", AMBIGUOUS_SAMPLES)
def test_an_ambiguous_range_is_an_error_with_a_remedy(name):
    content = encode_samples(AMBIGUOUS_SAMPLES[name], ".tif")
    assert "8 bits per channel" in capture_refusal(decode_image, content, 32)


def build_noisy_image(size=(320, 240)):
    noise = np.random.default_rng(0).integers(-12, 12, (*size[::-1], 3))
    return Image.fromarray((np.asarray(make_image(0, size)) + noise).clip(0, 255).astype(np.uint8))


NOISY = build_noisy_image()
JPEG_VARIANTS = {
    "baseline": encode_image(NOISY, "JPEG"),
    "quality 100": encode_image(NOISY, "JPEG", quality=100, subsampling=0),
    "4:2:2": encode_image(NOISY, "JPEG", subsampling=1, optimize=True),
    "progressive": encode_image(NOISY, "JPEG", progressive=True),
    "restart markers": encode_image(NOISY, "JPEG", restart_marker_blocks=4),
    "grey": encode_image(NOISY.convert("L"), "JPEG"),
    "CMYK": encode_image(NOISY.convert("CMYK"), "JPEG"),
    "progressive CMYK": encode_image(NOISY.convert("CMYK"), "JPEG", progressive=True),
}
BASELINE = JPEG_VARIANTS["baseline"]
END_OF_IMAGE, START_OF_SCAN = b"\xff\xd9", b"\xff\xda"


def insert_before(content, marker, extra):
    return content.replace(marker, extra + marker, 1)


HARMLESS_CHANGES = {
    "none": lambda content: content,
    "trailing bytes": lambda content: content + bytes(range(256)) + bytes(500),
    "bytes before a table": lambda content: insert_before(content, b"\xff\xdb", b"junk" * 50),
    "bytes before a scan": lambda content: insert_before(content, START_OF_SCAN, bytes(3)),
    "bytes before a restart": lambda content: insert_before(content, b"\xff\xd1", bytes(12)),
    "bytes before the end": lambda content: content[:-2] + b"junk" * 5 + END_OF_IMAGE,
    "padding before the end": lambda content: content[:-2] + bytes(4000) + END_OF_IMAGE,
    "fill bytes": lambda content: content[:-2] + b"\xff" * 100 + END_OF_IMAGE,
    "unknown JFIF version": lambda content: content.replace(b"JFIF\0\1", b"JFIF\0\3"),
}
DATA_LOSSES = {
    "end lost": lambda content, middle: content[:middle] + END_OF_IMAGE,
    "zeros": lambda content, middle: content[:middle] + bytes(1024) + content[middle + 1024 :],
    "range lost": lambda content, middle: content[:middle] + content[middle + 1024 :],
    "range repeated": lambda content, middle: content[:middle] + content[middle - 1024 :],
}


def decode_with_pillow(content, size):
    image = Image.open(io.BytesIO(content))
    _, box = image.draft(None, (2 * size if min(image.size) >= 4 * size else size,) * 2)
    resized = image.resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=3)
    return np.asarray(resized.convert("RGB"))


@pytest.mark.parametrize("change", HARMLESS_CHANGES)
@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_a_complete_jpeg_gives_exactly_pillows_pixels(variant, change):
    content = HARMLESS_CHANGES[change](JPEG_VARIANTS[variant])
    for size in (15, 30, 100, 224):  # each of libjpeg's reductions
        assert (
            decode_image(content, size) == decode_with_pillow(JPEG_VARIANTS[variant], size)
        ).all()


def test_an_mpo_gives_its_first_frame():
    content = encode_image(NOISY, "MPO", save_all=True, append_images=[make_image(1)])
    assert (decode_image(content, 32) == decode_image(BASELINE, 32)).all()


@pytest.mark.parametrize("progressive", [False, True])
def test_zeros_that_code_a_uniform_area_are_not_data_loss(progressive):
    content = encode_image(
        ImageOps.expand(NOISY, 400), "JPEG", optimize=True, progressive=progressive
    )
    assert bytes(200) in content
    assert (decode_image(content, 32) == decode_with_pillow(content, 32)).all()


@pytest.mark.parametrize("change", ["none", "bytes before a table", "unknown JFIF version"])
@pytest.mark.parametrize("loss", DATA_LOSSES)
@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_a_jpeg_that_lost_picture_data_is_unreadable(variant, loss, change):
    content = HARMLESS_CHANGES[change](JPEG_VARIANTS[variant])
    assert "damaged image" in capture_refusal(
        decode_image, DATA_LOSSES[loss](content, len(content) // 2), 32
    )


def test_a_progressive_jpeg_that_ends_between_scans_is_unreadable():
    content = JPEG_VARIANTS["progressive"]
    for scan in list(re.finditer(START_OF_SCAN, content))[1:]:
        assert "lost image data" in capture_refusal(
            decode_image, content[: scan.start()] + END_OF_IMAGE, 32
        )


def test_a_jpeg_mask_that_lost_picture_data_is_unreadable():
    content = MASKS["JPEG"][:-300] + END_OF_IMAGE
    assert "lost image data" in capture_refusal(decode_mask, content, 32, make_jpeg(0))
