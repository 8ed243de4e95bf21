"""Loading one image and its mask into a row: decoded, or copied from an earlier ingest.

Every worker process imports this module, so it imports neither pandas nor pydantic.
"""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from melaflow.dataset.perceptual_hash import compute_signature
from melaflow.dataset.row_files import RowFiles, build_layouts
from melaflow.errors import Refusal, UnreadableFile
from melaflow.images.decoder import decode_image, decode_mask
from melaflow.parallel import can_start_processes, get_thread_count, map_in_processes, map_ordered
from melaflow.sources.files import FileReader, is_etag
from melaflow.sources.parquet_images import MEMBER_LOCATION

# For fewer images, starting worker processes takes longer than threads wait for the GIL.
MIN_IMAGES_FOR_PROCESSES = 1000


class RowDigests(NamedTuple):
    """The SHA-256 of the image's and the mask's file, and the CRC-32 of the row's bytes."""

    content_hash: str
    mask_hash: str
    signature: str
    row_checksum: int


class CachedRow(NamedTuple):
    """A row of the Partition at `location`, which is a directory or an s3:// URI."""

    location: str
    row: int
    digests: RowDigests


class RowTask(NamedTuple):
    """`mask_location` is blank if there is no mask to load."""

    row: int
    location: str
    checksum: str
    mask_location: str
    mask_checksum: str
    cached: CachedRow | None


class RowResult(NamedTuple):
    """`error` is the image's if `digests` is None, and otherwise the mask's."""

    digests: RowDigests | None
    error: str = ""
    is_reused: bool = False


def load_rows(tasks: list[RowTask], size: int, directory: Path | None) -> Iterator[RowResult]:
    """Write each task's row to the files in `directory`, if given. Results are in task order."""
    open_loader = partial(_open_loader, size, directory)
    # Each process would hold its own copy of a Parquet file's row groups.
    is_embedded = any(MEMBER_LOCATION.fullmatch(task.location) for task in tasks)
    is_parallel = len(tasks) >= MIN_IMAGES_FOR_PROCESSES and get_thread_count() > 1
    if is_parallel and not is_embedded and can_start_processes():
        yield from map_in_processes(open_loader, tasks)
    else:
        with open_loader() as load_row:
            yield from map_ordered(load_row, tasks)


class _SourceFile:
    """A listed file, which is read at most once."""

    def __init__(self, reader: FileReader, location: str, checksum: str) -> None:
        self._reader, self._location, self._checksum = reader, location, checksum

    @cached_property
    def content(self) -> bytes:
        return self._reader.read_unchanged(self._location, self._checksum)

    @cached_property
    def content_hash(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def matches_hash(self, expected_hash: str) -> bool:
        """A cached row is found by checksum. An ETag identifies the bytes, but a CRC-32 doesn't."""
        return is_etag(self._checksum) or self.content_hash == expected_hash


class _RowLoader:
    def __init__(self, size: int, reader: FileReader, output: RowFiles | None) -> None:
        self._size, self._reader, self._output = size, reader, output
        self._layouts = build_layouts(size)

    def __call__(self, task: RowTask) -> RowResult:
        files = [_SourceFile(self._reader, task.location, task.checksum)]
        if task.mask_location:
            files.append(_SourceFile(self._reader, task.mask_location, task.mask_checksum))
        if task.cached and (arrays := self._read_cached_row(task.cached, files)):
            self._write_row(task.row, arrays)
            return RowResult(task.cached.digests, is_reused=True)
        return self._decode_row(task.row, *files)

    def _read_cached_row(self, cached: CachedRow, files: list[_SourceFile]) -> list[memoryview]:
        """The pixels and any mask. Empty unless they are intact and were decoded from `files`."""
        expected_hashes = (cached.digests.content_hash, cached.digests.mask_hash)
        try:
            if not all(map(_SourceFile.matches_hash, files, expected_hashes)):
                return []
            arrays = [
                memoryview(
                    self._reader.read_range(
                        f"{cached.location}/{layout.file_name}",
                        layout.get_offset(cached.row),
                        layout.row_bytes,
                    )
                )
                for layout in self._layouts[: len(files)]
            ]
        except (KeyError, OSError, Refusal):
            return []  # If a source file is the cause, decoding reports it.
        return arrays if _compute_row_checksum(arrays) == cached.digests.row_checksum else []

    def _decode_row(
        self, row: int, image: _SourceFile, mask: _SourceFile | None = None
    ) -> RowResult:
        try:
            pixels = decode_image(image.content, self._size)
        except UnreadableFile as error:
            return RowResult(None, str(error))
        arrays, mask_hash, mask_error = [pixels.data], "", ""
        if mask:
            try:
                arrays.append(decode_mask(mask.content, self._size, image.content).data)
                mask_hash = mask.content_hash
            except UnreadableFile as error:
                mask_error = str(error)
        self._write_row(row, arrays)
        signature, row_checksum = compute_signature(pixels), _compute_row_checksum(arrays)
        digests = RowDigests(image.content_hash, mask_hash, signature, row_checksum)
        return RowResult(digests, mask_error)

    def _write_row(self, row: int, arrays: list[memoryview]) -> None:
        if self._output:
            for file, array in zip((self._output.pixels, self._output.masks), arrays, strict=False):
                file.write_row(row, array)


@contextmanager
def _open_loader(size: int, directory: Path | None) -> Iterator[_RowLoader]:
    with (
        FileReader() as reader,
        RowFiles(directory, size, "r+b") if directory else nullcontext() as output,
    ):
        yield _RowLoader(size, reader, output)


def _compute_row_checksum(arrays: list[memoryview]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array, checksum)
    return checksum
