"""Tables that the pages, Markdown and the terminal each render in their own format."""

import html
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from melaflow.evaluation.metrics import METRICS
from melaflow.evaluation.records import ClassifierMetrics, Estimates, Interval, SubgroupMetrics
from melaflow.report.escaping import escape_line
from melaflow.report.formatting import HEADLINE, format_number


@dataclass(frozen=True)
class MetricCell:
    """A number with its interval."""

    value: float | None
    interval: Interval | None = None
    signed: bool = False

    @classmethod
    def from_estimates(cls, estimates: Estimates, key: str, signed: bool = False) -> Self:
        return cls(estimates[key], estimates.intervals.get(key), signed)

    @property
    def value_text(self) -> str:
        return format_number(self.value, self.signed)

    @property
    def interval_text(self) -> str:
        return " to ".join(format_number(bound, self.signed) for bound in self.interval or ())

    def __str__(self) -> str:
        return f"{self.value_text} ({self.interval_text})" if self.interval else self.value_text


Row = list[str | MetricCell]


@dataclass(frozen=True)
class Table:
    """`highlighted` is the first cell of the row to emphasize."""

    header: list[str]
    rows: list[Row]
    highlighted: str | None = None

    def to_markdown(self) -> str:
        header = [escape_markdown(heading) for heading in self.header]
        rows = [[escape_markdown(str(cell)) for cell in row] for row in self.rows]
        return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def escape_markdown(text: str) -> str:
    """`text` on one line, with control characters and Markdown's tags, links and cells escaped."""
    escaped = html.escape(escape_line(" ".join(text.split())), quote=False)
    return re.sub(r"[\\`*\[\]|~$@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", r"\\\g<0>", escaped)


def build_metrics_table(
    heading: str, rows: Mapping[str, Estimates], keys: Sequence[str] = HEADLINE
) -> Table:
    """A row for each entry of `rows`, and a column for each metric in `keys`."""
    return Table(
        [heading, *(METRICS[key].title for key in keys)],
        [[name, *(MetricCell.from_estimates(rows[name], key) for key in keys)] for name in rows],
        "final" if heading == "Model" else None,
    )


def build_subgroup_table(heading: str, subgroups: Mapping[str, ClassifierMetrics]) -> Table:
    table = build_metrics_table(heading, subgroups)
    table.header[1:1] = ["Images", "Melanomas"]
    for row, metrics in zip(table.rows, subgroups.values(), strict=True):
        melanomas = metrics.true_positives + metrics.false_negatives
        images = melanomas + metrics.false_positives + metrics.true_negatives
        row[1:1] = [f"{images:,}", f"{melanomas:,}"]
    return table


def build_home_table(metrics: SubgroupMetrics, home: SubgroupMetrics) -> Table:
    table = build_subgroup_table("Tested on", {"This data": metrics, "Its own data": home})
    return replace(table, highlighted="This data")
