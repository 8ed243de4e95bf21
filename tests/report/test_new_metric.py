"""A new metric is one entry of `METRICS`."""

import json
import shutil

import pytest
from scipy.stats import binomtest
from typer.testing import CliRunner

from melaflow.cli.app import app
from melaflow.evaluation.metrics import METRICS, Metric, Percentile, Wilson, divide
from melaflow.evaluation.stored import Evaluation
from melaflow.report.dashboard import build_dashboard
from tests.evaluation.stub_model import publish_stub

TITLE = "Negative predictive value"


@pytest.mark.parametrize("interval", [Percentile(), Wilson(lambda sample: ~sample.flagged), None])
def test_one_definition_reaches_every_output(runs, tmp_path, monkeypatch, interval):
    metric = Metric("npv", TITLE, lambda sample: divide(sample.tn, sample.tn + sample.fn), interval)
    monkeypatch.setitem(METRICS, metric.key, metric)
    store = shutil.copytree(runs.store, tmp_path / "store")
    model = publish_stub(tmp_path, runs.data, store, "new", noise=8)
    monkeypatch.setattr("melaflow.load", lambda _: model)

    def invoke_cli(*arguments):
        result = CliRunner().invoke(
            app, [*arguments, "--store", str(store)], env={"COLUMNS": "200"}
        )
        assert result.exit_code == 0, result.output
        return " ".join(result.stdout.split())

    final = Evaluation.open(tmp_path / "evaluation").get_predictions("final")
    is_correct = final.label[~final.flagged] == 0
    expected = is_correct.mean()
    stored = json.loads((store / "runs/new/metrics.json").read_bytes())
    assert stored["models"]["final"]["npv"] == pytest.approx(expected)
    assert "npv" in stored["subgroups"]["sex"]["female"]
    intervals = stored["models"]["final"]["intervals"]
    if interval is None:
        assert "npv" not in intervals
    else:
        reference = binomtest(is_correct.sum(), len(is_correct)).proportion_ci(method="wilson")
        assert intervals["npv"] == pytest.approx(reference, abs=0.08)
        assert intervals["npv"][0] < expected < intervals["npv"][1]

    assert TITLE in (store / "runs/new/report.html").read_text(encoding="utf-8")
    assert build_dashboard(tmp_path / "evaluation").scalars["npv"] == round(expected, 4)
    assert f"{TITLE}: {expected:.3f}" in invoke_cli("evaluate", "--data", str(runs.data))
    # `first` was published without the metric.
    assert f"{TITLE} undefined {expected:.3f}" in invoke_cli("compare", "first", "new")
