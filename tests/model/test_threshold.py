import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binom, norm

from melaflow.model.description import ModelSummary
from melaflow.model.threshold import MelanomaScores, choose_threshold
from melaflow.report.formatting import describe_threshold
from melaflow.settings import BlendSettings

DRAW_COUNT = 2000


@pytest.mark.parametrize("group_count", [12, 29, 56, 154])
@pytest.mark.parametrize(("correlation", "size_effect"), [(0.7, 0), (1, 0), (1, -0.3), (1, 0.3)])
def test_the_threshold_reaches_its_target_with_the_stated_confidence(
    group_count, correlation, size_effect
):
    """Lesions have 1 to 4 images. `size_effect` makes those with more images harder or easier."""
    random = np.random.default_rng(0)
    sizes, size_shares = np.arange(1, 5), np.array([0.4, 0.35, 0.2, 0.05])
    thresholds, guarantees = [], []
    for _ in range(DRAW_COUNT):
        group_sizes = random.choice(sizes, group_count, p=size_shares)
        groups = np.repeat(np.arange(group_count), group_sizes)
        lesions = size_effect * group_sizes + correlation**0.5 * random.normal(size=group_count)
        scores = lesions[groups] + (1 - correlation) ** 0.5 * random.normal(size=len(groups))
        sample = MelanomaScores(scores, groups, 0.95)
        thresholds.append(sample.select_score(0.9))
        guarantees.append(min(0.9, sample.get_bound(thresholds[-1])))
    assert (min(guarantees) == 0.9) == (group_count > 29)
    by_size = norm.sf(np.array(thresholds)[:, None] - size_effect * sizes)
    for weights in (size_shares, size_shares * sizes):  # Counting lesions, then images.
        sensitivities = by_size @ weights / weights.sum()
        assert (sensitivities >= guarantees).mean() >= 0.94
        assert group_count < 154 or sensitivities.mean() < 0.96


@pytest.mark.parametrize("group_count", [29, 45, 46, 154, 1000])
@pytest.mark.parametrize("copies", [1, 3])
def test_the_score_is_the_umbrella_rules_order_statistic_however_many_copies(group_count, copies):
    allowed = max(k for k in range(group_count) if binom.cdf(k, group_count, 0.1) <= 0.05)
    groups = np.repeat(np.arange(group_count), copies)
    assert MelanomaScores(groups.astype(float), groups, 0.95).select_score(0.9) == allowed


def fit_threshold(sources, **values):
    """`sources` maps a name to its number of melanomas and their mean logit."""
    random = np.random.default_rng(0)
    table = pd.concat(
        [
            pd.DataFrame({"source": name, "label": label, "logit": random.normal(mean, 1, size)})
            for name, (melanomas, melanoma_mean) in sources.items()
            for label, size, mean in [(1, melanomas, melanoma_mean), (0, 50, -2)]
        ],
        ignore_index=True,
    )
    table = table.assign(group=table.index, score=expit(table["logit"]))
    settings = BlendSettings(**values)
    threshold, guarantees = choose_threshold(table["score"].to_numpy(), table, settings)
    melanomas = table[table["label"] == 1]
    sensitivities = (melanomas["score"] >= threshold).groupby(melanomas["source"]).mean()
    description = ModelSummary(
        **settings.model_dump(),
        calibrated=True,
        promises=guarantees,
        blend_weights={},
        pseudo_masks=False,
        synthetic=False,
    )
    return sensitivities, describe_threshold(description)


def test_the_guarantee_holds_for_a_small_source_beside_a_larger_one():
    sensitivities, text = fit_threshold({"public": (1000, 3), "clinic": (60, 0)})
    assert sensitivities["clinic"] == pytest.approx(59 / 60)
    assert "set on the held-out melanomas of clinic (60 lesions or patients)" in text
    assert "95% confidence it catches at least 90% of new melanomas in all sources" in text


@pytest.mark.parametrize("deciding_source", ["", "clinic", "public"])
def test_a_higher_target_flags_no_fewer_melanomas_when_a_source_becomes_too_small(deciding_source):
    sources = {"public": (1000, 3), "clinic": (55, 0)}
    results = [
        fit_threshold(sources, target_sensitivity=target, deciding_source=deciding_source)
        for target in (0.85, 0.9, 0.95, 0.98)
    ]
    caught = [sensitivities["clinic"] for sensitivities, _ in results]
    assert caught == sorted(caught)
    if deciding_source != "public":
        assert caught[1:] == [pytest.approx(54 / 55), 1, 1]
        assert "only 94% in clinic (from 55)" in results[2][1]


def test_a_large_deciding_source_sets_the_threshold_alone():
    sources = {"public": (1000, 0), "clinic": (60, 3)}
    sensitivities, text = fit_threshold(sources, deciding_source="clinic")
    assert sensitivities["public"] < 0.5
    assert "melanomas of clinic" in text
    assert "public" not in text and "all sources" not in text


def test_after_a_fallback_the_text_names_all_sources_and_not_the_deciding_one():
    sources = {"public": (1000, 0), "clinic": (5, 3)}
    _, text = fit_threshold(sources, deciding_source="clinic")
    assert "melanomas of clinic" not in text
    assert f"only {int(100 * 0.05 ** (1 / 5))}% in clinic (from 5)" in text
    _, text = fit_threshold(sources | {"clinic": (0, 3)}, deciding_source="clinic")
    assert "No held-out melanoma is from clinic" in text


def test_too_few_melanomas_are_all_flagged_and_get_the_sensitivity_that_they_can_guarantee():
    sensitivities, text = fit_threshold({"clinic": (18, 0)})
    assert sensitivities["clinic"] == 1
    assert "too few held-out melanomas to promise 90%" in text
    assert "only 84% in all sources together (from 18)" in text
    assert "at least 90%" not in text
