"""Chooses among keeping a model, refitting its blend and fine-tuning it, by cross-validation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import log_expit

from melaflow.evaluation.operating_points import format_threshold_column
from melaflow.evaluation.records import Choice
from melaflow.evaluation.stratified import compare_aucs, select_comparable
from melaflow.model.decision_rule import Calibration, DecisionRule
from melaflow.model.network import Blend
from melaflow.model.predictions import merge_predictions
from melaflow.settings import BlendSettings

_SAME_RANKING: tuple[Choice, ...] = ("keep", "recalibrate")
_INTERVAL_IN_STANDARD_ERRORS = 3.92
_MARGIN = 0.5
"""In standard errors. With 50 melanomas, the usual gain of fine-tuning is under two of them."""


class Selection(NamedTuple):
    choice: Choice
    rule: DecisionRule


class NestedPredictions(NamedTuple):
    """`thresholds` has, for each row and each operating point, the threshold of the row's fold."""

    predictions: pd.DataFrame
    thresholds: pd.DataFrame


@dataclass(frozen=True)
class CandidateSelector:
    """`table` has the rows with a fold. `parent` and `tuned` come from `fine_tune_network`."""

    network: Blend
    parent_calibration: Calibration
    table: pd.DataFrame
    parent: np.ndarray
    tuned: np.ndarray | None
    settings: BlendSettings

    def select_final(self) -> Selection:
        """The choice and the rule of the model that is published, from all rows."""
        folds = self.table["fold"].to_numpy()
        tuned = None if self.tuned is None else self.tuned[folds, np.arange(len(folds))]
        return self._select_candidate(np.full(len(folds), True), tuned)

    def predict_nested(self) -> NestedPredictions:
        """Each fold's predictions, by the whole selection repeated without that fold."""
        parts, thresholds = [], []
        for fold in self.table["fold"].unique():
            is_reported = (self.table["fold"] == fold).to_numpy()
            tuned = None if self.tuned is None else self.tuned[fold]
            choice, rule = self._select_candidate(~is_reported, tuned)
            logits = tuned if tuned is not None and choice == "fine_tune" else self.parent
            parts.append(rule.predict_rows(logits[is_reported], self.table[is_reported]))
            columns = {format_threshold_column(p): p.threshold for p in rule.operating_points}
            thresholds.append(pd.DataFrame(columns, self.table.index[is_reported]))
        return NestedPredictions(merge_predictions(parts), pd.concat(thresholds))

    def _select_candidate(self, mask: np.ndarray, tuned: np.ndarray | None) -> Selection:
        """A candidate that changes the ranking must gain more than _MARGIN standard errors of AUC.

        The highest such AUC wins. Without one, the log loss decides whether to recalibrate.
        """
        table, parent = self.table[mask], self.parent[mask]
        logits: dict[Choice, np.ndarray] = {"keep": parent, "recalibrate": parent, "refit": parent}
        if tuned is not None:
            logits["fine_tune"] = tuned[mask]
        labels, folds = table["label"].to_numpy(), table["fold"].to_numpy()

        def fit_calibration(choice: Choice, rows: np.ndarray) -> Calibration:
            if choice == "keep":
                return self.parent_calibration
            if choice == "recalibrate":
                return self.parent_calibration.rescale(parent[rows], labels[rows])
            return Calibration.fit(self.network, logits[choice][rows], labels[rows], True)

        scores = {choice: np.empty(len(table)) for choice in logits}
        for choice, values in scores.items():
            for is_scored in folds == np.unique(folds)[:, None]:
                calibration = fit_calibration(choice, ~is_scored)
                values[is_scored] = calibration.compute_logits(logits[choice][is_scored])[:, -1]
        aucs = _find_gains(table, scores)
        if aucs:
            best = max(aucs, key=aucs.__getitem__)
        else:
            losses = {c: -log_expit((2 * labels - 1) * scores[c]).mean() for c in _SAME_RANKING}
            best = min(losses, key=losses.__getitem__)
        calibration = fit_calibration(best, np.full(len(table), True))
        return Selection(best, DecisionRule.fit(calibration, logits[best], table, self.settings))


def _find_gains(table: pd.DataFrame, scores: dict[Choice, np.ndarray]) -> dict[Choice, float]:
    """The AUCs of the candidates that beat the parent, within sources and within folds."""
    strata = table.groupby(["source", "fold"]).ngroup().astype(str)
    cases = select_comparable(table.assign(source=strata).reset_index(drop=True))
    aucs = {}
    for choice, values in scores.items():
        if choice not in _SAME_RANKING and len(cases):
            comparison, _ = compare_aucs(cases, values[cases.index], scores["keep"][cases.index])
            low, high = comparison.interval
            if comparison.difference > _MARGIN * (high - low) / _INTERVAL_IN_STANDARD_ERRORS + 1e-9:
                aucs[choice] = comparison.auc
    return aucs
