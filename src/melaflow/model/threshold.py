"""Thresholds that reach a sensitivity with a stated confidence.

This is the Neyman-Pearson umbrella rule (Tong, Feng and Li, 2018). The sample size is the number
of groups, because the images of one lesion or patient are missed together.
"""

import math
from bisect import bisect_right

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from melaflow.dataset.groups import MIN_GROUPS
from melaflow.model.description import SensitivityGuarantee
from melaflow.settings import BlendSettings

_MAX_ADDITIONAL_GROUPS = 100_000
_SUFFICIENT_SENSITIVITY = 0.9
"""A source that can guarantee this limits the threshold of every higher target too. Leaving it out
there would let a higher target flag fewer images."""


def compute_sensitivity_bounds(weights: np.ndarray, size: float, confidence: float) -> np.ndarray:
    """Clopper-Pearson lower bounds on the sensitivity when the first 0, 1, ... images are missed.

    `size` is the number of independent cases that the weighted images amount to.
    """
    miss_counts = np.ceil(size * weights.cumsum() / weights.sum() - 1e-9)
    miss_counts = np.concatenate([[0], miss_counts])
    return np.nan_to_num(betaincinv(size - miss_counts, miss_counts + 1, 1 - confidence))


class MelanomaScores:
    """The sorted scores of validation melanomas, and the sensitivity bound at each one."""

    def __init__(self, scores: np.ndarray, groups: np.ndarray, confidence: float) -> None:
        order = np.argsort(scores, kind="stable")
        _, indices, sizes = np.unique(groups[order], return_inverse=True, return_counts=True)
        self.scores, self.group_count = scores[order], len(sizes)
        # The bound holds with groups weighted equally, and with images weighted equally, as in
        # reports. Groups of unequal size then amount to fewer cases: Kish's effective size.
        effective_size = len(scores) ** 2 / (sizes**2).sum()
        self._bounds = np.minimum(
            compute_sensitivity_bounds(1 / sizes[indices], len(sizes), confidence),
            compute_sensitivity_bounds(np.ones(len(scores)), effective_size, confidence),
        )

    def get_bound(self, threshold: float) -> float:
        """The sensitivity that `threshold` reaches with the confidence."""
        return float(self._bounds[np.searchsorted(self.scores, threshold)])

    def select_score(self, sensitivity: float) -> float:
        """The highest score that reaches `sensitivity` as a threshold. If none does, the lowest."""
        return float(self.scores[max(0, np.count_nonzero(self._bounds >= sensitivity) - 1)])


def count_additional_groups(groups: np.ndarray, settings: BlendSettings) -> int:
    """The further melanoma groups that would tighten the threshold of melanomas in `groups`.

    They allow it to promise target_sensitivity or, if it does already, to pass over one more.
    """
    _, sizes = np.unique(groups, return_counts=True)
    size = sizes.sum() ** 2 / (sizes**2).sum()

    def count_valid_thresholds(additional: int) -> int:
        total = size * (1 + additional / len(sizes))
        weights = np.ones(math.ceil(total))
        bounds = compute_sensitivity_bounds(weights, total, settings.sensitivity_confidence)
        return int(np.count_nonzero(bounds >= settings.target_sensitivity))

    current = count_valid_thresholds(0)
    counts = range(1, _MAX_ADDITIONAL_GROUPS)
    return 1 + bisect_right(counts, current, key=count_valid_thresholds)


def choose_threshold(
    scores: np.ndarray, table: pd.DataFrame, settings: BlendSettings
) -> tuple[float, list[SensitivityGuarantee]]:
    """The threshold for the rows of `table`, and its guarantee for all sources and for each one.

    Each source that is large enough to guarantee target_sensitivity gets it, as do all together.
    A deciding_source that is large enough sets the threshold alone. One that is too small has
    each of its melanomas flagged as well, as has a source that reaches _SUFFICIENT_SENSITIVITY.
    """
    target, deciding = settings.target_sensitivity, settings.deciding_source
    melanomas = table.assign(score=scores)[table["label"] == 1]
    # The key "" is all sources together.
    samples = {
        str(source): MelanomaScores(
            rows["score"].to_numpy(), rows["group"].to_numpy(str), settings.sensitivity_confidence
        )
        for source, rows in [("", melanomas), *melanomas.groupby("source")]
    }
    best_bounds = {name: sample.get_bound(-np.inf) for name, sample in samples.items()}
    if deciding and best_bounds.get(deciding, 0) >= target:
        samples = {deciding: samples[deciding]}
    candidates = {
        name: sample.select_score(target)
        for name, sample in samples.items()
        if name in ("", deciding) or best_bounds[name] >= min(target, _SUFFICIENT_SENSITIVITY)
    }
    limiting = min(candidates, key=candidates.__getitem__)
    # Halfway to the next lower score, so that rounding can't change a validation image's flag.
    lower = scores[scores < candidates[limiting]].max(initial=0)
    threshold = (candidates[limiting] + float(lower)) / 2

    source_sizes = table.groupby("source")["group"].nunique()
    return threshold, [
        SensitivityGuarantee(
            source=name,
            melanoma_groups=sample.group_count,
            sensitivity=min(target, sample.get_bound(threshold)),
            sets_threshold=name == limiting,
        )
        for name, sample in samples.items()
        # The only source equals "", and a source with fewer groups could identify a patient.
        if name in ("", deciding, limiting)
        or (len(source_sizes) > 1 and source_sizes[name] >= MIN_GROUPS)
    ]
