"""Columns and directories of a clinic's own that resemble labels or ids."""

import json

import pytest

from tests.samples import (
    capture_refusal,
    count_groups,
    make_dataset,
    make_jpeg,
    read_diagnoses,
    scan_data,
)

IMAGE_COUNT = 16
IMAGES = {f"i{index}.jpg": make_jpeg(index) for index in range(IMAGE_COUNT)}


def make_table(**columns):
    """Each column is a function of the row's index."""
    rows = [[f"i{n}", *(str(cell(n)) for cell in columns.values())] for n in range(IMAGE_COUNT)]
    return IMAGES | {"t.csv": "\n".join(map(",".join, [["image", *columns], *rows]))}


def get_label(index):
    return "melanoma" if index < 4 else "nevus"


def get_suspicion(index):
    return "melanoma" if index < 9 else "nevus"


def count_melanomas(directory):
    return list(read_diagnoses(directory).values()).count("mel")


@pytest.mark.parametrize("names", ["{0: melanoma, 1: nevus}", "[melanoma, nevus]"])
def test_a_data_set_card_names_the_class_indices(source, names):
    feature = f"{{name: label, dtype: {{class_label: {{names: {names}}}}}}}"
    records = [{"file_name": f"i{n}.jpg", "label": int(n >= 4)} for n in range(IMAGE_COUNT)]
    files = IMAGES | {
        "README.md": f"---\ndataset_info:\n  features: [{feature}]\n---\n# Lesions: a: b\n",
        "metadata.jsonl": "\n".join(map(json.dumps, records)),
    }
    assert count_melanomas(source(files)) == 4


@pytest.mark.parametrize("name", ["referral_reason", "suspected_diagnosis", "clinical_diagnosis"])
def test_a_suspicion_is_neither_the_label_nor_a_contradiction_of_it(source, name):
    assert "label_column" in capture_refusal(
        scan_data, source(make_table(**{name: get_suspicion}), "a")
    )
    assert count_melanomas(source(make_table(diagnosis=get_label, **{name: get_suspicion}))) == 4


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("patient_id_md5", "f3a{}c"), ("Site Subject ID", "{}"), ("Study ID", "01.00{}")],
)
def test_an_unread_id_column_is_refused(source, name, pattern):
    files = make_table(label=get_label, **{name: lambda n: pattern.format(n // 2)})
    assert repr(name) in capture_refusal(scan_data, source(files))


def test_a_long_number_with_and_without_spaces_is_refused(source):
    files = make_table(label=get_label, patient_id=lambda n: ["943 476 5000", "9434765000"][n % 2])
    assert "differ only in" in capture_refusal(scan_data, source(files))


def test_tumor_stages_and_morphology_codes_are_not_ids(source):
    stages, codes = (lambda n: f"T{1 + n % 4}a"), (lambda n: f"M872{n % 4}")
    assert count_melanomas(source(make_table(label=get_label, pT=stages, morphology=codes))) == 4


@pytest.mark.parametrize(
    "names", ["Jan Feb Mar Apr May June", " ".join(f"10{n}CANON" for n in range(6))]
)
def test_months_and_camera_directories_are_not_patients(source, names):
    files = make_table(label=get_label)
    moved = {f"{names.split()[n % 6]}/{name}": files.pop(name) for n, name in enumerate(IMAGES)}
    assert count_melanomas(source(files | moved)) == 4


def test_contact_images_are_dermoscopy_and_an_unknown_type_is_refused(source):
    types = ["dermoscopic", "contact", "immersion", "clinical"]
    files = make_table(label=get_label, image_type=lambda n: types[n % 4])
    assert len(scan_data(source(files)).records) == 12
    types[1] = "DL4"
    assert "'DL4'" in capture_refusal(
        scan_data, source(make_table(label=get_label, image_type=lambda n: types[n % 4]))
    )


@pytest.mark.parametrize(
    ("name", "value_format"),
    [
        ("MONET_gel_water_drop_fluid_dermoscopy_liquid", "0.{}38121263523373"),
        ("score_spitzoid", "0.{}"),
        ("fraction_solid", "0.{}"),
        ("nearest_centerid", "0.{}38121263523373"),
    ],
)
def test_a_measurement_whose_name_ends_in_id_is_not_taken_for_an_id(source, name, value_format):
    values = [value_format.format(index % 8) for index in range(12)]
    assert count_groups(source(make_dataset(name, values))) == 12
