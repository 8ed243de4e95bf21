"""Reading of tables: the text encoding, the delimiter, the header row and the cells."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import charset_normalizer

from melaflow.errors import UnreadableFile
from melaflow.settings import DataSettings
from melaflow.sources.columns import OUTPUT_COLUMNS, Columns, find_columns
from melaflow.sources.files import File, FileReader
from melaflow.sources.findings import format_truncated_list
from melaflow.sources.labels import normalize_label
from melaflow.sources.table_formats import Grid, parse_json, parse_parquet, parse_workbook

TEXT_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ""}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
TABLE_SUFFIXES = TEXT_SUFFIXES | JSON_SUFFIXES | WORKBOOK_SUFFIXES | {".parquet"}
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 50
_HEAD_BYTES = 2**16
_SAMPLE_ROW_COUNT = 500
# A wider table without an image column holds pixels or features.
_MAX_UNNAMED_WIDTH = 60

# How much a row resembles a header. Higher is better.
_HeaderScore = tuple[bool, int, bool]


@dataclass(frozen=True, eq=False)
class Table:
    """Rows are (row number, stripped cells), as wide as the header and none of them empty."""

    file: File
    columns: Columns
    rows: Grid

    def describe_columns(self) -> str:
        return f"{self.file.name} (columns {format_truncated_list(self.columns.header, 12)})"

    def get_values(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]

    def sample_values(self, index: int) -> list[str]:
        """Return the cells of column `index` in evenly spaced rows."""
        step = max(1, len(self.rows) // _SAMPLE_ROW_COUNT)
        return [cells[index] for _, cells in self.rows[::step]]


def read_tables(file: File, reader: FileReader, settings: DataSettings) -> list[Table]:
    """Return the tables in `file`: one for each sheet of a workbook that has a header."""
    # A .txt or extensionless file may be anything, and a table of pixels has up to 100 MB.
    is_untyped = file.suffix in (".txt", "")
    if is_untyped or (file.suffix in TEXT_SUFFIXES and file.size > _HEAD_BYTES):
        head = reader.read(file.location, _HEAD_BYTES).replace(b"\0", b"")
        (_, name_count, has_header), _ = _find_delimiter(head.decode(errors="ignore"), settings)
        if not name_count and (is_untyped or not has_header):
            return []
    if file.suffix in TEXT_SUFFIXES:
        grids = [_parse_delimited(_decode_text(reader.read(file.location)), settings)]
    elif file.suffix in JSON_SUFFIXES:
        grids = [parse_json(_decode_text(reader.read(file.location)), file.suffix != ".json")]
    elif file.suffix == ".parquet":
        grids = [parse_parquet(file, reader)]
    else:
        grids = parse_workbook(reader.read(file.location), file.suffix)
    return [table for grid in grids if (table := _build_table(file, grid, settings))]


def _decode_text(content: bytes) -> str:
    decoded = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1e9
    ).best()
    if decoded is None:
        raise UnreadableFile("its text is in an unknown encoding. Save it as CSV UTF-8")
    return str(decoded).replace("\x1a", "")


def _find_header(rows: list[list[str]], settings: DataSettings) -> tuple[_HeaderScore, int]:
    """Return the score and index of the first row with the most recognized column names."""
    widths = [sum(bool(normalize_label(cell)) for cell in row) for row in rows]
    results = [((False, 0, False), 0)]
    for index, (row, width) in enumerate(zip(rows, widths, strict=True)):
        if width < 2:
            continue
        columns = find_columns(row, settings)
        if "image" in columns.fields:
            results.append(((True, len(columns.used), True), index))
        elif len(row) <= _MAX_UNNAMED_WIDTH and 2 * width > max(widths):
            # A data row may contain a diagnosis, so a diagnosis is no evidence of a header here.
            name_count = len(columns.fields) + columns.count_named_labels()
            results.append(((False, name_count, True), index))
    return max(results, key=lambda result: result[0])


def _find_delimiter(text: str, settings: DataSettings) -> tuple[_HeaderScore, str]:
    """Return the delimiter that gives the best header, and that header's score."""
    lines = text[:_HEAD_BYTES].splitlines()[:_ROWS_ABOVE_HEADER]
    results = []
    for delimiter in _DELIMITERS:
        rows = [next(_split_cells([line], delimiter)) for line in lines if delimiter in line]
        results.append((_find_header(rows, settings)[0], len(rows), delimiter))
    score, _, delimiter = max(results)
    return score, delimiter


def _split_cells(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _parse_delimited(text: str, settings: DataSettings) -> Grid:
    score, delimiter = _find_delimiter(text, settings)
    if not any(score):
        return []
    grid: Grid = []
    try:
        for row in _split_cells(io.StringIO(text, newline=None), delimiter):
            # A quote that is never closed would absorb the following rows.
            separators = max(1, len(grid[-1][1]) - 1) if grid else 1
            inner_lines = (line for cell in row if "\n" in cell for line in cell.split("\n")[1:])
            if any(line.count(delimiter) >= separators for line in inner_lines):
                raise csv.Error("a quotation mark is not closed")
            grid.append((len(grid) + 1, row))
    except csv.Error as error:
        raise UnreadableFile(f"row {len(grid) + 1}: {error}") from None
    return grid


def _build_table(file: File, grid: Grid, settings: DataSettings) -> Table | None:
    score, header_index = _find_header([row for _, row in grid[:_ROWS_ABOVE_HEADER]], settings)
    if not any(score):
        return None
    columns = find_columns(grid[header_index][1], settings)
    names = columns.names
    if OUTPUT_COLUMNS & set(names):
        return None
    for role in ("image", "patient", "lesion"):
        if role in columns.fields and names.count(names[columns.fields[role]]) > 1:
            raise UnreadableFile(f"two columns are called {columns.header[columns.fields[role]]!r}")
    width = len(columns.header)
    rows = []
    for number, raw in grid[header_index + 1 :]:
        cells = [cell.strip() for cell in raw]
        if any(cells[width:]):
            raise UnreadableFile(
                f"row {number} has {len(cells)} cells under a header of {width}. "
                "Quote each cell that contains the delimiter"
            )
        cells = cells[:width] + [""] * (width - len(cells))
        # Tables that were pasted together repeat their header.
        if any(cells) and cells != columns.header:
            rows.append((number, cells))
    return Table(file, columns, rows)
