import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from melaflow.dataset.partition import Partition
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.errors import Refusal
from melaflow.evaluation import summary
from melaflow.evaluation.stored import Evaluation
from melaflow.form import Settings
from melaflow.report import gallery
from melaflow.sources.synthetic import generate_dataset
from melaflow.workflows import evaluate
from tests.evaluation.stub_model import copy_with_edit, evaluate_stub, ingest_source


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    generate_dataset(directory, lesions=240)
    return directory


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "_BATCH_SIZE", 7)
        model = evaluate_stub(directory, data, noise=4)
    return directory, model, Evaluation.open(directory / "evaluation")


def load_provenance(directory):
    return TrainingProvenance.load(directory / "record/seen.parquet")


def test_predictions_are_the_models_scores_at_its_own_thresholds(run):
    directory, model, evaluation = run
    test = Partition.open(directory / "test")
    assert list(evaluation.predictions) == ["image_id", "model", "label", "probability", "flagged"]
    for name, expected in model.score(test.pixels).probabilities.items():
        rows = evaluation.get_predictions(name)
        assert rows.image_id.tolist() == test.table.image_id.tolist()
        np.testing.assert_allclose(rows.probability, expected)
        assert rows.flagged.tolist() == (expected >= model.thresholds[name]).tolist()
        result = evaluation.metrics.models[name]
        assert result["auc"] == pytest.approx(roc_auc_score(test.table.label, expected))
        assert result.threshold == model.thresholds[name]


def test_subgroups_and_diagnoses_hold_their_own_cases(run):
    evaluation = run[2]
    cases = evaluation.cases.merge(evaluation.get_predictions("final"))
    subgroups = evaluation.metrics.subgroups
    for result, rows in [
        (subgroups["sex"]["female"], cases[cases.sex == "female"]),
        (subgroups["confirmation"]["histology"], cases[cases.histology]),
        (subgroups["age"]["45 to 59"], cases[cases.age.between(45, 59)]),
    ]:
        assert result.images == len(rows)
        assert result["sensitivity"] == pytest.approx(rows.flagged[rows.label == 1].mean())
    carcinomas = cases[cases.diagnosis == "bcc"]
    assert evaluation.metrics.diagnoses["bcc"]["flagged"] == carcinomas.flagged.mean()


def test_dice_is_the_mean_over_images(run):
    directory, model, evaluation = run
    test = Partition.open(directory / "test")
    pairs = zip(test.masks, model.score(test.pixels).masks, strict=True)
    expected = np.mean([f1_score(truth.ravel(), predicted.ravel()) for truth, predicted in pairs])
    assert evaluation.metrics.segmentation["dice"] == pytest.approx(expected)


def test_the_gallery_has_every_miss_with_the_worst_first(run):
    directory, model, evaluation = run
    cases = evaluation.get_scored_cases().assign(flagged=False)
    expected = cases.query("label == 1").sort_values("probability").image_id.tolist()
    misses = gallery.render_gallery(model, Partition.open(directory / "test"), cases).misses
    assert [case.image_id for case in misses] == expected
    assert len(evaluation.gallery.misses) == evaluation.metrics.final.false_negatives


def test_images_without_a_true_mask_stay_out_of_dice(tmp_path, data):
    shutil.copytree(data, tmp_path / "data")
    for mask in sorted((tmp_path / "data" / "masks").iterdir())[::2]:
        mask.unlink()
    evaluate_stub(tmp_path, tmp_path / "data")
    evaluation = Evaluation.open(tmp_path / "evaluation")
    masks = evaluation.metrics.segmentation
    assert masks.images == evaluation.cases.has_mask.sum() < len(evaluation.cases)
    assert masks["dice"] > 0.95


@pytest.mark.parametrize("model", [{"pseudo_masks": True}, {"has_segmenter": False}])
def test_no_dice_without_a_unet_trained_on_true_masks(tmp_path, data, model):
    evaluate_stub(tmp_path, data, **model)
    assert json.loads((tmp_path / "evaluation/metrics.json").read_text())["segmentation"] is None


