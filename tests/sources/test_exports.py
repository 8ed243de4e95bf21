"""Public data sets and tool exports, in their own layouts."""

import io
import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from melaflow.dataset.quotas import check_grouped
from melaflow.settings import SplitSettings
from melaflow.sources.findings import NO_IMAGE, NOT_DERMOSCOPY
from melaflow.sources.stream import read_pixels
from tests.samples import (
    MASK,
    capture_refusal,
    count_groups,
    make_clinic_files,
    make_dataset,
    make_jpeg,
    make_zip,
    read_diagnoses,
    scan_data,
)

ROBOFLOW_HASH = "0123456789abcdef0123456789abcde"
TWO_LABELS = {"a0": "mel", "a1": "nv"}


def make_milk10k():
    metadata = "lesion_id,image_type,isic_id\n" + "".join(
        f"IL_{n // 2},{'dermoscopic' if n % 2 else 'clinical: close-up'},ISIC_900000{n}\n"
        for n in range(6)
    )
    return {f"IL_{n // 2}/ISIC_900000{n}.jpg": make_jpeg(n) for n in range(6)} | {
        "truth.csv": "lesion_id,BEN_OTH,MEL,NV,SCCKA\nIL_0,0,1,0,0\nIL_1,1,0,0,0\nIL_2,0,0,0,1\n",
        "metadata.csv": metadata,
        "supplement.csv": "isic_id,diagnosis_full\nISIC_9000001,Melanoma Invasive\n"
        "ISIC_9000003,Clear cell acanthoma\n",
    }


def test_milk10k_is_labelled_by_lesion_without_its_close_ups(source, read):
    data = read(source(make_milk10k()))
    assert data.table["diagnosis"].tolist() == ["mel", "other", "scc"]
    assert len(data.left_out[NOT_DERMOSCOPY]) == data.summary["skipped"] == 3


def test_deleted_close_ups_are_not_missing_images(source):
    table = "image,dx,Modality\na0,mel,Dermatoscopy\na1,nv,\nb0,mel,clinical\n"
    assert read_diagnoses(source(make_clinic_files(2) | {"labels.csv": table})) == TWO_LABELS


def test_a_labelled_lesion_without_an_image_is_missing(source):
    files = make_milk10k()
    files["truth.csv"] += "IL_3,0,1,0,0\n"
    assert "truth.csv row 5" in capture_refusal(scan_data, source(files))


@pytest.mark.parametrize("path", ["L{}.jpg", "L{}/photo.jpg"])
def test_a_lesion_table_matches_file_or_directory_names(path, source):
    files = {path.format(n): make_jpeg(n) for n in range(2)} | {
        "t.csv": "lesion_id,dx\nL0,mel\nL1,nv\n"
    }
    assert list(read_diagnoses(source(files)).values()) == ["mel", "nv"]


def test_a_lesion_table_labels_only_its_own_clinic(source):
    for index, label in enumerate(["mel", "nv"]):
        images = f"image,lesion_id\na{index},L{index}\nb{index},L9\n"
        lesions = f"lesion_id,dx\nL{index},{label}\nL9,{label}\n"
        files = {f"a{index}.jpg": make_jpeg(index), f"b{index}.jpg": make_jpeg(index + 2)}
        directory = source(files | {"i.csv": images, "l.csv": lesions}, f"data/{label}-clinic")
    found = read_diagnoses(directory.parent, patient_ids="per_source")
    assert found == TWO_LABELS | {"b0": "mel", "b1": "nv"}


def test_a_lesion_table_supplies_patients(source):
    files = make_dataset("lesion_id", ["L1", "L2", "L3"])
    lesions = "lesion_id,patient_id\nL1,P1\nL2,P1\nL3,P2\n"
    assert count_groups(source(files | {"lesions.csv": lesions})) == 2


def test_isic_2024_takes_melanoma_from_iddx_and_says_it_is_not_dermoscopy(source):
    table = (
        "isic_id,target,image_type,iddx_1,iddx_2,iddx_3\n"
        "a0,1,TBP tile,Malignant,Malignant melanocytic proliferations (Melanoma),Melanoma in situ\n"
        "a1,1,TBP tile,Malignant,Malignant epidermal proliferations,Basal cell carcinoma\n"
        "a2,0,TBP tile,Benign,,\n"
        "a3,1,TBP tile,Malignant,,\n"
    )
    template = "isic_id,target\nb0,0.3\n"
    listing = scan_data(
        source(make_clinic_files() | {"labels.csv": table, "submission.csv": template})
    )
    assert [record.diagnosis for record in listing.records] == ["mel", "bcc", "other"]
    assert "no dermoscopy" in listing.summary.notes[0]
    without_iddx = "isic_id,target,image_type\na0,1,TBP tile\n"
    assert "has a label" in capture_refusal(
        scan_data, source(make_clinic_files(1) | {"labels.csv": without_iddx}, "b")
    )


