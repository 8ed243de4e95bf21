"""Fills the artifacts that KFP's UI renders and compares."""

import json
from pathlib import Path

from kfp.dsl import Artifact, ClassificationMetrics, Markdown, Metrics


def write_artifact(artifact: Artifact, text: str) -> None:
    Path(artifact.path).write_text(text, encoding="utf-8")


def log_evaluation(
    evaluation: Path, metrics: Metrics, curves: ClassificationMetrics, summary: Markdown
) -> None:
    from melaflow.report.dashboard import build_dashboard

    dashboard = build_dashboard(evaluation)
    for name, value in dashboard.scalars.items():
        metrics.log_metric(name, value)
    curves.log_roc_curve(*dashboard.roc)
    curves.log_confusion_matrix(dashboard.categories, dashboard.confusion)
    write_artifact(summary, dashboard.markdown)
    # The UI reads their metadata, but kfp.local never reuses a step whose output has no file.
    for artifact in (metrics, curves):
        write_artifact(artifact, json.dumps(artifact.metadata, allow_nan=False))
