"""Each published layout, around the publishers' own tables.

A layout is a function of `read_table`, which returns a table's text, and `get_content`, which
returns an id's bytes. Whole tables are scanned with placeholder images; their first rows are also
decoded.
"""

import csv
import io
import json
import subprocess
import sys
import zipfile
import zlib
from collections import Counter

import pytest

from melaflow.dataset.quotas import check_splittable
from melaflow.settings import SplitSettings
from melaflow.sources.connected_components import find_components
from tests.samples import MASK, capture_refusal, make_jpeg, make_zip, scan_data

LICENSE_FILES = {"LICENSE.txt": "Creative Commons, a licence", "ATTRIBUTION.txt": "Anonymous"}
TASK_3 = "ISIC2018_Task3_Training"


def make_stored_zip(files):
    return make_zip(files, zipfile.ZIP_STORED)


def read_column(table, column):
    return [row[column] for row in csv.DictReader(io.StringIO(table))]


def make_dataverse(read_table, get_content, name="HAM10000_metadata"):
    table = read_table("ham10000/HAM10000_metadata.csv")
    names = read_column(table, "image_id")
    return {
        name: table.replace(",", "\t") if name.endswith(".tab") else table,
        "HAM10000_images_part_1.zip": make_stored_zip(
            {f"{n}.jpg": get_content(n) for n in names[::2]}
        ),
        "HAM10000_images_part_2.zip": make_stored_zip(
            {f"{n}.jpg": get_content(n) for n in names[1::2]}
        ),
        "HAM10000_segmentations_lesion_tschandl.zip": make_stored_zip(
            {f"HAM10000_segmentations_lesion_tschandl/{n}_segmentation.png": MASK for n in names}
        ),
    }


def make_kaggle_ham(read_table, get_content):
    table = read_table("tables/ham10000-kaggle/HAM10000_metadata.csv")
    pixels = ",".join(f"pixel{n:04}" for n in range(64)) + ",label\n" + ("9," * 64 + "2\n") * 900
    directories = ("HAM10000_images_part_1", "ham10000_images_part_1")
    images = {
        f"{directory}/{n}.jpg": get_content(n)
        for n in read_column(table, "image_id")
        for directory in directories
    }
    return {
        "archive.zip": make_stored_zip(
            images | {"HAM10000_metadata.csv": table, "hmnist_8_8_L.csv": pixels}
        )
    }


def make_task_3(read_table, get_content):
    truth = read_table(f"tables/isic2018/{TASK_3}_GroundTruth.zip")
    images = {f"{n}.jpg": get_content(n) for n in read_column(truth, "image")} | LICENSE_FILES
    return {
        f"{TASK_3}_Input.zip": make_stored_zip(
            {f"{TASK_3}_Input/{n}": c for n, c in images.items()}
        ),
        f"{TASK_3}_GroundTruth.zip": make_zip(
            {f"{TASK_3}_GroundTruth/truth.csv": truth} | LICENSE_FILES
        ),
        f"{TASK_3}_LesionGroupings.csv": read_table(
            f"tables/isic2018/{TASK_3}_LesionGroupings.csv"
        ),
    }


def make_isic_2017(read_table, get_content):
    truth = read_table("isic2017/ISIC-2017_Training_Part3_GroundTruth.csv")
    names = read_column(truth, "image_id")
    data = {f"{n}.jpg": get_content(n) for n in names} | {
        f"{n}_superpixels.png": MASK for n in names
    }
    data["metadata.csv"] = read_table("isic2017/ISIC-2017_Training_Data.zip")
    return {
        "ISIC-2017_Training_Data.zip": make_stored_zip(data),
        "ISIC-2017_Training_Part1_GroundTruth.zip": make_stored_zip(
            {f"{n}_segmentation.png": MASK for n in names}
        ),
        "ISIC-2017_Training_Part3_GroundTruth.csv": truth,
    }


def make_isic_2019(read_table, get_content):
    truth = read_table("tables/isic2019/ISIC_2019_Training_GroundTruth.csv")
    return {
        "ISIC_2019_Training_Input.zip": make_stored_zip(
            {f"{n}.jpg": get_content(n) for n in read_column(truth, "image")}
        ),
        "one.csv": truth,
        "other.csv": read_table("tables/isic2019/ISIC_2019_Training_Metadata.csv"),
    }


def make_isic_2020(read_table, get_content):
    truth = read_table("tables/isic2020/ISIC_2020_Training_GroundTruth_v2.csv")
    return {
        "ISIC_2020_Training_JPEG.zip": make_stored_zip(
            {f"train/{n}.jpg": get_content(n) for n in read_column(truth, "image_name")}
        ),
        "ISIC_2020_Training_GroundTruth_v2.csv": truth,
        "duplicates.csv": read_table("tables/isic2020/ISIC_2020_Training_Duplicates.csv"),
    }


