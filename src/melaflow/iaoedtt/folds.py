"""Grouped cross-validation on train's holdout, and the loss that the stackers minimise."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

FOLD_COUNT = 4


def assign_folds(table: pd.DataFrame, seed: int) -> Tensor:
    """Each row's fold. Whole groups are assigned round-robin, those with melanoma first."""
    groups = table.groupby("group")["label"].max().sample(frac=1, random_state=seed)
    ordered = groups.sort_values(ascending=False, kind="stable").index
    return torch.from_numpy(np.asarray(ordered.get_indexer(table["group"])) % FOLD_COUNT)


def compute_balanced_weights(labels: Tensor, rows: Tensor) -> Tensor:
    """Weights over (..., N) masks of rows that give each class one half."""
    positive, negative = rows * labels, rows * (1 - labels)
    return (
        positive / positive.sum(-1, keepdim=True).clamp(min=1)
        + negative / negative.sum(-1, keepdim=True).clamp(min=1)
    ) / 2


def compute_balanced_log_loss(logits: Tensor, labels: Tensor, rows: Tensor | None = None) -> Tensor:
    """The loss of (..., N) logits on the masked rows, with the two classes weighted equally."""
    losses = F.binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="none")
    weights = compute_balanced_weights(labels, torch.ones_like(labels) if rows is None else rows)
    return (losses * weights).sum(-1)
