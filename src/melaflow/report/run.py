"""report.html: the page of one run, or of one model on other data."""

from pathlib import Path

from melaflow.dataset.summary import DataSummary
from melaflow.evaluation.metrics import compute_curves
from melaflow.evaluation.operating_points import measure_operating_points
from melaflow.evaluation.records import Metrics
from melaflow.evaluation.stored import Evaluation
from melaflow.records import Decision, RunParameters
from melaflow.report import charts, formatting, history, page, verdict
from melaflow.report.answer import Answer
from melaflow.report.charts import DIAGONAL, GRAY, INK, Chart, Series, UnitChart
from melaflow.report.tables import MetricCell, Row, Table
from melaflow.sources.labels import DIAGNOSIS_NAMES

_CARCINOMAS = ("bcc", "scc", "akiec")
_SUBGROUP_TITLES = {
    "source": "Source",
    "confirmation": "Confirmed by",
    "sex": "Sex",
    "age": "Age",
    "site": "Site",
}


def render_run_report(
    directory: Path,
    *,
    run: str,
    parameters: RunParameters,
    data: DataSummary,
    decision: Decision | None,
    champion: str | None,
) -> str:
    """`directory` is the evaluate step's output. `champion` is the store's, before this run."""
    evaluation = Evaluation.open(directory)
    answer = verdict.build_run_answer(
        evaluation.metrics, run, parameters.settings, decision, champion
    )
    return render_evaluation(evaluation, run, data, answer, parameters)


def render_evaluation(
    evaluation: Evaluation,
    run: str,
    data: DataSummary,
    answer: Answer,
    parameters: RunParameters | None = None,
) -> str:
    """Without `parameters`, the page is that of a published model on other data."""
    metrics, training = evaluation.metrics, evaluation.history
    colors = charts.assign_colors([*metrics.models, *training.get("curves", {})])
    thresholds = [point.threshold for point in metrics.model.operating_points or []]
    return page.render_template(
        "run.html",
        run=run,
        metrics=metrics,
        data=data,
        parameters=parameters,
        answer=answer,
        subgroup_titles=_SUBGROUP_TITLES,
        has_inverted_thresholds=thresholds != sorted(thresholds, reverse=True),
        operating_points=_build_operating_point_table(evaluation),
        gallery=evaluation.gallery,
        diagnosis_names=DIAGNOSIS_NAMES,
        curves=[*_build_curve_charts(evaluation, colors), _build_calibration_chart(metrics)],
        auc_by_source=_build_source_table(metrics),
        diagnoses=_build_diagnosis_table(metrics),
        splits=_build_split_table(data),
        training_charts=history.build_training_charts(training, colors),
        search=history.build_search_table(training["search"]) if "search" in training else None,
        feature_charts=history.build_feature_charts(training),
    )


def _build_operating_point_table(evaluation: Evaluation) -> Table:
    metrics = evaluation.metrics
    current = f"Target {metrics.model.target_sensitivity:g} (current)"
    rows: list[Row] = []
    for measured in measure_operating_points(evaluation.get_scored_cases(), metrics):
        target, estimates = measured.point.target_sensitivity, measured.estimates
        rows.append(
            [
                current if target == metrics.model.target_sensitivity else f"Target {target:g}",
                f"{measured.point.threshold:.3g}",
                MetricCell.from_estimates(estimates, "sensitivity"),
                MetricCell.from_estimates(estimates, "specificity"),
                f"{measured.miss_count:,}",
                formatting.format_false_alarm_rate(estimates["specificity"]),
            ]
        )
    outcomes = ["Missed melanomas", "False alarms per 100 other images"]
    return Table(
        ["Operating point", "Threshold", "Sensitivity", "Specificity", *outcomes], rows, current
    )


def _build_curve_charts(evaluation: Evaluation, colors: dict[str, str]) -> list[Chart]:
    metrics = evaluation.metrics
    if metrics.final["auc"] is None:
        return []
    prevalence = metrics.melanomas / metrics.images
    rocs, precisions = [], [Series("", [0, 1], [prevalence] * 2, GRAY, "dashed")]
    for name in metrics.distinct_models:
        curves = compute_curves(evaluation.get_predictions(name))
        style: tuple = (colors[name], "bold" if name == "final" else "line")
        rocs.append(Series(name, curves["fpr"], curves["tpr"], *style))
        precisions.append(Series(name, curves["tpr"], curves["precision"], *style))
    rocs.append(charts.build_operating_point(metrics.final, INK))
    note = (
        f"Dashed: {prevalence:.0%} of these images show a melanoma. Where fewer do, precision "
        "is lower."
    )
    return [
        charts.build_roc_chart(rocs, "The dot is the final model at its threshold."),
        UnitChart("Precision and recall", "Recall (sensitivity)", "Precision", precisions, note),
    ]


def _build_calibration_chart(metrics: Metrics) -> Chart:
    x, y = ([entry[key] for entry in metrics.calibration] for key in ("predicted", "observed"))
    intervals = [entry.intervals["observed"] for entry in metrics.calibration]
    error = formatting.format_number(metrics.final["expected_calibration_error"])
    note = (
        "On the diagonal, a probability means what it says. Over ten bins of equal width the "
        f"expected calibration error is {error}."
    )
    series = [DIAGONAL, Series("final", x, y, INK, "joined", intervals)]
    return UnitChart("Calibration", "Predicted probability", "Share that is melanoma", series, note)


def _build_source_table(metrics: Metrics) -> Table:
    sources = list(metrics.subgroups["source"])
    rows: list[Row] = [
        [name, MetricCell(model["auc"]), *(MetricCell(model.auc_by_source[s]) for s in sources)]
        for name, model in metrics.distinct_models.items()
    ]
    return Table(["Model", "Pooled", *sources], rows, "final")


def _build_diagnosis_table(metrics: Metrics) -> Table:
    """Carcinomas first, since "not flagged" is most easily mistaken for reassurance there."""
    diagnoses = sorted(
        metrics.diagnoses.items(), key=lambda item: (item[0] not in _CARCINOMAS, -item[1].images)
    )
    rows: list[Row] = [
        [DIAGNOSIS_NAMES[code], f"{subset.images:,}", MetricCell.from_estimates(subset, "flagged")]
        for code, subset in diagnoses
    ]
    return Table(["Diagnosis", "Images", "Share flagged for melanoma"], rows)


def _build_split_table(data: DataSummary) -> Table:
    titles = ["Images", "with melanoma", "with a mask", "Lesions or patients", "with melanoma"]
    rows: list[Row] = [
        [role, *(f"{n:,}" for n in (c.images, c.melanomas, c.masks, c.groups, c.melanoma_groups))]
        for role, c in (data.splits or {}).items()
    ]
    return Table(["Split", *titles], rows)
