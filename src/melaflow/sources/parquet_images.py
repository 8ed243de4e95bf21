"""Images embedded in a Parquet file, as Hugging Face's datasets library writes them.

Each is a member of the file, named `COLUMN/rowNUMBER/FILE_NAME`.
"""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow.parquet as pq

MEMBER_LOCATION = re.compile(r"(.+\.parquet)!/([^/]+)/row(\d+)/[^/]+", re.IGNORECASE | re.DOTALL)
_IMAGE_COLUMN = re.compile(r"image|img|photo|jpe?g|png|mask|segmentation", re.IGNORECASE)
_ID_COLUMNS = ("isic_id", "image_id", "image_name", "file_name", "filename")


def find_image_columns(parquet: "pq.ParquetFile") -> list[str]:
    """Return the names of the columns that hold encoded images."""
    import pyarrow as pa

    def holds_images(field: pa.Field) -> bool:
        if pa.types.is_struct(field.type):
            return {child.name for child in field.type} == {"bytes", "path"}
        is_binary = pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)
        return is_binary and bool(_IMAGE_COLUMN.search(field.name))

    return [field.name for field in parquet.schema_arrow if holds_images(field)]


def list_member_names(parquet: "pq.ParquetFile", column: str, file_stem: str) -> list[str]:
    """Return one member name per row. A row's images share a file name, so a mask matches."""
    import pyarrow as pa

    schema, first_column = parquet.schema_arrow, find_image_columns(parquet)[0]
    name_columns = [name for name in _ID_COLUMNS if name in schema.names]
    if pa.types.is_struct(schema.field(first_column).type):
        name_columns.insert(0, f"{first_column}.path")
    candidates = [parquet.read([name]).flatten().column(0).to_pylist() for name in name_columns]
    names = []
    for index in range(parquet.metadata.num_rows):
        path = next((str(paths[index]) for paths in candidates if paths[index]), "")
        name = PureWindowsPath(path).name or f"{file_stem}-{index}"
        suffix = "" if PurePosixPath(name).suffix else ".jpg"
        names.append(f"{column}/row{index:08}/{name}{suffix}")
    return names


def read_row_group(parquet: "pq.ParquetFile", column: str, group_index: int) -> list[bytes | None]:
    cells = parquet.read_row_group(group_index, [column]).column(0).to_pylist()
    return [cell["bytes"] if isinstance(cell, dict) else cell for cell in cells]


def iterate_members(parquet: "pq.ParquetFile", file_stem: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each embedded image, holding one row group in memory."""
    for column in find_image_columns(parquet):
        groups = (read_row_group(parquet, column, i) for i in range(parquet.num_row_groups))
        names = list_member_names(parquet, column, file_stem)
        for name, content in zip(names, chain.from_iterable(groups), strict=True):
            if content is not None:
                yield name, content


def locate_row(parquet: "pq.ParquetFile", row_index: int) -> tuple[int, int]:
    """Return the index of the row group that holds `row_index`, and the offset within it."""
    for group_index in range(parquet.num_row_groups):
        row_count = parquet.metadata.row_group(group_index).num_rows
        if row_index < row_count:
            return group_index, row_index
        row_index -= row_count
    raise KeyError(row_index)
