"""An interrupted publish leaves the store's runs and its champion intact."""

import itertools
import time
from functools import partial

import pytest
from minio import MinioAdmin
from minio.credentials import StaticProvider

from melaflow.errors import Refusal
from melaflow.registry.overview import build_overview
from melaflow.registry.prune import prune_runs
from melaflow.registry.publish import publish_run
from melaflow.registry.runs import list_runs, open_champion, refuse_name_in_use
from melaflow.store import DirectoryStore, bucket, lease, open_store
from tests.minio_server import MinioServer
from tests.registry.publisher import (
    PROCESSES,
    Publisher,
    kill_at_write,
    limit_file_size,
    pause_at_write,
)


def list_verified_runs(store):
    """The names of the runs, after checking every byte of each."""
    runs = list_runs(store)
    for run in runs:
        run.verify_files()
    return [run.name for run in runs]


def list_orphaned_files(store):
    """Files that belong to no run."""
    known = {
        run.get_key(file) for run in list_runs(store) for file in (*run.manifest.files, "run.json")
    }
    return set(store.list()) - set(store.list("keys")) - known - {"champion.json"}


def test_a_kill_before_each_write_leaves_no_partial_run_and_no_lock(store, jobs, monkeypatch):
    killed = []
    for write_index in itertools.count(1):
        substore = open_store(store.locate(str(write_index)))
        jobs.bad.publish(substore, "old")
        arguments = jobs.good.build_arguments(substore, "new")
        outcome = Publisher(
            arguments, before_write=partial(kill_at_write, write_index)
        ).wait_for_outcome()
        if outcome == "published":
            break
        assert outcome == "killed"
        killed.append((substore, arguments))

    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.9)
    states = []
    for substore, arguments in killed:
        states.append(list_verified_runs(substore))
        assert open_champion(substore).name == "old"
        if states[-1] == ["old"]:
            assert not (isinstance(substore, DirectoryStore) and list_orphaned_files(substore))
            refuse_name_in_use(substore, "new")
            # Another job under that name, with fewer files than the killed one.
            parameters = arguments["parameters"].model_copy(update={"anchor": ""})
            arguments |= {"job_id": "next", "parameters": parameters}
        assert publish_run(**arguments).run == "new"
        assert list_verified_runs(substore) == ["old", "new"]
        assert open_champion(substore).name == "new"
        assert not list_orphaned_files(substore)
    assert states.count(["old"]) > len(open_champion(substore).manifest.files)
    assert states[-1] == ["old", "new"]


def test_a_pending_promotion_is_completed_by_the_next_writer(store, jobs):
    jobs.bad.publish(store, "old")
    pointer = store.read("champion.json")
    jobs.good.publish(store, "winner")
    store.write("champion.json", pointer)
    assert build_overview(store).runs[-1].status == "promotion pending"
    decision = jobs.poor.publish(store).decision
    assert (decision.champion, decision.verdict) == ("winner", "rejected")
    assert open_champion(store).name == "winner"


def test_a_full_disk_is_refused_and_leaves_nothing(directory_store, jobs):
    jobs.bad.publish(directory_store, "old")
    arguments = jobs.good.build_arguments(directory_store, "new")
    size_limit = (jobs.good.directory / "model" / "weights.safetensors").stat().st_size // 2
    outcome = Publisher(arguments, prepare=partial(limit_file_size, size_limit)).wait_for_outcome()
    assert directory_store.location in outcome and "free space" in outcome
    assert (
        list_verified_runs(directory_store) == ["old"]
        and open_champion(directory_store).name == "old"
    )
    assert not list(directory_store.root.rglob("staging"))
    assert publish_run(**arguments).decision.verdict == "promoted"


def test_a_full_bucket_is_refused_and_prune_deletes_the_orphaned_files(minio, jobs):
    store = open_store(minio.bucket())
    jobs.bad.publish(store, "old")
    credentials = StaticProvider(minio.access_key, minio.secret_key)
    admin = MinioAdmin(endpoint=minio.address, credentials=credentials, secure=False)
    size_limit = (jobs.good.directory / "model" / "weights.safetensors").stat().st_size // 2
    admin.bucket_quota_set(store.location.removeprefix("s3://"), size_limit)
    with pytest.raises(Refusal, match="is full"):
        jobs.good.publish(store, "new")
    assert list_verified_runs(store) == ["old"] and open_champion(store).name == "old"
    assert list_orphaned_files(store)
    prune_runs(store, keep=10)
    assert not list_orphaned_files(store)


@pytest.mark.slow
def test_a_publish_survives_a_restart_of_minio(require_program, jobs, tmp_path, monkeypatch):
    server = MinioServer(require_program("minio"), tmp_path)
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    server.start()
    try:
        store = open_store(server.bucket())
        jobs.bad.publish(store, "old")
        barrier = PROCESSES.Barrier(2)
        publisher = Publisher(
            jobs.good.build_arguments(store, "new"),
            before_write=partial(pause_at_write, 6, barrier),
        )
        barrier.wait(120)
        server.kill()
        barrier.wait(120)
        time.sleep(0.5)
        server.start()
        assert publisher.wait_for_outcome() == "published"
        assert list_verified_runs(store) == ["old", "new"] and open_champion(store).name == "new"
    finally:
        server.kill()


def test_a_prune_that_is_interrupted_leaves_no_partial_run(minio, jobs, monkeypatch):
    store = open_store(minio.bucket())
    jobs.bad.publish(store, "old", promote=False)
    delete = bucket.BucketStore.delete

    def interrupt_delete(store, key):
        if key.endswith("metrics.json"):
            raise KeyboardInterrupt
        delete(store, key)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bucket.BucketStore, "delete", interrupt_delete)
        prune_runs(store, keep=0)
    assert list_verified_runs(store) == []
    prune_runs(store, keep=0)
    assert store.list() == store.list("keys")  # prune never deletes the store's key
