"""A store in a directory. Files are written under a temporary name, fsynced, then renamed."""

import fcntl
import hashlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from melaflow.errors import Refusal
from melaflow.resource_errors import translate_resource_errors
from melaflow.store.interface import PRIVATE, Entry, Store, Writer


@contextmanager
def lock_file(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Lock the file `path` for the block. The kernel releases the lock if the process dies."""
    with translate_resource_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    with file:
        fcntl.flock(file, mode)
        yield


def write_atomically(source: BinaryIO, target: Path) -> None:
    """Copy `source` to `target`, which is either complete or unchanged."""
    temporary = target.with_name(f"{PRIVATE}-{uuid.uuid4().hex}")
    with translate_resource_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                shutil.copyfileobj(source, file, 16 << 20)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
        _fsync_directory(target.parent)


def _fsync_directory(directory: Path) -> None:
    """Make a rename durable, so that a power failure can't reorder it with the next one."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class DirectoryStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.location = str(self.root)

    def get_path(self, key: str) -> Path:
        if key.startswith("/") or ".." in PurePosixPath(key).parts:
            raise Refusal(f"{key!r} is outside {self.location}.")
        return self.root / key

    def list_entries(self, prefix: str = "") -> Sequence[Entry]:
        entries: list[Entry] = []
        for directory, subdirectories, names in os.walk(self.get_path(prefix)):
            subdirectories[:] = [name for name in subdirectories if name != PRIVATE]
            base = Path(directory).relative_to(self.root)
            keys = [(base / name).as_posix() for name in names if not name.startswith(PRIVATE)]
            entries += filter(None, map(self.stat, keys))
        return sorted(entries, key=lambda entry: entry.key)

    def stat(self, key: str) -> Entry | None:
        path = self.get_path(key)
        with translate_resource_errors(path), suppress(FileNotFoundError):
            if path.is_file():
                status = path.stat()
                version = f"{status.st_size}-{status.st_ctime_ns}"
                return Entry(key, status.st_size, status.st_mtime, version)
        return None

    def read(self, key: str) -> bytes:
        with self.open(key) as file, translate_resource_errors(self.get_path(key)):
            return file.read()

    def read_versioned(self, key: str) -> tuple[bytes, str]:
        content = self.read(key)
        return content, hashlib.sha256(content).hexdigest()

    def open(self, key: str) -> BinaryIO:
        with translate_resource_errors(self.get_path(key)):
            try:
                return self.get_path(key).open("rb")
            except (FileNotFoundError, IsADirectoryError):
                raise KeyError(key) from None

    def write(self, key: str, content: bytes) -> None:
        write_atomically(io.BytesIO(content), self.get_path(key))

    def compare_and_swap(self, key: str, content: bytes, version: str | None) -> bool:
        # Not named "swap": registry.history takes that file as evidence of a promotion by 0.1.
        with lock_file(self.root / PRIVATE / "swap.lock"):
            current = self.read_versioned(key)[1] if self.exists(key) else None
            if current == version:
                self.write(key, content)
            return current == version

    def upload(self, key: str, source: Path) -> None:
        with translate_resource_errors(source), source.open("rb") as file:
            write_atomically(file, self.get_path(key))

    def delete(self, key: str) -> None:
        with translate_resource_errors(self.get_path(key)):
            self.get_path(key).unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[Writer]:
        with lock_file(self.root / PRIVATE / "lock"):
            writer = _StagingWriter(self)
            writer.clean_up()
            try:
                yield writer
            finally:
                writer.clean_up()

    def has_directory(self, key: str) -> bool:
        with translate_resource_errors(self.get_path(key)):
            return self.get_path(key).exists()

    def delete_directory(self, key: str) -> None:
        with translate_resource_errors(self.get_path(key)), suppress(FileNotFoundError):
            shutil.rmtree(self.get_path(key))

    def check_writable(self) -> None:
        with translate_resource_errors(self.root):
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise Refusal(f"Can't write to {self.location}: {nearest} is not a writable directory.")


class _StagingWriter(Writer):
    """Renames directories from and to a staging directory, so it needs no commit marker."""

    def __init__(self, store: DirectoryStore) -> None:
        self._store = store
        self._staging = store.root / PRIVATE / "staging"

    def clean_up(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def add_directory(self, key: str, files: dict[str, Path], *, marker: str) -> None:
        for name, source in files.items():
            DirectoryStore(self._staging).upload(name, source)
        target = self._store.get_path(key)
        with translate_resource_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._staging.rename(target)
            _fsync_directory(target.parent)

    def remove_directory(self, key: str, *, marker: str) -> None:
        with translate_resource_errors(self._store.get_path(key)):
            self._store.get_path(key).rename(self._staging)
        self.clean_up()
