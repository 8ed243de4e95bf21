"""Line and scatter charts, laid out here and drawn as inline SVG by templates/parts.html.

A plotting library would take longer to import than `melaflow compare` takes to run.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from melaflow.evaluation.records import Estimates, Interval

INK = "var(--ink)"
RED = "var(--bad)"
GRAY = "#97a3b3"
_PALETTE = ["#1f86c9", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8f72d8", "#9a8a3a"]


def get_color(index: int) -> str:
    """After the colorblind-safe Okabe-Ito palette. Each color suits both themes."""
    return _PALETTE[index % len(_PALETTE)]


def assign_colors(names: Iterable[str]) -> dict[str, str]:
    """One color for each model, for all the charts of a page."""
    members = dict.fromkeys(name for name in names if name != "final")
    return {name: get_color(index) for index, name in enumerate(members)} | {"final": INK}


@dataclass(frozen=True)
class Series:
    """An unnamed series is not in the legend. `intervals` adds an error bar to each point."""

    name: str
    x: Any
    y: Any
    color: str = INK
    style: Literal["line", "bold", "dashed", "dots", "markers", "joined"] = "line"
    intervals: Sequence[Interval | None] = ()


DIAGONAL = Series("", [0, 1], [0, 1], GRAY, "dashed")


@dataclass(frozen=True)
class Chart:
    """`x_names` makes the x axis categorical, and labels its positions 0, 1, 2 and so on."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    note: str = ""
    x_names: Sequence[str] = ()

    LEFT, RIGHT, TOP, BOTTOM = 52, 328, 8, 244

    @cached_property
    def x_ticks(self) -> dict[float, str]:
        if self.x_names:
            return {-0.5: "", **dict(enumerate(self.x_names)), len(self.x_names) - 0.5: ""}
        return self._compute_ticks([series.x for series in self.series])

    @cached_property
    def y_ticks(self) -> dict[float, str]:
        intervals = [bounds for series in self.series for bounds in series.intervals if bounds]
        return self._compute_ticks([series.y for series in self.series] + intervals)

    def scale_x(self, x: Any) -> Any:
        limits = min(self.x_ticks), max(self.x_ticks)
        return np.interp(np.asarray(x, float), limits, (self.LEFT, self.RIGHT)).round(1)

    def scale_y(self, y: Any) -> Any:
        limits = min(self.y_ticks), max(self.y_ticks)
        return np.interp(np.asarray(y, float), limits, (self.BOTTOM, self.TOP)).round(1)

    def scale_points(self, series: Series) -> list[list[float]]:
        """In SVG coordinates. A line keeps one point per half pixel."""
        points = np.column_stack([self.scale_x(series.x), self.scale_y(series.y)])
        points = points[np.isfinite(points).all(axis=1)]
        if series.style in ("line", "bold"):
            points = points[np.diff(points // 0.5, axis=0, prepend=-1).any(axis=1)]
        return points.tolist()

    def _compute_ticks(self, values: list[Any]) -> dict[float, str]:
        """Round numbers that enclose `values`."""
        numbers = np.concatenate([np.asarray(part, float) for part in values])
        numbers = numbers[np.isfinite(numbers)]
        low, high = (numbers.min(), numbers.max()) if numbers.size else (0, 1)
        extent = max(high - low, 1e-3)
        power = 10.0 ** math.floor(math.log10(extent / 5))
        step = next(power * size for size in (1, 2, 5, 10) if power * size * 5.5 >= extent)
        if numbers.size and (numbers == numbers.round()).all():
            step = max(step, 1)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return {index * step: f"{index * step:g}" for index in range(first, last + 1)}


class UnitChart(Chart):
    """Both axes span 0 to 1."""

    def _compute_ticks(self, values: list[Any]) -> dict[float, str]:
        return {index / 5: f"{index / 5:g}" for index in range(6)}


def build_roc_chart(curves: list[Series], note: str) -> Chart:
    x_label = "False alarm rate (1 − specificity)"
    return UnitChart("ROC curves", x_label, "Sensitivity", [DIAGONAL, *curves], note)


def build_operating_point(metrics: Estimates, color: str) -> Series:
    specificity = np.array([metrics["specificity"]], float)
    return Series("", 1 - specificity, [metrics["sensitivity"]], color, "markers")
