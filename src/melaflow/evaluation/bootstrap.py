"""95% intervals from a cluster bootstrap over groups, since a lesion's images are correlated."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from melaflow.dataset.groups import MIN_GROUPS
from melaflow.evaluation.metrics import METRICS, Percentile, Sample
from melaflow.evaluation.records import Estimates, Interval

RESAMPLE_COUNT = 2000
_MAX_BATCH_CELLS = 250_000  # Fits the CPU cache, and bounds memory.
_Z = 1.959964

Draws = dict[str, np.ndarray]
"""By key, a statistic on the original images, followed by its value on each resample."""


def resample_groups(statistic: Callable[[np.ndarray], Draws], groups: ArrayLike) -> Draws:
    """The draws of `statistic`, which maps (R, N) image weights to (R,) values by key.

    The resamples depend on `groups` alone, so two calls on the same images are paired.
    """
    names, group_indices = np.unique(np.asarray(groups), return_inverse=True)
    size = len(names)
    generator = np.random.default_rng(0)
    batch_size = max(1, _MAX_BATCH_CELLS // len(group_indices))
    batches = [statistic(np.ones((1, len(group_indices))))]
    for start in range(0, RESAMPLE_COUNT, batch_size):
        rows = min(batch_size, RESAMPLE_COUNT - start)
        indices = generator.integers(size, size=(rows, size)) + size * np.arange(rows)[:, None]
        counts = np.bincount(indices.ravel(), minlength=rows * size).reshape(rows, size)
        batches.append(statistic(counts.astype(float).take(group_indices, axis=1)))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def resample_model(rows: pd.DataFrame) -> Draws:
    """The draws of each metric that has an interval. `rows` has `Sample`'s columns, and group."""

    def compute_metrics(weights: np.ndarray) -> Draws:
        sample = Sample(rows, weights)
        return {key: metric.function(sample) for key, metric in METRICS.items() if metric.interval}

    return resample_groups(compute_metrics, rows["group"])


def count_minority_groups(rows: pd.DataFrame) -> int:
    """The number of groups in the class that has fewer."""
    return min(rows["group"][rows["label"] == label].nunique() for label in (0, 1))


def estimate_percentile_interval(draws: np.ndarray) -> Interval | None:
    """Over the resamples in which the statistic is defined."""
    defined = draws[1:][~np.isnan(draws[1:])]
    return tuple(np.quantile(defined, [0.025, 0.975]).tolist()) if len(defined) else None


def summarize_draws(draws: Draws, group_count: int) -> Estimates:
    """Each value with its percentile interval, unless `group_count` is too small for one.

    A value of 1 gets none either: all its resamples are 1, whatever the true value.
    """
    intervals = dict.fromkeys(draws)
    for key, values in draws.items():
        kind = METRICS[key].interval if key in METRICS else None
        min_groups = kind.min_groups if isinstance(kind, Percentile) else 0
        if group_count >= max(MIN_GROUPS, min_groups) and values[0] != 1:
            intervals[key] = estimate_percentile_interval(values)
    return Estimates(intervals=intervals, **{key: values[0] for key, values in draws.items()})


def summarize_difference(draws: Draws, baseline: Draws, group_count: int) -> Estimates:
    """The paired differences of two models that were resampled on the same images."""
    return summarize_draws({key: draws[key] - baseline[key] for key in draws}, group_count)


def estimate_wilson_interval(
    proportion: Callable[[np.ndarray], np.ndarray], groups: ArrayLike
) -> Interval | None:
    """Wilson's interval for `proportion(weights)`, at the bootstrap's effective sample size.

    A percentile interval would be 1 to 1 for five true positives out of five.
    """
    if not np.size(groups):
        return None
    draws = resample_groups(lambda weights: {"": proportion(weights)}, groups)[""]
    value, variance = float(draws[0]), float(draws.var())
    size: float = len(np.unique(np.asarray(groups)))
    if size >= MIN_GROUPS and variance > 1e-12:
        size = min(np.size(groups), value * (1 - value) / variance)
    center = (size * value + _Z**2 / 2) / (size + _Z**2)
    margin = _Z * math.sqrt(size * value * (1 - value) + _Z**2 / 4) / (size + _Z**2)
    return max(0.0, min(value, center - margin)), min(1.0, max(value, center + margin))
