"""What the KFP UI shows and compares: aggregates only, as plain finite values."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from melaflow.evaluation.metrics import METRICS, compute_curves
from melaflow.evaluation.records import Metrics
from melaflow.evaluation.stored import Evaluation
from melaflow.report import formatting, tables, verdict

_MAX_ROC_POINTS = 200  # KFP stores them as metadata of the run.


@dataclass(frozen=True)
class Dashboard:
    """`roc` is false positive rates, true positive rates and thresholds; empty with one class."""

    scalars: dict[str, float]
    roc: list[list[float]]
    categories: list[str]
    confusion: list[list[int]]
    markdown: str


def build_dashboard(directory: Path) -> Dashboard:
    evaluation = Evaluation.open(directory)
    metrics, final = evaluation.metrics, evaluation.metrics.final
    scalars = {key: final[key] for key in METRICS}
    scalars |= {f"auc_{name}": model["auc"] for name, model in metrics.models.items()}
    del scalars["auc_final"]
    scalars["dice"] = metrics.segmentation["dice"] if metrics.segmentation else None
    if isinstance(metrics.external, Metrics):
        scalars |= {f"external_{key}": metrics.external.final[key] for key in formatting.HEADLINE}
    return Dashboard(
        {key: round(value, 4) for key, value in scalars.items() if value is not None},
        _sample_roc_curve(evaluation) if final["auc"] is not None else [[], [], []],
        ["melanoma", "other"],
        [
            [final.true_positives, final.false_negatives],
            [final.false_positives, final.true_negatives],
        ],
        render_markdown(metrics),
    )


def render_markdown(metrics: Metrics) -> str:
    """A summary that names no case."""
    parts = [
        f"**{tables.escape_markdown(verdict.format_headline(metrics))}**",
        tables.escape_markdown(formatting.format_verdict(metrics)),
        *formatting.list_caveats(metrics),
        tables.build_metrics_table("Model", metrics.distinct_models).to_markdown(),
        tables.build_subgroup_table("Source", metrics.subgroups["source"]).to_markdown(),
    ]
    if isinstance(metrics.external, Metrics):
        external = {"external data": metrics.external.final}
        parts.append(tables.build_subgroup_table("External data", external).to_markdown())
    footer = f"In brackets, 95% intervals from a bootstrap over groups. {formatting.DISCLAIMER}\n"
    return "\n\n".join([*parts, footer])


def _sample_roc_curve(evaluation: Evaluation) -> list[list[float]]:
    """Points evenly spaced along the curve, which keeps its steep start."""
    curves = compute_curves(evaluation.get_predictions("final"))
    indices = np.searchsorted(curves["fpr"] + curves["tpr"], np.linspace(0, 2, _MAX_ROC_POINTS))
    return [curves[column][np.unique(indices)].tolist() for column in ("fpr", "tpr", "threshold")]
