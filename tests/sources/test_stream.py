import itertools
import os

from melaflow.images.decoder import decode_image
from melaflow.parallel import map_ordered
from melaflow.sources.stream import read_pixels, stream_images
from tests.samples import (
    MASK,
    capture_refusal,
    encode_image,
    make_clinic_files,
    make_image,
    make_jpeg,
    make_zip,
)


def test_files_directories_and_zips_stream_in_order_with_an_error_for_each_bad_file(source):
    files = {"b.jpg": make_jpeg(0), "b_mask.png": MASK, "c.jpg": b"", "d.heic": b"?", "e.csv": "x"}
    directory = source(files | {"z.zip": make_zip({"y.jpg": make_jpeg(1), "._y.jpg": b"?"})})
    images = list(stream_images([str(directory / "e.csv"), str(directory)], 32))
    assert [image.image_id for image in images] == ["e", "b", "c", "d", "y"]
    assert [bool(image.error) for image in images] == [True, False, True, True, False]
    assert all((image.pixels is None) == bool(image.error) for image in images)
    assert (images[-1].pixels == decode_image(make_jpeg(1), 32)).all()


def test_a_source_without_images_is_refused(source):
    assert "no JPEG" in capture_refusal(stream_images, [str(source({"a.txt": "x"}))], 32)


def test_a_tables_locations_give_the_ingested_pixels_again(source, read):
    directory = source(make_clinic_files(2) | {"more.zip": make_zip(make_clinic_files(2, 2))})
    data = read(directory)
    (directory / "a0.jpg").unlink()
    missing, *others = read_pixels(data.table["location"], 32)
    assert "no such file" in missing.error
    assert all((a.pixels == b).all() for a, b in zip(others, data.pixels[1:], strict=True))


def test_work_runs_only_a_bounded_distance_ahead_of_its_consumer():
    numbers = itertools.count()
    assert list(itertools.islice(map_ordered(str, numbers), 100)) == list(map(str, range(100)))
    assert next(numbers) < 1000


def test_a_name_that_is_not_utf8_is_decoded_under_an_escaped_name(source):
    directory = source(
        {os.fsdecode(b"caf\xe9/l\xe9sion.jpg"): make_jpeg(0), os.fsdecode(b"\xff.jpg"): b"text"}
    )
    readable, unreadable = stream_images([str(directory)], 32)
    assert readable.path == f"{directory}/caf\\xe9/l\\xe9sion.jpg"
    assert readable.image_id == "l\\xe9sion"
    assert (readable.pixels == decode_image(make_jpeg(0), 32)).all()
    assert (unreadable.image_id, unreadable.pixels) == ("\\xff", None)


def test_images_without_an_extension_are_streamed(source):
    files = {
        "a": make_jpeg(0),
        "notes": "text",
        "scan.001": encode_image(make_image(1)),
        "x.jpg": make_jpeg(2),
    }
    directory = source(files | {"z.zip": make_zip({"y": make_jpeg(3)})})
    images = list(stream_images([str(directory)], 32))
    assert [image.image_id for image in images] == ["a", "scan.001", "x", "y"]
    assert not any(image.error for image in images)


def test_a_photograph_named_like_a_mask_is_streamed_and_a_mask_is_not(source):
    files = {
        "a.jpg": make_jpeg(0),
        "a_seg.png": MASK,
        "arm_seg.jpg": make_jpeg(1),
        "orphan_mask.png": MASK,
    }
    images = stream_images([str(source(files))], 32)
    assert [image.image_id for image in images] == ["a", "arm_seg"]
