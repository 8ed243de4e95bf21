"""Patient and lesion ids are read or refused, and never dropped silently."""

import pytest

from tests.samples import capture_refusal, count_groups, make_dataset, make_jpeg, scan_data

PATIENTS = [n // 2 + 1 for n in range(20)]


@pytest.mark.parametrize("name", ["Patient Ref", "PatientUID", "person_id", "Pat. Nr."])
def test_usual_patient_columns_are_read(name, source):
    assert count_groups(source(make_dataset(name, PATIENTS))) == 10


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("Akte", "{}"),
        ("Dossier", "AB{}"),
        ("Study ID", "{}"),
        ("Hospital ID", "{}"),
        ("patient hash", "x{}"),
        ("Surname", "Roe{}"),
        ("Name", "Jane Roe {}"),
        ("Date of birth", "1960-01-{}"),
        ("患者", "{:05}"),
        ("", "K-{}"),
    ],
)
def test_an_unread_column_with_repeated_ids_is_refused(name, template, source):
    directory = source(make_dataset(name, map(template.format, PATIENTS)))
    assert f"{name!r} in clinic/labels.csv" in capture_refusal(scan_data, directory)
    assert count_groups(directory, patient_column="none") == 20
    if name:
        assert count_groups(directory, patient_column=name) == 10
        assert count_groups(directory, lesion_column=name) == 10


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("annotator_id", "{}"),
        ("capture_date", "2020-01-{}"),
        ("Seen", "2020-01-{}"),
        ("Breslow", "0.{}"),
        ("ICD code", "D2{}"),
        ("patient weight", "7{}"),
        ("kfold", "{}"),
    ],
)
def test_an_attribute_is_not_taken_for_an_id(name, template, source):
    values = [template.format(n % 5) for n in range(20)]
    assert count_groups(source(make_dataset(name, values))) == 20


def test_shuffled_serial_numbers_are_refused(source):
    assert "'Akte'" in capture_refusal(scan_data, source(make_dataset("Akte", [*range(1, 16)] * 2)))


def test_a_column_that_joins_no_further_images_is_accepted(source):
    rows = [f"L{n},AB{n}" for n in PATIENTS]
    assert count_groups(source(make_dataset("lesion_id,Dossier", rows))) == 10


def test_a_second_patient_column_that_joins_more_is_refused(source):
    rows = [f"V{index},{n}" for index, n in enumerate(PATIENTS)]
    directory = source(make_dataset("subject_id,MRN", rows))
    assert "'MRN'" in capture_refusal(scan_data, directory)
    assert count_groups(directory, patient_column="MRN") == 10


def test_ids_beside_class_directories_are_refused_under_any_header(source):
    table = "Aufnahme;Akte\n" + "".join(f"a{i};K{n}\n" for i, n in enumerate(PATIENTS))
    directory = source({f"nevus/a{n}.jpg": make_jpeg(n) for n in range(20)} | {"t.csv": table})
    assert "'Akte'" in capture_refusal(scan_data, directory)
    assert count_groups(directory, patient_column="Akte") == 10


def test_none_switches_off_a_vague_column_but_not_an_explicit_one(source):
    assert count_groups(source(make_dataset("subject", PATIENTS)), patient_column="none") == 20
    assert count_groups(source(make_dataset("patient_id", PATIENTS)), patient_column="none") == 10


@pytest.mark.parametrize("setting", ["patient_column", "lesion_column"])
def test_a_configured_column_must_exist(setting, source):
    directory = source(make_dataset("x", [1, 2]))
    assert f"{setting}='Akte'" in capture_refusal(scan_data, directory, **{setting: "Akte"})


@pytest.mark.parametrize("name", ["patient_id", "lesion_id"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["P1", "", "P2", "", "", "P3"], "first row"),
        (["P1", "ditto", "P2", "ditto"], "first row"),
        (["00001", "1"], "'00001'"),
        (["P-01", "P 1"], "'p-01'"),
        (["1.23457E+11", "1.23457E+11"], "scientific notation"),
    ],
)
def test_ids_with_two_readings_are_refused(name, values, cause, source):
    assert cause in capture_refusal(scan_data, source(make_dataset(name, values)))


@pytest.mark.parametrize(
    ("values", "group_count"),
    [
        (["P1", "unknown", "P2", "unknown"], 4),
        (["P1", "P1", "", "P2", ""], 4),
        (["P1", "P2", "", ""], 4),
        (["1-11", "11-1"], 2),
    ],
)
def test_ids_with_one_reading_are_accepted(values, group_count, source):
    assert count_groups(source(make_dataset("patient_id", values))) == group_count


@pytest.mark.parametrize(
    "template",
    ["nevus/Patient {}/{}.jpg", "pat_{}/nevus/{}.jpg", "nevus/PAT_{}_{}.jpg", "nv/case{}/{}.jpg"],
)
def test_ids_in_paths_are_read(template, source):
    directory = source({template.format(n, i): make_jpeg(i) for i, n in enumerate(PATIENTS)})
    assert count_groups(directory) == 10


@pytest.mark.parametrize(
    "template", ["nevus/K{}/{}.jpg", "K{}/nevus/{}.jpg", "nevus/K{0}/visit{1}/{1}.jpg"]
)
def test_many_small_directories_are_refused_until_declared(template, source):
    directory = source({template.format(n, i): make_jpeg(i) for i, n in enumerate(PATIENTS)})
    assert "patient_column=folder" in capture_refusal(scan_data, directory)
    assert count_groups(directory, patient_column="folder") == 10
    assert count_groups(directory, patient_column="none") == 20
