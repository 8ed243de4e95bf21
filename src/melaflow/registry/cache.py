"""Eviction of whole cache entries, with a lock that protects those of a run in progress."""

import fcntl
import re
import shutil
import time
from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from stat import S_ISDIR

from melaflow import events
from melaflow.resource_errors import translate_resource_errors
from melaflow.store import DirectoryStore, Store, get_local_cache_directory, open_cache_store
from melaflow.store.directory import lock_file
from melaflow.store.interface import PRIVATE

# Runs on a cluster hold no lock on its cache. The age of an entry protects it instead.
BUCKET_MIN_DAYS = 7

# MELAFLOW_CACHE may name a directory with other files too. Only these entries are deleted.
_ENTRY_PATTERN = re.compile(
    r"(listings|anchors|decoded|checkpoints|models|weights)/(\.melaflow-)?[0-9a-f]{16,}(\.[\w.]+)?"
    r"|steps/melaflow[\w-]*-\d{6}"
    r"|logs/melaflow-[\d-]+\.log"
)
_SECONDS_PER_DAY = 86_400


def lock_cache(mode: int = fcntl.LOCK_SH) -> AbstractContextManager[None]:
    """Each run takes the shared lock, during which `prune_caches` skips the local cache."""
    return lock_file(get_local_cache_directory() / PRIVATE / "in-use", mode)


def prune_caches(days: float, *, dry_run: bool = False) -> dict[str, int]:
    """Delete the entries that nothing has used for `days`. Returns their sizes by location."""
    freed = _prune_directory(get_local_cache_directory(), days, dry_run)
    cache = open_cache_store()
    if not isinstance(cache, DirectoryStore):
        if days < BUCKET_MIN_DAYS:
            events.emit_note(
                f"Keeping the last {BUCKET_MIN_DAYS} days of {cache.location}, which runs on a "
                "cluster may be using."
            )
        freed |= _prune_bucket(cache, max(days, BUCKET_MIN_DAYS), dry_run)
    return freed


def _prune_directory(root: Path, days: float, dry_run: bool) -> dict[str, int]:
    freed = {}
    with translate_resource_errors(root), ExitStack() as stack:
        try:
            stack.enter_context(lock_cache(fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            events.emit_note(f"Skipping {root}: a run in progress holds its lock.")
            return {}
        cutoff = time.time() - days * _SECONDS_PER_DAY
        for entry in sorted(root.glob("*/*")):
            if not _ENTRY_PATTERN.fullmatch(entry.relative_to(root).as_posix()):
                continue
            stats = [path.lstat() for path in (entry, *entry.rglob("*"))]
            if max(stat.st_mtime for stat in stats) < cutoff:
                freed[str(entry)] = sum(stat.st_size for stat in stats)
                delete = shutil.rmtree if S_ISDIR(stats[0].st_mode) else Path.unlink
                if not dry_run:
                    delete(entry)
        if not dry_run:
            _prune_step_index(root / "steps")
    return freed


def _prune_step_index(steps: Path) -> None:
    """KFP's index has a file for each cached step, which holds the paths of its outputs."""
    remaining = [directory.name for directory in steps.glob("melaflow*")]
    for index in steps.glob(".kfp_cache/*.json"):
        text = index.read_text(errors="replace")
        if not any(name in text for name in remaining):
            index.unlink()


def _prune_bucket(cache: Store, days: float, dry_run: bool) -> dict[str, int]:
    files_by_entry = defaultdict(list)
    for file in cache.list_entries():
        files_by_entry["/".join(file.key.split("/")[:2])].append(file)
    cutoff = time.time() - days * _SECONDS_PER_DAY
    freed = {}
    for entry, files in files_by_entry.items():
        if _ENTRY_PATTERN.fullmatch(entry) and max(file.modified for file in files) < cutoff:
            freed[cache.locate(entry)] = sum(file.size for file in files)
            for file in [] if dry_run else files:
                cache.delete(file.key)
    return freed
