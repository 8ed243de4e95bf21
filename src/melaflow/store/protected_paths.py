"""Detects the paths of any local store that only the registry may write."""

import json
import os
from pathlib import Path

from melaflow.errors import Refusal
from melaflow.store.interface import MANIFEST_FILE, POINTER_FILE, PRIVATE

_RESERVED_NAMES = ("runs", "ablations", "keys", POINTER_FILE)


def refuse_protected_path(path: Path, option: str) -> None:
    """Raise Refusal if `path`, the value of `option`, is or is inside a store's own files.

    A store is detected by its content, so this doesn't depend on `--store`. Both the given and the
    resolved path are checked, since a symlink can lead into a store or out of one.
    """
    for variant in (Path(os.path.normpath(path.absolute())), Path(os.path.realpath(path))):
        for ancestor in (variant, *variant.parents):
            if _is_protected(ancestor):
                raise Refusal(
                    f"{option} {path} would modify {ancestor}, which is part of a store and is "
                    f"never written by {option}. Give a path outside the store."
                )


def _is_protected(path: Path) -> bool:
    name = path.name.casefold()
    return (
        name == PRIVATE
        or _is_manifest(path / MANIFEST_FILE)
        or (name in _RESERVED_NAMES and _is_store(path.parent))
    )


def _is_store(directory: Path) -> bool:
    return os.path.isdir(directory / PRIVATE) or any(  # noqa: PTH112
        map(_is_manifest, directory.glob(f"runs/*/{MANIFEST_FILE}"))
    )


def _is_manifest(path: Path) -> bool:
    """Other tools also write a run.json, so the keys are checked."""
    try:
        return path.is_file() and {"format_version", "files"} <= set(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
