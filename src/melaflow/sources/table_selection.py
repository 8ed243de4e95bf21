"""Selection of the tables that describe images, and the report of those that do not."""

import re
from collections import defaultdict

from melaflow.errors import UnreadableFile
from melaflow.sources.column_inference import has_diagnosis_name, infer_columns
from melaflow.sources.columns import rank_column_name
from melaflow.sources.dataset_card import apply_class_names
from melaflow.sources.files import File
from melaflow.sources.labels import normalize_label
from melaflow.sources.layouts import join_patterns
from melaflow.sources.matching import Matches
from melaflow.sources.rows import Row, read_rows
from melaflow.sources.scan_context import ScanContext
from melaflow.sources.tables import JSON_SUFFIXES, TABLE_SUFFIXES, Table, read_tables

# A zip (xlsx, ods) and an OLE container (xls, or an encrypted xlsx).
_CONTAINER_SIGNATURES = (b"PK", b"\xd0\xcf")
_SEARCHED_BYTES = 2**16


class TableSet:
    """The tables in `files`, with their columns inferred, and the files that failed to parse."""

    def __init__(self, files: list[File], context: ScanContext) -> None:
        self._context = context
        self._files = [file for file in files if file.suffix in TABLE_SUFFIXES]
        self._errors: dict[File, str] = {}
        self.tables: list[Table] = []
        for file in self._files:
            try:
                self.tables += read_tables(file, context.reader, context.settings)
            except UnreadableFile as error:
                self._errors[file] = str(error)
        apply_class_names(self.tables, files, context.reader)
        for table in self.tables:
            infer_columns(table, context)

    def select_useful(self) -> list[Table]:
        """Return the tables that have a key, an image or a lesion, and another known column."""
        return [
            table
            for table in self.tables
            if {"image", "lesion"} & set(table.columns.fields)
            and len(table.columns.used) > 1
            and not _is_submission_template(table, self.tables)
        ]

    def report_errors(self, is_required: bool) -> None:
        """Refuse each unparsable file that may hold labels or ids. Call after attaching rows."""
        for file, error in self._errors.items():
            if is_required or self._may_describe_images(file):
                self._context.findings.problems[f"Can't read {file.name}: {error}."] = []

    def describe_unused(self, used_files: set[File]) -> list[str]:
        optional = {".txt", "", *JSON_SUFFIXES}
        texts = {file: "" if file.suffix in optional else file.name for file in self._files}
        texts |= {file: f"{file.name} ({error})" for file, error in self._errors.items()}
        for table in reversed(self.tables):
            texts[table.file] = table.describe_columns()
            if _is_submission_template(table, self.tables):
                texts[table.file] = f"{table.file.name} (a submission template)"
        return [text for file, text in texts.items() if text and file not in used_files]

    def _may_describe_images(self, file: File) -> bool:
        try:
            head = self._context.reader.read(file.location, _SEARCHED_BYTES)
        except UnreadableFile:
            head = None
        if head is None or file.suffix == ".parquet" or head.startswith(_CONTAINER_SIGNATURES):
            # The content is unknown. It can add nothing only if every image has what it needs.
            return not all(
                image.has_patient and any(row.diagnosis for row in image.rows)
                for image in self._context.image_index.images
                if image.file.source == file.source
            )
        text = head.replace(b"\0", b"").decode(errors="ignore")
        return any(
            self._context.image_index.find_by_reference(token, file)
            or 0 in (rank_column_name("patient", token), rank_column_name("lesion", token))
            for token in {token.strip() for token in re.split(r'[,;\t|<>"\r\n]', text)}
        )


def _is_submission_template(table: Table, tables: list[Table]) -> bool:
    """A competition's sample submission has the label table's form, with one value in every row."""
    names = table.columns.names
    return (
        bool(re.fullmatch(join_patterns("submission_header"), ",".join(names)))
        and len(values := set(map(normalize_label, table.get_values(-1)))) == 1
        and all(re.fullmatch(r"0(\.\d+)?", value) for value in values)
        and any(len(t.columns.header) > 2 and names[-1] in t.columns.header for t in tables)
    )


def promote_secondary_labels(matches: Matches, context: ScanContext) -> None:
    """Use a table's secondary label columns as its labels if its images have no other label."""
    rows_by_table: dict[Table, dict[int, Row]] = defaultdict(dict)
    for row in matches:
        if row.table.columns.secondary_labels and not row.table.columns.label_columns:
            rows_by_table[row.table][row.number] = row
    promoted = [
        table
        for table, rows in rows_by_table.items()
        if not any(
            context.directories.find_directory(image.file) or any(r.diagnosis for r in image.rows)
            for row in rows.values()
            for image in matches[row]
        )
    ]
    for table in promoted:
        columns = table.columns
        named = [i for i in columns.secondary_labels if has_diagnosis_name(columns.header[i])]
        columns.labels = (named or columns.secondary_labels)[:1]
        columns.secondary_labels.remove(columns.labels[0])
        for reread in read_rows(table, context.vocabulary):
            if original := rows_by_table[table].get(reread.number):
                original.diagnosis = reread.diagnosis
                original.secondary_labels = reread.secondary_labels
