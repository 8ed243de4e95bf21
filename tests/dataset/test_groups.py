"""A group is a connected component over patient, lesion and content."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from benchmarks.duplicates import FRAMES
from melaflow.dataset.groups import compute_group_ids
from melaflow.dataset.perceptual_hash import (
    MAX_DIFFERING_BITS,
    compute_signature,
    find_near_duplicates,
)
from melaflow.images.decoder import decode_image
from melaflow.sources.connected_components import find_components
from melaflow.sources.stream import list_image_locations, read_pixels
from tests.samples import encode_image, make_clinic_files, make_image, make_jpeg


@given(st.lists(st.sets(st.integers(0, 15), max_size=3), max_size=20))
def test_components_match_the_transitive_closure(keys):
    joined = np.array([[a is b or bool(a & b) for b in keys] for a in keys], bool)
    for _ in range(5):
        joined = joined @ joined if keys else joined
    assert find_components(keys) == [int(row.argmax()) for row in joined]


def test_patients_lesions_and_content_join_in_chains_and_blanks_join_nothing(source, read):
    rows = ["p1,", "p1,l1", ",l1", "p2,", ",", ",", "unknown,NA", "unknown,NA", ",p1"]
    table = "".join(f"a{n},nv,{row}\n" for n, row in enumerate(rows))
    files = {"labels.csv": f"image,dx,patient_id,lesion_id\n{table}", "a3.jpg": make_jpeg(2)}
    groups = read(source(make_clinic_files(9) | files)).table["group"]
    assert groups.factorize()[0].tolist() == [0, 0, 0, 0, 1, 2, 3, 4, 5]


def test_ids_of_patients_and_lesions_are_kept_only_as_hashes(source, read):
    table = "image,dx,patient_id,lesion_id\na0,mel,roe-jane,left-arm\n"
    data = read(source(make_clinic_files(1) | {"labels.csv": table}))
    kept = data.table.to_csv() + str(data.summary)
    assert "roe-jane" not in kept
    assert "left-arm" not in kept


def test_a_resized_or_reencoded_copy_joins_its_original(source, read):
    original = make_image(0, (600, 450))
    files = {
        "mel/original.png": encode_image(original),
        "mel/small.jpg": encode_image(original.resize((100, 100)), "JPEG", quality=60),
        "mel/darker.jpg": encode_image(original.point(lambda value: value * 0.8), "JPEG"),
        "nv/other.jpg": make_jpeg(1),
    }
    data = read(source(files))
    assert data.table["group"].factorize()[0].tolist() == [0, 0, 0, 1]
    assert data.summary["duplicates"]["near"] == 2


def test_blank_frames_are_not_near_duplicates(source, read):
    files = {f"nv/{n}.png": encode_image(Image.new("RGB", (40, 40), (n, 99, 99))) for n in range(3)}
    assert read(source(files)).summary["groups"] == 3


def test_the_search_finds_what_comparing_all_pairs_would():
    random = np.random.default_rng(0)
    bits = random.random((3000, 256)) < 0.5
    distances = [*range(1, 25), MAX_DIFFERING_BITS + 1] * 8
    copies = [row ^ (random.permutation(256) < d) for row, d in zip(bits, distances, strict=False)]
    pairs = find_near_duplicates([np.packbits(row).tobytes().hex() for row in [*bits, *copies]])
    near = {(n, 3000 + n) for n, distance in enumerate(distances) if distance <= MAX_DIFFERING_BITS}
    assert {tuple(sorted(pair)) for pair in pairs} == near


def test_thousands_of_copies_give_a_chain_and_not_every_pair():
    bits = np.random.default_rng(0).random((2000, 256)) < 0.01
    pairs = find_near_duplicates([np.packbits(row).tobytes().hex() for row in bits])
    assert len(pairs) < 20 * len(bits)


def test_real_originals_match_their_small_copies_and_no_other(shared_data):
    originals = sorted((shared_data / "full-size").glob("ISIC_002*.jpg"))
    names = {path.name for path in originals}
    copies = [
        path
        for path in list_image_locations([str(shared_data / "ham10000")])
        if path[-16:] in names
    ]
    signatures = [compute_signature(decode_image(path.read_bytes(), 224)) for path in originals]
    signatures += [compute_signature(copy.pixels) for copy in read_pixels(copies, 128)]
    table = pd.DataFrame({"signature": signatures, "links": "", "content_hash": "", "group": ""})
    assert compute_group_ids(table)[0].tolist() == list(range(len(originals))) * 2


def test_lesions_that_are_numbered_within_each_patient_join_no_patients(source, read):
    table = "".join(f"a{n},nv,p{n // 2},{n % 2 + 1}\n" for n in range(8))
    files = {"labels.csv": f"image,dx,patient_id,lesion_id\n{table}"}
    groups = read(source(make_clinic_files(8) | files)).table["group"]
    assert groups.factorize()[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def compute_groups(signatures):
    table = pd.DataFrame({"signature": signatures, "links": "", "content_hash": "", "group": ""})
    return compute_group_ids(table)[0].tolist()


def compute_jpeg_signature(image, quality=90, **options):
    return compute_signature(
        decode_image(encode_image(image, "JPEG", quality=quality, **options), 128)
    )


def convert_to_version_1(text):
    return text.partition(":")[0]


def draw_lesion(seed, radius=0.2, darkness=0.3):
    """A central lesion on skin with as little texture as real skin has."""
    y, x = np.mgrid[:160, :160] / 160 - 0.5
    shade = 1 - darkness * np.exp(-((np.hypot(y, x) / radius) ** 4))
    texture = np.random.default_rng(seed).normal(0, 5, (40, 40)).astype(np.float32)
    texture = np.asarray(Image.fromarray(texture).resize((160, 160), Image.Resampling.BICUBIC))
    pixels = shade[..., None] * (220, 160, 150) + texture[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def copy_image(image, index):
    return image.transpose(list(Image.Transpose)[index % 7]).resize((140, 120))


def test_the_image_hash_is_that_of_version_1():
    expected = "aed047cde17ba201f31283d5d2cdfd476b20498a764164d43dda64ce84687c20"
    assert convert_to_version_1(compute_signature(np.asarray(make_image(0, (64, 64))))) == expected


def test_all_8_symmetries_join_whether_by_pixels_or_by_exif_tag():
    original = make_image(0, (200, 150))
    signatures = [compute_jpeg_signature(original)]
    signatures += [
        compute_jpeg_signature(original.transpose(method), 60) for method in Image.Transpose
    ]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        signatures.append(compute_jpeg_signature(original, exif=exif))
    for text in signatures:
        assert compute_groups([signatures[0], text, compute_jpeg_signature(make_image(1))]) == [
            0,
            0,
            2,
        ]
        assert compute_groups([convert_to_version_1(signatures[0]), text]) == [0, 0]


@pytest.mark.parametrize("frame", FRAMES)
def test_a_shared_frame_joins_copies_and_no_other_lesion(frame):
    images = [FRAMES[frame](draw_lesion(seed)) for seed in range(40)]
    originals = [compute_jpeg_signature(image) for image in images]
    copies = [compute_jpeg_signature(copy_image(image, n), 75) for n, image in enumerate(images)]
    assert compute_groups(originals + copies) == list(range(40)) * 2


def test_nested_frames_join_no_lesions():
    images = [ImageOps.expand(FRAMES["ring"](draw_lesion(n)), 30, "white") for n in range(40)]
    assert compute_groups([compute_jpeg_signature(image) for image in images]) == list(range(40))


def test_small_dark_lesions_on_plain_skin_stay_apart():
    images = [draw_lesion(seed, radius=0.04, darkness=0.9) for seed in range(40)]
    images = [image.crop((4, 6, 160, 160)) for image in images]
    assert compute_groups([compute_jpeg_signature(image) for image in images]) == list(range(40))


def test_version_1_signatures_of_ringed_images_match_their_copies_and_no_other():
    # A version 1 hash tells ringed lesions apart only by their coarse pattern.
    lesions = [Image.blend(draw_lesion(n), make_image(n, (160, 160)), 0.3) for n in range(80)]
    images = [FRAMES["ring"](lesion) for lesion in lesions]
    stored = [convert_to_version_1(compute_jpeg_signature(image)) for image in images[:40]]
    assert len(set(compute_groups(stored))) < 30  # the ring does join them in version 1
    new = [compute_jpeg_signature(copy_image(image, n), 75) for n, image in enumerate(images)]
    groups = compute_groups(stored + new)
    assert groups[40:80] == groups[:40]
    assert groups[80:] == list(range(80, 120))


def test_a_version_1_signature_never_links_two_different_images():
    image_hash, interior_hash, _ = compute_jpeg_signature(make_image(0)).split(":")
    other_interior_hash = compute_jpeg_signature(make_image(1)).split(":")[1]
    new = [f"{image_hash}:{interior}:04" for interior in (interior_hash, other_interior_hash)]
    assert compute_groups([image_hash, *new]) == [0, 0, 2]
