"""Inputs with two readings of a label are refused, and the setting in the message settles them."""

import pytest

from tests.samples import (
    capture_refusal,
    encode_image,
    make_clinic_files,
    make_dataset,
    make_image,
    make_jpeg,
    read_diagnoses,
    scan_data,
)


def make_labels(header, *rows):
    table = "".join(f"a{index},{row}\n" for index, row in enumerate(rows))
    return make_clinic_files(len(rows)) | {"labels.csv": f"image,{header}\n{table}"}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Final diagnosis", ["melanoma", "nevus"]),
        ("Outcome", ["melanoma", "nevus"]),
        ("melanoma confirmed", ["yes", "no"]),
        ("Histology", ["melanoma arising in a scar", "no"]),
    ],
)
def test_a_second_label_column_that_disagrees_is_refused(name, values, source):
    directory = source(make_dataset(name, values))
    assert repr(name) in capture_refusal(scan_data, directory)
    assert set(read_diagnoses(directory, label_column="label").values()) == {"nv"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("Family history", "melanoma"), ("Histology", "no melanoma seen"), ("Final dx", "bcc")],
)
def test_a_column_that_does_not_contradict_the_label_is_accepted(name, value, source):
    assert read_diagnoses(source(make_dataset(name, [value]))) == {"a0": "nv"}


def test_a_secondary_column_is_checked_against_class_directories(source):
    files = {
        "mel/x.jpg": make_jpeg(0),
        "nv/y.jpg": make_jpeg(1),
        "t.csv": "image,Pathology\ny,melanoma\n",
    }
    assert "'Pathology'" in capture_refusal(scan_data, source(files))


def test_two_numbered_diagnoses_must_agree(source):
    directory = source(make_labels("diagnosis_1,diagnosis_2", "melanoma,nevus"))
    assert "contradict" in capture_refusal(scan_data, directory)


def test_two_columns_that_name_different_images_are_refused(source):
    images = {"1.jpg": make_jpeg(0), "2.jpg": make_jpeg(1)}
    for name in ("Image No", "Aufnahme"):
        directory = source(images | {"t.csv": f"ID,dx,{name}\n1,mel,2\n2,nv,1\n"})
        assert repr(name) in capture_refusal(scan_data, directory)
        assert read_diagnoses(directory, image_column=name) == {"1": "nv", "2": "mel"}
    directory = source({"t.csv": "ID,dx,Aufnahme\n1,mel,2.jpg\n2,nv,1.jpg\n"})
    assert read_diagnoses(directory) == {"1": "nv", "2": "mel"}


@pytest.mark.parametrize(
    "label", ["Nail Melanoma", "superficial spreading melanoma ssm", "melanoma (0.76 to 1.5 mm)"]
)
def test_a_melanoma_with_qualifiers_is_known(label, source):
    assert read_diagnoses(source(make_labels("label", label))) == {"a0": "mel"}


def test_every_unknown_label_is_listed_and_the_wildcard_covers_them(source):
    directory = source(make_labels("label", "mel", *(f"condition {n}" for n in range(45))))
    assert all(f"'condition {n}'" in capture_refusal(scan_data, directory) for n in (0, 9, 44))
    assert (
        list(read_diagnoses(directory, label_map=["*=other"]).values()) == ["mel"] + ["other"] * 45
    )
    assert "not allowed" in capture_refusal(scan_data, directory, label_map=["*=melanoma"])


@pytest.mark.parametrize("label", ["melanma", "melanoma?", "SSM", "malignant", "C43.5", "4"])
def test_the_wildcard_does_not_cover_a_possible_melanoma(label, source):
    directory = source(make_labels("label", label, "melasma"))
    message = capture_refusal(scan_data, directory, label_map=["*=other"])
    assert repr(label) in message
    assert "melasma" not in message


@pytest.mark.parametrize("known", ["MEL,NV", "melanoma,notes"])
def test_an_unknown_one_hot_column_is_an_unknown_label(known, source):
    directory = source(make_labels(f"{known},LMM,biopsied", "1,0,0,1", "0,0,1,1"))
    assert "'LMM'" in capture_refusal(scan_data, directory, label_map=["*=other"])
    assert read_diagnoses(directory, label_map=["LMM=mel"]) == {"a0": "mel", "a1": "mel"}


def test_the_wildcard_covers_one_hot_columns_and_directories(source):
    directory = source(make_labels("MEL,NV,Acne", "1,0,0", "0,0,1"))
    assert "'Acne'" in capture_refusal(scan_data, directory)
    assert read_diagnoses(directory, label_map=["*=other"]) == {"a0": "mel", "a1": "other"}
    directory = source({"mel/x.jpg": make_jpeg(0), "acne/y.jpg": make_jpeg(1)}, "classes")
    assert read_diagnoses(directory, label_map=["*=other"]) == {"x": "mel", "y": "other"}


@pytest.mark.parametrize("sibling", ["melanoma/y.jpg", "nevus/y.jpg"])
def test_a_class_directory_that_contradicts_its_parent_is_refused(sibling, source):
    directory = source({"melanoma/other/x.jpg": make_jpeg(0), sibling: make_jpeg(1)})
    assert "'melanoma/other'" in capture_refusal(scan_data, directory)
    assert read_diagnoses(directory, label_map=["melanoma/other=melanoma"])["x"] == "mel"


@pytest.mark.parametrize(
    ("fixes", "melanoma_count"),
    [("copy,skip", 1), ("copy,melanoma", 2), ("x,nevus", 0), ("x,melanoma\ncopy,nevus", 1)],
)
def test_a_near_duplicate_in_both_classes_needs_a_correction(fixes, melanoma_count, source, read):
    files = {
        "melanoma/x.jpg": make_jpeg(0),
        "nevus/copy.png": encode_image(make_image(0)),
        "nv/y.jpg": make_jpeg(1),
    }
    directory = source(files)
    message = capture_refusal(read, directory)
    assert all(part in message for part in ("melanoma/x.jpg", "nevus/copy.png", "corrections"))
    corrections = source({"f.csv": f"image_id,label\n{fixes}\n"}, "fixes") / "f.csv"
    assert read(directory, corrections=str(corrections)).summary["melanomas"] == melanoma_count
