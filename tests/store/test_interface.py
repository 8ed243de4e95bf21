"""The contract that DirectoryStore and BucketStore both satisfy."""

import io
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from melaflow.store import open_store
from melaflow.store.directory import write_atomically


def download_file(store, key, target):
    with store.open(key) as file:
        write_atomically(file, target)


def run_concurrently(count, function):
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("key", ["a", "deep/er/é 'x' +&=%20#?.jpg"])
@pytest.mark.parametrize("content", [b"", b"content"])
def test_what_is_written_is_read_listed_and_deleted(store, key, content):
    store.write(key, content)
    assert store.read(key) == store.open(key).read() == content
    assert [(entry.key, entry.size) for entry in store.list_entries()] == [(key, len(content))]
    store.delete(key)
    store.delete(key)
    assert not store.exists(key)
    assert store.list() == []


def test_an_absent_key_is_a_key_error(store, tmp_path):
    for read in (store.read, store.open, lambda key: download_file(store, key, tmp_path / "copy")):
        with pytest.raises(KeyError):
            read("absent")
    assert not (tmp_path / "copy").exists()


def test_a_prefix_matches_whole_path_components(store):
    for key in ("runs/a/x", "runs/a/y/z", "runs/ab/x"):
        store.write(key, b"")
    open_store(f"{store.location}-other").write("runs/a/w", b"")
    assert store.list("runs/a") == store.list("runs/a/") == ["runs/a/x", "runs/a/y/z"]
    store.delete_directory("runs/a")
    assert store.list() == ["runs/ab/x"]


def test_the_empty_key_is_the_location_itself(store):
    store.write("data.zip", b"zip")
    assert open_store(store.locate("data.zip")).read("") == b"zip"
    assert not store.exists("")


def test_exactly_one_concurrent_create_succeeds(store):
    for key in "abcde":
        created = run_concurrently(6, lambda index, key=key: store.create(key, bytes([index])))
        assert created.count(True) == 1
        assert store.read(key) == bytes([created.index(True)])


def test_compare_and_swap_loses_no_update(store):
    store.write("count", b"0")

    def increment_five_times(_):
        for _ in range(5):
            while True:
                content, version = store.read_versioned("count")
                if store.compare_and_swap("count", b"%d" % (int(content) + 1), version):
                    break

    run_concurrently(4, increment_five_times)
    assert store.read("count") == b"20"


def test_compare_and_swap_does_not_recreate_a_deleted_key(store):
    store.write("key", b"old")
    _, version = store.read_versioned("key")
    store.delete("key")
    assert not store.compare_and_swap("key", b"new", version)
    assert not store.exists("key")


def test_the_lock_has_one_holder_at_a_time(store):
    store.write("count", b"0")

    def increment_under_lock(_):
        with store.lock():
            count = int(store.read("count"))
            time.sleep(0.05)
            store.write("count", b"%d" % (count + 1))

    run_concurrently(3, increment_under_lock)
    assert store.read("count") == b"3"
    assert store.list() == ["count"]


def test_a_multipart_upload_round_trips(store, tmp_path):
    content = bytes(range(251)) * 70_000
    (tmp_path / "source").write_bytes(content)
    store.upload("large", tmp_path / "source")
    download_file(store, "large", tmp_path / "new" / "copy")
    assert (tmp_path / "new" / "copy").read_bytes() == content


def test_a_zip_is_read_with_random_access(store):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for index in range(4):
            writer.writestr(f"{index}.jpg", bytes([index]) * 200_000)
    store.write("images.zip", archive.getvalue())
    with zipfile.ZipFile(store.open("images.zip")) as reader:
        assert reader.read("3.jpg") + reader.read("1.jpg") == b"\3" * 200_000 + b"\1" * 200_000


def test_check_writable_leaves_the_store_unchanged(store, tmp_path):
    store.check_writable()
    assert store.list() == []
    assert not (tmp_path / "store").exists()
