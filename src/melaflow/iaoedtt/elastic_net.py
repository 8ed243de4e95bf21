"""Elastic-net logistic regression: the IAOEDTT-MC paper's Eq. 12, with a logistic loss.

Every fold and penalty is solved at once, by FISTA on the training device.
"""

import math

import torch
from torch import Tensor, nn

from melaflow.iaoedtt.folds import FOLD_COUNT, compute_balanced_log_loss, compute_balanced_weights

PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01)
L1_RATIO = 0.05
"""Eq. 12's α. Network features are many and correlated, which suits a mostly ridge penalty."""


def solve_elastic_net(
    features: Tensor, labels: Tensor, weights: Tensor, penalties: Tensor, iterations: int = 400
) -> tuple[Tensor, Tensor]:
    """(M, d) coefficients and (M,) intercepts of M problems over the same (N, d) features.

    Problem m minimises Σᵢ weights[m, i]·lossᵢ + penalties[m]·Σⱼ (α|βⱼ| + (1 − α)βⱼ²).
    """
    design = torch.cat([features, torch.ones_like(features[:, :1])], 1)
    penalised = torch.ones_like(design[0])
    penalised[-1] = 0
    # The step is one over the loss's largest curvature, found by power iteration.
    direction = torch.ones_like(penalised).expand(len(weights), -1).cumsum(1).sin()
    for _ in range(30):
        direction = (nn.functional.normalize(direction) @ design.T * weights) @ design
    step = 1 / (1.1 * direction.norm(dim=1, keepdim=True) / 4)
    strength = step * penalties[:, None] * penalised
    threshold, shrink = strength * L1_RATIO, 1 + 2 * strength * (1 - L1_RATIO)

    beta = lookahead = torch.zeros_like(strength)
    momentum = 1.0
    for _ in range(iterations):
        residuals = (lookahead @ design.T).sigmoid() - labels
        moved = lookahead - step * ((residuals * weights) @ design)
        previous, beta = beta, (moved - moved.clamp(-threshold, threshold)) / shrink
        before, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        lookahead = beta + (before - 1) / momentum * (beta - previous)
    return beta[:, :-1], beta[:, -1]


def fit_elastic_net(layer: nn.Linear, features: Tensor, labels: Tensor, folds: Tensor) -> Tensor:
    """Set `layer` to the fit whose penalty cross-validates best. Returns out-of-fold logits."""
    std, mean = torch.std_mean(features, 0)
    # The floor keeps a feature that is nearly constant on these rows from being huge on others.
    std = std + 0.1 * std.mean() + 1e-6
    standardized = (features - mean) / std
    # One problem leaves out each fold, and the last leaves out none.
    train_masks = folds != torch.arange(FOLD_COUNT + 1, device=folds.device)[:, None]
    weights = compute_balanced_weights(labels, train_masks).repeat(len(PENALTIES), 1)
    penalties = features.new_tensor(PENALTIES).repeat_interleave(FOLD_COUNT + 1)
    beta, intercept = solve_elastic_net(standardized, labels, weights, penalties)
    logits = (beta @ standardized.T + intercept[:, None]).unflatten(0, (len(PENALTIES), -1))
    out_of_fold = logits[:, folds, torch.arange(len(folds), device=folds.device)]
    best = int(compute_balanced_log_loss(out_of_fold, labels).argmin())
    full_fit = best * (FOLD_COUNT + 1) + FOLD_COUNT
    with torch.no_grad():
        layer.weight.copy_(beta[full_fit] / std)
        layer.bias.copy_(intercept[full_fit] - (beta[full_fit] * mean / std).sum())
    return out_of_fold[best]
