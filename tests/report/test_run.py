import json
import re
import shutil

import numpy as np
import pytest
from markdown_it import MarkdownIt

from melaflow.dataset.summary import DataSummary
from melaflow.evaluation.metrics import compute_auc
from melaflow.evaluation.stored import Evaluation
from melaflow.records import Decision, RunParameters
from melaflow.report.dashboard import build_dashboard
from melaflow.report.run import render_run_report
from melaflow.report.spreadsheet import escape_formula
from melaflow.report.tables import Table
from tests.evaluation.stub_model import publish_stub


def extract_text(page):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.S).split())


def test_the_report_opens_with_the_counts_of_the_predictions(runs):
    final = Evaluation.open(runs.directory / "worse/evaluation").get_predictions("final")
    melanomas, others = final[final.label == 1], final[final.label == 0]
    page = (runs.store / "runs/worse/report.html").read_text(encoding="utf-8")
    assert (
        f"Catches {melanomas.flagged.sum()} of {len(melanomas)} melanoma images and misses "
        f"{(~melanomas.flagged).sum()}, at {others.flagged.sum()} false alarms among "
        f"{len(others)} other images."
    ) in page
    assert (
        f"<h1>Falls short of its 90% target: it catches {melanomas.flagged.mean():.1%} of "
        f"melanomas, at {100 * others.flagged.mean():.0f} false alarms per 100 other images.</h1>"
    ) in page
    assert "Synthetic data" in page
    assert "benign" not in page.lower()


def test_external_data_of_one_class_has_an_undefined_auc(runs):
    external = json.loads((runs.store / "runs/first/metrics.json").read_text())["external"]
    assert external["models"]["final"]["auc"] is None
    assert external["models"]["final"]["specificity"] > 0.5
    text = extract_text((runs.store / "runs/first/report.html").read_text(encoding="utf-8"))
    assert "No melanoma to catch" in text
    assert "final undefined undefined" in text


def test_the_report_gives_the_gates_decision(runs):
    run = runs.store / "runs/first"
    parameters = RunParameters.model_validate_json((run / "parameters.json").read_bytes())
    data = DataSummary.model_validate_json((run / "data.json").read_bytes())
    decision = Decision(verdict="rejected", reason="AUC <0.85.")
    page = render_run_report(
        runs.directory / "first/evaluation",
        run="r",
        parameters=parameters,
        data=data,
        decision=decision,
        champion=None,
    )
    assert "Rejected: it did not become the champion. AUC &lt;0.85." in extract_text(page)


def test_the_report_discloses_leakage_and_pseudo_masks(runs, tmp_path):
    options = {"overrides": {"split_by": "image"}, "history": {}, "pseudo_masks": True}
    publish_stub(tmp_path, runs.data, tmp_path / "store", "leaky", **options)
    text = extract_text((tmp_path / "store/runs/leaky/report.html").read_text(encoding="utf-8"))
    assert "these figures are inflated" in text
    assert "pseudo-masks, and no Dice is given" in text
    assert not re.search(r"Dice \d|How it was trained", text)


def test_operating_points_are_the_stored_thresholds_on_the_test_images(runs):
    final = Evaluation.open(runs.directory / "worse/evaluation").get_predictions("final")
    text = extract_text((runs.store / "runs/worse/report.html").read_text(encoding="utf-8"))
    for target, threshold in (("0.8", 0.7), (r"0.9 \(current\)", 0.4), ("0.98", 0.01)):
        caught, alarms = (final.probability[final.label == y] >= threshold for y in (1, 0))
        interval = r"\S+ to \S+"
        assert re.search(
            f"Target {target} {threshold} {caught.mean():.3f} {interval} {1 - alarms.mean():.3f} "
            f"{interval} {(~caught).sum()} {100 * alarms.mean():.0f} ",
            text,
        )


def test_a_model_has_one_color_in_every_chart(runs):
    page = (runs.store / "runs/first/report.html").read_text(encoding="utf-8")
    legends = re.findall(r'<i style="background:([^"]+)"></i>(covd|unet|final)<', page)
    assert [name for _, name in legends].count("covd") == 3
    assert len(set(legends)) == len({color for color, _ in legends}) == 3


def test_the_dashboard_is_finite_and_names_no_case(runs):
    dashboard = build_dashboard(runs.directory / "first/evaluation")
    final = Evaluation.open(runs.directory / "first/evaluation").get_predictions("final")
    json.dumps([dashboard.scalars, dashboard.roc, dashboard.confusion], allow_nan=False)
    assert np.trapezoid(dashboard.roc[1], dashboard.roc[0]) == pytest.approx(
        dashboard.scalars["auc"], abs=1e-3
    )
    assert dashboard.scalars["auc"] == pytest.approx(
        compute_auc(final.label, final.probability), abs=1e-4
    )
    assert [sum(row) for row in dashboard.confusion] == [final.label.sum(), (1 - final.label).sum()]
    assert "external_specificity" in dashboard.scalars
    assert "SYN" not in dashboard.markdown


@pytest.mark.parametrize(
    "text", ["<script>x</script>", "a|b", "[a](b) ![c](d)", "*a* _b_ `c` ~~d~~", "a_b \\ &amp;"]
)
def test_users_text_stays_text_in_markdown(text):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(Table(["name"], [[text]]).to_markdown())
    [_, cell] = [token.children for token in tokens if token.type == "inline"]
    assert [(token.type, token.content) for token in cell] == [("text", text)]


@pytest.mark.parametrize("value", ["=SUM(A1)", "+1", "-1", "@x", "\t=1", " =1"])
def test_a_formula_stays_text_in_a_spreadsheet(value):
    assert escape_formula(value) == f"'{value}"


def test_an_ordinary_id_is_unchanged():
    assert escape_formula("ISIC_0027419") == "ISIC_0027419"


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (0.25, "final blends aoa_gru (0.25) and covd (0.75)."),
        (0.0, "final uses only covd (1.00). aoa_gru has a weight of 0, so it doesn't affect final"),
    ],
)
def test_the_report_describes_only_weighted_members_as_blended(runs, tmp_path, weight, expected):
    directory = shutil.copytree(runs.directory / "worse/evaluation", tmp_path / "evaluation")
    metrics = json.loads((directory / "metrics.json").read_text())
    metrics["model"]["blend_weights"] = {"aoa_gru": weight, "covd": 1 - weight}
    (directory / "metrics.json").write_text(json.dumps(metrics))
    run = runs.store / "runs/worse"
    page = render_run_report(
        directory,
        run="r",
        parameters=RunParameters.model_validate_json((run / "parameters.json").read_bytes()),
        data=DataSummary.model_validate_json((run / "data.json").read_bytes()),
        decision=None,
        champion=None,
    )
    assert expected in extract_text(page)
    assert ("A straight edge" in page) == bool(weight)
