"""Which files count, which belong together, and what the fingerprint follows."""

import os
import zipfile

import pytest

from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.quotas import check_splittable
from melaflow.settings import IngestSettings, SplitSettings
from melaflow.sources.findings import NOT_AN_IMAGE, UNUSED_MASK
from melaflow.sources.listing import Listing
from melaflow.sources.stream import list_image_locations, read_pixels
from melaflow.store import open_store
from tests.samples import (
    MASK,
    capture_refusal,
    make_clinic_files,
    make_jpeg,
    make_zip,
    read_diagnoses,
    scan_data,
)


def test_an_ignored_file_is_never_an_image_or_a_mask(source, read):
    ignored_names = [
        "LICENSE.txt",
        "__MACOSX/a0.jpg",
        "._a0.jpg",
        "a0_superpixels.png",
        ".DS_Store",
    ]
    files = {"mel/a0.jpg": make_jpeg(0)} | {f"mel/{name}": MASK for name in ignored_names}
    for directory in (source(files), source({"all.zip": make_zip(files)}, "zipped")):
        summary = read(directory).summary
        assert (summary["images"], summary["masks"], summary["skipped"]) == (1, 0, 0)


def test_every_file_in_a_class_directory_is_read_or_counted(source, read):
    names = ["bare", "dotted.1", "saved.jpg_large", "arm_seg.jpg", "b_mask.jpg"]
    files = {f"mel/{name}": make_jpeg(seed) for seed, name in enumerate(names)}
    files |= {"mel/report.pdf": "%PDF", "mel/empty": "", "mel/lost_mask.png": MASK}
    data = read(
        source(files | {"nv/b.jpg": make_jpeg(9), "nv/b_mask.png": MASK, "slides.ppt": "x"})
    )
    assert (data.summary["images"], data.summary["melanomas"], data.summary["masks"]) == (6, 5, 1)
    assert data.left_out == {
        NOT_AN_IMAGE: ["clinic/mel/empty", "clinic/mel/report.pdf"],
        UNUSED_MASK: ["clinic/mel/lost_mask.png"],
    }
    assert "slides.ppt" in data.summary["notes"][0]


def test_an_image_present_twice_is_counted_once(source):
    listing = scan_data(
        source(
            make_clinic_files()
            | {"copy.zip": make_zip(make_clinic_files()), "COPY/a0.jpg": make_jpeg(0)}
        )
    )
    assert (len(listing.records), listing.summary.copies) == (4, 5)


def test_an_image_in_two_sources_is_counted_once_and_links_both_patients(source, read):
    one = source(make_clinic_files(2) | {"more.csv": "image,patient\na0,p\na1,p\n"})
    table = "image,label,patient\nb0,mel,q\nb1,nv,q\n"
    data = read(
        one, source({"b0.jpg": make_jpeg(0), "b1.jpg": make_jpeg(7), "t.csv": table}, "south")
    )
    assert data.table["source"].to_dict() == {"a0": "clinic", "a1": "clinic", "b1": "south"}
    assert data.summary["groups"] == 1


@pytest.mark.parametrize("together", [False, True])
def test_two_clinics_may_use_the_same_file_names(together, source, read):
    one = source({"1.jpg": make_jpeg(0), "1_mask.png": MASK, "t.csv": "id,dx\n1,mel\n"}, "all/one")
    two = source({"images/1.jpg": make_jpeg(1), "t.csv": "id,dx\n1,nv\n"}, "all/two")
    table = (read(one.parent) if together else read(one, two)).table
    assert table[["label", "has_mask"]].to_numpy().tolist() == [[1, True], [0, False]]
    assert table.index.is_unique


def test_a_row_must_distinguish_equal_file_names(source):
    files = {"x/1.jpg": make_jpeg(0), "y/1.jpg": make_jpeg(1)}
    assert "with its directory" in capture_refusal(
        scan_data, source(files | {"t.csv": "id,dx\n1,mel\n"})
    )
    found = read_diagnoses(source({"t.csv": "path,dx\nx/1.jpg,mel\n/old/y/1,nv\n"}))
    assert found == {"x/1.jpg": "mel", "y/1.jpg": "nv"}


