"""No group is in two splits, the split is stable under new data, and provenance is recorded."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from melaflow.dataset.groups import name_groups
from melaflow.dataset.partition import Partition
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.dataset.quotas import ROLES
from melaflow.dataset.split import assign_roles, mark_holdout, split_dataset
from melaflow.settings import SplitSettings
from melaflow.sources.synthetic import generate_dataset
from tests.samples import (
    MASK,
    capture_refusal,
    encode_image,
    ingest_sources,
    make_image,
    make_jpeg,
    write_files,
)

DEFAULT = SplitSettings()
OUTPUTS = (*ROLES, "mask_source", "record")


def make_rows(lesions, extra=()):
    """Two images of each lesion, of which every fourth is a melanoma, and `extra` rows."""
    regular = [(f"{n}{view}", int(n % 4 == 0), f"lesion:{n}") for n in lesions for view in "ab"]
    table = pd.DataFrame([*regular, *extra], columns=["content_hash", "label", "links"])
    table = table.assign(signature="").set_index("content_hash", drop=False).rename_axis(None)
    return table.assign(group=name_groups(table))


def run_split(dataset, out, anchor=None, settings=DEFAULT):
    split_dataset(dataset, settings, anchor, **{name: out / name for name in OUTPUTS})
    return pd.read_parquet(out / "record" / "split.parquet")


@pytest.fixture(scope="module")
def split_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("split")
    generate_dataset(directory / "data", lesions=60)
    data = ingest_sources(directory / "ingested", directory / "data")
    return directory, data, run_split(data.directory, directory)


@given(st.integers(48, 200), st.integers(0, 2**31 - 1))
def test_each_class_is_cut_at_its_quotas_in_whole_groups(lesions, seed):
    table = assign_roles(make_rows(range(lesions)), SplitSettings(split_seed=seed))
    assert table.groupby("group")["split"].nunique().max() == 1
    for _, one_class in table.drop_duplicates("group").groupby("label"):
        counts = one_class["split"].value_counts()[list(ROLES)]
        assert np.abs(counts - len(one_class) * np.array([0.5, 0.25, 0.25])).max() <= 1


def test_a_group_with_any_melanoma_is_stratified_as_melanoma():
    table = assign_roles(
        make_rows(range(80), [(f"{n}c", 0, f"lesion:{n}") for n in range(80)]), DEFAULT
    )
    melanoma = table[table["label"] == 1].drop_duplicates("group")
    assert melanoma["split"].value_counts()[list(ROLES)].tolist() == [10, 5, 5]
    assert table.groupby("group")["split"].nunique().max() == 1


def test_the_split_follows_split_seed_and_not_row_order():
    table = make_rows(range(100))
    first = assign_roles(table, DEFAULT)["split"]
    assert assign_roles(table.sample(frac=1, random_state=0), DEFAULT)["split"][first.index].equals(
        first
    )
    assert not assign_roles(table, SplitSettings(split_seed=1))["split"].equals(first)


def test_a_split_by_image_puts_lesions_on_both_sides():
    table = assign_roles(make_rows(range(100)), SplitSettings(split_by="image"))
    assert table["split"].value_counts()["train"] == 100
    assert table.groupby("group")["split"].nunique().max() == 2


@given(st.integers(48, 100), st.integers(0, 200), st.integers(0, 3))
def test_groups_keep_the_champions_roles_and_new_ones_fill_the_quotas(old, new, seed):
    anchor = assign_roles(make_rows(range(old)), DEFAULT)
    table = assign_roles(make_rows(range(old + new)), SplitSettings(split_seed=seed), anchor)
    assert table.loc[anchor.index, "split"].equals(anchor["split"])
    shares = table["split"].value_counts(normalize=True)[list(ROLES)]
    assert np.abs(shares - [0.5, 0.25, 0.25]).max() < 0.04


def test_a_role_survives_a_new_label_a_new_patient_id_and_replaced_images():
    anchor = assign_roles(make_rows(range(80)), DEFAULT)
    renewed = [(f"new{n}", n % 2, f"lesion:{n} patient:{n}") for n in range(80)]
    table = assign_roles(make_rows([], renewed), DEFAULT, anchor)
    assert table["split"].tolist() == anchor["split"].tolist()[::2]


@pytest.mark.parametrize("role", ["train", "validation"])
def test_groups_that_turn_out_to_be_one_leave_the_test_set(role):
    anchor = assign_roles(make_rows(range(80)), DEFAULT)
    one, other = (anchor[anchor["split"] == partition].iloc[0] for partition in (role, "test"))
    table = assign_roles(
        make_rows(range(80), [("link", 0, f"{one.links} {other.links}")]), DEFAULT, anchor
    )
    assert set(table.loc[[one.name, other.name, "link"], "split"]) == {role}
    assert (table.loc[anchor.index, "split"] != anchor["split"]).sum() == 2


def test_a_kept_split_that_has_lost_its_test_melanomas_is_refused():
    anchor = assign_roles(make_rows(range(200)), DEFAULT)
    kept = anchor[(anchor["split"] != "test") | (anchor["label"] == 0)].drop(columns="split")
    assert "test has 0 melanoma groups" in capture_refusal(assign_roles, kept, DEFAULT, anchor)


def test_the_holdout_is_whole_groups_of_both_classes():
    table = make_rows(range(100))
    table["holdout"] = mark_holdout(table, DEFAULT)
    assert table.groupby("group")["holdout"].nunique().max() == 1
    assert table[table["holdout"]].groupby("label")["group"].nunique().tolist() == [15, 5]
    assert "needs 6" in capture_refusal(mark_holdout, make_rows(range(20)), DEFAULT)


def test_each_partition_holds_its_own_rows_and_no_others(split_run):
    directory, data, record = split_run
    counts = json.loads((directory / "record" / "data.json").read_text())["splits"]
    assert record["image_id"].tolist() == data.table.index.tolist()
    for role in ROLES:
        partition, is_in_role = (
            Partition.open(directory / role),
            (record["split"] == role).to_numpy(),
        )
        assert partition.table["image_id"].tolist() == record["image_id"][is_in_role].tolist()
        assert partition.table.index.tolist() == list(range(counts[role]["images"]))
        assert np.array_equal(partition.pixels, data.pixels[is_in_role])
        assert np.array_equal(partition.masks, data.masks[is_in_role])
        assert ("holdout" in partition.table) == (role == "train")
    assert Partition.open(directory / "mask_source").pixels.shape == (0, 32, 32, 3)


def test_provenance_covers_train_and_validation_and_names_no_image(split_run):
    directory, _, record = split_run
    with (directory / "validation" / "seen.parquet").open("rb") as file:
        provenance = TrainingProvenance.load(file)
    assert provenance.find_overlap(record).tolist() == (record["split"] != "test").tolist()
    assert "syn" not in provenance.table.to_csv().lower()
    assert len(provenance.find_overlap(record[:0])) == 0


def test_provenance_recognises_a_patient_a_copy_and_their_groups_in_other_data(source, read):
    known = {"mel/a.jpg": make_jpeg(0), "nv/b.jpg": make_jpeg(1), "t.csv": "id,patient\nb,p\n"}
    other = {
        f"nv/{name}.jpg": make_jpeg(5 + n) for n, name in enumerate(["patient", "mate", "new"])
    }
    other["nv/copy.png"] = encode_image(make_image(0, (200, 200)))
    other["t.csv"] = "id,patient\npatient,p\ncopy,q\nmate,q\nnew,r\n"
    table = read(source(other, "other")).table
    overlap = TrainingProvenance.from_tables(read(source(known)).table).find_overlap(table)
    assert set(table.index[overlap]) == {"patient", "copy", "mate"}


def test_a_damaged_or_newer_provenance_is_refused(tmp_path):
    table = make_rows(range(2))
    table.attrs["format_version"] = 99
    write_files(tmp_path, {"newer": table.to_parquet(), "damaged": b"invalid"})
    assert "newer" in capture_refusal(TrainingProvenance.load, tmp_path / "newer")
    assert "damaged" in capture_refusal(TrainingProvenance.load, tmp_path / "damaged")


def test_a_mask_source_contributes_no_image_that_is_held_out(split_run, source, read, tmp_path):
    directory, _, record = split_run
    train = Partition.open(directory / "train").table
    copies = {role: record[record["split"] == role]["image_id"].iloc[0] for role in ROLES}
    copies["train"] = train[~train["holdout"]]["image_id"].iloc[0]
    copies["holdout"] = train[train["holdout"]]["image_id"].iloc[0]
    files = {"new.jpg": make_jpeg(0), "new_mask.png": MASK}
    for role, name in copies.items():
        content = (directory / "data" / "images" / f"{name}.jpg").read_bytes()
        files |= {f"{role}.jpg": content, f"{role}_mask.png": MASK}
    data = read(directory / "data", masks=[str(source(files, "masks-only"))])
    assert run_split(data.directory, tmp_path)["split"].equals(record["split"])
    mask_source = Partition.open(tmp_path / "mask_source")
    assert mask_source.table["image_id"].tolist() == ["masks-only/new.jpg", "masks-only/train.jpg"]
    assert (
        TrainingProvenance.load(tmp_path / "validation" / "seen.parquet")
        .find_overlap(mask_source.table)
        .all()
    )
    # With folds, every train image is scored out of fold.
    run_split(data.directory, tmp_path / "folded", settings=SplitSettings(folds=3))
    folded = Partition.open(tmp_path / "folded" / "mask_source")
    assert folded.table["image_id"].tolist() == ["masks-only/new.jpg"]


def test_grown_synthetic_data_is_a_superset_that_keeps_its_split(split_run, read, tmp_path):
    _, _, record = split_run
    generate_dataset(tmp_path / "grown", lesions=80)
    data = read(tmp_path / "grown")
    grown = run_split(data.directory, tmp_path, record)
    assert grown[: len(record)].equals(record)
    assert (data.summary["groups"], data.summary["synthetic"]) == (80, True)