@pytest.mark.parametrize(
    "table",
    [
        "bcn_filename,diagnosis\na0.jpg,MEL\na1.jpg,NV\n",
        "md5hash,scale,label,nine_partition_label\na0,3,melanoma,malignant melanoma\na1,3,nevus,\n",
        "img_id,diagnostic\na0.jpg,MEL\na1.jpg,NEV\n",
        "Aufnahme;Ergebnis\na0;Melanom\na1;Naevus\n",
        "image_id,original,dx\n17,a0.jpg,mel\n18,a1.jpg,nv\n",
        "image,Lesion\na0,melanoma\na1,nevus\n",
        "DDI_ID,DDI_file,malignant,disease\n1,a0.jpg,True,melanoma-in-situ\n2,a1.jpg,False,nevi\n",
        "Image Name,Common Nevus,Melanoma\na0,,X\na1,X,\n",
        "patient_id,dx\na0,mel\na1,nv\n",
        "id,image,choice\n1,/data/upload/3/cfcd2084-a0.jpg,Melanoma\n2,c4ca4238-a1.jpg,Nevus\n",
        "url,dx\nhttps://host/x/%610.jpg?token=1/2,mel\n/data/local-files/?d=x/a1.jpg,nv\n",
    ],
)
def test_columns_with_other_names_are_found_by_their_content(table, source):
    assert read_diagnoses(source(make_clinic_files(2) | {"labels.csv": table})) == TWO_LABELS


def test_a_row_with_two_photographs_needs_image_column(source):
    directory = source(
        make_clinic_files(2) | {"labels.csv": "case_num,dx,clinic,derm\n1,mel,a0.jpg,a1.jpg\n"}
    )
    assert "'clinic' and 'derm'" in capture_refusal(scan_data, directory)
    assert read_diagnoses(directory, image_column="derm") == {"a1": "mel"}


def test_lesion_numbers_that_pairs_of_patients_share_join_nothing(source):
    rows = ["P1,100", "P2,100", "P3,101", "P4,101"]
    assert count_groups(source(make_dataset("patient_id,lesion_id", rows))) == 4
    rows[-1] = "P4,102"
    assert count_groups(source(make_dataset("patient_id,lesion_id", rows))) == 3


def test_json_lines_records_and_label_studio_tasks_are_tables(source):
    records = [{"file_name": "a0.jpg", "label": "melanoma"}, {"file_name": "a1.jpg", "label": "nv"}]
    tasks = [
        {
            "data": {"image": f"/data/upload/1/cfcd2084-{record['file_name']}"},
            "annotations": [
                {"result": [{"from_name": "kind", "value": {"choices": [record["label"]]}}]}
            ],
        }
        for record in records
    ]
    exports = {
        "metadata.jsonl": "\n".join(map(json.dumps, records)),
        "records.json": json.dumps(records),
        "tasks.json": json.dumps(tasks),
    }
    images = {"a0.jpg": make_jpeg(0), "a1.jpg": make_jpeg(1), "info.json": "{}", "bad.json": "{"}
    for name, content in exports.items():
        assert read_diagnoses(source(images | {name: content}, name)) == TWO_LABELS


def encode_parquet(paths, first_seed=0):
    """A Hugging Face shard in which class 0 is melanoma."""
    table = pa.table(
        {
            "image": [{"bytes": make_jpeg(first_seed + n), "path": p} for n, p in enumerate(paths)],
            "mask": [{"bytes": MASK, "path": None}] * len(paths),
            "label": [n % 2 for n in range(len(paths))],
        }
    )
    features = {"label": {"names": ["melanoma", "nevus"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    content = io.BytesIO()
    pq.write_table(table.replace_schema_metadata(metadata), content, row_group_size=2)
    return content.getvalue()


@pytest.mark.parametrize("path", [None, "same.jpg"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_images_inside_parquet_are_read_with_their_class_names(path, is_zipped, source, read):
    files = {f"train-{n}.parquet": encode_parquet([path] * 3, 3 * n) for n in range(2)}
    data = read(source({"all.zip": make_zip(files)} if is_zipped else files))
    assert data.table["label"].tolist() == [1, 0, 1] * 2
    assert (data.summary["groups"], data.summary["masks"], data.summary["skipped"]) == (6, 6, 0)
    rescored = [image.pixels for image in read_pixels(data.table["location"], 32)]
    assert (data.pixels == rescored).all()


def test_augmented_copies_are_one_group_within_their_class(source):
    names = [f"1_jpg.rf.{ROBOFLOW_HASH}{n}" for n in range(2)] + ["1", "1_aug3", "1_flip"]
    paths = [f"{label}/{name}.jpg" for label in ("melanoma", "nevus") for name in names]
    directory = source({path: make_jpeg(seed) for seed, path in enumerate(paths)})
    assert (len(read_diagnoses(directory)), count_groups(directory)) == (10, 2)


def test_renamed_ham10000_images_need_and_match_their_lesion_ids(source):
    files = {
        f"melanoma/ISIC_002500{n // 2}_jpg.rf.{ROBOFLOW_HASH}{n}.jpg": make_jpeg(n)
        for n in range(4)
    }
    summary = scan_data(source(files)).summary
    assert "no lesion id" in capture_refusal(check_grouped, summary, SplitSettings())
    directory = source({"m.csv": "image_id,lesion_id\nISIC_0025000,H_1\nISIC_0025001,H_1\n"})
    check_grouped(scan_data(directory).summary, SplitSettings())
    assert (len(read_diagnoses(directory)), count_groups(directory)) == (4, 1)


def test_a_distant_cell_in_a_workbook_takes_no_memory(source):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in (["image", "label"], ["a0", "mel"], ["a1", "nv"]):
        workbook.active.append(row)
    workbook.active["XFD1048576"] = "note"
    workbook.save(content)
    directory = source(
        {"a0.jpg": make_jpeg(0), "a1.jpg": make_jpeg(1), "labels.xlsx": content.getvalue()}
    )
    tracemalloc.start()
    try:
        listing = scan_data(directory)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(listing.records) == 2
    assert NO_IMAGE not in listing.summary.left_out
    assert peak_bytes < 50 * 2**20
