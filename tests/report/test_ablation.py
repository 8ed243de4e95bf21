import json

import pytest

from melaflow.errors import Refusal
from melaflow.evaluation.ablation import Trial, summarize_trials
from melaflow.evaluation.records import AblationMetrics
from melaflow.report.ablation import write_report
from melaflow.sources.synthetic import generate_dataset
from tests.evaluation.stub_model import evaluate_stub


@pytest.fixture
def clean_evaluation(runs):
    return runs.directory / "first/evaluation"


@pytest.fixture
def noisy_evaluation(runs):
    return runs.directory / "worse/evaluation"


def read_final_metrics(evaluation):
    return json.loads((evaluation / "metrics.json").read_text())["models"]["final"]


def test_arms_are_means_over_seeds_with_paired_differences(
    clean_evaluation, noisy_evaluation, tmp_path
):
    arms = [
        ("covd_triplet", 0.5, clean_evaluation),
        ("triplet", 0.5, noisy_evaluation),
        ("none", 0.2, noisy_evaluation),
    ]
    trials = [Trial(loss, weight, seed, run) for loss, weight, run in arms for seed in (0, 1)]
    trials += [
        Trial("covd_triplet", 0.1, 0, clean_evaluation),
        Trial("covd_triplet", 0.1, 1, noisy_evaluation),
    ]
    report = write_report(trials, tmp_path)

    content = (tmp_path / "ablation.json").read_bytes()
    assert AblationMetrics.from_bytes(content, "ablation.json") == summarize_trials(trials)
    none, plain, mixed, covd = json.loads(content)["arms"]
    assert [(arm["loss"], arm["lambda"]) for arm in (none, mixed)] == [
        ("none", 0),
        ("covd_triplet", 0.1),
    ]
    high, low = (
        read_final_metrics(clean_evaluation)["auc"],
        read_final_metrics(noisy_evaluation)["auc"],
    )
    assert mixed["auc"] == pytest.approx((high + low) / 2)
    assert (
        covd["minus"]["none"]["auc"] == covd["minus"]["triplet"]["auc"] == pytest.approx(high - low)
    )
    assert covd["minus"]["none"]["intervals"]["auc"][0] > 0
    assert plain["minus"]["none"]["intervals"]["auc"] == [0, 0]
    # A gain that only one seed of two shows is noise.
    assert mixed["minus"]["none"]["intervals"]["auc"][0] <= 0

    for text in (report.markdown, report.html):
        assert "Table 1 at λ = 0.1" not in text  # The plain triplet loss wasn't trained there.
        assert "CE + CovD triplet, 0.1" in text
        assert "Table 1 at λ = 0.5" in text
        assert "within noise" in text
    assert report.html.count("<svg") == 4


@pytest.mark.parametrize("loss", ["none", "covd_contrastive"])
def test_one_trial_alone_gives_its_own_metrics(clean_evaluation, tmp_path, loss):
    report = write_report([Trial(loss, 0.2, 0, clean_evaluation)], tmp_path)
    [arm] = json.loads((tmp_path / "ablation.json").read_bytes())["arms"]
    assert arm["intervals"]["auc"] == read_final_metrics(clean_evaluation)["intervals"]["auc"]
    assert "leave out the noise of training" in report.markdown


def test_trials_on_different_test_images_are_refused(clean_evaluation, tmp_path):
    generate_dataset(tmp_path / "data", lesions=40)
    evaluate_stub(tmp_path, tmp_path / "data")
    with pytest.raises(Refusal, match="different test images"):
        write_report(
            [Trial("none", 0, 0, clean_evaluation), Trial("none", 0, 1, tmp_path / "evaluation")],
            tmp_path,
        )
