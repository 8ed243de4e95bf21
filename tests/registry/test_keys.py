"""Patient ids in a store are keyed hashes, and still keep a patient on one side."""

import io
import shutil

import pandas as pd
import pytest

from melaflow.dataset.provenance import TrainingProvenance
from melaflow.errors import Refusal
from melaflow.registry.anchor import choose_anchor, read_anchor
from melaflow.registry.keys import read_keys, read_provenance
from melaflow.registry.runs import open_champion
from melaflow.sources.links import hash_id
from melaflow.store import open_store


def read_decompressed(store, key):
    content = store.read(key)
    return pd.read_parquet(io.BytesIO(content)).to_csv().encode() if ".parquet" in key else content


def test_no_file_of_a_run_has_the_key_or_a_hash_that_an_id_gives(directory_store, jobs):
    jobs.first.publish(directory_store, "first")
    jobs.good.publish(directory_store, "second")
    [key] = read_keys(directory_store).values()
    unkeyed = pd.read_parquet(jobs.good.directory / "record/split.parquet")
    assert unkeyed["links"][0].startswith(hash_id("lesion", "syn0_000000"))
    hashes = {link[7:31] for link in unkeyed["links"]} | set(unkeyed["group"])
    assert directory_store.exists("runs/second/anchor.parquet")
    contents = [read_decompressed(directory_store, name) for name in directory_store.list("runs")]
    contents.append(read_decompressed(open_store(str(jobs.good.directory)), "model/seen.parquet"))
    for secret in [key, *map(str.encode, hashes)]:
        assert not any(secret in content for content in contents)


def test_each_store_has_its_own_key(tmp_path, jobs):
    links = []
    for store in (open_store(str(tmp_path / name)) for name in "ab"):
        jobs.first.publish(store)
        links.append(set(read_provenance(open_champion(store)).table["links"]))
    assert links[0].isdisjoint(links[1])


def test_a_new_image_of_a_seen_lesion_is_recognised_only_with_the_key(store, jobs):
    jobs.first.publish(store)
    split = pd.read_parquet(jobs.first.directory / "record/split.parquet")
    new_images = split.assign(content_hash="new" + split.index.astype(str), signature="")
    seen = read_provenance(open_champion(store))
    assert seen.find_overlap(new_images).tolist() == (split["split"] != "test").tolist()
    assert not TrainingProvenance(seen.table).find_overlap(new_images).any()
    anchor = read_anchor(choose_anchor(store, jobs.good.settings, jobs.good.listing))
    assert anchor["links"].tolist() == split["links"].tolist()


def test_a_missing_key_is_refused_until_it_is_restored(
    directory_store, jobs, run_command, tmp_path
):
    jobs.first.publish(directory_store, "first")
    shutil.move(directory_store.get_path("keys"), tmp_path / "backup")
    with pytest.raises(Refusal, match=r"keys/\w+ is missing"):
        choose_anchor(directory_store, jobs.good.settings, jobs.good.listing)
    evaluate = ["evaluate", "--data", jobs.good.settings.data[0], "--model", "first"]
    assert "is missing" in run_command(directory_store, *evaluate).stderr
    jobs.good.publish(directory_store, "second", promote=False)
    assert run_command(directory_store, "compare", "first", "second").exit_code == 0
    shutil.copytree(tmp_path / "backup", directory_store.get_path("keys"), dirs_exist_ok=True)
    assert len(read_keys(directory_store)) == 2
    assert run_command(directory_store, *evaluate).exit_code == 0
