"""Tuning the GRU's hyperparameters by cross-validation on train's holdout."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from melaflow import events
from melaflow.iaoedtt import aoa, gru
from melaflow.iaoedtt.folds import FOLD_COUNT, compute_balanced_log_loss

_AUDIT_FOLD = FOLD_COUNT - 1
_CANDIDATE_BATCH_SIZE = 24


@dataclass(frozen=True)
class GruTuner:
    """The searches use all folds but the last, on which their best points are then compared."""

    sequences: Tensor
    base_logits: Tensor
    labels: Tensor
    folds: Tensor
    seed: int

    def train(self, points: np.ndarray, rows: Tensor) -> tuple[Tensor, Tensor]:
        candidates = [gru.Candidate.from_point(point) for point in points]
        return gru.train_population(
            candidates, rows, self.sequences, self.base_logits, self.labels, self.seed
        )

    def compute_held_out_logits(self, points: np.ndarray, rows: Tensor, scored: Tensor) -> Tensor:
        """(P, N) logits: on each mask of `scored`, from a model trained on that one of `rows`."""
        parameters, units = self.train(points, rows)
        logits = self.base_logits.repeat(len(points), 1)
        for fold, mask in enumerate(scored):
            sequences = self.sequences[mask].expand(len(points), -1, -1, -1)
            models = slice(fold, None, len(rows))
            logits[:, mask] = gru.compute_logits(
                parameters[models], units[models], sequences, self.base_logits[mask]
            )
        return logits

    def compute_costs(self, points: np.ndarray) -> np.ndarray:
        searched = self.folds != _AUDIT_FOLD
        scored = self.folds == torch.arange(_AUDIT_FOLD, device=self.folds.device)[:, None]
        logits = self.compute_held_out_logits(points, searched & ~scored, scored)
        return compute_balanced_log_loss(logits, self.labels, searched).cpu().numpy()

    def search(
        self, name: str, optimiser: Callable[..., aoa.Trials], budget: int
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The best point that `optimiser` finds, and the record of its search."""
        with events.track_progress(f"Tuning the GRU by {name}", budget) as advance:

            def compute_costs(points: np.ndarray) -> np.ndarray:
                costs: list[float] = []
                for batch in batched(points, _CANDIDATE_BATCH_SIZE):
                    costs.extend(self.compute_costs(np.array(batch)))
                    advance(len(batch))
                return np.array(costs)

            trials = optimiser(compute_costs, 4, budget, self.seed)
        audited = self.folds == _AUDIT_FOLD
        logits = self.compute_held_out_logits(trials.best[None], ~audited[None], audited[None])
        logits, labels = logits[0, audited], self.labels[audited]
        has_both_classes = 0 < labels.sum() < len(labels)
        return trials.best, {
            "best_so_far": trials.best_so_far,
            "parameters": asdict(gru.Candidate.from_point(trials.best)),
            "audit_log_loss": float(compute_balanced_log_loss(logits, labels)),
            "audit_auc": roc_auc_score(labels.cpu(), logits.cpu()) if has_both_classes else None,
        }