def test_a_row_for_a_missing_image_doesnt_take_an_image_of_that_name_elsewhere(source):
    one = source({"1.jpg": make_jpeg(0), "t.csv": "id,dx\n1,nv\n2,mel\n"}, "one")
    two = source({"2.jpg": make_jpeg(1), "3.jpg": make_jpeg(2), "t.csv": "id,dx\n3,nv\n"}, "two")
    assert "2 (one/t.csv row 3)" in capture_refusal(scan_data, one, two)
    directory = source({"x/1.jpg": make_jpeg(0), "t.csv": "path,dx\ny/1.jpg,mel\nx/1.jpg,\n"})
    assert "y/1.jpg (clinic/t.csv row 2)" in capture_refusal(scan_data, directory)


def test_a_table_and_its_images_may_be_separate_sources(source):
    directory = source(
        {"images.zip": make_zip({"a0.jpg": make_jpeg(0)}), "t.csv": "id,dx\na0,mel\n"}
    )
    assert read_diagnoses(directory / "images.zip", directory / "t.csv") == {"a0": "mel"}


def test_masks_in_a_directory_of_their_own_find_the_images_with_their_path(source):
    files = {"mel/1.jpg": make_jpeg(0), "nv/1.jpg": make_jpeg(1), "masks/nv/1.png": MASK}
    assert [bool(record.mask_location) for record in scan_data(source(files)).records] == [
        False,
        True,
    ]


def test_paths_with_special_characters_are_read(source, read):
    files = {
        "mel/é 'ä' \"q\" [1]*.jpg": make_jpeg(0),
        "nv.zip": make_zip({"ñ 100%!.JPEG": make_jpeg(1)}),
    }
    table = read(source(files, "python3 däta $HOME")).table
    assert table["label"].to_dict() == {"é 'ä' \"q\" [1]*": 1, "ñ 100%!": 0}


def test_a_name_that_is_not_utf_8_is_read(source, read):
    name = os.fsdecode(b"caf\xe9")
    files = {f"mel/{name}.jpg": make_jpeg(0), f"nv/{name}.zip": make_zip({"b.jpg": make_jpeg(1)})}
    directory = source(files, name)
    table = read(directory).table
    assert table["label"].to_dict() == {"caf\\xe9": 1, "b": 0}
    assert [image.error for image in read_pixels(table["location"], 32)] == ["", ""]
    assert str(directory / "mel" / f"{name}.jpg") in list_image_locations([str(directory)])


def test_a_name_that_macos_decomposed_matches_its_row(source):
    assert list(
        read_diagnoses(source({"e\u0301.jpg": make_jpeg(0), "t.csv": "id,dx\né,mel\n"})).values()
    ) == ["mel"]


def test_linked_directories_are_followed_but_cycles_are_not(source):
    directory = source({"nv/y.jpg": make_jpeg(1)})
    (directory / "mel").symlink_to(source({"x.jpg": make_jpeg(0)}, "elsewhere"))
    (directory / "nv" / "again").symlink_to(directory)
    assert read_diagnoses(directory) == {"x": "mel", "y": "nv"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"mel/a.dcm": bytes(128) + b"DICM"}, "JPEG release"),
        ({"IM0001": bytes(128) + b"DICM" + bytes(9)}, "JPEG release"),
        ({"a.zip": make_zip({"../up.jpg": make_jpeg(0)})}, "leaves the archive"),
        ({"a.zip": make_zip({"/etc/up.jpg": make_jpeg(0)})}, "leaves the archive"),
        ({"a.zip": make_zip(make_clinic_files())[:-40]}, "Download or copy it again"),
        (
            {
                "a.zip": make_zip(
                    make_clinic_files() | {"more.zip": make_zip(make_clinic_files(2, 4))}
                )
            },
            "Unzip the outer",
        ),
        ({"notes.txt": "nothing"}, "no JPEG"),
    ],
)
def test_a_source_that_cant_be_used_is_refused(files, cause, source):
    assert cause in capture_refusal(scan_data, source(files))


