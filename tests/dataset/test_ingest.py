"""Worker processes and reused rows give the output of a plain ingest."""

import itertools
import multiprocessing
import shutil
import zlib
from unittest.mock import Mock

import pytest

from melaflow.dataset import decode_cache, row_loader
from melaflow.dataset.decode_cache import DecodeCache
from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.partition import Partition
from melaflow.images.decoder import decode_image, decode_mask
from melaflow.settings import IngestSettings
from melaflow.store import get_local_cache_directory, open_store
from melaflow.version import compute_code_digest
from tests.samples import (
    MASK,
    capture_refusal,
    encode_image,
    make_clinic_files,
    make_image,
    make_jpeg,
    scan_data,
)

MASKED_FILES = make_clinic_files(4) | {"a1_mask.png": MASK}
# Image a1 is unreadable, so the later rows move. The mask of a3 is unreadable too.
DAMAGED_FILES = make_clinic_files(100) | {
    "a0_mask.png": MASK,
    "a1.jpg": b"no image",
    "a2_mask.png": MASK,
    "a3_mask.png": b"no mask",
}


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def upload_files(directory, location):
    for name, content in read_files(directory).items():
        open_store(location).write(str(name), content)


def force_worker_processes(monkeypatch):
    monkeypatch.setattr(row_loader, "MIN_IMAGES_FOR_PROCESSES", 1)
    monkeypatch.setattr(row_loader, "get_thread_count", lambda: 2)
    monkeypatch.delattr(row_loader, "decode_image")  # Only another process can decode now.


@pytest.fixture
def ingest(tmp_path, monkeypatch):
    """`ingest(source)` returns its output and decode count. Reused rows must equal decoded ones."""
    directories = (tmp_path / f"output{index}" for index in itertools.count())

    def ingest_with_cache(
        source, code="code", edited_code=None, size=32, location=None, **settings
    ):
        listing, settings = scan_data(source, **settings), IngestSettings(image_size=size)
        expected, output, calls = next(directories), next(directories), []
        with monkeypatch.context() as patch:
            patch.setattr(
                row_loader, "decode_image", lambda *a: calls.append(a) or decode_image(*a)
            )
            patch.setattr(
                decode_cache, "compute_code_digest", Mock(return_value=edited_code or code)
            )
            cache = DecodeCache(code, size, location or str(output))
            ingest_listing(listing, settings, output, cache)
        if len(calls) < len(listing.records) + len(listing.mask_records):
            ingest_listing(listing, settings, expected)
            assert read_files(output) == read_files(expected)
        return output, len(calls)

    return ingest_with_cache


def test_rows_stay_aligned_after_an_unreadable_image(source, read):
    data = read(source(DAMAGED_FILES))
    assert len(data.pixels) == len(data.masks) == 99
    for image_id, pixels, mask in zip(data.table.index, data.pixels, data.masks, strict=True):
        assert (pixels == decode_image(DAMAGED_FILES[f"{image_id}.jpg"], 32)).all()
        assert (mask == decode_mask(MASK, 32, b"") * (image_id in ("a0", "a2"))).all()


def test_worker_processes_give_the_output_of_threads(source, read, monkeypatch):
    directory = source(DAMAGED_FILES)
    expected = read_files(read(directory).directory)
    force_worker_processes(monkeypatch)
    assert read_files(read(directory).directory) == expected


def test_a_daemonic_process_decodes_on_threads(source, read, monkeypatch):
    """A worker of multiprocessing.Pool is daemonic, and so can't start processes."""
    force_worker_processes(monkeypatch)
    monkeypatch.setattr(row_loader, "decode_image", decode_image, raising=False)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert len(read(source(MASKED_FILES)).pixels) == 4


def test_a_refusal_in_a_worker_process_reaches_the_caller(source, tmp_path, monkeypatch):
    listing = scan_data(source(MASKED_FILES))
    source({"a2.jpg": make_jpeg(9)})
    force_worker_processes(monkeypatch)
    message = capture_refusal(ingest_listing, listing, IngestSettings(), tmp_path / "output")
    assert "a2.jpg changed after the run began" in message


