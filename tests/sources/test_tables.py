"""Label tables in any saved form give the clean table's result, or a message with the cause."""

import io
import tracemalloc

import pandas as pd
import pytest

from tests.samples import (
    capture_refusal,
    make_clinic_files,
    make_dataset,
    make_jpeg,
    read_diagnoses,
    scan_data,
)

CLEAN = "image,melanoma,age,patient_id,site\n007,1,45,7,Rücken\n1e5,0,50,7,face\nNA,0,,,face\n"
IMAGES = {"007.jpg": make_jpeg(0), "1e5.jpg": make_jpeg(1), "NA.jpg": make_jpeg(2)}
FRAME = pd.DataFrame(
    {
        "image": ["007", "1e5", "NA"],
        "melanoma": [True, False, False],
        "age": [45.0, 50.0, None],
        "patient_id": [7.0, 7.0, None],
        "site": ["Rücken", "face", "face"],
    }
)


def make_workbook():
    content = io.BytesIO()
    with pd.ExcelWriter(content, engine="openpyxl") as book:
        pd.DataFrame({"About": ["Exported on Monday"]}).to_excel(book, sheet_name="About")
        FRAME.to_excel(book, sheet_name="Labels", startrow=2, startcol=1, index=False)
        book.sheets["Labels"].merge_cells("E4:E5")  # the two images of patient 7
    return content.getvalue()


VARIANTS = {
    "semicolons.csv": CLEAN.replace(",", ";"),
    "decimal commas.csv": CLEAN.replace(",", ";").replace(";1;45;7", ";1,0;45,0;7,0"),
    "decimal points.csv": CLEAN.replace(",1,45,7", ",1.0,45.0,7.0"),
    "from NumPy.csv": CLEAN.replace(",1,45", ",1.000e+00,4.500e+01"),
    "German names.csv": CLEAN.replace("patient_id", "Patienten-ID"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.encode("cp1252"),
    "unicode text.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "UPPER.CSV": CLEAN.upper(),
    "padded.csv": CLEAN.replace(",", " ,\u00a0 "),
    "quoted.csv": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "empty rows.csv": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "title.csv": "Image, labels of 2024,,,\nsep=,\n\n" + CLEAN,
    "pasted together.csv": CLEAN + CLEAN,
    "extensions.csv": CLEAN.replace("007", "007.jpg").replace("NA", "C:\\export\\NA.JPG"),
    "words.csv": CLEAN.replace("007,1", "007,Yes").replace(",0,", ",FALSCH,"),
    "from R.csv": CLEAN.replace("NA,0,,", "NA,0,NA,NA"),
    "spaced names.csv": CLEAN.replace("image", "Image ID").replace("patient_id", "Patient No."),
    "from pandas.csv": FRAME.to_csv(),
    "labels.parquet": FRAME.to_parquet(),
    "labels.xlsx": make_workbook(),
}


def read_records(directory):
    return [record._replace(location="", source="") for record in scan_data(directory).records]


def test_ids_are_text_and_match_their_files(source):
    first, second, third = read_records(source(IMAGES | {"labels.csv": CLEAN}))
    assert (first.image_id, first.diagnosis, first.age, first.site) == ("007", "mel", 45, "rücken")
    assert (second.image_id, second.diagnosis, second.links) == ("1e5", "other", first.links)
    assert (third.image_id, third.age, third.links) == ("NA", None, [])


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_in_any_saved_form_gives_the_clean_result(name, source):
    clean = read_records(source(IMAGES | {"labels.csv": CLEAN}, "clean/clinic"))
    assert read_records(source(IMAGES | {name: VARIANTS[name]})) == clean


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (CLEAN.replace("007,1,", "007,1,0,"), "row 2 has 6 cells"),
        (CLEAN.replace("Rücken", '"Rücken'), "row 2: a quotation mark is not closed"),
        (CLEAN.replace("007", "7"), "7 (clinic/labels.csv row 2)"),
        (CLEAN.replace("007,1", "007,0.5"), "'0.5'"),
        (CLEAN.replace("007,1", "007,-1"), "'-1'"),
        (CLEAN.replace("site", "Patient ID"), "two columns"),
        (CLEAN.partition("\n")[2], "Tables found: clinic/labels.csv"),
        (CLEAN.replace("melanoma", "befund"), "label_column"),
    ],
)
def test_a_table_that_cant_be_parsed_is_refused_with_the_cause(table, cause, source):
    assert cause in capture_refusal(scan_data, source(IMAGES | {"labels.csv": table}))


