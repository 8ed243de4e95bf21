"""What the final model would catch and flag at the thresholds of other target sensitivities."""

from dataclasses import dataclass

import pandas as pd

from melaflow.evaluation.records import Estimates, Metrics
from melaflow.evaluation.summary import estimate_proportion
from melaflow.model.description import OperatingPoint


@dataclass(frozen=True)
class MeasuredPoint:
    """`estimates` has sensitivity and specificity, where they are defined."""

    point: OperatingPoint
    estimates: Estimates
    miss_count: int


def format_threshold_column(point: OperatingPoint) -> str:
    """The column of an adapted run's cases with the threshold that was fitted without each one."""
    return f"threshold_at_{point.target_sensitivity}"


def measure_operating_points(cases: pd.DataFrame, metrics: Metrics) -> list[MeasuredPoint]:
    """On the images of `metrics.headline`. `cases` has the final probability and flag."""
    model = metrics.model
    if not model.operating_points:
        return []
    current = OperatingPoint(
        target_sensitivity=model.target_sensitivity, threshold=metrics.final.threshold
    )
    points = {point.target_sensitivity: point for point in [*model.operating_points, current]}
    measured = []
    for _, point in sorted(points.items()):
        rows = cases
        if point is not current:
            column = format_threshold_column(point)
            thresholds = cases[column] if metrics.adaptation else point.threshold
            rows = cases.assign(flagged=cases["probability"] >= thresholds)
        if metrics.headline_source:
            rows = rows[rows["source"] == metrics.headline_source]
        measured.append(_measure_point(point, rows))
    return measured


def _measure_point(point: OperatingPoint, rows: pd.DataFrame) -> MeasuredPoint:
    rows = rows.assign(is_correct=rows["flagged"] == (rows["label"] == 1))
    values, intervals = {}, {}
    for key, label in (("sensitivity", 1), ("specificity", 0)):
        if not (subset := rows[rows["label"] == label]).empty:
            share = estimate_proportion(subset, "is_correct", key)
            values[key], intervals[key] = share[key], share.intervals[key]
    miss_count = int(((rows["label"] == 1) & ~rows["flagged"]).sum())
    return MeasuredPoint(point, Estimates(intervals=intervals, **values), miss_count)
