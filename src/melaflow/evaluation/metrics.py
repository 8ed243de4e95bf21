"""Classification and segmentation metrics. An undefined value is NaN.

A metric is one entry of `METRICS`, from which metrics.json, the intervals, the pages, the terminal
and the KFP dashboard derive. scikit-learn has no batched sample weights, and importing it would
slow down publish and `compare`, so only the tests use it, as the reference.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from pandas import DataFrame

PAPER_SENSITIVITY = 0.942
"""The sensitivity at which the CovD paper reports its best specificity."""
ROC_SPECIFICITY = f"specificity_at_sensitivity_{PAPER_SENSITIVITY}"
ISIC_JACCARD_THRESHOLD = 0.65


class Sample:
    """R weightings of N images, so that a metric computes R bootstrap resamples in one call.

    `rows` has the columns label, probability and flagged. `weights` is (R, N): how often each
    image counts, by default once. The counts, from `tp` to `negatives`, are (R,).
    """

    def __init__(self, rows: "DataFrame | dict", weights: np.ndarray | None = None) -> None:
        self.labels = labels = np.asarray(rows["label"], bool)
        self.flagged = flagged = np.asarray(rows["flagged"], bool)
        self.scores = np.asarray(rows["probability"], float)
        self.weights = np.ones((1, len(labels))) if weights is None else weights
        cells = [labels & flagged, labels & ~flagged, ~labels & flagged, ~labels & ~flagged]
        self.tp, self.fn, self.fp, self.tn = np.array(cells, float) @ self.weights.T
        self.positives, self.negatives = self.tp + self.fn, self.fp + self.tn

    @cached_property
    def sweep(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(R, T) each: true positives, false positives, and false positives without ties.

        Sensitivity changes only at a melanoma's score, so those are the T thresholds, descending.
        """
        thresholds = np.unique(self.scores[self.labels])[::-1]
        tp, _ = self.count_above(thresholds, self.labels)
        return tp, *self.count_above(thresholds, ~self.labels)

    def count_above(self, levels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weighted counts of the images in `mask` with a score >= and > each of `levels`."""
        order = np.flatnonzero(mask)[np.argsort(-self.scores[mask])]
        totals = np.zeros((len(self.weights), len(order) + 1))
        np.cumsum(self.weights.take(order, axis=1), axis=1, out=totals[:, 1:])
        inclusive = np.searchsorted(-self.scores[order], -levels, side="right")
        exclusive = np.searchsorted(-self.scores[order], -levels, side="left")
        return totals.take(inclusive, axis=1), totals.take(exclusive, axis=1)


@dataclass(frozen=True)
class Percentile:
    """The bootstrap's percentile interval. Each class needs `min_groups`, and `MIN_GROUPS`."""

    min_groups: int = 0


@dataclass(frozen=True)
class Wilson:
    """Wilson's interval, for a proportion of the images that the mask `denominator` selects."""

    denominator: Callable[[Sample], np.ndarray]


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    function: Callable[[Sample], np.ndarray]
    interval: Percentile | Wilson | None = Percentile()
    uses_threshold: bool = True

    def compute(self, rows: "DataFrame", weights: np.ndarray) -> np.ndarray:
        return self.function(Sample(rows, weights))


def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Elementwise, with NaN where `denominator` is zero."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _compute_auc(sample: Sample) -> np.ndarray:
    """The area under the ROC curve. A tie counts a half."""
    tp, fp, fp_without_ties = sample.sweep
    discordant_pairs = (np.diff(tp, prepend=0) * (fp + fp_without_ties)).sum(axis=1) / 2
    return 1 - divide(discordant_pairs, sample.positives * sample.negatives)


def _compute_average_precision(sample: Sample) -> np.ndarray:
    tp, fp, _ = sample.sweep
    precision_sum = (np.diff(tp, prepend=0) * tp / np.maximum(tp + fp, 1)).sum(axis=1)
    return divide(precision_sum * sample.negatives, sample.positives * sample.negatives)


def _compute_roc_specificity(sample: Sample) -> np.ndarray:
    tp, fp, _ = sample.sweep
    is_reached = tp >= PAPER_SENSITIVITY * sample.positives[:, None] - 1e-9
    min_fp = fp.min(axis=1, where=is_reached, initial=sample.negatives.max())
    return 1 - divide(min_fp * sample.positives, sample.positives * sample.negatives)


def _compute_mcc(sample: Sample) -> np.ndarray:
    tp, fn, fp, tn = sample.tp, sample.fn, sample.fp, sample.tn
    return divide(tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)))