def make_isic_cli(read_table, get_content):
    table = read_table("tables/isic-cli/metadata.csv")
    return (
        {f"{n}.jpg": get_content(n) for n in read_column(table, "isic_id")}
        | {"metadata.csv": table}
        | LICENSE_FILES
    )


def create_table_reader(shared_data, rows=None):
    def read_table(name):
        path = shared_data / name
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                [table] = [name for name in archive.namelist() if name.endswith(".csv")]
                content = archive.read(table)
        else:
            content = path.read_bytes()
        return "".join(content.decode().splitlines(keepends=True)[: rows and rows + 1])

    return read_table


def make_photo(name):
    return make_jpeg(zlib.crc32(name.encode()))


# Images, melanomas, groups and masks, as the publishers count them.
EXPECTED_COUNTS = {
    make_dataverse: (10_015, 1_113, 7_470, 10_015),
    make_kaggle_ham: (10_015, 1_113, 7_470, 0),
    make_task_3: (10_015, 1_113, 7_470, 0),
    make_isic_2017: (2_000, 374, 2_000, 2_000),
    make_isic_2019: (25_331, 4_522, 11_847 + 2_084, 0),
    make_isic_2020: (33_126, 584, 2_056, 0),
    make_isic_cli: (100, 20, None, 0),
}


@pytest.mark.parametrize("make_files", EXPECTED_COUNTS)
def test_a_whole_published_table_gives_the_published_counts(make_files, shared_data, source):
    read_table = create_table_reader(shared_data)
    listing = scan_data(source(make_files(read_table, str.encode)))
    records = listing.records
    images, melanomas, groups, masks = EXPECTED_COUNTS[make_files]
    if groups is None:
        patients = read_column(read_table("tables/isic-cli/metadata.csv"), "patient_id")
        groups = len(set(patients) - {""}) + patients.count("")
    assert len(records) == images
    assert sum(record.diagnosis == "mel" for record in records) == melanomas
    assert len(set(find_components([record.links for record in records]))) == groups
    assert sum(bool(record.mask_location) for record in records) == masks
    assert listing.summary.left_out == {}
    check_splittable(listing, SplitSettings())


