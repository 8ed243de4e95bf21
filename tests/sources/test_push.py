import shutil
import zipfile

import pytest

from melaflow.errors import Refusal
from melaflow.sources.files import FileReader
from melaflow.sources.push import push_source
from melaflow.store import open_store
from melaflow.store.bucket import BucketStore


@pytest.fixture
def clinic(tmp_path):
    directory = tmp_path / "clinic é"
    (directory / "images").mkdir(parents=True)
    (directory / "a-labels.csv").write_text("a,mel")
    (directory / "images" / "a b.JPG").write_bytes(b"image")
    (directory / "empty.txt").touch()
    (directory / "more.zip").write_bytes(bytes(range(251)) * 25_000)  # uploaded in two parts
    (directory / ".DS_Store").touch()
    return directory


def test_a_second_push_sends_only_what_changed(minio, clinic):
    destination = f"{minio.bucket()}/data"
    assert push_source(str(clinic), destination).added == 4
    (clinic / "a-labels.csv").write_text("a,bcc")  # the same size
    (clinic / "images" / "b.jpg").write_bytes(b"another")
    (clinic / "images" / "a b.JPG").unlink()
    second = push_source(str(clinic), destination)
    assert (second.added, second.replaced, second.unchanged) == (1, 1, 2)
    store = open_store(destination)
    assert store.read("a-labels.csv") == b"a,bcc"
    assert store.list("images") == ["images/a b.JPG", "images/b.jpg"]


def test_labels_arrive_after_their_images(minio, clinic, monkeypatch):
    uploaded_keys, upload = [], BucketStore.upload

    def record_upload(store, key, source):
        upload(store, key, source)
        uploaded_keys.append(key)

    monkeypatch.setattr(BucketStore, "upload", record_upload)
    push_source(str(clinic), minio.bucket())
    assert set(uploaded_keys[:2]) == {"images/a b.JPG", "more.zip"}


def test_by_default_each_directory_gets_a_prefix_of_its_own(minio, clinic, monkeypatch):
    bucket = minio.bucket()
    monkeypatch.setattr("melaflow.sources.push.DEFAULT_PARENT", bucket)
    assert push_source(str(clinic)).location == f"{bucket}/clinic é"
    push_source(str(clinic / "more.zip"))
    assert {"clinic é/more.zip", "more.zip"} < set(open_store(bucket).list())


def test_a_wrong_source_or_destination_is_refused(clinic, tmp_path):
    (tmp_path / "empty").mkdir()
    for source, destination, cause in [
        (tmp_path / "absent", "s3://bucket", "doesn't exist"),
        (tmp_path / "empty", "s3://bucket", "no files"),
        (clinic, "bucket/data", "s3://bucket/prefix"),
    ]:
        with pytest.raises(Refusal, match=cause):
            push_source(str(source), destination)


def write_export(directory, clinic_name, indices, label="mel"):
    directory.mkdir(parents=True, exist_ok=True)
    for index in indices:
        (directory / f"IMG_{index}.jpg").write_text(f"{clinic_name} {index}")
    rows = (f"IMG_{index},{label},{clinic_name}\n" for index in indices)
    (directory / "labels.csv").write_text("".join(rows))
    (directory / "README.txt").write_text("From the same export tool.")
    return str(directory)


def read_objects(location):
    store = open_store(location)
    return {key: store.read(key) for key in store.list()}


@pytest.mark.parametrize("south_indices", [range(2), range(4, 6)], ids=["same names", "new names"])
@pytest.mark.parametrize("scenario", ["other directory", "same directory", "no origins"])
def test_another_clinic_s_export_is_refused(minio, tmp_path, scenario, south_indices):
    destination = minio.bucket()
    north = write_export(tmp_path / "north" / "export", "north", range(4))
    push_source(north, destination)
    before = read_objects(destination)
    shutil.rmtree(north)
    if scenario == "no origins":
        open_store(destination).delete(".melaflow/push-origins.json")
    parent = "north" if scenario == "same directory" else "south"
    south = write_export(tmp_path / parent / "export", "south", south_indices)
    with pytest.raises(Refusal, match="another data set"):
        push_source(south, destination)
    assert read_objects(destination) == before
    assert push_source(south, destination, overwrite=True).replaced


def test_shared_public_images_do_not_make_two_clinics_one(minio, tmp_path):
    destination = minio.bucket()
    for name, index in (("north", 8), ("south", 9)):
        write_export(tmp_path / name, "public", range(5))
        write_export(tmp_path / name, name, [index])
    push_source(str(tmp_path / "north"), destination)
    with pytest.raises(Refusal, match="another data set"):
        push_source(str(tmp_path / "south"), destination)


@pytest.mark.parametrize("scenario", ["same directory", "other directory", "no origins"])
def test_a_new_version_of_the_data_set_is_accepted(minio, tmp_path, scenario):
    destination = minio.bucket()
    push_source(write_export(tmp_path / "same directory", "north", range(3)), destination)
    if scenario == "no origins":
        open_store(destination).delete(".melaflow/push-origins.json")
    pushed = push_source(write_export(tmp_path / scenario, "north", range(9), "nv"), destination)
    assert (pushed.added, pushed.replaced, pushed.unchanged) == (6, 1, 4)
    (tmp_path / scenario / "IMG_0.jpg").write_text("cropped")
    assert push_source(str(tmp_path / scenario), destination).replaced == 1
    (tmp_path / scenario / "labels.csv").write_text("corrected")
    assert push_source(str(tmp_path / scenario / "labels.csv"), destination).replaced == 1


def test_a_table_may_grow_after_its_earlier_images_were_removed_locally(minio, tmp_path):
    destination = minio.bucket()
    push_source(write_export(tmp_path, "north", range(2)), destination)
    write_export(tmp_path, "north", range(4))
    for index in range(2):
        (tmp_path / f"IMG_{index}.jpg").unlink()
    assert push_source(str(tmp_path), destination).replaced == 1


def test_a_zip_is_judged_by_its_images(minio, tmp_path):
    def write_zip(clinic_name, image_count):
        with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
            for index in range(image_count):
                archive.writestr(f"IMG_{index}.jpg", f"{clinic_name} {index}")
        return str(tmp_path / "export.zip")

    destination = minio.bucket()
    push_source(write_zip("north", 2), destination)
    assert push_source(write_zip("north", 3), destination).replaced == 1
    with pytest.raises(Refusal, match="another data set"):
        push_source(write_zip("south", 3), destination)


def test_an_interrupted_push_resumes_and_adds_only_data(minio, tmp_path, monkeypatch):
    destination, upload = f"{minio.bucket()}/data", BucketStore.upload
    north = write_export(tmp_path / "north", "north", range(3))

    def upload_or_interrupt(store, key, source):
        if key == "IMG_2.jpg":
            raise KeyboardInterrupt
        upload(store, key, source)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BucketStore, "upload", upload_or_interrupt)
        push_source(north, f"{destination}/export")
    with pytest.raises(Refusal, match="another data set"):
        push_source(write_export(tmp_path / "south", "south", range(3)), f"{destination}/export")
    pushed = push_source(north, f"{destination}/export")
    assert (pushed.added, pushed.unchanged) == (3, 2)
    with FileReader() as reader:
        names = {file.parts[-1] for file in reader.walk([destination])}
    assert names == {path.name for path in (tmp_path / "north").iterdir()}
