"""An adapted run is an ordinary run, and its figures come from rows that chose nothing."""

import shutil
import uuid
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import melaflow
from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.partition import Partition
from melaflow.errors import Refusal
from melaflow.evaluation.metrics import compute_auc
from melaflow.evaluation.operating_points import measure_operating_points
from melaflow.evaluation.records import Metrics
from melaflow.evaluation.stored import Evaluation
from melaflow.form import AdaptationSettings, Settings
from melaflow.model.decision_rule import Calibration
from melaflow.model.fine_tuning import fine_tune_network
from melaflow.model.storage import load_model
from melaflow.registry.anchor import choose_anchor, read_anchor
from melaflow.registry.keys import read_provenance
from melaflow.registry.publish import publish_run
from melaflow.registry.runs import fetch_model, open_run
from melaflow.settings import BlendSettings, FineTuningSettings
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from melaflow.workflows.adaptation import steps
from melaflow.workflows.adaptation.parent import create_reference
from melaflow.workflows.adaptation.selection import CandidateSelector
from melaflow.workflows.adaptation.split import split_into_folds
from melaflow.workflows.export import export_run
from melaflow.workflows.jobs import AdaptationBlendJob
from melaflow.workflows.plan import plan_adaptation, read_listing

pytestmark = pytest.mark.slow
FLOORS = {"min_auc": 0, "min_sensitivity": 0, "min_specificity": 0, "min_melanomas": 10}


def generate_clinic(directory, lesions, seed=1):
    """Images in negative, on which the parent does poorly."""
    generate_dataset(directory, lesions=lesions, seed=seed)
    for file in (directory / "images").iterdir():
        Image.fromarray(255 - np.asarray(Image.open(file))).save(file)
    return directory


def run_adaptation(directory, store, data, **values):
    """The pipeline's steps, in this process."""
    settings = AdaptationSettings(data=[str(data)], store=store.location, **FLOORS | values)
    plan = plan_adaptation(settings)
    names = ("dataset", "folded", "record", "tuned", "model", "history", "evaluation")
    dataset, folded, record, tuned, model, history, evaluation = (directory / n for n in names)
    ingest_listing(read_listing(plan.ingest.listing), plan.ingest.settings, dataset)
    split_into_folds(dataset, plan.split, folded=folded, record=record)
    steps.fine_tune_parent(folded, plan.fine_tune, tuned)
    steps.blend_adapted(folded, tuned, record, plan.blend, model=model, history=history)
    steps.evaluate_adapted(folded, model, history, evaluation)
    parts = {"model": model, "test": folded, "evaluation": evaluation, "record": record}
    published = publish_run(parameters=plan.parameters, job_id=uuid.uuid4().hex, **parts)
    return open_run(store, published.run)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("adaptation")


@pytest.fixture(scope="module")
def adapted(jobs, directory):
    store = open_store(str(directory / "store"))
    jobs.good.publish(store, "parent")
    clinic = generate_clinic(directory / "clinic", 100)
    values = {"adapt_epochs": 4, "adapt_learning_rate": 5e-3, "promote": True, "run_name": "child"}
    return run_adaptation(directory, store, clinic, **values)


@pytest.fixture
def store_copy(adapted, tmp_path):
    return open_store(str(shutil.copytree(adapted.store.root, tmp_path / "store")))


def test_fine_tuning_gains_on_the_clinics_other_images(adapted, tmp_path):
    clinic = generate_clinic(tmp_path / "later", 100, seed=2)
    labels = pd.read_csv(clinic / "metadata.csv").set_index("image_id")["dx"] == "mel"
    aucs = {}
    for name in ("parent", "child"):
        scores = melaflow.load(adapted.store.root / "runs" / name).predict(clinic / "images")
        aucs[name] = compute_auc(labels[scores["image_id"]], scores["probability"])
    assert aucs["child"] > aucs["parent"] + 0.2
    metrics = adapted.read_record(Metrics, "metrics.json")
    assert (metrics.adaptation.choice, metrics.groups) == ("fine_tune", 100)
    assert metrics.adaptation.difference.intervals["auc"][0] > 0
    assert adapted.manifest.decision.verdict == "promoted"
    assert "Before and after" in adapted.read("report.html").decode()


