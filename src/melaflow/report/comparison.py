"""The evidence of a comparison as sections, which the terminal and the page both render."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from melaflow.evaluation.comparison import RunResults, SharedTestSet, find_data_changes
from melaflow.evaluation.comparison_records import ComparedRun, Comparison, Disagreement
from melaflow.evaluation.metrics import METRICS, ROC_SPECIFICITY, compute_curves
from melaflow.evaluation.records import GalleryCase
from melaflow.report import charts, formatting, page
from melaflow.report.answer import Answer
from melaflow.report.charts import Chart, Series
from melaflow.report.formatting import HEADLINE, format_count, interpret_interval
from melaflow.report.recommendation import build_difference_cell
from melaflow.report.tables import MetricCell, Row, Table, build_subgroup_table


@dataclass(frozen=True)
class Section:
    """`listing` is a table with a row for each image, which the renderers may truncate.

    The page shows `melanomas` as photographs.
    """

    title: str
    text: str
    table: Table | None = None
    listing: Table | None = None
    charts: Sequence[Chart] = ()
    melanomas: Sequence[Disagreement] = ()


@dataclass(frozen=True)
class ComparisonReport:
    names: list[str]
    answer: Answer
    sections: list[Section]

    def render_page(self, misses: dict[str, GalleryCase]) -> str:
        """`misses` has the runs' missed melanomas, by content hash."""
        return page.render_template("comparison.html", comparison=self, misses=misses)


def build_sections(
    comparison: Comparison, runs: list[RunResults], shared: SharedTestSet
) -> list[Section]:
    sections = [
        _list_runs(comparison),
        _compare_shared_metrics(comparison, shared),
        _list_disagreements(comparison),
        _compare_sources(comparison),
        _list_differences(comparison),
        _compare_parameters(comparison),
        _compare_data(comparison, runs),
        _compare_stored_metrics(runs),
    ]
    return [section for section in sections if section]


def _list_runs(comparison: Comparison) -> Section:
    def describe_decision(run: ComparedRun) -> str:
        if run.decision is None:
            return "not challenged"
        champion = run.decision.champion
        return run.decision.verdict + (f" against {champion}" if champion else "")

    champion = "champion, held" if comparison.held else "champion"
    rows: list[Row] = [
        [
            run.run,
            champion if run.run == comparison.champion else "–",
            describe_decision(run),
            f"{run.threshold:.3g}",
            formatting.format_percent(run.target_sensitivity) if run.target_sensitivity else "none",
            f"{run.published:%Y-%m-%d}",
        ]
        for run in comparison.runs
    ]
    header = ["Run", "Status", "Gate", "Threshold", "Target sensitivity", "Published"]
    return Section("The runs", "", Table(header, rows, comparison.recommendation.run))


def _compare_shared_metrics(comparison: Comparison, shared: SharedTestSet) -> Section | None:
    by_run = {run.run: run.metrics for run in comparison.runs if run.metrics}
    if not by_run:
        return None
    counts, newest = next(iter(by_run.values())), max(comparison.runs, key=lambda r: r.published)
    labels = "" if comparison.data or comparison.adapted else f" by the labels of {newest.run}"
    text = (
        f"The final models on {format_count(counts.images, 'image')}, {counts.melanomas:,} with "
        f"melanoma{labels}, with 95% intervals from a bootstrap over lesions or patients."
    )
    if comparison.left_out_as_seen:
        text += f" {formatting.describe_excluded_images(comparison.left_out_as_seen, 'a model')}"
    series = []
    if counts["auc"] is not None and not comparison.adapted:
        for index, (name, scored) in enumerate(shared.scored.items()):
            curves, color = compute_curves(scored), charts.get_color(index)
            series.append(Series(name, curves["fpr"], curves["tpr"], color, "bold"))
            series.append(charts.build_operating_point(by_run[name], color))
    roc = [charts.build_roc_chart(series, "A dot is a run at its own threshold.")] if series else []
    rows: list[Row] = [
        [
            name,
            *(MetricCell.from_estimates(metrics, key) for key in HEADLINE),
            f"{metrics.false_negatives:,}",
            f"{metrics.false_positives:,}",
        ]
        for name, metrics in by_run.items()
    ]
    header = ["Run", *(METRICS[key].title for key in HEADLINE), "Missed", "False alarms"]
    title = f"On {formatting.format_list(comparison.data or ['the images that all runs held out'])}"
    if comparison.adapted:
        title = "On the adaptation's images, cross-validated"
    return Section(title, text, Table(header, rows, comparison.recommendation.run), charts=roc)


def _compare_sources(comparison: Comparison) -> Section | None:
    sources = comparison.runs[0].by_source
    if len(sources) < 2:
        return None
    subgroups = {
        f"{source}: {run.run}": run.by_source[source]
        for source in sources
        for run in comparison.runs
    }
    text = "A pooled figure also rewards a model for telling the sources apart. These don't."
    return Section("Within each source", text, build_subgroup_table("Source and run", subgroups))


