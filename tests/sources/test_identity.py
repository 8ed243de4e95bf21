"""Source names, and which equal ids are one patient."""

import itertools

import pytest

from melaflow.dataset.provenance import TrainingProvenance, pseudonymize
from tests.samples import capture_refusal, make_clinic_files, make_jpeg, make_zip, scan_data

_seeds = itertools.count(1000)


def make_export(patient_ids, *, directory="", **columns):
    """One image for each patient. A column is a constant, or a function of the row's index."""
    files, lines = {}, [",".join(["image", "label", "patient_id", *columns])]
    for index, patient in enumerate(patient_ids):
        seed = next(_seeds)
        files[f"{directory}i{seed}.jpg"] = make_jpeg(seed)
        cells = [value(index) if callable(value) else value for value in columns.values()]
        lines.append(",".join([f"i{seed}", "nv" if index % 2 else "mel", str(patient), *cells]))
    return files | {f"{directory}labels.csv": "\n".join(lines)}


def add_prefix(directory, files):
    return {f"{directory}/{name}": content for name, content in files.items()}


def make_class_directories(start):
    return {"melanoma/a.jpg": make_jpeg(start), "nevus/b.jpg": make_jpeg(start + 1)}


@pytest.mark.parametrize(
    ("root", "files", "expected"),
    [
        (
            "data",
            add_prefix("public", make_clinic_files())
            | add_prefix("my-clinic", make_clinic_files(2, 4)),
            ["my-clinic", "public"],
        ),
        ("data", add_prefix("my-clinic", make_clinic_files()), ["my-clinic"]),
        (
            "all",
            {"a.zip": make_zip(make_clinic_files())} | add_prefix("b", make_class_directories(8)),
            ["a", "b"],
        ),
        (
            "data",
            add_prefix("a/2025", make_clinic_files())
            | add_prefix("a/2026", make_clinic_files(2, 4)),
            ["a"],
        ),
        (
            "own",
            add_prefix("export-2025", make_clinic_files())
            | add_prefix("batch 2", make_clinic_files(2, 4)),
            ["own"],
        ),
        (
            "own",
            add_prefix("train", make_class_directories(0))
            | add_prefix("test", make_class_directories(2)),
            ["own"],
        ),
        ("own", add_prefix("unzipped", make_clinic_files()), ["own"]),
        ("own", make_class_directories(0), ["own"]),
        (
            "own",
            {"a/1.jpg": make_jpeg(0), "b/2.jpg": make_jpeg(1), "t.csv": "id,dx\n1,mel\n2,nv"},
            ["own"],
        ),
        ("own", {f"p{n}/nevus/{n}.jpg": make_jpeg(n) for n in range(12)}, ["own"]),
    ],
)
def test_a_source_is_a_directory_with_its_own_labels(source, root, files, expected):
    assert scan_data(source(files, root)).sources == expected


def test_locations_with_equal_or_class_names_are_named_by_their_parents(source):
    north, south = (
        source(make_clinic_files(), "north/export"),
        source(make_clinic_files(2, 4), "south/export"),
    )
    assert scan_data(north, south).sources == ["north/export", "south/export"]
    own = source(make_class_directories(0), "own")
    assert scan_data(own / "melanoma", own / "nevus").sources == ["own"]
    assert scan_data(source(make_clinic_files(), "other")).sources == ["other"]


@pytest.mark.parametrize(("prefix", "expected"), [("MSK2", ["msk"]), ("BCN", ["BCN", "MSK"])])
def test_lesion_prefixes_name_sources_only_in_a_mix_of_clinics(source, prefix, expected):
    lesions = ["MSK4_1", "MSK4_2", f"{prefix}_3", "" if prefix != "BCN" else "BCN_4"]
    table = "".join(f"ISIC_000000{n},nv,{lesion}\n" for n, lesion in enumerate(lesions))
    files = {f"ISIC_000000{n}.jpg": make_jpeg(n) for n in range(4)}
    name = "msk" if len(expected) == 1 else "isic"
    assert (
        scan_data(source(files | {"t.csv": "image,dx,lesion_id\n" + table}, name)).sources
        == expected
    )


def test_spellings_of_one_source_are_one_source(source):
    files = make_export("abc", source=lambda index: "North" if index else "NORTH")
    assert scan_data(source(files)).sources == ["North"]


def get_sex(index):
    return "fm"[index % 2]


