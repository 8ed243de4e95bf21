"""The rows that a review page downloads, read back as a run reads them."""

import csv
import os

import pytest

from melaflow.report import decisions
from melaflow.settings import DataSettings
from melaflow.sources.files import FileReader
from melaflow.sources.stream import list_image_files
from melaflow.sources.subjects import read_subjects
from tests.samples import count_groups, make_jpeg, make_zip, scan_data


def write_decisions(table, *sources):
    """Label every other image a melanoma. Returns the diagnoses in the order of the files."""
    files = list_image_files([str(source) for source in sources])
    paths, subjects = (
        decisions.list_relative_paths(files.images),
        read_subjects(files, DataSettings()),
    )
    rows = [
        decisions.format_row_prefix(path, subject) + [*decisions.LABELS][index % 2]
        for index, (path, subject) in enumerate(zip(paths, subjects, strict=True))
    ]
    table.write_text("\r\n".join([decisions.HEADER, *rows]), encoding="utf-8-sig", newline="")
    return {file.size: ("mel", "other")[index % 2] for index, file in enumerate(files.images)}


def make_files(names, start=0):
    """Each file has its own size, which identifies it."""
    return {n: make_jpeg(0) + b"\0" * index for index, n in enumerate(names, start)}


def read_diagnoses_by_size(*sources, **settings):
    with FileReader() as reader:
        records = scan_data(*sources, **settings).records
        return {len(reader.read(record.location)): record.diagnosis for record in records}


@pytest.mark.parametrize("as_corrections", [False, True])
def test_each_row_names_exactly_its_file(source, tmp_path, as_corrections):
    names = ["1.jpg", "1.png", "001.jpg", "x/1.jpg", 'a, "b".jpg', "50%20?.jpg", "é.jpg", "scan.2"]
    names += [" a.jpg", "new\nline.jpg", "back\\slash.jpg", os.fsdecode(b"caf\xe9.jpg")]
    sources = [
        source(make_files(names), "monday/DCIM"),
        source(make_files(["1.jpg"], 20), "tuesday/DCIM"),
        source(make_files(["1.jpg"], 21), "=1+1"),
        source({"day.zip": make_zip(make_files(["1.jpg", "y/1.jpg"], 22))}) / "day.zip",
        source(make_files(["1.jpg"], 24), "single") / "1.jpg",
    ]
    table = tmp_path / "decisions.csv"
    expected = write_decisions(table, *sources)
    assert len(expected) == 17
    settings = {"corrections": str(table)} if as_corrections else {}
    sources += [] if as_corrections else [table]
    assert read_diagnoses_by_size(*sources, **settings) == expected
    cells = csv.reader(table.read_text(encoding="utf-8-sig").splitlines())
    assert not [row for row in cells if row[0][0] in "=+-@"]


@pytest.mark.parametrize("keeps_table", [False, True])
def test_the_rows_keep_patients_together_and_hold_no_formula(source, tmp_path, keeps_table):
    visits = "image,patient_id\na,-1\nb,-1\nc,P2\nd,unknown\ne,P3\nf,unknown\ng,=A1\n"
    directory = source(make_files(f"{name}.jpg" for name in "abcdefg") | {"visits.csv": visits})
    write_decisions(tmp_path / "decisions.csv", directory)
    if not keeps_table:
        (directory / "visits.csv").unlink()
    assert count_groups(directory, tmp_path / "decisions.csv") == 6
    text = (tmp_path / "decisions.csv").read_text(encoding="utf-8")
    assert ",-" not in text and ",=" not in text


def test_images_that_only_corrections_label_keep_the_ids_in_their_paths(source, tmp_path):
    directory = source(make_files(["Patient 1/a.jpg", "Patient 1/b.jpg", "Patient 2/c.jpg"]))
    write_decisions(tmp_path / "decisions.csv", directory)
    assert count_groups(directory, corrections=str(tmp_path / "decisions.csv")) == 2
