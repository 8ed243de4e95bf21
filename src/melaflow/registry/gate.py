"""The promotion gate, which decides whether a run replaces the champion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from melaflow.evaluation import stratified
from melaflow.records import AucFigures, Decision
from melaflow.settings import GateSettings

_FLOOR_TITLES = {"auc": "AUC{}", "sensitivity": "sensitivity", "specificity": "specificity{}"}


@dataclass(frozen=True)
class ChampionBaseline:
    """The gate's interface to the champion. Both functions take rows of the test table."""

    name: str
    held: bool
    has_seen: Callable[[pd.DataFrame], np.ndarray]
    score: Callable[[pd.DataFrame], np.ndarray]


def decide_promotion(
    cases: pd.DataFrame,
    champion: ChampionBaseline | None,
    settings: GateSettings,
    images: str = "test images",
) -> Decision:
    """The verdict, its reason and the figures behind it, all of them aggregates.

    `cases` is the test table with current labels, and the challenger's `probability` and `flagged`.
    """
    source = settings.deciding_source
    figures: dict[str, Any] = {"champion": champion and champion.name, "source": source or None}

    def build_decision(verdict: str, reason: str) -> Decision:
        return Decision.model_validate({"verdict": verdict, "reason": reason, **figures})

    if source:
        cases = cases[cases["source"] == source]
    images = f"{images} from {source}" if source else images
    if shortage := _describe_shortage(cases, settings):
        return build_decision("inconclusive", f"The {images} hold {shortage}")
    within = " within sources" if cases["source"].nunique() > 1 else ""
    figures |= stratified.compute_stratified_metrics(cases)
    values, failures = [], []
    for name, title in _FLOOR_TITLES.items():
        title, value = title.format(within), figures[name]
        values.append(f"{title} {value:.3f}")
        if value < (floor := getattr(settings, f"min_{name}")):
            failures.append(f"its {title} of {value:.3f} is below min_{name}={floor:g}")
    if failures:
        return build_decision("rejected", f"On the {images}, {' and '.join(failures)}.")
    if champion is None:
        summary = ", ".join(values)
        reason = f"There was no champion, and it clears the floors on the {images}: {summary}."
        return build_decision("promoted", reason)

    is_seen = champion.has_seen(cases)
    cases, seen_count = cases[~is_seen], int(is_seen.sum())
    figures |= {"images": len(cases), "left_out_as_seen": seen_count}
    images = f"{len(cases):,} {images} that neither model has seen"
    if seen_count:
        images += f" ({seen_count:,} left out)"
    if shortage := _describe_shortage(cases, settings):
        return build_decision("inconclusive", f"The {images} hold {shortage}")
    cases = stratified.select_comparable(cases)
    overall, by_source = stratified.compare_aucs(cases, cases["probability"], champion.score(cases))
    difference, (low, high) = overall.difference, overall.interval
    figures |= _build_figures(overall).model_dump()
    figures["by_source"] = {name: _build_figures(each) for name, each in by_source.items()}
    comparison = (
        f"On the {images}, its AUC{within} is {overall.auc:.3f} against "
        f"{overall.baseline_auc:.3f} for the champion, {champion.name}: a difference of "
        f"{difference:+z.3f} (95% interval {low:+z.3f} to {high:+z.3f})."
    )
    margin = f"auc_margin={settings.auc_margin:g}"
    if difference <= 1e-12:  # equal but for rounding
        return build_decision("rejected", f"{comparison} That is no gain.")
    regressions = [
        f"{name} ({each.auc:.3f} against {each.baseline_auc:.3f})"
        for name, each in by_source.items()
        if each.is_regression(settings)
    ]
    if regressions:
        reason = f"It is ahead on average, but worse on {' and '.join(regressions)}"
        return build_decision("rejected", f"{comparison} {reason}, by more than {margin} allows.")
    if low < -settings.auc_margin:
        reason = (
            f"It is ahead, but that may be chance: it could be as much as {-low:.3f} behind, and "
            f"only {margin} is allowed. More test melanomas would narrow the interval."
        )
        return build_decision("rejected", f"{comparison} {reason}")
    if champion.held:
        hold = "the champion is held until `melaflow promote --release`"
        return build_decision("held", f"{comparison} It would have won, but {hold}.")
    reason = "beyond chance" if low > 0 else f"and at worst behind by no more than {margin}"
    return build_decision("promoted", f"{comparison} It is ahead {reason}.")


def _build_figures(comparison: stratified.AucComparison) -> AucFigures:
    return AucFigures(
        challenger_auc=comparison.auc,
        champion_auc=comparison.baseline_auc,
        difference=comparison.difference,
        interval=comparison.interval,
        groups=comparison.group_count,
    )


def _describe_shortage(cases: pd.DataFrame, settings: GateSettings) -> str:
    """The end of a sentence that names a class with fewer than min_melanomas groups, or ""."""
    comparable = stratified.select_comparable(cases)
    for rows, where in ((cases, ""), (comparable, " in sources that have both classes")):
        for label, kind in ((1, "melanoma"), (0, "other diagnoses")):
            group_count = rows["group"][rows["label"] == label].nunique()
            if group_count < settings.min_melanomas:
                return (
                    f"too few groups with {kind}{where} to decide: {group_count}, where "
                    f"min_melanomas={settings.min_melanomas}."
                )
    return ""
