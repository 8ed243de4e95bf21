import os
import time

import pytest

from melaflow.registry import cache
from melaflow.registry.cache import lock_cache, prune_caches
from melaflow.store import get_local_cache_directory, open_cache_store

OLD_STEPS = "steps/melaflow-2026-01-01-00-00-00-000001"
REUSED_STEPS = "steps/melaflow-2026-01-02-00-00-00-000001"
EXPIRED_FILES = [
    f"{OLD_STEPS}/ingest/dataset/pixels.npy",
    f"checkpoints/{'a' * 64}",
    f"decoded/{'c' * 32}.{'d' * 32}",
    f"checkpoints/.melaflow-{'0' * 32}",
    f"models/{'b' * 64}/model/model.json",
    "logs/melaflow-2026-01-01-000000-7.log",
]
UNRELATED_FILES = ["models/mine/weights.pt", "logs/training.log", "steps/notes.txt", "thesis.tex"]


@pytest.fixture
def root():
    """A cache in which everything is a month old."""
    root = get_local_cache_directory()
    for name in [*EXPIRED_FILES, *UNRELATED_FILES, f"{REUSED_STEPS}/split/train/table.parquet"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("content")
    (root / "steps/.kfp_cache").mkdir()
    for name, steps in (("old", OLD_STEPS), ("reused", REUSED_STEPS)):
        (root / f"steps/.kfp_cache/{name}.json").write_text(f'{{"uri": "{root / steps}/x"}}')
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 30 * 86_400,) * 2)
    return root


def list_files(root):
    found = (path for path in root.rglob("*") if path.is_file() and path.name != "in-use")
    return {str(path.relative_to(root)) for path in found}


def test_only_expired_melaflow_entries_are_deleted_and_each_entirely(root):
    os.utime(root / REUSED_STEPS)
    before = list_files(root)
    assert len(prune_caches(14)) == len(EXPIRED_FILES)
    assert before - list_files(root) == {*EXPIRED_FILES, "steps/.kfp_cache/old.json"}
    assert not (root / OLD_STEPS).exists()


def test_a_dry_run_names_the_same_entries_and_deletes_none(root):
    before = list_files(root)
    planned = prune_caches(14, dry_run=True)
    assert list_files(root) == before
    assert planned == prune_caches(14) != {}


def test_nothing_is_deleted_while_any_run_holds_the_cache_lock(root):
    before = list_files(root)
    with lock_cache():
        with lock_cache():
            assert prune_caches(0) == {}
        assert prune_caches(0) == {}
    assert list_files(root) == before
    prune_caches(0)
    assert list_files(root) == set(UNRELATED_FILES)


def test_a_bucket_keeps_what_a_run_on_a_cluster_may_be_using(minio, monkeypatch, tmp_path):
    monkeypatch.setenv("MELAFLOW_CACHE", f"{minio.bucket()}/cache")
    monkeypatch.setattr(cache, "get_local_cache_directory", lambda: tmp_path)
    for key in (f"listings/{'a' * 64}", f"checkpoints/{'b' * 64}/state", "checkpoints/mine"):
        open_cache_store().write(key, b"content")
    assert prune_caches(0) == {}
    monkeypatch.setattr(cache, "BUCKET_MIN_DAYS", 0)
    assert len(prune_caches(0)) == 2
    assert open_cache_store().list() == ["checkpoints/mine"]
