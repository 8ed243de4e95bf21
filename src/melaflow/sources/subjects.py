"""The patient and lesion of unlabelled images, from the tables beside them or from their paths."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache

from melaflow.settings import DataSettings
from melaflow.sources import id_checks, matching
from melaflow.sources.class_directories import ClassDirectories
from melaflow.sources.files import File, FileReader
from melaflow.sources.findings import Findings
from melaflow.sources.image_index import ImageIndex, SourceImage
from melaflow.sources.labels import Vocabulary
from melaflow.sources.listing import find_missing_columns
from melaflow.sources.path_ids import attach_path_ids
from melaflow.sources.rows import Row
from melaflow.sources.scan_context import ScanContext
from melaflow.sources.stream import ImageFiles
from melaflow.sources.table_selection import TableSet
from melaflow.sources.tables import Table


@dataclass(frozen=True)
class Subject:
    """What an image shows. An unknown value is blank or None, and an id is spelled as it was read.

    Images of one lesion have equal `lesion_key`s. `group_key` is the patient's, or else that one.
    """

    lesion_key: Hashable
    group_key: Hashable
    patient: str = ""
    lesion: str = ""
    age: float | None = None
    sex: str = ""
    site: str = ""


def list_separate_subjects(files: ImageFiles) -> list[Subject]:
    """A different subject for each of `files.images`."""
    return [Subject(file.location, file.location) for file in files.images]


def read_subjects(files: ImageFiles, settings: DataSettings) -> list[Subject]:
    """The subject of each of `files.images`. Raises Refusal where training would refuse the ids."""
    findings, vocabulary = Findings(), Vocabulary()
    directories = ClassDirectories(files.images, vocabulary)
    index = ImageIndex({f: f.location for f in files.images}, directories.get_confirmed_class)
    with FileReader() as reader:
        context = ScanContext(settings, reader, vocabulary, findings, directories, index)
        table_set = TableSet(files.others, context)
        tables = table_set.select_useful()
        matching.attach_rows(tables, context)
        for setting in find_missing_columns(tables, settings):
            findings.problems[f"{setting} is in no table that names these images."] = []
        for table in tables:
            id_checks.check_id_columns(table, findings)
        for table in table_set.tables:
            id_checks.check_unread_columns(table, context)
        attach_path_ids(index.images, context)
        table_set.report_errors(is_required=False)
    findings.raise_problems()

    get_cells = cache(lambda table: dict(table.rows))

    def get_spelling(row: Row | None, role: str) -> str:
        if row is None:
            return ""
        column = row.table.columns.fields.get(role)
        return getattr(row, role) if column is None else get_cells(row.table)[row.number][column]

    subjects: dict[File, Subject] = {}
    for image in index.images:
        patient, lesion, age, sex, site = (
            next((row for row in image.rows if getattr(row, field)), None)
            for field in ("patient", "lesion", "age", "sex", "site")
        )
        # Two sources may each have a patient 1, and two tables or patients each a lesion 1.
        source = image.file.source if len(image.file.parts) > 1 else None
        patient_key = patient and (source, patient.patient)
        lesion_key = lesion and (source, _get_table(lesion, image), patient_key, lesion.lesion)
        subjects |= dict.fromkeys(
            image.files,
            Subject(
                lesion_key=lesion_key or image.file.location,
                group_key=patient_key or lesion_key or image.file.location,
                patient=get_spelling(patient, "patient"),
                lesion=get_spelling(lesion, "lesion"),
                age=age.age if age else None,
                sex=sex.sex if sex else "",
                site=site.site if site else "",
            ),
        )
    return [subjects[file] for file in files.images]


def _get_table(row: Row, image: SourceImage) -> Table | None:
    """None for a row that was derived from the path of `image`."""
    return None if row.table.file is image.file else row.table
