"""Publishing, finding and reading runs, and the commands that do so."""

import json

import pytest

from melaflow import events
from melaflow.errors import Refusal
from melaflow.evaluation.records import Metrics
from melaflow.registry.runs import check_store, fetch_model, list_runs, open_champion, resolve_run
from melaflow.settings import RunSettings
from melaflow.store import open_store


def read_contents(store):
    return {key: store.read(key) for key in store.list()}


def list_names(store):
    return [run.name for run in list_runs(store)]


def test_a_run_holds_its_report_figures_split_and_model(store, jobs):
    published = jobs.first.publish(store, "a")
    assert published.report_location == f"{store.location}/runs/a/report.html"
    files = ["report.html", "metrics.json", "parameters.json", "split.parquet"]
    files += ["predictions.parquet", "model/model.json", "model/weights.safetensors"]
    assert {f"runs/a/{file}" for file in files} < set(store.list())
    assert json.loads(store.read("runs/a/run.json"))["format_version"] == 1


@pytest.mark.parametrize("name", ["", "named"])
def test_publishing_a_job_again_changes_nothing(store, jobs, name):
    published = jobs.first.publish(store, name, job_id="one")
    before = read_contents(store)
    assert jobs.first.publish(store, name, job_id="one") == published
    assert read_contents(store) == before


def test_a_repeated_job_does_not_undo_a_rollback(directory_store, jobs, run_command):
    jobs.bad.publish(directory_store, "old")
    jobs.good.publish(directory_store, "new", job_id="one")
    run_command(directory_store, "promote", "old", "--release")
    jobs.good.publish(directory_store, "new", job_id="one")
    assert open_champion(directory_store).name == "old"


@pytest.mark.parametrize("name", ["a", "someone-elses"])
def test_a_name_in_use_is_refused_before_training_and_at_publishing(store, jobs, name):
    jobs.first.publish(store, "a")
    store.write("runs/someone-elses/notes.txt", b"not a run")
    before = read_contents(store)
    with pytest.raises(Refusal, match="is in use"):
        check_store(RunSettings(store=store.location, run_name=name))
    with pytest.raises(Refusal, match="is in use"):
        jobs.good.publish(store, name)
    assert read_contents(store) == before


@pytest.mark.parametrize("variable", ["KFP_POD_NAME", "KUBERNETES_SERVICE_HOST"])
def test_a_directory_is_refused_in_a_pod(directory_store, monkeypatch, variable):
    monkeypatch.setenv(variable, "127.0.0.1")
    with pytest.raises(Refusal, match="Set store to s3://"):
        check_store(RunSettings(store=directory_store.location))
    assert not directory_store.root.exists()


def test_a_pod_needs_its_cache_in_a_bucket_too(minio, monkeypatch):
    monkeypatch.setenv("KFP_POD_NAME", "check")
    settings = RunSettings(store=minio.bucket())
    with pytest.raises(Refusal, match="Set MELAFLOW_CACHE to s3://"):
        check_store(settings)
    monkeypatch.setenv("MELAFLOW_CACHE", f"{settings.store}/cache")
    assert check_store(settings).list() == []


def test_without_a_name_the_champion_is_taken_or_else_the_latest_run(directory_store, jobs):
    with pytest.raises(Refusal, match="No runs"):
        resolve_run(directory_store)
    jobs.bad.publish(directory_store, "z-older", promote=False)
    jobs.bad.publish(directory_store, "a-newer", promote=False)
    notes = []
    with events.add_listener(notes.append):
        assert resolve_run(directory_store).name == "a-newer"
    assert "no champion" in notes[0].text
    jobs.good.publish(directory_store, "best")
    jobs.bad.publish(directory_store, "latest")
    assert resolve_run(directory_store).name == "best"
    with pytest.raises(Refusal, match="Did you mean 'latest'"):
        resolve_run(directory_store, "lastest")


