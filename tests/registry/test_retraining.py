"""Promotion, retraining and rollback, with real models."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import melaflow
from melaflow.model.scoring import Model
from melaflow.registry.anchor import choose_anchor, read_anchor
from melaflow.registry.runs import fetch_model, open_champion, resolve_run
from tests.registry.publisher import PROCESSES, Publisher


def read_test_table(job):
    return pd.read_parquet(job.directory / "test" / "table.parquet")


def compute_auc_from_files(job, table):
    """What `predict` gives on the original images, with no help from the registry."""
    scores = melaflow.load(job.directory / "model").predict(list(table["location"]))
    return roc_auc_score(table["label"], scores["probability"])


def test_promotion_retraining_rejection_rollback_and_release(store, jobs, run_command):
    assert jobs.first.publish(store, "first").decision.verdict == "promoted"
    assert json.loads(store.read("champion.json"))["run"] == "first"

    grown = jobs.good.publish(store, "grown")
    assert grown.decision.verdict == "promoted"
    assert grown.decision.champion == "first"
    assert grown.decision.left_out_as_seen == 0
    assert grown.decision.images == len(read_test_table(jobs.good))
    assert open_champion(store).name == "grown"

    bad = jobs.bad.publish(store, "bad", min_auc=0.85)
    assert bad.decision.verdict == "rejected"
    assert bad.decision.reason in store.read("runs/bad/report.html").decode()
    assert jobs.poor.publish(store, "poor").decision.verdict == "rejected"
    assert open_champion(store).name == "grown"

    assert run_command(store, "promote", "first").exit_code == 0
    assert jobs.good.publish(store, "during-hold").decision.verdict == "held"
    assert open_champion(store).name == "first"

    assert run_command(store, "promote", "--release").exit_code == 0
    assert open_champion(store).name == "first"
    jobs.good.publish(store, "after-hold")
    history = json.loads(store.read("champion.json"))["history"]
    assert [(entry["action"], entry["run"]) for entry in history] == [
        ("promoted", "first"),
        ("promoted", "grown"),
        ("held", "first"),
        ("released", "first"),
        ("promoted", "after-hold"),
    ]
    assert melaflow.load(fetch_model(resolve_run(store))).image_size == 32


def test_of_two_runs_that_finish_together_the_better_is_champion(store, jobs):
    jobs.bad.publish(store, "old")
    start = PROCESSES.Barrier(2)
    publishers = [
        Publisher(
            getattr(jobs, name).build_arguments(store, name), prepare=partial(start.wait, 120)
        )
        for name in ("poor", "good")
    ]
    assert [publisher.wait_for_outcome() for publisher in publishers] == ["published", "published"]
    assert open_champion(store).name == "good"
    poor, good = (resolve_run(store, name).manifest.decision for name in ("poor", "good"))
    # Whichever came second was judged against the other, and its report says so.
    assert (poor.champion, poor.verdict, good.champion) in [
        ("old", "promoted", "poor"),
        ("good", "rejected", "old"),
    ]


def test_a_better_run_whose_clock_is_behind_is_still_promoted(directory_store, jobs):
    jobs.bad.publish(directory_store, "ahead")
    manifest = json.loads(directory_store.read("runs/ahead/run.json"))
    manifest["published"] = "2999-01-01T00:00:00Z"
    directory_store.write("runs/ahead/run.json", json.dumps(manifest).encode())
    jobs.good.publish(directory_store, "behind")
    assert open_champion(directory_store).name == "behind"


def test_of_two_runs_with_one_name_one_is_published_intact(store, jobs):
    start = PROCESSES.Barrier(2)
    concurrent_jobs = [jobs.poor, jobs.good]
    publishers = [
        Publisher(job.build_arguments(store, "same"), prepare=partial(start.wait, 120))
        for job in concurrent_jobs
    ]
    outcomes = [publisher.wait_for_outcome() for publisher in publishers]
    winner = outcomes.index("published")
    assert "is in use" in outcomes[1 - winner]
    weights = "model/weights.safetensors"
    assert (
        open_champion(store).read(weights)
        == (concurrent_jobs[winner].directory / weights).read_bytes()
    )


@pytest.mark.parametrize("challenger", ["good", "poor"], ids=["same size", "another size"])
def test_the_champion_scores_only_new_images_and_as_predict_would(
    directory_store, jobs, monkeypatch, challenger
):
    job = getattr(jobs, challenger)
    expected = compute_auc_from_files(jobs.first, read_test_table(job))
    batch_sizes, score = [], Model.score

    def count_and_score(model, pixels, **options):
        batch_sizes.append(len(pixels))
        return score(model, pixels, **options)

    monkeypatch.setattr(Model, "score", count_and_score)
    jobs.first.publish(directory_store)
    decision = job.publish(directory_store).decision
    assert decision.champion_auc == pytest.approx(expected, abs=2e-3)
    assert sum(batch_sizes) == len(read_test_table(job)) - len(read_test_table(jobs.first))


def test_the_champion_is_judged_on_the_current_labels(directory_store, jobs, tmp_path):
    jobs.good.publish(directory_store)
    relabelled = replace(
        jobs.poor, directory=shutil.copytree(jobs.poor.directory, tmp_path / "job")
    )
    table = read_test_table(relabelled)
    table.loc[::3, "label"] = 1 - table.loc[::3, "label"]
    table.to_parquet(relabelled.directory / "test" / "table.parquet")
    decision = relabelled.publish(directory_store).decision
    assert decision.champion_auc == pytest.approx(
        compute_auc_from_files(jobs.good, table), abs=2e-3
    )


def test_lesions_that_the_champion_was_trained_on_are_left_out(directory_store, jobs):
    jobs.first.publish(directory_store)
    roles = pd.read_parquet(jobs.first.directory / "record" / "split.parquet")
    is_seen = read_test_table(jobs.reshuffled)["image_id"].isin(
        roles.query("split != 'test'")["image_id"]
    )
    assert jobs.reshuffled.publish(directory_store).decision.left_out_as_seen == is_seen.sum() > 0


def test_a_challenger_is_anchored_to_the_champions_split(store, jobs):
    assert choose_anchor(store, jobs.first.settings, jobs.first.listing) == ""
    jobs.first.publish(store)
    anchor = read_anchor(choose_anchor(store, jobs.good.settings, jobs.good.listing))
    expected = open_champion(store).read_table("split.parquet")
    assert anchor.drop(columns="links").equals(expected.drop(columns="links"))
    experiment = jobs.good.settings.model_copy(update={"promote": False})
    assert choose_anchor(store, experiment, jobs.good.listing) == ""


def test_unchanged_data_keeps_its_anchor_so_that_nothing_is_retrained(
    directory_store, jobs, monkeypatch, tmp_path
):
    for job in (jobs.first, jobs.good):
        before = choose_anchor(directory_store, job.settings, job.listing)
        assert job.publish(directory_store).decision.verdict == "promoted"
        monkeypatch.setenv("MELAFLOW_CACHE", str(tmp_path / job.directory.name))  # an empty one
        assert choose_anchor(directory_store, job.settings, job.listing) == before
    assert len(read_anchor(before)) == len(
        pd.read_parquet(jobs.first.directory / "record/split.parquet")
    )
    assert jobs.good.publish(directory_store).decision.verdict == "rejected"
    reseeded = jobs.good.settings.model_copy(update={"split_seed": 5})
    assert choose_anchor(directory_store, reseeded, jobs.good.listing) not in ("", before)


def test_promotion_is_opt_in_and_never_for_a_split_by_image(directory_store, jobs, run_command):
    assert jobs.good.publish(directory_store, promote=False).decision is None
    split_by_image = jobs.good.publish(directory_store, "by-image", split_by="image")
    assert split_by_image.decision.verdict == "rejected"
    assert "split by image" in run_command(directory_store, "promote", "by-image").stderr
    assert open_champion(directory_store) is None
