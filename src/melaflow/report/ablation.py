"""The CovD paper's Table 1 and Figure 3, with intervals, from the trials of an ablation."""

from dataclasses import dataclass
from pathlib import Path

from melaflow.evaluation.ablation import BASELINE, Trial, summarize_trials
from melaflow.evaluation.metrics import METRICS, ROC_SPECIFICITY
from melaflow.evaluation.records import AblationMetrics
from melaflow.report import formatting, page
from melaflow.report.charts import GRAY, Chart, Series, get_color
from melaflow.report.tables import MetricCell, Row, Table, build_metrics_table

_LOSS_TITLES = {
    BASELINE: "CE",
    "contrastive": "CE + contrastive",
    "triplet": "CE + triplet",
    "covd_contrastive": "CE + CovD contrastive",
    "covd_triplet": "CE + CovD triplet",
}
_PAPER_METRICS = ["sensitivity", "specificity", "accuracy", "auc"]


@dataclass(frozen=True)
class AblationReport:
    markdown: str
    html: str


def write_report(trials: list[Trial], directory: Path) -> AblationReport:
    """Write ablation.json, ablation.md and ablation.html to `directory`."""
    metrics = summarize_trials(trials)
    paragraphs = [_describe_method(metrics), *formatting.list_caveats(metrics)]
    tables = build_tables(metrics)
    sections = [f"### {title}\n\n{table.to_markdown()}" for title, table in tables.items()]
    markdown = "\n\n".join([*paragraphs, *sections, formatting.DISCLAIMER]) + "\n"
    charts = [_build_chart(metrics, key) for key in _PAPER_METRICS if _list_weights(metrics)]
    html = page.render_template("ablation.html", text=paragraphs, by_title=tables, charts=charts)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ablation.json").write_bytes(metrics.to_bytes())
    (directory / "ablation.md").write_text(markdown, encoding="utf-8")
    (directory / "ablation.html").write_text(html, encoding="utf-8")
    return AblationReport(markdown, html)


def build_tables(metrics: AblationMetrics) -> dict[str, Table]:
    """By title. Table 1 is at each λ that all losses share, never at one selected on test rows."""
    arms, weights, keys = metrics.arms, _list_weights(metrics), [*_PAPER_METRICS, ROC_SPECIFICITY]
    tables = {}
    for weight in weights or [0.0]:
        rows = {_LOSS_TITLES[a.loss]: a for a in arms if a.weight == weight or a.loss == BASELINE}
        if len(rows) == len({arm.loss for arm in arms}):
            tables[f"Table 1 at λ = {weight:g}"] = build_metrics_table("Loss", rows, keys)
    if len(weights) > 1:
        rows = {f"{_LOSS_TITLES[arm.loss]}, {arm.weight:g}": arm for arm in arms}
        tables["Figure 3 in numbers"] = build_metrics_table("Loss, λ", rows, keys)
    differences: list[Row] = [
        [
            _LOSS_TITLES[arm.loss],
            f"{arm.weight:g}",
            _LOSS_TITLES[baseline],
            MetricCell.from_estimates(difference, "auc", signed=True),
            formatting.interpret_interval(difference.intervals["auc"]),
        ]
        for arm in arms
        for baseline, difference in arm.minus.items()
    ]
    if differences:
        header = ["Loss", "λ", "Against", "AUC difference", "Reading"]
        tables["Paired differences"] = Table(header, differences)
    return tables


def _list_weights(metrics: AblationMetrics) -> list[float]:
    return sorted({arm.weight for arm in metrics.arms if arm.loss != BASELINE})


def _describe_method(metrics: AblationMetrics) -> str:
    seed_count = len(metrics.arms[0].auc_by_seed)
    seeds = "One seed" if seed_count == 1 else f"Means over {seed_count} seeds"
    noise = "leave out the noise of training" if seed_count == 1 else "the seeds"
    return (
        f"{seeds} on {metrics.images:,} test images, {metrics.melanomas:,} of them melanomas. The "
        f"95% intervals resample whole lesions or patients, and {noise}. They are not corrected "
        "for the number of comparisons. CE is cross-entropy alone."
    )


def _build_chart(metrics: AblationMetrics, key: str) -> Chart:
    """One panel of Figure 3: the metric `key` against λ."""
    weights, series = _list_weights(metrics), []
    losses = dict.fromkeys(arm.loss for arm in metrics.arms)
    for index, loss in enumerate(losses):
        arms = [arm for arm in metrics.arms if arm.loss == loss]
        values = [arm[key] for arm in arms]
        if loss == BASELINE:
            series.append(Series("CE", [-0.5, len(weights) - 0.5], values * 2, GRAY, "dashed"))
            continue
        offset = 0.08 * (index - len(losses) / 2)  # So that the error bars don't overlap.
        x = [weights.index(arm.weight) + offset for arm in arms]
        intervals = [arm.intervals[key] for arm in arms]
        color = get_color(list(_LOSS_TITLES).index(loss) - 1)
        series.append(Series(_LOSS_TITLES[loss], x, values, color, "joined", intervals))
    names = [f"{weight:g}" for weight in weights]
    return Chart(METRICS[key].title, "λ", "", series, x_names=names)