def test_only_new_changed_and_unreadable_files_are_decoded_again(source, ingest):
    assert ingest(source(DAMAGED_FILES))[1] == 100
    changes = {"a5.jpg": make_jpeg(999), "a0_mask.png": encode_image(make_image(0).convert("1"))}
    source(make_clinic_files(101) | changes | {"a1.jpg": b"no image"})
    assert ingest(source({}))[1] == len(["a0", "a1", "a3", "a5", "a100"])


def test_mask_sources_and_moved_files_are_reused(source, ingest):
    masks = [str(source({"b.jpg": make_jpeg(9), "b_mask.png": MASK}, "segmented"))]
    assert ingest(source(MASKED_FILES), masks=masks)[1] == 5
    assert ingest(source(MASKED_FILES, "moved"), masks=masks)[1] == 0


@pytest.mark.parametrize("change", [{"code": "other"}, {"size": 64}])
def test_other_code_or_another_image_size_reuses_nothing(source, ingest, change):
    ingest(source(MASKED_FILES))
    assert ingest(source({}), **change)[1] == 4


def test_code_that_was_edited_during_a_run_neither_writes_nor_reads_an_index(source, ingest):
    ingest(source(MASKED_FILES), edited_code="edited")
    assert ingest(source({}))[1] == 4
    assert ingest(source({}), edited_code="edited")[1] == 4


@pytest.mark.parametrize("name", ["a1.jpg", "a1_mask.png"])
def test_other_bytes_with_the_same_crc_are_decoded_again(source, ingest, name):
    """Any bytes followed by their own CRC-32 have one fixed CRC-32."""
    contents = [encode_image(make_image(seed).convert("1")) for seed in (8, 9)]
    first, second = (each + zlib.crc32(each).to_bytes(4, "little") for each in contents)
    assert zlib.crc32(first) == zlib.crc32(second)
    ingest(source(MASKED_FILES | {name: first}))
    assert ingest(source({name: second}))[1] == 1


@pytest.mark.parametrize("name", ["pixels.npy", "masks.npy"])
def test_a_damaged_row_is_decoded_again(source, ingest, name):
    output, _ = ingest(source(MASKED_FILES))
    array = getattr(Partition.open(output), name.removesuffix(".npy"))
    with (output / name).open("r+b") as file:
        file.seek(array.offset + array[0].nbytes)
        file.write(b"damage")
    assert ingest(source({}))[1] == 1


def test_a_deleted_output_or_a_damaged_index_is_skipped(source, ingest):
    ingest(source(MASKED_FILES))
    shutil.rmtree(ingest(source({}))[0])
    assert ingest(source({}))[1] == 0
    for index in (get_local_cache_directory() / "decoded").iterdir():
        index.write_bytes(index.read_bytes()[:-9])
    assert ingest(source({}))[1] == 4


def test_a_repeated_attempt_skips_the_index_of_its_own_output(source, ingest):
    first_output, output = (
        ingest(source(MASKED_FILES), compute_code_digest())[0] for _ in range(2)
    )
    rows = DecodeCache(compute_code_digest(), 32, str(output)).find_rows(
        scan_data(source({})).records
    )
    assert {row.location for row in rows} == {str(first_output)}


def test_rows_are_reused_from_an_artifact_in_a_bucket(source, ingest, minio, monkeypatch):
    bucket = minio.bucket()
    monkeypatch.setenv("MELAFLOW_CACHE", f"{bucket}/cache")
    upload_files(source(MASKED_FILES), f"{bucket}/data")
    output, _ = ingest(f"{bucket}/data", location=f"{bucket}/artifacts/first")
    upload_files(output, f"{bucket}/artifacts/first")
    open_store(f"{bucket}/data").write("a2.jpg", make_jpeg(9))
    assert ingest(f"{bucket}/data", location=f"{bucket}/artifacts/second")[1] == 1