@pytest.mark.parametrize("content", [None, b"other bytes"], ids=["missing", "changed"])
def test_a_damaged_run_is_neither_loaded_nor_promoted(store, jobs, run_command, content):
    jobs.good.publish(store, "a", promote=False)
    key = "runs/a/model/weights.safetensors"
    store.write(key, content) if content else store.delete(key)
    with pytest.raises(Refusal, match="is damaged"):
        fetch_model(resolve_run(store, "a"))
    assert "is damaged" in run_command(store, "promote", "a").stderr
    assert open_champion(store) is None


def test_a_model_is_downloaded_once_and_again_if_its_copy_is_damaged(minio, jobs):
    store = open_store(minio.bucket())
    run = resolve_run(store, jobs.good.publish(store).run)
    directory = fetch_model(run)
    (directory / "model.json").write_text("{")
    store.delete(run.get_key("model/weights.safetensors"))
    assert fetch_model(run) == directory
    assert (directory / "model.json").read_bytes() == run.read("model/model.json")


def test_a_run_from_a_later_release_is_refused_but_kept(directory_store, jobs, run_command):
    for name in ("a", "b"):
        jobs.bad.publish(directory_store, name, promote=False)
    directory_store.write("runs/a/run.json", b'{"format_version": 2}')
    with pytest.raises(Refusal, match="Upgrade melaflow"):
        resolve_run(directory_store, "a")
    listed = run_command(directory_store, "runs", "--json")
    assert [run["run"] for run in json.loads(listed.stdout)["runs"]] == ["b"]
    assert "Upgrade melaflow" in listed.stderr
    run_command(directory_store, "prune", "--keep", "0")
    assert directory_store.has_directory("runs/a") and not directory_store.has_directory("runs/b")


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format_version": 2}'])
def test_an_unreadable_pointer_stops_training_and_pruning(
    directory_store, jobs, run_command, content
):
    jobs.good.publish(directory_store, "a")
    directory_store.write("champion.json", content)
    with pytest.raises(Refusal, match=r"champion\.json"):
        check_store(RunSettings(store=directory_store.location))
    assert run_command(directory_store, "prune", "--keep", "0").exit_code == 1
    assert list_names(directory_store) == ["a"]


def test_runs_lists_each_with_its_figures_and_status(directory_store, jobs, run_command):
    assert "No runs" in run_command(directory_store, "runs").stdout
    assert not directory_store.root.exists()
    for name in ("poor", "good", "bad"):
        getattr(jobs, name).publish(directory_store, name)
    listed = json.loads(run_command(directory_store, "runs", "--json").stdout)
    assert [run["status"] for run in listed["runs"]] == ["former champion", "champion", "rejected"]
    auc = resolve_run(directory_store, "bad").read_record(Metrics, "metrics.json").final["auc"]
    [line] = [
        line for line in run_command(directory_store, "runs").stdout.splitlines() if "bad" in line
    ]
    assert f"{auc:.3f}" in line and "rejected, synthetic" in line


def test_prune_keeps_the_latest_runs_every_champion_and_unrelated_files(store, jobs, run_command):
    for name, job in [("a", "poor"), ("b", "bad"), ("c", "good"), ("d", "bad"), ("e", "bad")]:
        getattr(jobs, job).publish(store, name)
    store.write("runs/someone-elses/notes.txt", b"not a run")
    assert "Would delete 2 runs" in run_command(store, "prune", "--keep", "1", "--dry-run").stdout
    assert len(list_names(store)) == 5
    assert "Deleted 2 runs" in run_command(store, "prune", "--keep", "1").stdout
    assert {key.split("/")[1] for key in store.list("runs")} == {"a", "c", "e", "someone-elses"}


@pytest.mark.parametrize(
    "arguments", [["promote"], ["promote", "a"], ["promote", "--release"], ["prune"]]
)
def test_a_command_on_a_mistyped_store_creates_nothing(directory_store, run_command, arguments):
    assert run_command(directory_store, *arguments).exit_code == (arguments != ["prune"])
    assert not directory_store.root.exists()
