"""No label is guessed: it is known, mapped, corrected, reported as left out, or refused."""

import pytest

from melaflow.sources.findings import NO_IMAGE, NO_LABEL, NO_ROW, UNREADABLE
from tests.samples import (
    capture_refusal,
    make_clinic_files,
    make_jpeg,
    make_zip,
    read_diagnoses,
    scan_data,
)


def make_labels(*labels, header="label"):
    rows = "".join(f"a{n};{label}\n" for n, label in enumerate(labels))
    return make_clinic_files(len(labels)) | {"labels.csv": f"image;{header}\n{rows}"}


def test_usual_spellings_are_known(source):
    known = {
        "MEL": "mel",
        "Melanoma in situ": "mel",
        "malignant_melanoma": "mel",
        "Mélanome": "mel",
        "Non-melanoma": "other",
        "benign": "other",
        "Naevus": "nv",
        "Basal cell carcinoma": "bcc",
    }
    assert list(read_diagnoses(source(make_labels(*known))).values()) == list(known.values())


@pytest.mark.parametrize("label", ["melanma", "malignant", "melanoma?", "melanoma excluded", "MM"])
def test_an_unknown_label_is_refused_until_it_is_mapped(label, source):
    directory = source(make_labels("nevus", label))
    message = capture_refusal(scan_data, directory)
    assert f"{label!r} (clinic/labels.csv row 3)" in message
    assert "label_map" in message
    assert read_diagnoses(directory, label_map=[f"{label}=melanoma"]) == {"a0": "nv", "a1": "mel"}
    assert read_diagnoses(directory, label_map=[f"{label}=skip"]) == {"a0": "nv"}


def test_among_class_numbers_1_is_not_taken_for_melanoma(source):
    directory = source(make_labels("1", "2"))
    assert "'1'" in capture_refusal(scan_data, directory, label_map=["2=melanoma"])
    assert read_diagnoses(directory, label_map=["1=nevus", "2=mel"]) == {"a0": "nv", "a1": "mel"}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [(["MM"], "LABEL=DIAGNOSIS"), (["MM=melanma"], "'melanoma'"), (["x=nv", "X=mel"], "two")],
)
def test_a_faulty_label_map_is_refused(entries, cause, source):
    assert cause in capture_refusal(scan_data, source(make_clinic_files()), label_map=entries)


@pytest.mark.parametrize(
    ("header", "cells"), [("dx;target", "nevus;1"), ("MEL;NV", "1;1"), ("MEL;NV", "0.7;0.3")]
)
def test_label_columns_that_disagree_are_refused(header, cells, source):
    assert "row 2" in capture_refusal(scan_data, source(make_labels(cells, header=header)))


def test_a_one_hot_row_without_a_1_has_no_label(source):
    actual = read_diagnoses(
        source(make_labels("1;0;0", "0;0;0", "0;0;1", ";;", header="MEL;NV;UNK"))
    )
    assert actual == {"a0": "mel", "a2": "other"}


def test_the_archives_hierarchy_never_makes_an_undetermined_case_a_negative(source):
    rows = ["Malignant;", "Benign;", "Malignant;Collision - At least one malignant proliferation"]
    assert read_diagnoses(source(make_labels(*rows, header="diagnosis_1;diagnosis_2"))) == {
        "a1": "other"
    }


def test_blank_labels_and_unnamed_images_are_left_out_and_counted(source, read):
    data = read(source(make_labels("mel", "", "unknown") | {"extra.jpg": make_jpeg(9)}))
    assert list(data.table.index) == ["a0"]
    assert data.left_out == {
        NO_LABEL: ["clinic/a1.jpg", "clinic/a2.jpg"],
        NO_ROW: ["clinic/extra.jpg"],
    }
    assert data.summary["skipped"] == 3


def test_missing_and_unreadable_images_are_listed_up_to_one_percent(source, read):
    files = make_clinic_files(400) | {
        "a1.jpg": b"",
        "a2.jpg": make_jpeg(2)[:900],
        "a3.jpg": b"<html>",
    }
    del files["a0.jpg"]
    data = read(source(files))
    assert len(data.table) == len(data.pixels) == 396
    assert data.left_out[NO_IMAGE] == ["a0 (clinic/labels.csv row 2)"]
    assert [entry[:2] for entry in data.left_out[UNREADABLE]] == ["a1", "a2", "a3"]
    message = capture_refusal(read, source({"a4.jpg": b"invalid"}))
    assert "5 of 400" in message
    assert "a4 (not a JPEG" in message


def test_all_problems_are_listed_together(source):
    files = make_labels("melanma", "nevs", "mel", "nv", "nv") | {
        "a3.jpg": make_jpeg(2),
        "x.dcm": b"-",
    }
    del files["a4.jpg"]
    message = capture_refusal(scan_data, source(files))
    assert all(part in message for part in ("melanma", "nevs", "a3 is nv", "a4 (", "x.dcm"))


