"""The gate's rules, on scores with a known separation."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from melaflow.registry.gate import ChampionBaseline, decide_promotion
from melaflow.settings import GateSettings


def build_cases(
    challenger_separation, champion_separation=0.0, *, melanomas=100, others=200, source="clinic"
):
    """Each model's scores are independent noise, shifted for melanomas by its separation."""
    random = np.random.default_rng(0)
    label = np.repeat([1, 0], [melanomas, others])
    probability = random.normal(challenger_separation * label)
    return pd.DataFrame(
        {
            "label": label,
            "group": [f"{source}{index}" for index in range(len(label))],
            "content_hash": [f"{source}{index}" for index in range(len(label))],
            "source": source,
            "probability": probability,
            "flagged": probability > 0,
            "champion_score": random.normal(champion_separation * label),
            "seen": False,
        }
    )


def build_baseline(held=False):
    return ChampionBaseline(
        "old", held, lambda rows: rows["seen"].to_numpy(), lambda rows: rows["champion_score"]
    )


def run_gate(table, champion, **settings):
    decision = decide_promotion(table, champion, GateSettings(**settings))
    decision.to_bytes()  # Raises ValueError for NaN.
    return decision


def test_a_first_run_needs_only_the_floors():
    assert run_gate(build_cases(2), None).verdict == "promoted"


@pytest.mark.parametrize("floor", ["min_auc", "min_sensitivity", "min_specificity"])
@pytest.mark.parametrize("champion", [None, build_baseline()])
def test_a_run_below_a_floor_is_rejected_however_bad_the_champion(floor, champion):
    decision = run_gate(build_cases(2, 0), champion, **{floor: 0.999})
    assert decision.verdict == "rejected"
    assert f"below {floor}=0.999" in decision.reason


def test_a_clearly_better_run_wins():
    table = build_cases(2.5, 1)
    decision = run_gate(table, build_baseline())
    assert decision.verdict == "promoted"
    assert decision.champion_auc == pytest.approx(
        roc_auc_score(table["label"], table["champion_score"])
    )
    assert 0 < decision.interval[0] < decision.difference < decision.interval[1]


def test_a_worse_or_equal_run_loses_whatever_the_margin():
    table = build_cases(2, 3)
    assert run_gate(table, build_baseline(), auc_margin=1).verdict == "rejected"
    same = table.assign(champion_score=table["probability"])
    assert "no gain" in run_gate(same, build_baseline(), auc_margin=1).reason


def test_a_gain_within_noise_wins_only_if_the_margin_covers_the_possible_loss():
    table = build_cases(1.9, 1.9)
    decision = run_gate(table, build_baseline(), auc_margin=0)
    assert decision.interval[0] < 0 < decision.difference
    assert decision.verdict == "rejected"
    assert run_gate(table, build_baseline(), auc_margin=-decision.interval[0]).verdict == "promoted"


def test_more_images_of_the_same_lesions_add_no_certainty():
    table = build_cases(2.5, 1)
    views = [table.assign(content_hash=table["content_hash"] + f"/{view}") for view in range(4)]
    table, repeated = views[0], pd.concat(views, ignore_index=True)
    assert run_gate(repeated, build_baseline()).interval == pytest.approx(
        run_gate(table, build_baseline()).interval
    )


@pytest.mark.parametrize("champion", [None, build_baseline()])
@pytest.mark.parametrize("counts", [{"melanomas": 29}, {"melanomas": 0}, {"others": 0}])
def test_too_few_groups_of_a_class_are_inconclusive(champion, counts):
    repeated = pd.concat([build_cases(4, **counts)] * 2, ignore_index=True)
    assert run_gate(repeated, champion).verdict == "inconclusive"


def test_what_the_champion_has_seen_is_left_out_and_counted():
    table = build_cases(2.5, 1)
    table["seen"] = table.index % 2 == 0
    table.loc[table["seen"], "champion_score"] = 100.0 * table["label"] - 50  # memorised
    decision = run_gate(table, build_baseline())
    assert (decision.images, decision.left_out_as_seen) == (150, 150)
    assert decision.interval == run_gate(table[~table["seen"]], build_baseline()).interval
    assert run_gate(table.assign(seen=table.index < 80), build_baseline()).verdict == "inconclusive"


def test_the_deciding_source_alone_decides():
    table = pd.concat(
        [build_cases(3, 1, melanomas=400, source="public"), build_cases(2, 3, source="clinic")],
        ignore_index=True,
    )
    assert run_gate(table, build_baseline(), deciding_source="public").verdict == "promoted"
    assert run_gate(table, build_baseline(), deciding_source="clinic").verdict == "rejected"
    assert run_gate(table, build_baseline(), deciding_source="elsewhere").verdict == "inconclusive"


def join_sources(*tables):
    return pd.concat(tables, ignore_index=True)


def test_a_gain_on_average_does_not_offset_a_loss_on_one_source():
    table = join_sources(build_cases(3, 1, melanomas=400, source="public"), build_cases(2, 3))
    decision = run_gate(table, build_baseline())
    assert decision.interval[0] > 0 > decision.by_source["clinic"].difference
    assert decision.verdict == "rejected"
    assert "but worse on clinic (" in decision.reason


@pytest.mark.parametrize(
    ("melanomas", "challenger_separation", "verdict"),
    [(15, 1.7, "promoted"), (15, 0, "rejected"), (9, 0, "promoted")],
)
def test_a_small_source_stops_a_promotion_only_with_a_loss_beyond_noise(
    melanomas, challenger_separation, verdict
):
    clinic = build_cases(challenger_separation, 2.5, melanomas=melanomas)
    assert roc_auc_score(clinic.label, clinic.probability) + 0.02 < roc_auc_score(
        clinic.label, clinic.champion_score
    )
    decision = run_gate(
        join_sources(build_cases(3, 1, melanomas=400, source="public"), clinic), build_baseline()
    )
    assert decision.verdict == verdict
    assert (b"clinic" in decision.to_bytes()) == (melanomas >= 10)


def test_recognising_the_clinic_adds_no_auc():
    referral = build_cases(0.8, 1.2, melanomas=300, others=100, source="referral")
    screening = build_cases(0.8, 1.2, melanomas=40, others=900, source="screening")
    table = join_sources(referral.assign(probability=referral["probability"] + 9), screening)
    pooled = [
        roc_auc_score(table["label"], table[column]) for column in ("probability", "champion_score")
    ]
    assert pooled[0] > max(0.9, pooled[1])
    decision = run_gate(table, None)
    within = [roc_auc_score(rows.label, rows.probability) for rows in (referral, screening)]
    assert decision.auc == pytest.approx(np.average(within, weights=[300, 40]))
    assert decision.verdict == "rejected"
    assert (
        "no gain"
        in run_gate(table, build_baseline(), min_auc=0, min_sensitivity=0, min_specificity=0).reason
    )


def test_sources_of_one_class_each_decide_nothing():
    table = join_sources(build_cases(9, others=0, source="atlas"), build_cases(9, melanomas=0))
    assert run_gate(table, None).verdict == "inconclusive"


def test_a_hold_blocks_a_better_run_with_the_verdict_held():
    assert run_gate(build_cases(2.5, 1), build_baseline(held=True)).verdict == "held"
    assert run_gate(build_cases(2, 3), build_baseline(held=True)).verdict == "rejected"