def test_a_missing_source_is_refused(tmp_path):
    assert "doesn't exist" in capture_refusal(scan_data, tmp_path / "nowhere")


def test_a_zip_member_past_1_gib_is_not_unpacked(source, read):
    directory = source({"nv/y.jpg": make_jpeg(1)})
    with zipfile.ZipFile(directory / "mel.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.jpg", make_jpeg(0))
        archive.getinfo("x.jpg").file_size = 2**30 + 1
    assert "x (larger than 1 GiB)" in capture_refusal(read, directory)


def test_a_flipped_bit_in_a_zip_is_noticed(source, read):
    content = bytearray(make_zip({"x.jpg": make_jpeg(0)}, zipfile.ZIP_STORED))
    content[900] ^= 1
    assert "x (damaged inside its zip)" in capture_refusal(
        read, source({"mel.zip": bytes(content)})
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["labels.csv", "a1.jpg", "a1_mask.png"])
def test_the_fingerprint_follows_every_byte_but_not_the_mtime(name, packed, source):
    def compute_fingerprint(files, time):
        directory = source({"all.zip": make_zip(files)} if packed else files)
        for path in directory.iterdir():
            os.utime(path, (time, time))
        return scan_data(directory).fingerprint

    files = make_clinic_files() | {"a1_mask.png": MASK, "labels.csv": b"id,label\na0,0\na1,0"}
    before = compute_fingerprint(files, 1)
    assert compute_fingerprint(files, 2) == before
    assert compute_fingerprint(files | {name: files[name][:-1] + b"1"}, 1) != before


def test_a_listing_survives_storage(source):
    listing = scan_data(source(make_clinic_files()))
    restored = Listing.from_bytes(listing.to_bytes())
    assert (restored, restored.fingerprint) == (listing, listing.fingerprint)
    assert "version" in capture_refusal(Listing.from_bytes, b"[99]")


def test_an_image_that_changes_after_listing_is_refused(source, tmp_path):
    listing = scan_data(source(make_clinic_files()))
    source({"a1.jpg": make_jpeg(8)})
    assert "a1.jpg changed" in capture_refusal(
        ingest_listing, listing, IngestSettings(), tmp_path / "out"
    )


@pytest.mark.parametrize(("count", "found"), [(1, "1 melanoma and 0"), (20, "10 melanoma and 10")])
def test_too_few_groups_are_refused_with_the_counts_needed(count, found, source):
    message = capture_refusal(
        check_splittable, scan_data(source(make_clinic_files(count))), SplitSettings()
    )
    assert found in message
    assert "at least 11 of each" in message


def test_a_bucket_reads_as_its_directory_does(minio, source, read):
    files = make_clinic_files(2) | {
        "é dir/more.zip": make_zip(make_clinic_files(3, 1) | {"a2_mask.png": MASK})
    }
    files["é dir/a3.jpg"] = make_jpeg(3)
    store = open_store(f"{minio.bucket()}/clinic")
    for name, content in files.items():
        store.write(name, content.encode() if isinstance(content, str) else content)
    local, remote = read(source(files)), read(store.location)
    assert len(remote.table) == 4
    assert remote.table.drop(columns="location").equals(local.table.drop(columns="location"))
    assert (remote.pixels == local.pixels).all()
    assert (remote.masks == local.masks).all()
    assert len(scan_data(store.locate("é dir/more.zip")).records) == 3

    listing = scan_data(store.location)
    store.write("a0.jpg", make_jpeg(9))
    assert scan_data(store.location).fingerprint != listing.fingerprint
    assert "a0.jpg changed" in capture_refusal(
        ingest_listing, listing, IngestSettings(), local.directory
    )
    assert "No objects exist" in capture_refusal(scan_data, f"{store.location}-absent")