def test_a_split_by_image_reports_its_leak(tmp_path, data, run):
    evaluate_stub(tmp_path, data, settings=Settings(split_by="image"))
    rows = pd.read_parquet(tmp_path / "record/split.parquet")
    test = rows.split == "test"
    leaked = rows.group[test].isin(rows.group[~test]).sum()
    assert Evaluation.open(tmp_path / "evaluation").metrics.leaked == leaked > 0
    assert run[2].metrics.leaked == 0


def test_other_data_loses_what_the_model_has_seen_even_under_new_names(tmp_path, data, run):
    directory, model, original = run
    renamed = copy_with_edit(
        data, tmp_path / "data", lambda rows: rows.assign(lesion_id=rows.index)
    )
    other, _ = evaluate.evaluate_unseen(
        model, ingest_source(renamed, tmp_path / "ingested"), load_provenance(directory)
    )
    assert sorted(other.cases.image_id) == sorted(original.cases.image_id)
    seen = (pd.read_parquet(directory / "record/split.parquet").split != "test").sum()
    assert other.metrics.left_out_as_seen == seen
    for name in ("auc", "sensitivity", "specificity"):
        assert other.metrics.final[name] == original.metrics.final[name]
    assert other.metrics.final.threshold == original.metrics.final.threshold
    assert other.metrics.segmentation["dice"] == pytest.approx(
        original.metrics.segmentation["dice"]
    )


def test_data_that_was_all_seen_is_refused_but_fails_no_run(tmp_path, data, run):
    directory, model, original = run
    seen = copy_with_edit(
        data, tmp_path / "data", lambda rows: rows[~rows.image_id.isin(original.cases.image_id)]
    )
    with pytest.raises(Refusal, match="can't test it"):
        evaluate.evaluate_unseen(model, directory / "train", load_provenance(directory))
    evaluate_stub(tmp_path, data, external=seen)
    assert Evaluation.open(tmp_path / "evaluation").metrics.external.images == 0


def test_a_free_text_column_gives_a_bounded_number_of_subgroups(run):
    cases = pd.concat([run[2].cases] * 8, ignore_index=True)
    cases = cases.assign(group=cases.index, site=(cases.index % 25).astype(str), age=np.nan)
    predictions = pd.concat([run[2].get_predictions("final")] * 8)
    subgroups = summary.summarize_predictions(cases, predictions, run[1].description).subgroups
    assert len(subgroups["site"]) == 21
    assert sum(result.images for result in subgroups["site"].values()) == len(cases)
    assert list(subgroups["age"]) == ["unknown"]


@pytest.mark.parametrize("column", ["site", "source"])
@pytest.mark.parametrize("private_count", [1, 9, 12])
def test_no_subgroup_has_fewer_than_ten_groups(run, column, private_count):
    cases = run[2].cases
    is_private = cases.group.isin(cases.group.unique()[:private_count])
    cases = cases.assign(**{column: ("tattoo of " + cases.group).where(is_private, "common")})
    metrics = summary.summarize_predictions(cases, run[2].predictions, run[1].description)
    assert "tattoo" not in metrics.to_bytes().decode()
    assert (
        min(
            subgroup.groups
            for by_name in metrics.subgroups.values()
            for subgroup in by_name.values()
        )
        >= 10
    )
    assert len(metrics.subgroups[column]) == 1 + (private_count >= 10)


def test_a_runs_own_test_images_are_not_external(tmp_path, data):
    evaluate_stub(tmp_path, data, external=data)
    assert Evaluation.open(tmp_path / "evaluation").metrics.external.images == 0


def test_data_without_scopes_in_its_ids_is_recognized_as_seen(run):
    train = Partition.open(run[0] / "train").table
    table = train.assign(links=[f"lesion:{index}" for index in range(len(train))])
    assert TrainingProvenance.from_tables(table).find_overlap(table, "auto").all()