def _compute_calibration_error(sample: Sample) -> np.ndarray:
    """The gap between predicted and observed melanoma rates, averaged over the images' bins."""
    bins, errors = assign_calibration_bins(sample.scores), sample.scores - sample.labels
    return np.array([abs(np.bincount(bins, errors * w)).sum() / w.sum() for w in sample.weights])


_DEFINITIONS = [
    Metric("auc", "AUC", _compute_auc, uses_threshold=False),
    Metric(
        "sensitivity",
        "Sensitivity",
        lambda sample: divide(sample.tp, sample.positives),
        Wilson(lambda sample: sample.labels),
    ),
    Metric(
        "specificity",
        "Specificity",
        lambda sample: divide(sample.tn, sample.negatives),
        Wilson(lambda sample: ~sample.labels),
    ),
    Metric(
        "accuracy",
        "Accuracy",
        lambda sample: divide(sample.tp + sample.tn, sample.positives + sample.negatives),
        Wilson(lambda sample: np.ones_like(sample.labels)),
    ),
    Metric(
        "precision",
        "Precision",
        lambda sample: divide(sample.tp, sample.tp + sample.fp),
        Wilson(lambda sample: sample.flagged),
    ),
    Metric("f_score", "F-score", lambda s: divide(2 * s.tp, 2 * s.tp + s.fp + s.fn)),
    Metric("mcc", "MCC", _compute_mcc),
    Metric(
        "average_precision", "Average precision", _compute_average_precision, uses_threshold=False
    ),
    Metric(
        ROC_SPECIFICITY,
        f"ROC specificity at sensitivity {PAPER_SENSITIVITY}",
        _compute_roc_specificity,
        # With fewer groups, over 2.5% of test sets have no melanoma beyond that sensitivity.
        Percentile(min_groups=math.ceil(math.log(0.025, PAPER_SENSITIVITY))),
        uses_threshold=False,
    ),
    Metric(
        "expected_calibration_error",
        "Calibration error",
        _compute_calibration_error,
        interval=None,
        uses_threshold=False,
    ),
]
METRICS = {metric.key: metric for metric in _DEFINITIONS}


def compute_auc(labels: ArrayLike, scores: ArrayLike) -> float:
    return _compute_auc(Sample({"label": labels, "probability": scores, "flagged": False})).item()


def compute_curves(rows: "DataFrame") -> dict[str, np.ndarray]:
    """The ROC and precision-recall curves, from (0, 0), with a point for each distinct score."""
    sample = Sample(rows)
    levels = np.append(np.inf, np.unique(sample.scores)[::-1])
    tp, fp = (sample.count_above(levels, mask)[0][0] for mask in (sample.labels, ~sample.labels))
    rates = {"fpr": fp / fp[-1], "tpr": tp / tp[-1], "precision": divide(tp, tp + fp)}
    return rates | {"threshold": levels.clip(max=1)}


def assign_calibration_bins(probabilities: ArrayLike) -> np.ndarray:
    """The index of each probability among ten bins of equal width."""
    return np.minimum((np.asarray(probabilities, float) * 10).astype(int), 9)


def compute_mask_metrics(truth: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """Per image, for two (N, S, S) arrays of 0 and 1. Two empty masks score 1."""
    intersection = np.logical_and(truth, predicted).sum(axis=(1, 2))
    union = np.logical_or(truth, predicted).sum(axis=(1, 2))
    jaccard = np.nan_to_num(divide(intersection, union), nan=1)
    return {
        "dice": 2 * jaccard / (1 + jaccard),
        "jaccard": jaccard,
        "thresholded_jaccard": np.where(jaccard < ISIC_JACCARD_THRESHOLD, 0, jaccard),
    }