def test_identical_bytes_under_two_ids_are_one_group(source, read):
    data = read(source(make_labels("mel", "mel", "nv") | {"a1.jpg": make_jpeg(0)}))
    assert data.table.at["a0", "group"] == data.table.at["a1", "group"]
    assert (data.summary["images"], data.summary["groups"]) == (3, 2)


@pytest.mark.parametrize(("correction", "expected"), [("a0,nevus", "nv"), ("a0,melanoma", "mel")])
def test_identical_bytes_with_different_labels_need_a_correction(correction, expected, source):
    directory = source(make_labels("mel", "nv") | {"a1.jpg": make_jpeg(0)})
    assert "corrections" in capture_refusal(scan_data, directory)
    source({"fixes.csv": f"image_id,label\n{correction}\n"})
    assert read_diagnoses(directory, corrections=str(directory / "fixes.csv")) == {
        "a0": expected,
        "a1": expected,
    }


def test_corrections_override_add_and_remove_labels(source):
    directory = source(make_labels("nv", "melanma", "", "nv", "nv"))
    corrections = source(
        {"f.csv": "image,label\na0,mel\na1.jpg,mel\na2,bcc\na3,skip\na4,\n"}, "fixes"
    )
    actual = read_diagnoses(directory, corrections=str(corrections / "f.csv"))
    assert actual == {"a0": "mel", "a1": "mel", "a2": "bcc", "a4": "nv"}


@pytest.mark.parametrize(
    ("table", "cause"),
    [("image,label\nb7,mel\n", "b7"), ("a0,mel\n", "columns"), ("image,label\na0,mle\n", "mle")],
)
def test_a_correction_that_cant_apply_is_refused(table, cause, source):
    corrections = source({"f.csv": table}, "fixes") / "f.csv"
    assert cause in capture_refusal(
        scan_data, source(make_clinic_files()), corrections=str(corrections)
    )


def test_the_same_name_in_two_class_directories_is_two_images(source):
    files = {
        "train/Melanoma/1.jpg": make_jpeg(0),
        "train/nevi/1.jpg": make_jpeg(1),
        "test/bcc/2.jpg": make_jpeg(2),
    }
    assert read_diagnoses(source(files)) == {
        "train/Melanoma/1.jpg": "mel",
        "train/nevi/1.jpg": "nv",
        "2": "bcc",
    }


@pytest.mark.parametrize(
    "names", [("mel/a/", "benign/1/"), ("1/", "0/"), ("melanoma/mel/", "melanoma/other/")]
)
def test_class_directories_are_found_at_any_depth(names, source):
    files = {f"{names[0]}x.jpg": make_jpeg(0), f"{names[1]}y.jpg": make_jpeg(1)}
    assert read_diagnoses(source(files)) == {"x": "mel", "y": "other"}


def test_a_source_or_zip_may_itself_be_a_class_directory(source):
    sources = (
        source({"x.jpg": make_jpeg(0)}, "melanoma"),
        source({"nv.zip": make_zip({"y.jpg": make_jpeg(1)})}),
    )
    assert read_diagnoses(*sources) == {"x": "mel", "y": "nv"}


@pytest.mark.parametrize("name", ["melanma", "malignant"])
def test_an_unknown_directory_beside_a_class_directory_is_refused(name, source):
    directory = source(
        {f"melanoma/{name}/x.jpg": make_jpeg(0), "melanoma/benign/y.jpg": make_jpeg(1)}
    )
    assert repr(name) in capture_refusal(scan_data, directory)
    assert read_diagnoses(directory, label_map=[f"{name}=mel"]) == {"x": "mel", "y": "other"}


def test_a_data_set_called_melanoma_labels_nothing_by_its_name(source):
    files = {f"melanoma/{name}": content for name, content in make_clinic_files(2).items()}
    actual = read_diagnoses(source(files | {"melanoma/test/x.jpg": make_jpeg(5)}))
    assert actual == {"a0": "mel", "a1": "nv"}
    assert "has a label" in capture_refusal(
        scan_data, source({"images/x.jpg": make_jpeg(0)}, "melanoma")
    )


def test_a_table_that_contradicts_the_class_directories_is_refused(source):
    files = {
        "mel/x.jpg": make_jpeg(0),
        "nv/y.jpg": make_jpeg(1),
        "t.csv": "image,dx\nx,mel\ny,mel\n",
    }
    assert "y is nv in clinic/nv/" in capture_refusal(scan_data, source(files))


def test_a_table_without_labels_adds_patients_to_class_directories(source, read):
    files = {
        "mel/x.jpg": make_jpeg(0),
        "nv/y.jpg": make_jpeg(1),
        "t.csv": "file,patient\nx,P1\ny,p1\n",
    }
    summary = read(source(files)).summary
    assert (summary["melanomas"], summary["groups"]) == (1, 1)
