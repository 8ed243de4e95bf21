"""Translates a full disk, an unusable path and out-of-memory errors into a Refusal."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from melaflow.errors import Refusal

DISK_FULL = (
    "The disk is full. Free some space (`melaflow prune` removes old runs and caches), or point"
    " MELAFLOW_CACHE and --store at a larger disk. The same command then resumes."
)
OUT_OF_MEMORY = "Out of memory. Lower batch_size or image_size."
_PATH_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
# torch's CPU allocator and CUDA's libraries raise plain RuntimeErrors.
_ALLOCATION_FAILURE = re.compile("can't allocate memory|out of memory")


@contextmanager
def translate_resource_errors(
    path: Path | None = None, *, oom_message: str = OUT_OF_MEMORY
) -> Iterator[None]:
    """With `path`, every OSError of the block is reported as a failure to use that path."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(str(error)):
            raise Refusal(oom_message) from error
        raise
    except OSError as error:
        if path or (error.errno in _PATH_ERRNOS and error.filename):
            raise Refusal(
                f"Can't use {path or error.filename}: {error.strerror or error}. "
                "Check its free space and permissions, then run the command again."
            ) from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Refusal(DISK_FULL) from error
        raise
