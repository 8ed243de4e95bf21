"""Metrics within sources, by which the gate and `compare` both judge a model.

Sources differ in appearance and in prevalence, so a pooled metric rewards recognizing the clinic.
Here each metric is computed within each source, and averaged with weights by melanoma images. For
the AUC, that is the covariate-adjusted AUC of Janes and Pepe (2009).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from melaflow.dataset.groups import MIN_GROUPS
from melaflow.dataset.provenance import name_groups_by_content
from melaflow.evaluation import bootstrap
from melaflow.evaluation.metrics import METRICS, Sample
from melaflow.settings import GateSettings

_MEAN = ""


@dataclass(frozen=True)
class AucComparison:
    """Two models' AUCs on the same images, and the 95% interval of `auc` minus `baseline_auc`."""

    auc: float
    baseline_auc: float
    interval: tuple[float, float]
    group_count: int
    """The number of groups in the minority class."""

    @property
    def difference(self) -> float:
        return self.auc - self.baseline_auc

    def swap_models(self) -> "AucComparison":
        low, high = self.interval
        return AucComparison(self.baseline_auc, self.auc, (-high, -low), self.group_count)

    def is_regression(self, settings: GateSettings) -> bool:
        """Whether the loss exceeds auc_margin. With few groups, its whole interval must."""
        gain = self.difference if self.group_count >= settings.min_melanomas else self.interval[1]
        return -gain > settings.auc_margin + 1e-12


AucComparisons = tuple[AucComparison, dict[str, AucComparison]]
"""The stratified comparison, and that within each source that has enough groups for one."""


def select_comparable(cases: pd.DataFrame) -> pd.DataFrame:
    """The distinct images of the sources that have both classes. The others have no AUC."""
    cases = cases.drop_duplicates("content_hash")
    return cases[cases.groupby("source")["label"].transform("nunique") == 2]


def compute_stratified_metrics(cases: pd.DataFrame) -> dict[str, float]:
    """AUC, sensitivity and specificity, from the columns source, label, probability and flagged."""
    weights = np.ones((1, len(cases)))
    means = {key: _stratify_metric(key, cases)(weights)[_MEAN] for key in ("auc", "specificity")}
    means["sensitivity"] = METRICS["sensitivity"].compute(cases, weights)
    return {key: mean.item() for key, mean in means.items()}


def compare_aucs(
    cases: pd.DataFrame, scores: ArrayLike, baseline_scores: ArrayLike
) -> AucComparisons:
    """`cases` has source, label, group and content_hash, and both classes in each source."""
    # The resamples depend on the groups' names, which differ between a run's files.
    cases = cases.assign(group=name_groups_by_content(cases).to_numpy(str), flagged=False)
    aucs, baseline = (
        bootstrap.resample_groups(_stratify_metric("auc", rows), rows["group"])
        for rows in (cases.assign(probability=np.asarray(s)) for s in (scores, baseline_scores))
    )
    comparisons = {
        name: AucComparison(
            float(aucs[name][0]),
            float(baseline[name][0]),
            bootstrap.estimate_percentile_interval(aucs[name] - baseline[name]) or (np.nan, np.nan),
            bootstrap.count_minority_groups(rows),
        )
        for name, rows in [(_MEAN, cases), *cases.groupby("source")]
    }
    overall = comparisons.pop(_MEAN)
    return overall, {name: c for name, c in comparisons.items() if c.group_count >= MIN_GROUPS}


def _stratify_metric(key: str, cases: pd.DataFrame) -> Callable[[np.ndarray], bootstrap.Draws]:
    """A statistic with the metric in each source, and its mean over those where it is defined."""
    sources = {name: (cases.iloc[i], i) for name, i in cases.groupby("source").indices.items()}

    def compute_statistic(weights: np.ndarray) -> bootstrap.Draws:
        samples = [Sample(rows, weights[:, indices]) for rows, indices in sources.values()]
        values = [METRICS[key].function(sample) for sample in samples]
        mean = np.ma.average(np.ma.masked_invalid(values), 0, [s.positives for s in samples])
        return dict(zip(sources, values, strict=True)) | {_MEAN: mean.filled(np.nan)}

    return compute_statistic
