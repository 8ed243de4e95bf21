"""One key-value interface over a local directory or a MinIO bucket."""

import os
from pathlib import Path

import platformdirs

from melaflow.errors import Refusal
from melaflow.store.directory import DirectoryStore
from melaflow.store.interface import Entry as Entry
from melaflow.store.interface import Store
from melaflow.store.interface import StoreUnavailable as StoreUnavailable
from melaflow.store.interface import Writer as Writer


def open_store(location: str) -> Store:
    """The store at a directory or `s3://bucket/prefix`. Nothing is created or contacted yet."""
    if location.startswith("s3://"):
        from melaflow.store.bucket import BucketStore

        return BucketStore(location)
    if "://" in location or not location.strip():
        raise Refusal(f"store={location!r} must be a directory or an s3://bucket/prefix URI.")
    return DirectoryStore(Path(location))


def open_cache_store() -> Store:
    """The store of checkpoints and other cached results: MELAFLOW_CACHE, or the user's cache."""
    return open_store(os.environ.get("MELAFLOW_CACHE") or str(get_local_cache_directory()))


def get_local_cache_directory() -> Path:
    """MELAFLOW_CACHE if that is a directory, and otherwise the user's cache directory."""
    location = os.environ.get("MELAFLOW_CACHE", "")
    if location and not location.startswith("s3://"):
        return Path(location).expanduser().absolute()
    return platformdirs.user_cache_path("melaflow")
