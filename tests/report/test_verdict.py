import numpy as np
import pandas as pd
import pytest

from melaflow.evaluation.drift import DriftResult
from melaflow.evaluation.summary import summarize_predictions
from melaflow.report import dashboard, verdict
from tests.evaluation.stub_model import StubModel


def build_metrics(deciding_source="", false_alarm_count=10, calibrated=True, **counts_by_source):
    """Each source has (caught, missed) melanomas, and 50 other images."""
    parts = []
    for source, (caught, missed) in counts_by_source.items():
        flags = [True, False, True, False]
        counts = [caught, missed, false_alarm_count, 50 - false_alarm_count]
        labels, flagged = np.repeat([1, 1, 0, 0], counts), np.repeat(flags, counts)
        parts.append(pd.DataFrame({"source": source, "label": labels, "flagged": flagged}))
    cases = pd.concat(parts, ignore_index=True)
    cases = cases.assign(group=cases.index, probability=0.2 + 0.6 * cases.flagged, age=np.nan)
    cases = cases.assign(**dict.fromkeys(["sex", "site", "diagnosis"], "unknown"))
    cases = cases.assign(**dict.fromkeys(["histology", "has_mask", "unfamiliar"], False))
    description = StubModel(deciding_source=deciding_source).description
    description.calibrated = calibrated
    predictions = pd.concat(cases.assign(model=name) for name in ("covd", "final"))
    return summarize_predictions(cases, predictions, description)


def build_answer(metrics):
    return verdict.build_evaluation_answer(metrics, "run", "store", {"data": ["my clinic"]})


@pytest.mark.parametrize(
    ("options", "status", "opening"),
    [
        ({"a": (45, 5)}, "met", "Meets its 90% target: it catches 90.0%"),
        ({"a": (43, 7)}, "within_noise", "Under its 90% target, within noise"),
        ({"a": (35, 15)}, "short", "Falls short of its 90% target"),
        ({"a": (5, 0)}, "too_few_melanomas", "Too few melanomas to check"),
        ({"a": (0, 5)}, "short", "Falls short"),
        ({"a": (0, 0)}, "too_few_melanomas", "No verdict"),
        ({"a": (35, 15), "calibrated": False}, "no_target", "Uncalibrated"),
        ({"a": (50, 0), "false_alarm_count": 45}, "met", "but only by flagging most images"),
        ({"a": (300, 0), "b": (10, 10)}, "met", "Meets its 90% target, but falls short on b"),
    ],
)
def test_the_headline_follows_the_interval(options, status, opening):
    metrics = build_metrics(**options)
    answer = build_answer(metrics)
    assert metrics.target_status == status
    assert opening in answer.headline
    needs_adaptation = "short" in opening or "but" in opening
    command = "melaflow adapt --model run --data 'my clinic' --store store"
    assert (answer.steps[0].command == command) == needs_adaptation


def test_the_deciding_source_makes_the_headline_and_the_weakest_subgroup_is_named():
    metrics = build_metrics("*b*", **{"a": (300, 1), "*b*": (10, 10)})
    answer = build_answer(metrics)
    assert answer.headline.startswith("Falls short of its 90% target on *b*: it catches 50.0%")
    assert answer.reasons[0].startswith("Catches 10 of 20 melanoma images")
    assert "Weakest subgroup: source *b*, with 10 of 20" in answer.findings[-1].text
    assert "*b*" not in dashboard.render_markdown(metrics)


def test_drift_withdraws_the_promise_even_if_the_target_is_met():
    metrics = build_metrics(a=(48, 2))
    metrics.model.synthetic = False
    assert build_answer(metrics).tone == "good"
    metrics.drift = DriftResult(status="drift", groups=100)
    answer = build_answer(metrics)
    assert answer.tone == "warn"
    assert "doesn't carry over" in answer.findings[0].text
    assert answer.steps[0].command.startswith("melaflow adapt")

    run = build_metrics(a=(48, 2))
    run.external = metrics
    settings = {"store": "store", "data": ["home"], "external_data": ["away"]}
    answer = verdict.build_run_answer(run, "run", settings, None, None)
    assert "doesn't carry over" in answer.findings[-1].text
    assert answer.steps[0].command == "melaflow adapt --model run --data away --store store"


def test_an_only_member_is_not_repeated_as_final():
    metrics = build_metrics(a=(45, 5))
    assert list(metrics.distinct_models) == ["final"]
    metrics.model.blend_weights = {"covd": 0.5, "aoa_gru": 0.5}
    assert list(metrics.distinct_models) == ["covd", "final"]


def test_the_adapt_command_has_only_settings_that_adapt_takes_for_that_data():
    short, run = build_metrics(a=(35, 15)), build_metrics(a=(48, 2))
    values = {"data": ["away"], "masks": ["masks"], "split_by": "image", "label_map": ["MM=mel"]}
    expected = "melaflow adapt --model run --data away -p label_map=MM=mel --store store"
    assert (
        verdict.build_evaluation_answer(short, "run", "store", values).steps[0].command == expected
    )
    run.external = short
    values |= {"data": ["home"], "external_data": ["away"], "label_column": "dx", "store": "store"}
    assert verdict.build_run_answer(run, "run", values, None, None).steps[0].command == expected
