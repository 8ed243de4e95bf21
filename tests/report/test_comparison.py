import json
import re
import shutil

import pandas as pd
import pytest

import melaflow
from melaflow.dataset.provenance import TrainingProvenance
from melaflow.evaluation import bootstrap
from melaflow.evaluation.operating_points import format_threshold_column
from melaflow.evaluation.records import Adaptation
from melaflow.evaluation.stored import Evaluation
from melaflow.evaluation.summary import compute_model_metrics
from melaflow.form import AdaptationSettings
from melaflow.model.description import SensitivityGuarantee
from melaflow.registry.promotion import promote_run
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from tests.evaluation.stub_model import copy_with_edit, evaluate_stub, publish_outputs, publish_stub
from tests.report.test_commands import get_stdout, invoke_cli, read_final, read_table


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinic")
    generate_dataset(directory, lesions=200, seed=3)
    return directory


def test_json_has_the_champion_and_the_gates_decisions(gated_store):
    result = json.loads(invoke_cli(gated_store, "compare", "rejected", "promoted", "--json").stdout)
    assert result["recommendation"] == {
        "run": "promoted",
        "basis": "gate",
        "candidates": ["promoted"],
    }
    assert result["champion"] == "promoted"
    assert [run["decision"]["verdict"] for run in result["runs"]] == ["rejected", "promoted"]
    assert result["pairs"][0]["leader"] == "promoted"


def test_a_held_champion_is_kept(gated_store, tmp_path):
    store = shutil.copytree(gated_store, tmp_path / "store")
    promote_run(open_store(str(store)), "short")
    summary = melaflow.compare("promoted", "short", store=store).summary
    assert (summary.recommendation.run, summary.recommendation.basis) == ("short", "held")


def test_a_third_run_hides_no_disagreement_of_the_other_two(runs, tmp_path):
    store = shutil.copytree(runs.store, tmp_path / "store")
    half = copy_with_edit(runs.data, tmp_path / "half", lambda rows: rows[: len(rows) // 2])
    publish_stub(tmp_path, half, store, "half")
    result = melaflow.compare("half", "first", "worse", store=store)
    first, worse = read_final(store, "first"), read_final(store, "worse")
    expected = first[first.flagged != worse.flagged]
    assert not set(expected.index) <= set(read_final(store, "half").index)
    assert {case.image_id for case in result.summary.disagreements} == set(expected.index)
    photographs = re.findall(r'<img src="data:[^"]+" alt="([^"]+)"', result.to_html())
    assert sorted(photographs) == sorted(expected.query("label == 1").index) != []
    # Both later runs add the same images, which count once.
    added = len(read_table(store, "first", "split")) - len(read_table(store, "half", "split"))
    [section] = (each for each in result.report.sections if each.title == "Images that differ")
    assert sum(row[1:] == ["added", "added"] for row in section.listing.rows) == added


def test_on_other_data_each_run_scores_the_images_that_none_has_seen(runs, clinic, monkeypatch):
    models = {"first": runs.model, "worse": runs.worse}
    monkeypatch.setattr("melaflow.load", lambda path: models[path.parent.name])
    result = melaflow.compare("worse", "first", data=clinic, store=runs.store)
    assert result.recommended == "first"
    assert result.summary.data == [str(clinic)]
    alone = melaflow.evaluate(clinic, model="worse", store=runs.store).metrics
    assert result.summary.runs[0].metrics["auc"] == pytest.approx(alone.final["auc"])
    assert result.to_html().count("<img") == sum(c.label for c in result.summary.disagreements) > 0

    text = get_stdout(invoke_cli(runs.store, "compare", "worse", "first", "--data", runs.data))
    split = read_table(runs.store, "first", "split")
    assert f"The final models on {(split.split == 'test').sum()} images" in text
    assert f"Left out: {(split.split != 'test').sum()} images" in text


def test_an_adapted_run_is_compared_with_its_parent_by_its_cross_validation(runs, clinic, tmp_path):
    store = shutil.copytree(runs.store, tmp_path / "store")
    evaluate_stub(tmp_path, clinic, threshold=0.05)
    evaluation = Evaluation.open(tmp_path / "evaluation")
    for point in evaluation.metrics.model.operating_points:
        evaluation.cases[format_threshold_column(point)] = point.threshold
    after = evaluation.get_scored_cases()
    before = after.assign(flagged=after.probability > 0.9)
    evaluation.metrics.model.promises = [
        SensitivityGuarantee(source="", melanoma_groups=12, sensitivity=0.7, sets_threshold=True)
    ]
    evaluation.metrics.adaptation = Adaptation(
        parent="first",
        choice="keep",
        before=compute_model_metrics(before),
        difference=bootstrap.summarize_difference(
            *map(bootstrap.resample_model, (after, before)), group_count=12
        ),
        trained_only=0,
        more_melanomas=17,
    )
    evaluation.save(tmp_path / "evaluation")
    split = pd.read_parquet(tmp_path / "record/split.parquet")
    TrainingProvenance.from_tables(split).save(tmp_path / "record/seen.parquet")
    for name in ("adapted", "again"):
        settings = AdaptationSettings(store=str(store), run_name=name)
        publish_outputs(tmp_path, settings, parent="first")

    caught = before.query("label == 1").flagged.mean()
    for names in (["first", "adapted"], ["adapted", "first"]):
        text = get_stdout(invoke_cli(store, "compare", *names))
        assert text.startswith("Use adapted on the adaptation's data")
        assert f"first falls short of its 90% target: it catches {caught:.1%}" in text
    assert melaflow.compare("adapted", "again", store=store).summary.pairs[0].images == len(after)
    report = (store / "runs/adapted/report.html").read_text(encoding="utf-8")
    assert f"first caught {caught:.1%}" in report[: report.index("</header>")]
    assert "Each fold was measured at a threshold that the other folds set" in report
