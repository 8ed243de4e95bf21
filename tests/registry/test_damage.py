"""A lost champion.json or a damaged champion is reported, costs no run, and can be repaired."""

import itertools
import json
from functools import partial

import pytest

from melaflow.refusal import Refusal
from melaflow.registry.history import BACKUP_KEY
from melaflow.registry.keys import read_keys
from melaflow.registry.overview import overview
from melaflow.registry.promotion import promote, release
from melaflow.registry.prune import prune_runs
from melaflow.registry.publish import publish
from melaflow.registry.runs import DamagedPointer, champion, check_store, resolve, run_names
from melaflow.settings import RunSettings
from melaflow.store import lease, open_store
from tests.registry.publisher import Publisher, kill_at


def damage_pointer(store, kind):
    if kind == "missing":
        store.delete("champion.json")
    else:
        store.write("champion.json", store.read("champion.json")[: -20 * (kind == "truncated")])


def publish_history(store, jobs):
    """`first` and `best` win the gate, and `manual` is promoted by hand after them."""
    jobs.bad.publish(store, "first")
    jobs.good.publish(store, "best")
    jobs.bad.publish(store, "manual", promote=False)
    jobs.bad.publish(store, "rejected")
    promote(store, "manual")


@pytest.mark.parametrize("kind", ["missing", "empty", "truncated"])
def test_a_damaged_pointer_stops_every_command_until_repaired(store, jobs, command, kind):
    publish_history(store, jobs)
    in_training = jobs.poor.arguments(store, "late")
    hash_keys = read_keys(store)
    damage_pointer(store, kind)
    keys = store.list()
    for arguments in (
        ["predict", "."],
        ["evaluate", "--data", "."],
        ["export"],
        ["prune", "--keep", "0"],
        ["prune", "--dry-run"],
        ["promote", "--release"],
    ):
        result = command(store, *arguments)
        assert (result.exit_code, "The store is damaged" in result.stderr) == (1, True)
    with pytest.raises(DamagedPointer, match="melaflow promote RUN"):
        check_store(RunSettings(store=store.location))
    with pytest.raises(DamagedPointer):
        publish(**in_training)
    assert store.list() == keys
    assert resolve(store, "best").name == "best"

    listing = json.loads(command(store, "runs", "--json").stdout)
    expected_kind = "pointer_missing" if kind == "missing" else "pointer_damaged"
    assert (listing["champion"], listing["damage"]["kind"]) == (None, expected_kind)
    assert [run["status"] for run in listing["runs"]] == [*["former champion"] * 3, "rejected"]
    assert "The store is damaged" in command(store, "runs").stdout

    assert command(store, "promote", "first", "--release").exit_code == 0
    assert list(prune_runs(store, keep=0)) == ["rejected"]
    assert (champion(store).name, overview(store)["damage"]) == ("first", None)
    assert read_keys(store) == hash_keys != {}


@pytest.mark.parametrize("by_gate", [True, False])
def test_a_single_promotion_is_enough_to_detect_the_loss(store, jobs, by_gate):
    jobs.good.publish(store, "a", promote=by_gate)
    if not by_gate:
        promote(store, "a")
    store.delete("champion.json")
    with pytest.raises(DamagedPointer):
        resolve(store)


@pytest.mark.parametrize(
    ("kind", "expected"), [("missing", ["manual", "rejected"]), ("truncated", ["rejected"])]
)
def test_without_the_backup_the_decisions_and_the_remains_are_used(store, jobs, kind, expected):
    publish_history(store, jobs)
    store.delete(BACKUP_KEY)
    damage_pointer(store, kind)
    with pytest.raises(DamagedPointer):
        prune_runs(store, keep=0)
    promote(store, "first")
    assert list(prune_runs(store, keep=0)) == expected


def test_the_next_writer_adds_a_missing_backup(folder_store, jobs):
    publish_history(folder_store, jobs)
    folder_store.delete(BACKUP_KEY)
    prune_runs(folder_store, keep=10)
    folder_store.delete("champion.json")
    promote(folder_store, "first")
    assert list(prune_runs(folder_store, keep=0)) == ["rejected"]


def test_the_lock_file_of_0_2_is_evidence_unless_its_writer_was_killed(folder_store, jobs):
    jobs.good.publish(folder_store, "a")
    for key in ("champion.json", BACKUP_KEY):
        folder_store.delete(key)
    folder_store.write(".melaflow/swap", b"")
    assert overview(folder_store)["damage"]["kind"] == "pointer_missing"
    folder_store.write(".melaflow-0123", b"the temporary file of the pointer")
    prune_runs(folder_store, keep=0)
    assert champion(folder_store).name == "a"


def test_a_first_winner_that_is_killed_at_any_write_is_recovered(store, jobs, monkeypatch):
    killed = []
    for write_index in itertools.count(1):
        victim = open_store(store.locate(str(write_index)))
        arguments = jobs.good.arguments(victim, "a")
        if Publisher(arguments, before_write=partial(kill_at, write_index)).outcome() != "killed":
            break
        killed.append((victim, arguments))
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.9)
    statuses = set()
    for victim, arguments in killed:
        listing = overview(victim)
        assert listing["damage"] is None
        statuses |= {run["status"] for run in listing["runs"]}
        publish(**arguments)
        assert champion(victim).name == "a"
        assert victim.exists(BACKUP_KEY)
    assert statuses == {"promotion pending", "champion"}


def test_a_store_whose_runs_and_pointer_were_all_removed_starts_anew(folder_store, jobs):
    jobs.good.publish(folder_store, "a")
    folder_store.delete_folder("runs")
    folder_store.delete("champion.json")
    assert jobs.good.publish(folder_store, "b").decision["verdict"] == "promoted"
    assert champion(folder_store).name == "b"


def test_a_pointer_from_a_later_release_is_not_repaired(folder_store, jobs):
    jobs.good.publish(folder_store, "a")
    folder_store.write("champion.json", b'{"format_version": 2}')
    with pytest.raises(Refusal, match="Upgrade melaflow"):
        promote(folder_store, "a")
    assert folder_store.read("champion.json") == b'{"format_version": 2}'


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("run.json", "champion_missing"),
        ("metrics.json", "champion_damaged"),
        ("model/weights.safetensors", "champion_damaged"),
    ],
)
def test_a_damaged_champion_is_shown_and_stops_training(folder_store, jobs, command, file, kind):
    jobs.bad.publish(folder_store, "spare", promote=False)
    jobs.good.publish(folder_store, "a")
    folder_store.delete(f"runs/a/{file}")
    settings = RunSettings(store=folder_store.location)
    assert overview(folder_store)["damage"]["kind"] == kind
    assert "melaflow promote RUN" in command(folder_store, "runs").stdout
    with pytest.raises(Refusal, match="melaflow promote RUN"):
        check_store(settings)
    assert command(folder_store, "prune", "--keep", "0").exit_code == 1
    assert "spare" in run_names(folder_store)
    promote(folder_store, "spare")
    assert release(folder_store) == "spare"
    check_store(settings)


def test_a_rejected_run_is_never_the_default_model(folder_store, jobs):
    jobs.bad.publish(folder_store, "rejected", min_auc=1)
    with pytest.raises(Refusal, match="--model rejected"):
        resolve(folder_store)
    jobs.good.publish(folder_store, "ungated", promote=False)
    jobs.bad.publish(folder_store, "rejected-too", min_auc=1)
    assert resolve(folder_store).name == "ungated"
