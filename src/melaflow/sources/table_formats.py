"""Parsers that turn Parquet files, workbooks and JSON into grids of text cells."""

import io
import json
import warnings
from collections import defaultdict

from melaflow.errors import UnreadableFile
from melaflow.sources import layouts
from melaflow.sources.files import File, FileReader
from melaflow.sources.parquet_images import find_image_columns, list_member_names

# The row number and the cells of each row.
Grid = list[tuple[int, list[str]]]
# Cell values by row and column index, and merged ranges as (top, left, bottom). Zero-based.
_Sheet = tuple[dict[tuple[int, int], object], list[tuple[int, int, int]]]


def parse_parquet(file: File, reader: FileReader) -> Grid:
    """An embedded image becomes its member's path, and a Hugging Face class index its name."""
    with reader.open_parquet(file.location) as parquet:
        image_columns = find_image_columns(parquet)
        table = parquet.read([n for n in parquet.schema_arrow.names if n not in image_columns])
        columns = list(zip(table.column_names, (c.to_pylist() for c in table.columns), strict=True))
        if image_columns:
            members = list_member_names(parquet, image_columns[0], file.stem)
            columns.insert(0, ("image path", [f"{file.parts[-1]}!/{name}" for name in members]))
        metadata = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    text_columns = []
    for name, values in columns:
        feature = features.get(name)
        if isinstance(feature, dict) and "names" in feature:
            class_names = {-1: "", **dict(enumerate(feature["names"]))}
            values = [class_names.get(value, value) for value in values]
        text_columns.append([name, *map(_format_cell, values)])
    return list(enumerate(map(list, zip(*text_columns, strict=True))))


def parse_json(text: str, is_json_lines: bool) -> Grid:
    """Parse a list of records. Any other JSON document gives an empty grid."""
    try:
        if is_json_lines:
            document = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"invalid JSON: {error}") from None
    if not isinstance(document, list) or not all(isinstance(item, dict) for item in document):
        return []
    records = list(enumerate(document, 1))
    for flatten_record in layouts.list_values("flatten_record"):
        records = [(number, row) for number, record in records for row in flatten_record(record)]
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return [(0, header), *((n, [_format_cell(r.get(key)) for key in header]) for n, r in records)]


def parse_workbook(content: bytes, suffix: str) -> list[Grid]:
    """Return one grid per sheet, without its empty rows and columns."""
    grids = []
    for values, merged_ranges in _load_xlsx(content) or _load_with_calamine(content, suffix):
        rows: dict[int, dict[int, str]] = defaultdict(dict)
        for (row_index, column_index), value in values.items():
            if text := _format_cell(value).strip():
                rows[row_index][column_index] = text
        # A patient id that is merged down over several images belongs to each of them.
        for top, left, bottom in merged_ranges:
            for row_index in range(top + 1, bottom + 1):
                if row_index in rows and left in rows.get(top, {}):
                    rows[row_index][left] = rows[top][left]
        columns = sorted({index for row in rows.values() for index in row})
        grids.append([(n + 1, [rows[n].get(index, "") for index in columns]) for n in sorted(rows)])
    return grids


def _load_xlsx(content: bytes) -> list[_Sheet]:
    """Load sparsely: calamine allocates every cell up to the farthest, possibly gigabytes."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True, keep_links=False)
    except Exception:  # Another format or a damaged file, which calamine reads or reports.
        return []
    return [
        (
            # The public iterators create the empty cells too.
            {(r - 1, c - 1): x.value for (r, c), x in sheet._cells.items() if x.data_type != "e"},
            [(r.min_row - 1, r.min_col - 1, r.max_row - 1) for r in sheet.merged_cells.ranges],
        )
        for sheet in workbook.worksheets
    ]


def _load_with_calamine(content: bytes, suffix: str) -> list[_Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    has_merges = suffix not in (".ods", ".xlsb")
    sheets: list[_Sheet] = []
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
            values: dict[tuple[int, int], object] = {
                (row_index, column_index): value
                for row_index, row in enumerate(sheet.to_python(skip_empty_area=False))
                for column_index, value in enumerate(row)
                if value != ""
            }
            ranges = sheet.merged_cell_ranges if has_merges else []
            sheets.append((values, [(top, left, bottom) for (top, left), (bottom, _) in ranges]))
    except CalamineError as error:
        raise UnreadableFile(f"damaged or locked workbook: {error}") from None
    return sheets


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return "" if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)
