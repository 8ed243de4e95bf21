"""Writes the file of `--out`, replacing only melaflow's own unmodified output.

Each output has a SHA-256 checksum. HTML and YAML hold it in a trailing comment. CSV has no
comments, so its checksum is in a hidden sidecar file.
"""

import filecmp
import hashlib
import itertools
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from melaflow import events
from melaflow.cli import legacy_outputs
from melaflow.errors import Refusal
from melaflow.version import compute_file_digest


@dataclass(frozen=True)
class OutputFormat:
    checksum_comment: str | None
    """The last line, with `{}` for the checksum. None selects a sidecar file."""
    matches_legacy_form: Callable[[Path], bool]
    """Whether a file without a checksum has the exact form of melaflow's output."""
    detect_edit: Callable[[Path, Path], bool] | None = None
    """Whether such a file, compared with the new output, was edited."""


HTML_PAGE = OutputFormat("<!-- melaflow sha256:{} -->\n", legacy_outputs.is_page)
PIPELINE_YAML = OutputFormat("# melaflow sha256:{}\n", legacy_outputs.is_pipeline)
SCORES_CSV = OutputFormat(None, legacy_outputs.is_scores, legacy_outputs.has_edited_scores)


@dataclass(frozen=True)
class Output:
    """Construct it before the work, so that an invalid `path` is refused at once."""

    path: Path
    output_format: OutputFormat
    overwrite: bool = False

    def __post_init__(self) -> None:
        from melaflow.store.protected_paths import refuse_protected_path

        refuse_protected_path(self.path, "--out")
        nearest = next((p for p in self.path.absolute().parents if p.exists()), self.path)
        if self.path.is_dir() or not nearest.is_dir():
            raise Refusal(f"--out {self.path} must name a file in a directory.")
        self._verify_existing_file()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Replace the file atomically as the block ends. A pipe or device is written directly."""
        if self.path.exists() and not self.path.is_file():
            with _open_text(self.path) as file:
                yield file
            return
        target = self.path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name[:50]}-") as name:
            staged = Path(name, "staged")
            with _open_text(staged) as file:
                yield file
            # Verified again, since the file may have been edited during the block.
            if not self._verify_existing_file() and not filecmp.cmp(staged, target, shallow=False):
                detect_edit = self.output_format.detect_edit
                if detect_edit and detect_edit(target, staged):
                    raise self._build_refusal()
                _back_up_file(target)
            self._record_checksum(staged, target)
            staged.replace(target)

    def write(self, text: str) -> None:
        with self.open() as file:
            file.write(text)

    def _verify_existing_file(self) -> bool:
        """Raise Refusal unless `path` may be replaced. False means that it needs a backup first.

        That is a file with melaflow's exact form but no checksum, where an edit can't be excluded.
        """
        if self.overwrite or not self.path.is_file() or not self.path.stat().st_size:
            return True
        target = self.path.resolve()
        if comment := self.output_format.checksum_comment:
            if _has_valid_comment(target, comment):
                return True
        elif checksums := _read_sidecar(target):
            if compute_file_digest(target) in checksums:
                return True
            raise self._build_refusal()
        if self.output_format.matches_legacy_form(target):
            return False
        raise self._build_refusal()

    def _build_refusal(self) -> Refusal:
        return Refusal(
            f"{self.path} exists, and is no earlier output of this command, or was edited since. "
            "Give another --out, or add --overwrite to replace it."
        )

    def _record_checksum(self, staged: Path, target: Path) -> None:
        checksum = compute_file_digest(staged)
        if comment := self.output_format.checksum_comment:
            with staged.open("ab") as file:
                file.write(comment.format(checksum).encode())
            return
        # The previous checksum stays valid, in case the process dies before `target` is replaced.
        checksums = [checksum, *_read_sidecar(target)[:1]]
        sidecar = staged.with_name("sidecar")
        sidecar.write_text("\n".join([*checksums, ""]), encoding="ascii")
        sidecar.replace(_get_sidecar_path(target))


def _open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _has_valid_comment(path: Path, comment: str) -> bool:
    length = len(comment.format("0" * 64))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        checksum = hashlib.sha256(memoryview(content)[:-length]).hexdigest()
        return content[-length:] == comment.format(checksum).encode()


def _get_sidecar_path(target: Path) -> Path:
    name = os.fsdecode(os.fsencode(target.name)[-240:])  # within the 255-byte limit of a name
    return target.with_name(f".{name}.melaflow")


def _read_sidecar(target: Path) -> list[str]:
    sidecar = _get_sidecar_path(target)
    return sidecar.read_text(encoding="ascii", errors="ignore").split() if sidecar.is_file() else []


def _back_up_file(target: Path) -> None:
    candidates = (target.with_name(f"{target.name}.{index}.bak") for index in itertools.count(1))
    backup = next(path for path in candidates if not os.path.lexists(path))
    shutil.copy2(target, backup)
    events.emit_note(f"{target.name} had no checksum, so its previous content is kept as {backup}.")
