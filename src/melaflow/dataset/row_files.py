"""A Partition's two .npy files, whose rows any thread or process may write, in any order."""

import io
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

_BLOCK_BYTES = 2**21


class RowLayout(NamedTuple):
    """The name of a uint8 .npy file, the shape of one row, and their lengths in bytes."""

    file_name: str
    row_shape: tuple[int, ...]
    header_bytes: int
    row_bytes: int

    def get_offset(self, row: int) -> int:
        return self.header_bytes + row * self.row_bytes


def build_layouts(image_size: int) -> tuple[RowLayout, RowLayout]:
    """The layouts of the pixels and of the masks."""

    def build_layout(file_name: str, *row_shape: int) -> RowLayout:
        header_bytes = len(_encode_header(0, row_shape))
        return RowLayout(file_name, row_shape, header_bytes, int(np.prod(row_shape)))

    return (
        build_layout("pixels.npy", image_size, image_size, 3),
        build_layout("masks.npy", image_size, image_size),
    )


def _encode_header(row_count: int, row_shape: tuple[int, ...]) -> bytes:
    """NumPy pads a header so that its length doesn't change with `row_count`."""
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (row_count, *row_shape)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


class RowFile:
    """Uses pread and pwrite, since mapped pages would count against a pod's memory limit."""

    def __init__(self, descriptor: int, layout: RowLayout) -> None:
        self._descriptor, self._layout = descriptor, layout

    def read_row(self, row: int) -> bytes:
        return os.pread(self._descriptor, self._layout.row_bytes, self._layout.get_offset(row))

    def write_row(self, row: int, content: bytes | memoryview) -> None:
        self._write_at(self._layout.get_offset(row), content)

    def copy_rows(self, source: Self, rows: Sequence[int]) -> None:
        """Fill this file with the `rows` of `source`. Large writes take the kernel less time."""
        row_bytes = self._layout.row_bytes
        block_length = max(_BLOCK_BYTES // row_bytes, 1)
        block = np.empty((block_length, row_bytes), np.uint8)
        for start in range(0, len(rows), block_length):
            block_rows = rows[start : start + block_length]
            for buffer, row in zip(block, block_rows, strict=False):
                if (
                    os.preadv(source._descriptor, [buffer], source._layout.get_offset(row))
                    < row_bytes
                ):
                    raise EOFError(f"{self._layout.file_name} is truncated at row {row}")
            self.write_row(start, block[: len(block_rows)].data)

    def resize(self, row_count: int) -> None:
        """Added rows are zeros, and take no disk space until they are written."""
        os.ftruncate(self._descriptor, self._layout.get_offset(row_count))
        self._write_at(0, _encode_header(row_count, self._layout.row_shape))

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Remove all but `rows`, which are in ascending order."""
        for target, source in enumerate(rows):
            # The comparison keeps unwritten rows sparse.
            if target != source and (content := self.read_row(source)) != self.read_row(target):
                self.write_row(target, content)
        self.resize(len(rows))

    def _write_at(self, offset: int, content: bytes | memoryview) -> None:
        remaining = memoryview(content).cast("B")
        while remaining:  # On a full disk, a partial write precedes the error.
            byte_count = os.pwrite(self._descriptor, remaining, offset)
            remaining, offset = remaining[byte_count:], offset + byte_count


class RowFiles(ExitStack):
    """The open files of the Partition in `directory`. `mode` is that of `open`."""

    def __init__(self, directory: Path, image_size: int, mode: str) -> None:
        super().__init__()
        self.pixels, self.masks = (
            RowFile(self.enter_context((directory / layout.file_name).open(mode)).fileno(), layout)
            for layout in build_layouts(image_size)
        )


def create_row_files(directory: Path, image_size: int, row_count: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with RowFiles(directory, image_size, "wb") as files:
        files.pixels.resize(row_count)
        files.masks.resize(row_count)