@pytest.mark.parametrize("make_files", EXPECTED_COUNTS)
def test_a_layout_reads_the_same_zipped_and_unzipped_into_doubled_directories(
    make_files, shared_data, source, read
):
    files, unzipped = make_files(create_table_reader(shared_data, 30), make_photo), {}
    for name, content in files.items():
        if name.endswith(".zip"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                directory = f"{name[:-4]}/{name[:-4]}"
                unzipped |= {f"{directory}/{n}": archive.read(n) for n in archive.namelist()}
        else:
            unzipped[name] = content
    forms = {"zipped": files, "unzipped": unzipped, "both": files | unzipped}
    first, *others = (
        read(source(form, f"{name}/data")).table.drop(columns="location").sort_index()
        for name, form in forms.items()
    )
    assert len(first) == 30
    assert all(first.equals(other) for other in others)


@pytest.mark.parametrize("name", ["HAM10000_metadata.tab", "HAM10000_metadata.csv"])
def test_dataverse_metadata_is_read_under_each_of_its_names(name, shared_data, source):
    record = scan_data(
        source(make_dataverse(create_table_reader(shared_data, 1), make_photo, name))
    ).records[0]
    assert (record.diagnosis, record.age, record.sex) == ("bkl", 80, "male")
    assert (record.site, record.source, record.histology) == ("scalp", "vidir_modern", True)


def test_ham10000_inside_isic_2019_is_counted_once(shared_data, source):
    read_table = create_table_reader(shared_data)
    ham = source(make_dataverse(read_table, lambda name: b"smaller" + name.encode()), "ham")
    records = scan_data(ham, source(make_isic_2019(read_table, str.encode), "2019")).records
    assert len(records) == 25_331
    assert sum(bool(record.mask_location) for record in records) == 10_015
    sources = Counter(record.source for record in records)
    assert (sources["vidir_molemax"], sources["BCN"], sources["MSK"]) == (3_954, 12_413, 819)


def test_isic_cli_counts_only_melanomas_among_the_malignant(shared_data, source):
    table = list(
        csv.DictReader(
            io.StringIO(create_table_reader(shared_data)("tables/isic-cli/metadata.csv"))
        )
    )
    text = io.StringIO()
    writer = csv.DictWriter(text, ["isic_id", "diagnosis_1", "diagnosis_2"], extrasaction="ignore")
    writer.writeheader()
    writer.writerows(table)
    files = {f"{row['isic_id']}.jpg": row["isic_id"] for row in table}
    records = scan_data(source(files | {"metadata.csv": text.getvalue()})).records
    assert sum(row["diagnosis_1"] == "Malignant" for row in table) == 21
    assert (len(records), sum(record.diagnosis == "mel" for record in records)) == (100, 20)


def test_kaggles_isic_2020_leaves_its_test_images_unlabelled(source, read):
    head = "image_name,patient_id,sex,age_approx,anatom_site_general_challenge"
    directory = source(
        {
            "train.csv": f"{head},diagnosis,benign_malignant,target\n"
            "ISIC_2637011,IP_1,male,45.0,head/neck,unknown,benign,0\n"
            "ISIC_0015719,IP_1,male,45.0,torso,melanoma,malignant,1\n",
            "test.csv": f"{head}\nISIC_0052060,IP_3,male,70.0,\n",
            "sample_submission.csv": "image_name,target\nISIC_0052060,0\n",
            "jpeg/train/ISIC_2637011.jpg": make_jpeg(0),
            "jpeg/train/ISIC_0015719.jpg": make_jpeg(1),
            "jpeg/test/ISIC_0052060.jpg": make_jpeg(2),
            "train/ISIC_2637011.dcm": bytes(128) + b"DICM",
            "tfrecords/train00-2071.tfrec": b"\0",
        },
        "melanoma",
    )
    data = read(directory)
    assert data.table["diagnosis"].to_dict() == {"ISIC_0015719": "mel", "ISIC_2637011": "other"}
    assert (data.summary["groups"], data.summary["skipped"]) == (1, 1)


def test_task_3_without_its_groupings_is_refused_unless_split_by_image(source):
    names = [f"ISIC_00243{n}" for n in range(10, 40)]
    truth = "".join(f"{name},{n % 2}.0,{1 - n % 2}.0\n" for n, name in enumerate(names))
    files = {f"{name}.jpg": name for name in names} | {"truth.csv": "image,MEL,NV\n" + truth}
    listing = scan_data(source(files))
    assert f"{TASK_3}_LesionGroupings.csv" in capture_refusal(
        check_splittable, listing, SplitSettings()
    )
    check_splittable(listing, SplitSettings(split_by="image"))


def test_task_1_supplies_masks_and_is_no_data_by_itself(source, read):
    names = ["ISIC_0000000", "ISIC_0000001"]
    task_1 = source(
        {
            "ISIC2018_Task1-2_Training_Input.zip": make_zip(
                {f"{n}.jpg": make_photo(n) for n in names}
            ),
            "ISIC2018_Task1_Training_GroundTruth.zip": make_zip(
                {f"{n}_segmentation.png": MASK for n in names} | LICENSE_FILES
            ),
        },
        "task1",
    )
    labelled = source({"mel/ISIC_0000001.jpg": make_photo(names[1]), "nv/b.jpg": make_jpeg(0)})
    data = read(labelled, masks=[str(task_1)])
    assert data.table["has_mask"].to_dict() == {"ISIC_0000001": True, "b": False}
    assert (data.summary["mask_source_images"], data.summary["skipped"]) == (1, 0)
    assert "as masks" in capture_refusal(scan_data, task_1)
    assert "No mask in" in capture_refusal(
        scan_data, labelled, masks=[str(source({"c.jpg": make_jpeg(1)}, "no"))]
    )


INSPECT_WITH_NEW_LAYOUT = """
from melaflow.cli import main
from melaflow.sources.layouts import LAYOUTS, Layout

LAYOUTS["toy"] = Layout(
    columns={"label": "toygrade", "patient": "toyowner"},
    labels={"grade x": "mel", "grade o": "nv"},
    copy_suffix=r"~take\\d",
    overlay_suffix="_toyheat",
    name_prefix="toy:",
)
main()
"""


def test_one_declaration_adds_a_layout(source):
    stems = ["a", "b", "c~take1", "c~take2", "a_toyheat"]
    table = "image,toy_grade,toy_owner\ntoy:a,grade x,7\ntoy:b,grade o,7\ntoy:c,grade o,\n"
    directory = source(
        {f"{stem}.jpg": make_jpeg(n) for n, stem in enumerate(stems)} | {"t.csv": table}
    )
    assert "has a label" in capture_refusal(scan_data, directory)
    # A new process, since the reader compiles the layouts' patterns on import.
    command = [sys.executable, "-c", INSPECT_WITH_NEW_LAYOUT, "inspect", directory, "--json"]
    summary = json.loads(subprocess.check_output(command))
    assert [summary[key] for key in ("images", "melanomas", "groups", "skipped")] == [4, 1, 2, 0]
