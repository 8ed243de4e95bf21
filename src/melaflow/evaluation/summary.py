"""Computes the contents of metrics.json from predictions and the cases' metadata."""

import math
from functools import partial

import numpy as np
import pandas as pd

from melaflow.dataset.groups import MIN_GROUPS
from melaflow.dataset.ingest import count_cases
from melaflow.evaluation import bootstrap, metrics
from melaflow.evaluation.records import ClassifierMetrics, Metrics, SubgroupMetrics, SubsetEstimates
from melaflow.evaluation.target import assess_target
from melaflow.model.description import ModelDescription

_AGE_EDGES = [0, 30, 45, 60, 75, math.inf]
_AGE_BANDS = ["under 30", "30 to 44", "45 to 59", "60 to 74", "75 and over"]
_MAX_SUBGROUPS = 20  # A free-text site column can have as many values as rows.
_MERGED_NAME = "all the rarer ones"


def summarize_predictions(
    cases: pd.DataFrame, predictions: pd.DataFrame, model: ModelDescription
) -> Metrics:
    """Every model's metrics, and the final model's within each subgroup and diagnosis."""
    cases = cases.assign(group=pd.factorize(cases["group"], sort=True)[0])
    scored = {
        str(name): cases.assign(**rows[["probability", "flagged"]].set_axis(cases.index))
        for name, rows in predictions.groupby("model", sort=False)
    }
    final = scored["final"]
    summary = Metrics(
        **dict(count_cases(cases)),
        model=model.model_dump(),
        models={
            name: dict(compute_model_metrics(rows))
            | {"auc_by_source": _compute_auc_by_source(rows), "threshold": model.thresholds[name]}
            for name, rows in scored.items()
        },
        subgroups={
            attribute: _compute_metrics_by_subgroup(final, values)
            for attribute, values in _assign_subgroups(final).items()
        },
        diagnoses={
            str(name): estimate_proportion(rows, "flagged", "flagged")
            for name, rows in final[final["label"] == 0].groupby("diagnosis", observed=True)
        },
        calibration=[
            estimate_proportion(rows, "label", "observed", predicted=rows["probability"].mean())
            for _, rows in final.groupby(metrics.assign_calibration_bins(final["probability"]))
        ],
        segmentation=_compute_segmentation_metrics(cases),
        unfamiliar=cases["unfamiliar"].sum(),
    )
    summary.target_status = assess_target(summary.headline, model)
    return summary


def compute_subgroup_metrics(rows: pd.DataFrame) -> SubgroupMetrics:
    return SubgroupMetrics(**count_cases(rows), **dict(compute_model_metrics(rows)))


def compute_metrics_by_source(rows: pd.DataFrame) -> dict[str, SubgroupMetrics]:
    return _compute_metrics_by_subgroup(rows, _merge_small_subgroups(rows["source"], rows["group"]))


def _compute_metrics_by_subgroup(
    rows: pd.DataFrame, values: pd.Series
) -> dict[str, SubgroupMetrics]:
    groups = rows.groupby(values, observed=True)
    return {str(name): compute_subgroup_metrics(subset) for name, subset in groups}


def compute_model_metrics(rows: pd.DataFrame) -> ClassifierMetrics:
    """The metrics of one model, from the columns label, probability, flagged and group."""
    sample, draws = metrics.Sample(rows), bootstrap.resample_model(rows)
    intervals = bootstrap.summarize_draws(draws, bootstrap.count_minority_groups(rows)).intervals
    for key, metric in metrics.METRICS.items():
        if isinstance(metric.interval, metrics.Wilson):
            subset = rows[metric.interval.denominator(sample)]
            proportion = partial(metric.compute, subset)
            intervals[key] = bootstrap.estimate_wilson_interval(proportion, subset["group"])
    return ClassifierMetrics(
        **{key: metric.function(sample).item() for key, metric in metrics.METRICS.items()},
        intervals=intervals,
        true_positives=sample.tp.item(),
        false_negatives=sample.fn.item(),
        false_positives=sample.fp.item(),
        true_negatives=sample.tn.item(),
    )


def estimate_proportion(
    rows: pd.DataFrame, column: str, key: str, **extra: float
) -> SubsetEstimates:
    """The mean of the boolean `column` with Wilson's interval, stored under `key`."""
    values = rows[column].to_numpy(float)
    interval = bootstrap.estimate_wilson_interval(partial(_compute_mean, values), rows["group"])
    extra[key] = values.mean()
    return SubsetEstimates(images=len(rows), intervals={key: interval}, **extra)


def _compute_segmentation_metrics(cases: pd.DataFrame) -> SubsetEstimates | None:
    """Means over the images that have both a predicted and a true mask."""
    if "dice" not in cases or not cases["has_mask"].any():
        return None
    rows, keys = cases[cases["has_mask"]], ("dice", "jaccard", "thresholded_jaccard")
    draws = bootstrap.resample_groups(
        lambda weights: {key: _compute_mean(rows[key].to_numpy(), weights) for key in keys},
        rows["group"],
    )
    estimates = bootstrap.summarize_draws(draws, rows["group"].nunique())
    return SubsetEstimates(images=len(rows), **dict(estimates))


def _compute_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights @ values / weights.sum(axis=1)


def _compute_auc_by_source(rows: pd.DataFrame) -> dict[str, float]:
    return {
        str(source): metrics.compute_auc(subset["label"], subset["probability"])
        for source, subset in rows.groupby(_merge_small_subgroups(rows["source"], rows["group"]))
    }


def _assign_subgroups(cases: pd.DataFrame) -> dict[str, pd.Series]:
    """By attribute, every case's subgroup, or NaN for none."""
    ages = pd.cut(cases["age"], _AGE_EDGES, labels=_AGE_BANDS, right=False)
    columns = {
        "source": cases["source"],
        "confirmation": cases["histology"].map({True: "histology"}),
        "sex": cases["sex"],
        "age": ages.cat.add_categories("unknown").fillna("unknown"),
        "site": cases["site"],
    }
    return {key: _merge_small_subgroups(values, cases["group"]) for key, values in columns.items()}


def _merge_small_subgroups(values: pd.Series, groups: pd.Series) -> pd.Series:
    """Small subgroups could identify patients. They become one, or NaN if still too small."""
    values = values.astype("category")
    sizes = groups.groupby(values).nunique().nlargest(_MAX_SUBGROUPS)
    is_small = values.notna() & ~values.isin(sizes.index[sizes >= MIN_GROUPS])
    merged = _MERGED_NAME if groups[is_small].nunique() >= MIN_GROUPS else None
    categories = values.cat.categories.union([_MERGED_NAME], sort=False)
    return values.cat.set_categories(categories).mask(is_small, merged)
