"""Indexes of the rows that earlier ingests decoded, so that a later one can copy them.

An index is a file in the cache's `decoded/`. It holds hashes and the location of an ingest's
output, and no pixels: when that output is deleted, its images are decoded again.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from melaflow.dataset.row_files import build_layouts
from melaflow.dataset.row_loader import CachedRow, RowDigests
from melaflow.errors import Refusal
from melaflow.sources.files import is_etag
from melaflow.sources.listing import ImageRecord
from melaflow.store import open_cache_store, open_store
from melaflow.version import compute_code_digest

_DIRECTORY = "decoded"
_MAX_INDEXES_READ = 8


class _Index(BaseModel):
    location: str
    rows: dict[str, tuple[int, RowDigests]]
    """By the key of `_compute_key`."""


class DecodeCache:
    """The indexes of one `code_digest` and `image_size`. `location` is this ingest's output."""

    def __init__(self, code_digest: str, image_size: int, location: str) -> None:
        self._store, self._image_size, self._location = open_cache_store(), image_size, location
        self._code_digest = code_digest
        self._prefix = f"{_DIRECTORY}/{_hash_text(f'{code_digest} {image_size}')}."

    def find_rows(self, records: Sequence[ImageRecord]) -> list[CachedRow | None]:
        """For each record, the latest row that was decoded from files with its checksums."""
        found: list[CachedRow | None] = [None] * len(records)
        if not records or self._has_code_changed():
            return found
        keys = [_compute_key(record) for record in records]
        entries = [
            e for e in self._store.list_entries(_DIRECTORY) if e.key.startswith(self._prefix)
        ]
        entries.sort(key=lambda entry: entry.modified, reverse=True)
        for index in filter(None, (self._read_index(e.key) for e in entries[:_MAX_INDEXES_READ])):
            for position, key in enumerate(keys):
                if not found[position] and key in index.rows:
                    found[position] = CachedRow(index.location, *index.rows[key])
        return found

    def write_index(
        self, subdirectory: str, rows: Sequence[tuple[ImageRecord, RowDigests]]
    ) -> None:
        """`rows` are all those of the Partition in `subdirectory` of the output, in order."""
        indexed = {
            _compute_key(record): (row, digests)
            for row, (record, digests) in enumerate(rows)
            # An unreadable mask is read again, so that every ingest reports it.
            if digests.mask_hash or not record.mask_location
        }
        if indexed and not self._has_code_changed():
            location = f"{self._location}/{subdirectory}".removesuffix("/")
            content = _Index.model_construct(location=location, rows=indexed).model_dump_json()
            self._store.write(self._prefix + _hash_text(location), content.encode())

    def _has_code_changed(self) -> bool:
        """A checkout can be edited during a run. Its rows may then come from either version."""
        compute_code_digest.cache_clear()
        return compute_code_digest() != self._code_digest

    def _read_index(self, key: str) -> _Index | None:
        """None if the index is damaged, or its Partition is deleted or out of reach."""
        pixels, _ = build_layouts(self._image_size)
        with suppress(KeyError, Refusal, ValidationError):
            index = _Index.model_validate_json(self._store.read(key))
            # An earlier attempt's rows at this ingest's own location are being overwritten.
            is_own = f"{index.location}/".startswith(f"{self._location}/")
            if not is_own and open_store(index.location).exists(pixels.file_name):
                return index
        return None


def _compute_key(record: ImageRecord) -> str:
    """An ETag distinguishes only the versions of one object, so it counts with its location."""
    files = ((record.location, record.checksum), (record.mask_location, record.mask_checksum))
    return _hash_text(repr([(is_etag(checksum) and path, checksum) for path, checksum in files]))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
