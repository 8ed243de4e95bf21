"""The abstract store, which a directory and a bucket implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from melaflow.errors import Refusal

# The directory of a store's locks, keys and partial writes. Listings exclude it.
PRIVATE = ".melaflow"
POINTER_FILE = "champion.json"
MANIFEST_FILE = "run.json"


class StoreUnavailable(Refusal):
    """The store's server is down or unresponsive, so the same request may succeed later."""


@dataclass(frozen=True)
class Entry:
    """A stored file. `modified` is a Unix timestamp; `version` changes with the content."""

    key: str
    size: int
    modified: float
    version: str


class Writer(ABC):
    """Atomic operations on directories, for the holder of a store's lock.

    `marker` names a directory's commit marker: while that file exists, all the others do.
    """

    @abstractmethod
    def add_directory(self, key: str, files: dict[str, Path], *, marker: str) -> None:
        """Create the directory `key`. `files` maps its names, the marker included, to sources."""

    @abstractmethod
    def remove_directory(self, key: str, *, marker: str) -> None: ...


class Store(ABC):
    """Files under keys such as `runs/a/metrics.json`. The key "" is the location itself.

    Writes are atomic, and a store is thread-safe. Reading an absent key raises KeyError, and every
    other failure a Refusal.
    """

    location: str

    def locate(self, key: str) -> str:
        """The path or s3:// URI of `key`."""
        return f"{self.location}/{key}".removesuffix("/")

    def read(self, key: str) -> bytes:
        return self.read_versioned(key)[0]

    def create(self, key: str, content: bytes) -> bool:
        """Write only if `key` is absent, and return whether it was."""
        return self.compare_and_swap(key, content, None)

    def exists(self, key: str) -> bool:
        return self.stat(key) is not None

    def list(self, prefix: str = "") -> Sequence[str]:
        """The sorted keys at any depth in the directory `prefix`."""
        return [entry.key for entry in self.list_entries(prefix)]

    @abstractmethod
    def list_entries(self, prefix: str = "") -> Sequence[Entry]:
        """As `list`, with sizes, times and versions."""

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def read_versioned(self, key: str) -> tuple[bytes, str]:
        """The content, and the version to pass to `compare_and_swap`."""

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """A seekable file that fetches only the parts that are read."""

    @abstractmethod
    def write(self, key: str, content: bytes) -> None: ...

    @abstractmethod
    def compare_and_swap(self, key: str, content: bytes, version: str | None) -> bool:
        """Write only if `key` is still at `version` (None: absent), and return whether it was."""

    @abstractmethod
    def upload(self, key: str, source: Path) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """Deleting an absent key does nothing."""

    @abstractmethod
    def delete_directory(self, key: str) -> None: ...

    @abstractmethod
    def has_directory(self, key: str) -> bool:
        """Whether the directory `key` exists, not counting partial writes of a killed `Writer`."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[Writer]:
        """Acquire the store's exclusive lock, and roll back a killed holder's partial writes."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raise Refusal if a write would fail. Leaves the store unchanged."""