@pytest.mark.parametrize("name", ["more.xlsx", "more.parquet"])
def test_a_damaged_table_is_refused(name, source):
    assert f"Can't read clinic/{name}" in capture_refusal(
        scan_data, source(make_clinic_files() | {name: b"PK invalid"})
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("old.xls", "<html><td>x</td></html>"),
        ("empty.xlsx", ""),
        ("staff.csv", "name,category\nJo,nurse\n"),
        ("stock.csv", "id,class\n1,gel,extra\n"),
    ],
)
def test_an_unrelated_file_is_only_noted(name, content, source):
    listing = scan_data(source(make_clinic_files() | {name: content}))
    assert len(listing.records) == 4
    assert name in listing.summary.notes[0]


def test_an_unreadable_file_is_refused_only_if_it_may_add_something(source):
    files = make_clinic_files() | {"export.xls": "<html><td>a0.jpg</td><td>P1</td></html>"}
    assert "Can't read clinic/export.xls" in capture_refusal(scan_data, source(files))
    files = make_dataset("patient_id", ["P1", "P2"]) | {"locked.xlsx": b"PK invalid"}
    assert len(scan_data(source(files, "complete")).records) == 2


def test_the_user_can_name_the_columns(source):
    table = "id,Bild,Befund,label\n1,a0,Melanom,x\n2,a1,Naevus,y\n"
    directory = source(make_clinic_files(2) | {"labels.csv": table})
    found = read_diagnoses(directory, image_column="bild", label_column="Befund")
    assert found == {"a0": "mel", "a1": "nv"}
    assert "Befund" in capture_refusal(
        scan_data, directory, image_column="Bild", label_column="Befunt"
    )


def test_unknown_age_sex_and_site_are_kept(source, read):
    table = "image,dx,age,sex,site\na0,mel,,,\na1,nv,unknown,unknown,Unknown\na2,nv,0,?,NA\n"
    data = read(source(make_clinic_files() | {"labels.csv": table + "a3,nv,85+,F,Back\n"})).table
    assert data["age"].fillna(-1).tolist() == [-1, -1, -1, 85]
    assert data["sex"].tolist() == ["unknown"] * 3 + ["female"]
    assert data["site"].tolist() == ["unknown"] * 3 + ["back"]


def test_a_store_kept_beside_the_data_is_not_read_as_labels(source):
    stale = pd.DataFrame({"image_id": ["a0"], "label": [0], "content_hash": ["f"]}).to_parquet()
    assert read_diagnoses(source(make_clinic_files(1) | {"store/runs/r/split.parquet": stale})) == {
        "a0": "mel"
    }


def test_markup_and_formulas_stay_the_text_that_they_are(source, read):
    table = 'image,dx,source\n=SUM(1),mel,"<script>alert(1)</script>"\n'
    data = read(source({"=SUM(1).jpg": make_jpeg(0), "labels.csv": table})).table
    assert data["source"].to_dict() == {"=SUM(1)": "<script>alert(1)</script>"}


def test_ids_that_lost_their_leading_zeros_are_refused_with_that_cause(source):
    message = capture_refusal(scan_data, source(IMAGES | {"labels.csv": CLEAN.replace("007", "7")}))
    assert "leading zeros" in message
    assert "007.jpg" in message
    assert "Restore the files" not in message


def test_another_source_s_007_is_not_taken_for_a_missing_7(source):
    rows = "".join(f"{number},nv\n" for number in range(200))
    images = {f"a/{number}.jpg": make_jpeg(number) for number in range(200) if number != 7}
    directory = source(
        images | {"a/labels.csv": "id,dx\n" + rows, "b/melanoma/007.jpg": make_jpeg(7)}
    )
    assert len(scan_data(directory / "a", directory / "b").records) == 200


def test_a_large_table_of_pixels_is_not_read_into_memory(source):
    header = ",".join(f"pixel{index:04}" for index in range(784))
    pixels = header + "\n" + (",".join(["128"] * 784) + "\n") * 6000
    directory = source(make_clinic_files() | {"hmnist_28_28_L.csv": pixels})
    expected = read_diagnoses(source(make_clinic_files(), "clean"))
    tracemalloc.start()
    try:
        assert read_diagnoses(directory) == expected
        assert tracemalloc.get_traced_memory()[1] < len(pixels) / 2
    finally:
        tracemalloc.stop()
