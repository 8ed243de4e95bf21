"""The files of a source (a directory, zip, single file or s3:// prefix), and their bytes.

A location is an absolute path or an s3:// address. Inside a zip it is `ARCHIVE.zip!/MEMBER`,
and inside a Parquet file `TABLE.parquet!/MEMBER`.
"""

import io
import os
import re
import struct
import sys
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import quote, unquote

from melaflow.errors import Refusal, UnreadableFile
from melaflow.sources import parquet_images
from melaflow.store import open_store

if TYPE_CHECKING:
    import pyarrow.parquet as pq

MAX_BYTES = 2**30
TOO_LARGE = "larger than 1 GiB"

_MEMBER = re.compile(r"(.+?\.zip)!/(.+)", re.IGNORECASE | re.DOTALL)
_FILE_SCHEME = "file://"
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


@dataclass(slots=True, eq=False)
class File:
    """`parts` is the path from the source's own name down, with a zip as one more directory.

    `parts` is always valid UTF-8 (see `escape_name`), whereas `location` is surrogate-escaped.
    `checksum` changes with the bytes. It is blank for a local file that has not been read yet.
    """

    source: int
    location: str
    parts: tuple[str, ...]
    size: int
    checksum: str = ""
    is_photograph: bool = False
    """True if the content shows that the file is not the mask that its name suggests."""
    stem: str = field(init=False)
    suffix: str = field(init=False)

    def __post_init__(self) -> None:
        self.stem = self.parts[-1].rpartition(".")[0] or self.parts[-1]
        self.suffix = sys.intern(self.parts[-1][len(self.stem) :].lower())

    @property
    def name(self) -> str:
        return "/".join(self.parts)


def escape_name(name: str) -> str:
    """Return `name` with each byte that is not UTF-8 as a backslash escape."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def encode_location(location: str) -> str:
    """Return a location that Parquet can store: a file:// URI if the path is not UTF-8."""
    if location.isascii() or escape_name(location) == location:
        return location
    return _FILE_SCHEME + quote(location, safe="/!", errors="surrogateescape")


def compute_checksum(content: bytes) -> str:
    """The checksum that a zip's directory would give, so that a zip and its unzipped copy agree."""
    return f"crc:{zlib.crc32(content):08x}"


def is_etag(checksum: str) -> bool:
    return checksum.startswith("etag:")