def test_it_records_its_parent_and_all_that_both_have_seen(adapted, jobs, directory):
    assert adapted.read_parameters().parent == "parent"
    provenance = read_provenance(adapted)
    tables = [Partition.open(jobs.good.directory / part).table for part in ("train", "validation")]
    for table in (*tables, Partition.open(directory / "folded").table):
        assert provenance.find_overlap(table).all()
        # By their lesion ids alone, as for new photographs.
        photographs = table.assign(content_hash="x" + table["content_hash"], signature="")
        assert provenance.find_overlap(photographs, "shared").all()
    assert not provenance.find_overlap(Partition.open(jobs.good.directory / "test").table).any()


def test_no_reported_row_is_trained_on_or_chooses_anything(adapted, directory):
    data = Partition.open(directory / "folded")
    is_first = data.table["fold"] == 0

    def predict_nested(data):
        network, description = load_model(fetch_model(open_run(adapted.store, "parent")))
        calibration = Calibration.read_from(network, description.blend_weights)
        settings = FineTuningSettings(adapt_epochs=2, adapt_learning_rate=5e-3)
        logits = fine_tune_network(network, data, settings)
        selector = CandidateSelector(
            network, calibration, data.table, logits["parent"], logits["tuned"], BlendSettings()
        )
        predictions, thresholds = selector.predict_nested()
        return predictions.query("model == 'final'")[["probability", "flagged"]].join(thresholds)

    # One row of the fold stays as it is. The others get the opposite label and other pixels.
    is_changed = is_first & (is_first.cumsum() > 1)
    pixels = np.where(is_changed.to_numpy()[:, None, None, None], data.pixels // 2, data.pixels)
    labels = data.table["label"] ^ is_first
    original = predict_nested(data)
    changed = predict_nested(replace(data, table=data.table.assign(label=labels), pixels=pixels))
    before = adapted.read_record(Metrics, "metrics.json").adaptation.before["auc"]
    # So the fold's predictions are the fine-tuned networks'.
    assert (
        compute_auc(data.table["label"][is_first], original["probability"][is_first]) > before + 0.2
    )
    assert changed[is_first & ~is_changed].equals(original[is_first & ~is_changed])
    assert (changed["probability"] != original["probability"])[~is_first].all()


def test_an_operating_point_has_the_figures_of_a_run_that_adopts_it(adapted, directory, tmp_path):
    evaluation = Evaluation.open(directory / "evaluation")
    points = measure_operating_points(evaluation.get_scored_cases(), evaluation.metrics)
    parent = create_reference(adapted.store.location, open_run(adapted.store, "parent"))
    inputs = [directory / name for name in ("folded", "tuned", "record")]
    for measured in points[:3]:
        settings = BlendSettings(target_sensitivity=measured.point.target_sensitivity)
        job = AdaptationBlendJob(parent=parent, settings=settings)
        steps.blend_adapted(*inputs, job, model=tmp_path / "model", history=tmp_path)
        final = pd.read_parquet(tmp_path / "predictions.parquet").query("model == 'final'")
        flagged = final.groupby("label")["flagged"].mean()
        assert measured.estimates["sensitivity"] == pytest.approx(flagged[1])
        assert measured.estimates["specificity"] == pytest.approx(1 - flagged[0])


def test_images_that_the_parent_has_seen_train_but_are_not_reported(store_copy, tmp_path):
    grown = generate_clinic(tmp_path / "clinic", 170)
    run = run_adaptation(tmp_path, store_copy, grown, adapt_epochs=0)
    metrics, split = run.read_record(Metrics, "metrics.json"), run.read_table("split.parquet")
    assert (metrics.adaptation.parent, metrics.groups) == ("child", 70)
    assert metrics.adaptation.trained_only == (split["fold"] == -1).sum() >= 100


def test_data_that_the_model_has_seen_is_refused_with_its_parents_name(
    store_copy, directory, tmp_path
):
    with pytest.raises(Refusal, match=r"0 melanoma and 0 other groups.*--model parent\.$"):
        run_adaptation(tmp_path, store_copy, directory / "clinic")


def test_a_retraining_keeps_the_split_of_an_adapted_champions_parent(store_copy, jobs):
    anchor = read_anchor(choose_anchor(store_copy, Settings(promote=True), jobs.good.listing))
    split = open_run(store_copy, "parent").read_table("split.parquet")
    assert anchor[["content_hash", "split"]].equals(split[["content_hash", "split"]])


def test_the_other_commands_take_it_as_any_run(store_copy, run_command):
    assert "child" in run_command(store_copy, "runs").stdout
    for name in ("parent", "child"):
        assert run_command(store_copy, "promote", name).exit_code == 0


def test_a_run_adapted_without_its_parents_key_recognises_all_once_it_is_restored(
    store_copy, jobs, directory, tmp_path
):
    shutil.move(store_copy.get_path("keys"), tmp_path / "backup")
    values = {"model": "parent", "adapt_epochs": 0, "patient_ids": "per_source"}
    run = run_adaptation(tmp_path, store_copy, directory / "clinic", **values)
    with pytest.raises(Refusal, match=r"keys/\w+ is missing"):
        read_provenance(run)
    shutil.copytree(tmp_path / "backup", store_copy.get_path("keys"), dirs_exist_ok=True)
    for partition in (jobs.good.directory / "train", tmp_path / "folded"):
        table = Partition.open(partition).table
        photographs = table.assign(content_hash="x" + table["content_hash"], signature="")
        assert read_provenance(run).find_overlap(photographs).all()


def test_a_challenge_is_refused_without_the_champions_key(directory_store, jobs):
    jobs.first.publish(directory_store, "champion")
    shutil.rmtree(directory_store.get_path("keys"))
    jobs.good.publish(directory_store, "parent", promote=False)
    values = {"data": jobs.good.settings.data, "store": directory_store.location, "model": "parent"}
    with pytest.raises(Refusal, match="the run champion has seen"):
        plan_adaptation(AdaptationSettings(**values, promote=True))


def test_the_model_card_counts_the_parents_images_too(adapted, tmp_path, monkeypatch):
    monkeypatch.setattr("melaflow.workflows.export.write_onnx", lambda *arguments: None)
    export_run(adapted, tmp_path)
    image_count = len(read_provenance(adapted).table)
    assert image_count > len(adapted.read_table("split.parquet"))
    assert f"on {image_count} images" in (tmp_path / "MODEL_CARD.md").read_text()


def test_a_later_run_with_a_pruned_parents_name_is_not_its_parent(store_copy, jobs):
    def compare():
        return melaflow.compare("parent", "child", store=store_copy.location).summary

    assert compare().adapted
    shutil.rmtree(store_copy.get_path("runs/parent"))
    jobs.bad.publish(store_copy, "parent", promote=False)
    summary = compare()
    assert (summary.adapted, summary.pairs[0].adapted) == (False, False)


def test_compare_does_not_offer_to_promote_an_adaptation_that_lost_to_the_champion(
    store_copy, directory, tmp_path
):
    values = {"model": "parent", "adapt_epochs": 4, "adapt_learning_rate": 5e-3, "promote": True}
    run = run_adaptation(tmp_path, store_copy, directory / "clinic", **values)
    assert run.manifest.decision.verdict == "rejected"
    result = melaflow.compare("parent", run.name, store=store_copy.location)
    assert result.recommended == run.name
    assert result.report.answer.steps[0].command.startswith(f"melaflow compare child {run.name}")