def get_other_sex(index):
    return "fm"[index // 2 % 2]


FROM_ONE = range(1, 13)
RECORD_NUMBERS = [8_000_000 + 7919 * index**2 for index in range(12)]


@pytest.mark.parametrize(
    ("first", "second", "settings", "group_count"),
    [
        ((FROM_ONE, {"clinic": "north"}), (FROM_ONE, {"clinic": "south"}), {}, 24),
        ((FROM_ONE, {"clinic": "north"}), (FROM_ONE, {"clinic": "north"}), {}, 12),
        ((FROM_ONE, {"sex": get_sex}), (FROM_ONE, {"sex": get_other_sex}), {}, 24),
        ((FROM_ONE, {"sex": get_sex}), (FROM_ONE, {"sex": get_sex}), {}, 12),
        ((FROM_ONE, {}), (range(12, 24), {}), {}, 23),
        ((range(20001, 20061), {}), ([20001, 20058, 20060], {}), {}, 60),
        ((RECORD_NUMBERS, {}), (RECORD_NUMBERS, {}), {}, 12),
        ((FROM_ONE, {}), (FROM_ONE, {}), {"patient_ids": "shared"}, 12),
        ((FROM_ONE, {}), (FROM_ONE, {}), {"patient_ids": "per_source"}, 24),
    ],
    ids=[
        *("two clinics named", "one clinic named", "sexes differ", "sexes agree"),
        *("one patient returns", "sparse follow-up", "record numbers", "shared", "per_source"),
    ],
)
def test_equal_numbers_are_one_patient_only_within_a_clinic(
    source, read, first, second, settings, group_count
):
    exports = [
        source(make_export(ids, **columns), name)
        for name, (ids, columns) in {"a": first, "b": second}.items()
    ]
    assert read(*exports, **settings).summary["groups"] == group_count


def test_two_exports_in_one_clinics_directory_share_their_patients(source, read):
    files = make_export(FROM_ONE, directory="2025/") | make_export(FROM_ONE, directory="2026/")
    assert read(source(files)).summary["groups"] == 12


@pytest.mark.parametrize("pattern", ["{}", "P{:03}", "PAT-10000{:02}"])
def test_two_numberings_without_evidence_are_refused(source, pattern):
    ids = [pattern.format(number) for number in FROM_ONE]
    message = capture_refusal(
        scan_data, source(make_export(ids), "a"), source(make_export(ids), "b")
    )
    assert "patient_ids=shared" in message and "a and b" in message


def test_an_export_that_lost_its_leading_zeros_is_refused(source):
    files = make_export(["001", "002"], directory="2025/") | make_export([1, 3], directory="2026/")
    assert "'001'" in capture_refusal(scan_data, source(files))


def test_data_set_names_alone_do_not_make_two_clinics(source):
    exports = [source(make_export(FROM_ONE, dataset=year), year) for year in ("2024", "2025")]
    assert "patient_ids=shared" in capture_refusal(scan_data, *exports)


def test_neither_a_patients_directory_nor_an_images_url_is_a_source(source):
    files = {f"Patient {n // 2}/{'mel' if n % 2 else 'nv'}/{n}.jpg": make_jpeg(n) for n in range(4)}
    assert scan_data(source(files, "own")).sources == ["own"]
    assert scan_data(source(make_export(FROM_ONE, source="https://x/{}".format))).sources == [
        "clinic"
    ]


def test_a_follow_up_export_beside_its_clinic_overlaps_its_provenance(source, read):
    provenance = TrainingProvenance.from_tables(read(source(make_export(range(1, 41)))).table)
    later = source(make_export([1, 2, 41, 42, 43]), "later/clinic")
    table = read(later, source(make_export(range(20, 25)), "follow-up")).table
    assert provenance.find_overlap(table, "shared").sum() == 7


def test_renaming_a_source_renames_no_group(source, read):
    files = make_export(FROM_ONE)
    assert read(source(files, "a")).table["group"].equals(read(source(files, "b")).table["group"])


@pytest.mark.parametrize("key", [b"", b"secret"])
def test_a_model_recognises_its_clinics_patients_and_not_another_clinics(source, read, key):
    known = make_export(FROM_ONE)
    table = read(source(known, "north")).table
    provenance = (
        TrainingProvenance(pseudonymize(table, key), ("id",), (key,))
        if key
        else TrainingProvenance.from_tables(table)
    )

    def count_overlap(files, name, patient_ids="auto"):
        return provenance.find_overlap(read(source(files, name)).table, patient_ids).sum()

    assert count_overlap(make_export(FROM_ONE), "later/north") == 12
    assert count_overlap(make_export(range(12, 24)), "new-patients") == 1
    assert count_overlap(known | make_export(FROM_ONE, directory="2026/"), "renamed") == 24
    assert "patient_ids=per_source" in capture_refusal(
        count_overlap, make_export(FROM_ONE), "south"
    )
    assert count_overlap(make_export(FROM_ONE), "east", "per_source") == 0
    assert count_overlap(make_export(FROM_ONE), "west", "shared") == 12