def _list_differences(comparison: Comparison) -> Section | None:
    rows: list[Row] = []
    has_sources = comparison.source_count > 1
    for pair in comparison.pairs:
        cells = {}
        if pair.auc and has_sources and not pair.adapted and not comparison.deciding_source:
            cells["AUC within sources"] = build_difference_cell(pair.auc)
        for source, aucs in pair.by_source.items() if has_sources else ():
            cells[f"AUC on {source}"] = build_difference_cell(aucs)
        if pair.differences:
            for key in [*HEADLINE, ROC_SPECIFICITY]:
                cells[METRICS[key].title] = MetricCell.from_estimates(pair.differences, key, True)
        name = f"{pair.run} − {pair.baseline}"
        rows += [
            [name, key, cell, interpret_interval(cell.interval)] for key, cell in cells.items()
        ]
    source = f" from {comparison.deciding_source}" if comparison.deciding_source else ""
    text = (
        f"Each pair on the images{source} that are new to both. The intervals leave out the noise "
        "of training: another seed also moves a figure."
    )
    if source and any(pair.adapted for pair in comparison.pairs):
        text += " An adapted run and its parent are compared on the images of all sources."
    if has_sources and not comparison.data:
        text += (
            " Where one run challenged the other, the AUCs by source are the gate's own, which "
            "include the challenger's new test images."
        )
    table = Table(["Runs", "Figure", "Difference", "Reading"], rows)
    return Section("Paired differences", text, table) if rows else None


def _compare_parameters(comparison: Comparison) -> Section:
    rows: list[Row] = [
        [name, *("–" if value is None else formatting.format_setting(value) for value in values)]
        for name, values in comparison.differing_parameters.items()
    ]
    table = Table(["", *(run.run for run in comparison.runs)], rows) if rows else None
    return Section("Parameters that differ", "" if rows else "None.", table)


def _compare_data(comparison: Comparison, runs: list[RunResults]) -> Section:
    first, title = runs[0], "Images that differ"
    changes = pd.concat(
        ids.to_frame().assign(run=run.name, change=kind)
        for run in runs[1:]
        for kind, ids in find_data_changes(first, run).items()
    )
    if changes.empty:
        return Section(title, "None: the same images, labels and split.")
    # An image that is relabelled and also moves has one row, however many runs differ.
    changes = changes.sort_values(["change", "image_id"], ascending=[False, True])
    by_image: dict[str, dict[str, str]] = {}
    ids: dict[str, str] = {}
    for content_hash, image_id, name, change in changes.itertuples():
        ids.setdefault(content_hash, image_id)
        by_run = by_image.setdefault(content_hash, {})
        by_run[name] = ", ".join(filter(None, [by_run.get(name), change]))
    counts = comparison.data_changes
    listing: list[Row] = [
        [ids[key], *(by_run.get(name, "–") for name in counts)] for key, by_run in by_image.items()
    ]
    return Section(
        title,
        f"{format_count(len(listing), 'image')} of the runs' own data, against the "
        f"{len(first.split):,} of {first.name}.",
        Table(
            ["Run", *(kind.capitalize() for kind in counts[runs[1].name])],
            [[name, *(f"{count:,}" for count in counts[name].values())] for name in counts],
        ),
        Table(["Image", *counts], listing),
    )


def _compare_stored_metrics(runs: list[RunResults]) -> Section:
    def build_row(title: str, name: str, key: str) -> Row:
        models = [run.metrics.models.get(name) for run in runs]
        return [title, *(MetricCell.from_estimates(m, key) if m else "–" for m in models)]

    names = dict.fromkeys(n for run in runs for n in run.metrics.distinct_models if n != "final")
    rows: list[Row] = [["Test images", *(f"{run.metrics.images:,}" for run in runs)]]
    rows += [build_row(metric.title, "final", key) for key, metric in METRICS.items()]
    rows += [build_row(f"AUC of {name}", name, "auc") for name in names]
    return Section(
        "Each run on its own test images",
        "As in the runs' reports. Where the test images differ, these figures don't compare.",
        Table(["", *(run.name for run in runs)], rows),
    )


def _list_disagreements(comparison: Comparison) -> Section | None:
    def format_score(case: Disagreement, name: str) -> str:
        if name not in case.flagged:
            return "–"
        return f"{'flagged' if case.flagged[name] else 'not flagged'} {case.probability[name]:.3g}"

    title, cases = "Where they disagree", comparison.disagreements
    pairs = [pair for pair in comparison.pairs if pair.images and not pair.adapted]
    if not cases:
        return Section(title, "Nowhere.") if pairs else None
    names = [run.run for run in comparison.runs]
    counts: list[Row] = [
        [
            f"{pair.baseline} → {pair.run}",
            *map("{:,}".format, (pair.now_caught, pair.now_missed)),
            *map("{:,}".format, (pair.new_false_alarms, pair.false_alarms_gone)),
        ]
        for pair in pairs
    ]
    listing: list[Row] = [
        [c.image_id, "melanoma" if c.label else "other", *(format_score(c, n) for n in names)]
        for c in cases
    ]
    melanomas = [case for case in cases if case.label]
    return Section(
        title,
        f"{format_count(len(cases), 'image')}, {len(melanomas):,} with melanoma.",
        Table(
            ["Runs", "Now caught", "Now missed", "New false alarms", "False alarms gone"], counts
        ),
        Table(["Image", "Label", *names], listing),
        melanomas=melanomas,
    )
