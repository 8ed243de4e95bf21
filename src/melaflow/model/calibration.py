"""Blend weights and calibration from validation scores."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

_VARIANCE_PENALTY = 30.0
_RIDGE_PENALTY = 1e-3
"""Matters only for a member with near-constant logits, whose noise would be amplified."""
_MIN_SLOPE = 1e-3
_MIN_RELATIVE_SHARE = 0.1


def fit_blend(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """`fit_logistic`, with a slope of 0 for each member that isn't worth the time to run it.

    That is one whose share is below _MIN_RELATIVE_SHARE of the largest.
    """
    slopes, intercept = fit_logistic(logits, labels)
    shares = compute_blend_shares(logits, slopes)
    is_used = shares >= _MIN_RELATIVE_SHARE * shares.max()
    if not is_used.all():
        slopes[~is_used] = 0
        slopes[is_used], intercept = fit_logistic(logits[:, is_used], labels)
    return slopes, intercept


def fit_logistic(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Positive slopes for (N, K) logits, and an intercept: Platt scaling when K is 1.

    Members are correlated and melanomas few, so the slopes are regularised towards their mean. Each
    member is first calibrated alone, so that its weight depends on its accuracy, not its scale.
    """
    if logits.shape[1] == 1:
        return _fit_slopes(logits, labels)
    scales = np.concatenate([_fit_slopes(column[:, None], labels)[0] for column in logits.T])
    slopes, intercept = _fit_slopes(logits * scales, labels)
    return slopes * scales, intercept


def _fit_slopes(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Platt's smoothed labels keep the slopes finite when validation is perfectly separated."""
    positives, negatives = labels.sum(), len(labels) - labels.sum()
    targets = np.where(labels == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    mean, member_count = logits.mean(0, float), logits.shape[1]
    design = np.column_stack([logits - mean, np.ones(len(labels))])
    centering = np.eye(member_count) - 1 / member_count
    penalty = np.pad(_VARIANCE_PENALTY * centering + _RIDGE_PENALTY * np.eye(member_count), (0, 1))

    def compute_cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
        z = design @ theta
        value = (np.logaddexp(0, z) - targets * z).sum() + theta @ penalty @ theta / 2
        return value, design.T @ (expit(z) - targets) + penalty @ theta

    start = np.append(np.full(member_count, 1 / member_count), 0)
    bounds = [(_MIN_SLOPE, None)] * member_count + [(None, None)]
    theta = minimize(compute_cost, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12).x
    return theta[:-1], float(theta[-1] - theta[:-1] @ mean)


def compute_blend_shares(logits: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Each member's share of the blended logit's dispersion, for (N, K) `logits`."""
    contributions = slopes * (np.abs(logits - np.median(logits, 0)).mean(0) + 1e-9)
    return contributions / contributions.sum()
