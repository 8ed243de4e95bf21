import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, norm

from melaflow.evaluation import bootstrap, metrics, summary
from melaflow.evaluation.stratified import compare_aucs, select_comparable


def compare_scores(rows, baseline):
    cases = rows.assign(source="clinic", content_hash=rows.group.astype(str))
    return compare_aucs(cases, rows.probability, baseline)[0]


def estimate_proportion(outcomes, groups):
    rows = pd.DataFrame({"flagged": outcomes, "group": groups})
    estimates = summary.estimate_proportion(rows, "flagged", "flagged")
    return estimates["flagged"], *estimates.intervals["flagged"]


def generate_lesions(generator, lesion_count):
    """Lesions of one to four images, whose scores share most of their noise."""
    groups = np.repeat(np.arange(lesion_count), generator.integers(1, 5, lesion_count))
    labels = (generator.random(lesion_count) < 0.25)[groups]
    noise = 0.9 * generator.normal(size=lesion_count)[groups] + 0.45 * generator.normal(
        size=len(groups)
    )
    scores = norm.cdf(1.7 * labels + noise - 0.6)
    baseline = norm.cdf(norm.ppf(scores) + 0.6 * generator.normal(size=lesion_count)[groups])
    return pd.DataFrame(
        {"label": labels, "probability": scores, "flagged": scores >= 0.5, "group": groups}
    ).assign(baseline=baseline)


def test_95_percent_intervals_cover_about_95_percent(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 400)
    generator = np.random.default_rng(0)
    population = generate_lesions(generator, 200_000)
    sample = metrics.Sample(population)
    truth = {key: metric.function(sample) for key, metric in metrics.METRICS.items()}
    truth["difference"] = truth["auc"] - metrics.compute_auc(population.label, population.baseline)
    truth["auc by image"] = truth["auc"]

    covered = []
    for _ in range(400):
        rows = generate_lesions(generator, 400)
        intervals = summary.compute_model_metrics(rows).intervals
        intervals["difference"] = compare_scores(rows, rows.baseline).interval
        by_image = bootstrap.resample_model(rows.assign(group=rows.index))
        intervals["auc by image"] = bootstrap.estimate_percentile_interval(by_image["auc"])
        covered.append(
            {name: low <= truth[name][0] <= high for name, (low, high) in intervals.items()}
        )

    coverage = pd.DataFrame(covered).mean()
    # Resampling images instead of groups fails here, so the simulation has power.
    assert coverage.pop("auc by image") < 0.85
    # Three standard errors of 400 trials either side of 0.95.
    assert coverage.between(0.917, 0.983).all(), coverage


def test_a_perfect_score_on_few_cases_keeps_a_wide_interval():
    wilson = binomtest(5, 5).proportion_ci(method="wilson")
    assert estimate_proportion([True] * 5, range(5)) == pytest.approx((1, wilson.low, 1))


def test_more_images_of_the_same_lesions_do_not_narrow_an_interval():
    outcomes, groups = np.arange(60) < 45, np.arange(60)
    repeated = estimate_proportion(np.repeat(outcomes, 5), np.repeat(groups, 5))
    assert repeated == pytest.approx(estimate_proportion(outcomes, groups), abs=0.005)


def test_too_few_melanomas_get_an_auc_but_no_interval():
    rows = generate_lesions(np.random.default_rng(0), 20)
    result = summary.compute_model_metrics(rows)
    assert result["auc"] > 0.5
    assert result.intervals["auc"] is None


def test_a_paired_difference_is_the_first_minus_the_second():
    rows = generate_lesions(np.random.default_rng(0), 200)
    comparison = compare_scores(rows, np.zeros(len(rows)))
    difference, (low, high) = comparison.difference, comparison.interval
    assert difference == pytest.approx(metrics.compute_auc(rows.label, rows.probability) - 0.5)
    assert 0 < low < difference < high


@pytest.mark.parametrize("labels", [[], [0, 0], [1, 1]])
def test_no_image_is_comparable_without_both_classes(labels):
    cases = pd.DataFrame({"label": labels, "source": "a", "content_hash": range(len(labels))})
    assert select_comparable(cases).empty


def test_row_order_does_not_move_an_interval():
    rows = generate_lesions(np.random.default_rng(0), 100)
    first, second = map(summary.compute_model_metrics, (rows, rows.sample(frac=1, random_state=0)))
    for name, interval in first.intervals.items():
        assert second.intervals[name] == pytest.approx(interval)


def test_an_auc_of_one_gets_no_interval_of_zero_width():
    rows = generate_lesions(np.random.default_rng(0), 100)
    result = summary.compute_model_metrics(rows.assign(probability=rows.label.astype(float)))
    assert (result["auc"], result.intervals["auc"]) == (1, None)


def test_roc_specificity_needs_more_melanomas_than_auc_does():
    intervals = summary.compute_model_metrics(
        generate_lesions(np.random.default_rng(0), 100)
    ).intervals
    assert intervals["auc"] is not None
    assert intervals[metrics.ROC_SPECIFICITY] is None