class FileReader(ExitStack):
    """Lists and reads files, from any number of threads. Zips stay open until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._zip_members: dict[str, dict[str, zipfile.ZipInfo]] = {}
        self._lock = threading.Lock()
        self._handles = threading.local()
        self._parquet_lock = threading.Lock()
        self._parquet_files: dict[str, pq.ParquetFile] = {}
        self._read_row_group = lru_cache(maxsize=4)(parquet_images.read_row_group)
        self.callback(self._read_row_group.cache_clear)

    def walk(self, sources: Sequence[str]) -> Iterator[File]:
        """Every file of each source in sorted order, without hidden files and __MACOSX."""
        for index, source in enumerate(sources):
            if not source.strip():
                raise Refusal("A source is blank. Give a directory, a zip or an s3:// prefix.")
            list_files = _list_bucket_files if source.startswith("s3://") else list_local_files
            for file in list_files(index, source):
                for member in self._list_members(file) if file.suffix == ".zip" else [file]:
                    yield member
                    if member.suffix == ".parquet":
                        yield from self._list_embedded_images(member)

    def read(self, location: str, limit: int | None = None) -> bytes:
        """The file's bytes, or the first `limit` of them."""
        if location.startswith(_FILE_SCHEME):
            location = unquote(location.removeprefix(_FILE_SCHEME), errors="surrogateescape")
        try:
            if embedded := parquet_images.MEMBER_LOCATION.fullmatch(location):
                return self._read_embedded_image(embedded[1], embedded[2], int(embedded[3]))[:limit]
            if member := _MEMBER.fullmatch(location):
                return self._read_member(member[1], member[2], limit)
            with _open_file(location) as file:
                if limit is None:
                    _check_size(file.seek(0, os.SEEK_END))
                    file.seek(0)
                return file.read(limit or -1)
        except KeyError:
            raise UnreadableFile("no such file") from None
        except OSError as error:
            raise UnreadableFile(str(error.strerror or error).lower()) from None
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError):
            raise UnreadableFile("damaged inside its zip") from None

    def read_unchanged(self, location: str, checksum: str) -> bytes:
        """As `read`, but refuse bytes that would be cached under another file's fingerprint."""
        if is_etag(checksum):
            try:
                content, version = open_store(location).read_versioned("")
            except KeyError:
                raise UnreadableFile("no such file") from None
            current = f"etag:{version}"
        else:
            content = self.read(location)
            current = compute_checksum(content)
        if current != checksum:
            raise Refusal(f"{location} changed after the run began. Run the command again.")
        return content

    def read_range(self, location: str, offset: int, length: int) -> bytes:
        """Part of a file, which stays open for this thread. Raises what opening it raises."""
        file = self._get_handle(location)
        file.seek(offset)
        return file.read(length)

    @contextmanager
    def open_parquet(self, location: str) -> Iterator["pq.ParquetFile"]:
        """Give exclusive access to a Parquet file. The most recent two stay open."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        with self._parquet_lock:
            try:
                if location not in self._parquet_files:
                    if len(self._parquet_files) >= 2:
                        self._parquet_files.pop(next(iter(self._parquet_files))).close(force=True)
                    is_member = _MEMBER.fullmatch(location)
                    stream = io.BytesIO(self.read(location)) if is_member else _open_file(location)
                    self._parquet_files[location] = pq.ParquetFile(self.enter_context(stream))
                yield self._parquet_files[location]
            except (pa.ArrowException, OSError) as error:
                raise UnreadableFile(f"damaged Parquet file: {error}") from None

    def _list_embedded_images(self, table: File) -> list[File]:
        images = []
        # A damaged file is reported when it is read as a table.
        with suppress(UnreadableFile), self.open_parquet(table.location) as parquet:
            for name, content in parquet_images.iterate_members(parquet, table.stem):
                location, parts = f"{table.location}!/{name}", (*table.parts, *name.split("/"))
                checksum = compute_checksum(content)
                images.append(File(table.source, location, parts, len(content), checksum))
        return images

    def _read_embedded_image(self, location: str, column: str, row_index: int) -> bytes:
        with self.open_parquet(location) as parquet:
            group_index, offset = parquet_images.locate_row(parquet, row_index)
            return self._read_row_group(parquet, column, group_index)[offset] or b""

    def _read_zip_directory(self, archive: str) -> dict[str, zipfile.ZipInfo]:
        with self._lock:
            if archive not in self._zip_members:
                with _open_file(archive) as file, zipfile.ZipFile(file) as opened:
                    members = [info for info in opened.infolist() if not info.is_dir()]
                self._zip_members[archive] = {_decode_member_name(info): info for info in members}
            return self._zip_members[archive]

    def _list_members(self, archive: File) -> Iterator[File]:
        try:
            directory = self._read_zip_directory(archive.location)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise Refusal(
                f"Can't open {archive.location} as a zip ({error}). Download or copy it again."
            ) from None
        for name, info in sorted(directory.items()):
            parts = tuple(part for part in name.split("/") if part != ".")
            if ".." in parts or name.startswith("/"):
                raise Refusal(
                    f"{archive.location} has a member that leaves the archive: {name!r}. "
                    "Make the zip again from its directory."
                )
            if parts and not any(map(_is_hidden, parts)):
                location, checksum = f"{archive.location}!/{name}", f"crc:{info.CRC:08x}"
                yield File(
                    archive.source, location, archive.parts + parts, info.file_size, checksum
                )

    def _read_member(self, archive: str, name: str, limit: int | None) -> bytes:
        """ZipFile.read would serialize all threads on one handle, which is slow on S3."""
        info = self._read_zip_directory(archive)[name]
        if info.flag_bits & _ENCRYPTED:
            raise UnreadableFile("its zip has a password. Unzip it first")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableFile("its zip uses an unusual compression. Unzip it first")
        if limit is None:
            _check_size(info.file_size)
        file = self._get_handle(archive)
        file.seek(info.header_offset)
        file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
        return zipfile.ZipExtFile(file, "r", info).read(limit or info.file_size)

    def _get_handle(self, location: str) -> BinaryIO:
        """Return this thread's handle. At most 8 stay open, to bound the file descriptors."""
        handles = vars(self._handles)
        if location not in handles:
            if len(handles) >= 8:
                handles.pop(next(iter(handles))).close()
            handles[location] = self.enter_context(_open_file(location))
        return handles[location]


def _open_file(location: str) -> BinaryIO:
    if location.startswith("s3://"):
        return open_store(location).open("")
    return Path(location).open("rb")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UnreadableFile(TOO_LARGE)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir", "lost+found")


def _decode_member_name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    if not info.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag.
            return name.encode("cp437").decode()
    return name


def _list_bucket_files(index: int, source: str) -> Iterator[File]:
    store = open_store(source)
    single = store.stat("")
    entries = [single] if single else store.list_entries()
    if not entries:
        raise Refusal(f"No objects exist under {source}. Upload the data with `melaflow push`.")
    for entry in entries:
        parts = entry.key.split("/") if entry.key else []
        if not any(map(_is_hidden, parts)):
            name = (store.location.rpartition("/")[2], *parts)
            yield File(index, store.locate(entry.key), name, entry.size, f"etag:{entry.version}")


def list_local_files(index: int, source: str) -> Iterator[File]:
    root = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111

    def walk_tree(path: str, parts: tuple[str, ...], ancestors: frozenset[str]) -> Iterator[File]:
        real = os.path.realpath(path)
        if real in ancestors:  # A symbolic link cycle.
            return
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if _is_hidden(entry.name):
                continue
            entry_parts = (*parts, escape_name(entry.name))
            if entry.is_dir():
                yield from walk_tree(entry.path, entry_parts, ancestors | {real})
            elif entry.is_file() or not Path(entry.path).exists():  # a broken link is reported
                size = entry.stat(follow_symlinks=entry.is_file()).st_size
                yield File(index, entry.path, entry_parts, size)

    try:
        if root.is_file():
            yield File(index, str(root), (escape_name(root.name),), root.stat().st_size)
        else:
            yield from walk_tree(str(root), (escape_name(root.name),), frozenset())
    except FileNotFoundError:
        raise Refusal(f"{source} doesn't exist. Check the path.") from None
    except OSError as error:
        raise Refusal(f"Can't read {error.filename}: {error.strerror}.") from None
