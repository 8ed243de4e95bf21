"""Renders results for the terminal."""

from typing import TYPE_CHECKING

import rich.table
from rich import box
from rich.console import Group, RenderableType
from rich.text import Text

from melaflow.evaluation.metrics import METRICS
from melaflow.evaluation.records import Metrics
from melaflow.report import formatting
from melaflow.report.answer import Answer
from melaflow.report.escaping import escape_line
from melaflow.report.tables import (
    MetricCell,
    Table,
    build_home_table,
    build_metrics_table,
    build_subgroup_table,
)

if TYPE_CHECKING:
    from melaflow.report.comparison import ComparisonReport

_MAX_LISTED_IMAGES = 10
_STYLES = {"good": "green", "warn": "yellow", "bad": "red", "neutral": ""}
_UNLISTED_METRICS = (*formatting.HEADLINE, "accuracy", "f_score", "mcc")


def render_table(table: Table) -> rich.table.Table:
    rendered = rich.table.Table(
        box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True
    )
    for heading in table.header:
        rendered.add_column(_render_cell(heading), overflow="fold")
    for row in table.rows:
        style = "bold" if row[0] == table.highlighted else None
        rendered.add_row(*map(_render_cell, row), style=style)
    return rendered


def render_metrics_table(metrics: Metrics) -> rich.table.Table:
    """Every model's headline metrics, with their 95% intervals."""
    return render_table(build_metrics_table("Model", metrics.distinct_models))


def render_answer(answer: Answer) -> Group:
    """Print it with crop=False: a command stays on one line, so that it can be copied."""
    parts: list[RenderableType] = [_render_cell(answer.headline, f"bold {_STYLES[answer.tone]}")]
    parts += [_render_cell(line) for line in answer.reasons]
    parts += [_render_cell(each.text, _STYLES[each.tone]) for each in answer.sorted_findings]
    for step in answer.steps:
        parts += ["", _render_cell(step.text)]
        if step.command:
            parts.append(Text(f"  {escape_line(step.command)}", no_wrap=True, overflow="ignore"))
    return Group(*parts)


def render_evaluation(metrics: Metrics, answer: Answer) -> Group:
    parts: list[RenderableType] = [render_answer(answer), ""]
    if metrics.home:
        parts += [render_table(build_home_table(metrics.headline, metrics.home)), ""]
    parts += [render_metrics_table(metrics), ""]
    if len(metrics.subgroups["source"]) > 1:
        parts += [render_table(build_subgroup_table("Source", metrics.subgroups["source"])), ""]
    final, keys = metrics.final, [key for key in METRICS if key not in _UNLISTED_METRICS]
    lines = [f"{METRICS[key].title}: {MetricCell.from_estimates(final, key)}" for key in keys]
    if metrics.segmentation:
        lines.append(f"Mask Dice: {MetricCell.from_estimates(metrics.segmentation, 'dice')}")
    lines.append(f"Images unlike the training data: {metrics.unfamiliar:,}")
    lines.append(f"The threshold is the model's own, {final.threshold:.3g}. Intervals are 95%.")
    return Group(*parts, *map(_render_cell, lines))


def render_comparison(comparison: "ComparisonReport") -> Group:
    parts: list[RenderableType] = [render_answer(comparison.answer)]
    for section in comparison.sections:
        parts += ["", _render_cell(section.title, "bold")]
        if section.text:
            parts.append(_render_cell(section.text))
        if section.table:
            parts.append(render_table(section.table))
        if listing := section.listing:
            parts += ["", render_table(Table(listing.header, listing.rows[:_MAX_LISTED_IMAGES]))]
            if omitted := listing.rows[_MAX_LISTED_IMAGES:]:
                parts.append(_render_cell(f"and {len(omitted):,} more", "dim"))
    return Group(*parts)


def _render_cell(cell: str | MetricCell, style: str = "") -> Text:
    if isinstance(cell, str):
        return Text(escape_line(cell), style)
    # Short enough for three metrics and a model's name in 80 columns.
    bounds = cell.interval_text
    bounds = f"({bounds})" if cell.signed or "-" in bounds else bounds.replace(" to ", "–")
    return Text.assemble(cell.value_text, (f" {bounds}" if cell.interval else "", "dim"))
