"""Upload of a data set to a bucket, skipping the files that are unchanged."""

import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from minio.helpers import get_part_info

from melaflow import events
from melaflow.errors import Refusal
from melaflow.resource_errors import translate_resource_errors
from melaflow.sources import push_conflicts
from melaflow.sources.files import File, list_local_files
from melaflow.sources.push_conflicts import Change, Upload, contains_images
from melaflow.store import Entry, Store, open_store

DEFAULT_PARENT = "s3://melaflow/data"
_UPLOAD_THREAD_COUNT = 8


@dataclass(frozen=True)
class PushResult:
    location: str
    added: int
    replaced: int
    unchanged: int


def push_source(
    source: str, destination: str | None = None, *, overwrite: bool = False
) -> PushResult:
    """Upload a directory's files, or one file, under `destination`. Nothing there is deleted.

    Unless `overwrite` is set, a push that would replace files of another data set is refused.
    """
    if destination is not None and not destination.startswith("s3://"):
        raise Refusal(f"Can't push to {destination!r}. Give s3://bucket/prefix.")
    if not source.strip() or not (files := list(list_local_files(0, source))):
        raise Refusal(f"There are no files in {source!r}. Give a directory or a zip.")
    parts = files[0].parts
    # A prefix of its own, so that one data set's metadata.csv can't replace another's.
    store = open_store(destination or f"{DEFAULT_PARENT}/{parts[0] if parts[1:] else ''}")
    origin = push_conflicts.compute_origin(source)
    with store.lock():
        remote = {entry.key: entry for entry in store.list_entries()}
        uploads = _plan_uploads(files, remote)
        if not overwrite:
            push_conflicts.refuse_other_data_set(store, origin, uploads, set(remote))
        push_conflicts.record_origin(store, origin, uploads)
        _upload_files(store, [upload for upload in uploads if upload.change != "unchanged"])
    counts = Counter(upload.change for upload in uploads)
    replaced_count = counts["replaced"] + counts["appended"]
    return PushResult(store.location, counts["added"], replaced_count, counts["unchanged"])


def _plan_uploads(files: list[File], remote: dict[str, Entry]) -> list[Upload]:
    def plan_upload(file: File) -> Upload:
        key = "/".join(file.parts[1:] or file.parts)
        return Upload(key, file, _classify_change(file, remote.get(key)))

    uploads = []
    with (
        events.track_progress("Comparing files", len(files)) as advance,
        ThreadPoolExecutor(_UPLOAD_THREAD_COUNT) as pool,
    ):
        for upload in pool.map(plan_upload, files):
            uploads.append(upload)
            advance(1)
    return uploads


def _classify_change(file: File, remote: Entry | None) -> Change:
    if remote is None:
        return "added"
    path = Path(file.location)
    if remote.size > file.size or remote.version != _compute_etag(path, remote.size):
        return "replaced"
    return "unchanged" if remote.size == file.size else "appended"


def _upload_files(store: Store, uploads: list[Upload]) -> None:
    def upload_file(upload: Upload) -> int:
        store.upload(upload.key, Path(upload.file.location))
        return upload.file.size

    total_size = sum(upload.file.size for upload in uploads)
    with (
        events.track_progress(f"Uploading to {store.location}", total_size) as advance,
        ThreadPoolExecutor(_UPLOAD_THREAD_COUNT) as pool,
    ):
        # Tables last, so that a run which starts meanwhile finds no label without its image.
        for has_images in (True, False):
            batch = [upload for upload in uploads if contains_images(upload.key) == has_images]
            for size in pool.map(upload_file, batch):
                advance(size)


def _compute_etag(path: Path, size: int) -> str:
    """The ETag that the first `size` bytes of `path` get when the minio client uploads them."""
    part_size, part_count = get_part_info(size, 0)
    with translate_resource_errors(path), path.open("rb") as file:
        parts = (file.read(min(part_size, size - file.tell())) for _ in range(part_count))
        digests = [hashlib.md5(part, usedforsecurity=False).digest() for part in parts]
    combined = hashlib.md5(b"".join(digests), usedforsecurity=False).hexdigest()
    return digests[0].hex() if part_count == 1 else f"{combined}-{part_count}"
