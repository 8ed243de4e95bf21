"""A store under a prefix of a MinIO bucket."""

import io
import json
import mimetypes
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, BinaryIO

from minio.datatypes import Object
from minio.error import S3Error
from urllib3 import BaseHTTPResponse

from melaflow.errors import Refusal
from melaflow.resource_errors import translate_resource_errors
from melaflow.store.connection import Connection, get_connection
from melaflow.store.interface import PRIVATE, Entry, Store, Writer
from melaflow.store.lease import Lease

_JOURNAL_KEY = f"{PRIVATE}/journal.json"


class BucketStore(Store):
    def __init__(self, location: str, connection: Connection | None = None) -> None:
        self.location = location.rstrip("/")
        self._bucket, _, self._prefix = location.removeprefix("s3://").rstrip("/").partition("/")
        self._connection = connection or get_connection()
        self._client = self._connection.client

    def _get_object_name(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def _translate_errors(self, key: str) -> AbstractContextManager[None]:
        return self._connection.translate_errors(self.locate(key))

    def list_entries(self, prefix: str = "") -> Sequence[Entry]:
        start = f"{self._get_object_name(prefix)}/".lstrip("/")
        with self._translate_errors(prefix):
            objects = list(self._client.list_objects(self._bucket, start, recursive=True))
        entries = (_to_entry(item, self._prefix) for item in objects if not item.is_dir)
        public = (entry for entry in entries if PRIVATE not in entry.key.split("/"))
        return sorted(public, key=lambda entry: entry.key)

    def stat(self, key: str) -> Entry | None:
        if name := self._get_object_name(key):
            with suppress(KeyError), self._translate_errors(key):
                return _to_entry(self._client.stat_object(self._bucket, name), self._prefix)
        return None

    def get_object(self, key: str, **options: Any) -> BaseHTTPResponse:
        with self._translate_errors(key):
            return self._client.get_object(self._bucket, self._get_object_name(key), **options)

    def read_versioned(self, key: str) -> tuple[bytes, str]:
        response = self.get_object(key)
        return response.data, response.headers["ETag"].strip('"')

    def _get_age_seconds(self, key: str) -> float:
        """Seconds since `key` was written, measured only with the server's clock."""
        headers = self.get_object(key).headers
        written = parsedate_to_datetime(headers["Last-Modified"])
        return (parsedate_to_datetime(headers["Date"]) - written).total_seconds()

    def open(self, key: str) -> BinaryIO:
        entry = self.stat(key)
        if entry is None:
            raise KeyError(key)
        return io.BufferedReader(_RangeReader(self, entry), 256 << 10)

    def write(self, key: str, content: bytes) -> None:
        stream = io.BytesIO(content)
        with self._translate_errors(key):
            self._client.put_object(self._bucket, self._get_object_name(key), stream, len(content))

    def compare_and_swap(self, key: str, content: bytes, version: str | None) -> bool:
        # MinIO ignores If-Match for an absent key.
        if version is not None and not self.exists(key):
            return False
        condition = {"If-None-Match": "*"} if version is None else {"If-Match": f'"{version}"'}
        headers = condition | {"Content-Length": str(len(content))}
        # put_object would store the condition as metadata, and write regardless.
        with self._translate_errors(key):
            url = self._client.presigned_put_object(self._bucket, self._get_object_name(key))
            response = self._connection.http.urlopen("PUT", url, body=content, headers=headers)
            if response.status not in (200, 409, 412):
                raise S3Error.fromxml(response)
        return response.status == 200

    def upload(self, key: str, source: Path) -> None:
        # With its content type, a report opens in the browser from MinIO's console.
        content_type = mimetypes.guess_type(key)[0] or "application/octet-stream"
        name = self._get_object_name(key)
        with translate_resource_errors(source), self._translate_errors(key):
            self._client.fput_object(self._bucket, name, str(source), content_type)

    def delete(self, key: str) -> None:
        with self._translate_errors(key):
            self._client.remove_object(self._bucket, self._get_object_name(key))

    @contextmanager
    def lock(self) -> Iterator[Writer]:
        with Lease(self, self._get_age_seconds) as lease:
            writer = _JournalingWriter(self, lease)
            writer.clean_up()
            yield writer

    def has_directory(self, key: str) -> bool:
        return bool(self.list(key)) and _find_uncommitted_directory(self) != key

    def delete_directory(self, key: str) -> None:
        for object_key in self.list(key):
            self.delete(object_key)

    def check_writable(self) -> None:
        key = f"{PRIVATE}/probe-{uuid.uuid4().hex}"
        self.create(key, b"first")
        overwritten = self.create(key, b"second") or self.compare_and_swap(key, b"third", "0" * 32)
        self.delete(key)
        if overwritten:
            raise Refusal(
                f"The server at {self._connection.endpoint} ignores conditional writes, so two "
                "runs could overwrite each other. Use a MinIO release from 2025 or later."
            )


def _to_entry(item: Object, prefix: str) -> Entry:
    key = str(item.object_name).removeprefix(prefix).lstrip("/")
    modified = item.last_modified.timestamp() if item.last_modified else 0
    return Entry(key, item.size or 0, modified, item.etag or "")


def _find_uncommitted_directory(store: Store) -> str | None:
    """The directory that a writer has begun to add or remove, while it has no commit marker."""
    try:
        journal = json.loads(store.read(_JOURNAL_KEY))
    except KeyError:
        return None
    return None if store.exists(f"{journal['folder']}/{journal['seal']}") else journal["folder"]


class _JournalingWriter(Writer):
    """A bucket can't rename, so the commit marker is written last and deleted first.

    Only the directory that the journal names is ever rolled back. Renewing the lease before each
    write stops a writer that has lost the lock.
    """

    def __init__(self, store: Store, lease: Lease) -> None:
        self._store, self._lease = store, lease

    def clean_up(self) -> None:
        uncommitted = _find_uncommitted_directory(self._store)
        for key in [*(self._store.list(uncommitted) if uncommitted else []), _JOURNAL_KEY]:
            self._lease.renew()
            self._store.delete(key)

    def add_directory(self, key: str, files: dict[str, Path], *, marker: str) -> None:
        with self._record_in_journal(key, marker):
            for name in sorted(files, key=lambda name: name == marker):
                self._lease.renew()
                self._store.upload(f"{key}/{name}", files[name])

    def remove_directory(self, key: str, *, marker: str) -> None:
        with self._record_in_journal(key, marker):
            self._store.delete(f"{key}/{marker}")

    @contextmanager
    def _record_in_journal(self, key: str, marker: str) -> Iterator[None]:
        self._lease.renew()
        self._store.write(_JOURNAL_KEY, json.dumps({"folder": key, "seal": marker}).encode())
        yield
        self.clean_up()


class _RangeReader(io.RawIOBase):
    """One version of an object, read by range requests."""

    def __init__(self, store: BucketStore, entry: Entry) -> None:
        self._store, self._entry = store, entry
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._entry.size)[whence] + offset
        if position < 0:
            raise OSError("Can't seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._read_range(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._read_range(self._entry.size)

    def _read_range(self, max_length: int) -> bytes:
        length = min(max_length, self._entry.size - self._position)
        if length <= 0:
            return b""
        response = self._store.get_object(self._entry.key, offset=self._position, length=length)
        if response.headers["ETag"].strip('"') != self._entry.version:
            raise Refusal(
                f"{self._store.locate(self._entry.key)} changed while it was being read. "
                "Run the command again."
            )
        self._position += length
        return response.data
