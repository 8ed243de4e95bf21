"""The CovD paper's embedding losses, Eqs. 1 to 6, and its distance, Eq. 10.

`positives` and `negatives` are k×d tensors of paired rows. `paired`, if given, is a (k,) mask of
the pairs that count; with no pair a loss is zero. The precision is float32 or higher.

The paper gives no constants. The defaults suit features of unit length.
"""

import torch
from torch import Tensor


def contrastive_loss(
    positives: Tensor,
    negatives: Tensor,
    center: Tensor,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    m1: float = 1.0,
    m2: float = 1.0,
    paired: Tensor | None = None,
) -> Tensor:
    """The mean of Eq. 3 over the 2k rows. With `beta` 0 and a row as the center, it is Eq. 1."""
    spreads = compute_spreads(positives, center), compute_spreads(negatives, center)
    return compute_contrastive_terms(*spreads, alpha, beta, m1, m2, paired)


def triplet_loss(
    positives: Tensor,
    negatives: Tensor,
    center: Tensor,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    m1: float = 1.0,
    m2: float = 1.0,
    paired: Tensor | None = None,
) -> Tensor:
    """The mean of Eq. 6 over the k pairs. With `beta` 0 and a row as the center, it is Eq. 2."""
    spreads = compute_spreads(positives, center), compute_spreads(negatives, center)
    return compute_triplet_terms(*spreads, alpha, beta, m1, m2, paired)


def covd_distance(rows: Tensor, center: Tensor, *, m1: float = 1.0, m2: float = 1.0) -> Tensor:
    """Eq. 10 for each row."""
    first, second = _compute_safe_sqrt(compute_spreads(rows, center)).unbind(1)
    return first / m1**0.5 + second / m2**0.5


def compute_spreads(rows: Tensor, center: Tensor) -> Tensor:
    """(k, 2): d²(z, μ) and ‖C − diag C‖²_F of Eqs. 4 and 5, without the d×d matrix C.

    With v = z − μ, C's entries are vᵢvⱼ, so its off-diagonal squares add up to (Σvᵢ²)² − Σvᵢ⁴.
    """
    squares = (promote_to_float32(rows) - promote_to_float32(center)).square()
    total = squares.sum(1)
    return torch.stack([total, total.square() - squares.square().sum(1)], 1).clamp(min=0)


def compute_contrastive_terms(
    near: Tensor, far: Tensor, alpha: float, beta: float, m1: float, m2: float, mask: Tensor | None
) -> Tensor:
    """Eq. 3, from `compute_spreads` of the positives (`near`) and the negatives (`far`)."""
    first, second = _compute_safe_sqrt(far).unbind(1)
    pull = near[:, 0] / m1 + beta * near[:, 1] / m2
    push = (alpha - first / m1).relu().square() + beta * (alpha - second / m2).relu().square()
    return _compute_masked_mean(pull + push, mask) / 2


def compute_triplet_terms(
    near: Tensor, far: Tensor, alpha: float, beta: float, m1: float, m2: float, mask: Tensor | None
) -> Tensor:
    """Eq. 6, from `compute_spreads` of the positives (`near`) and the negatives (`far`)."""
    first, second = (near - far).unbind(1)
    return _compute_masked_mean(
        (first / m1 + alpha).relu() + beta * (second / m2 + alpha).relu(), mask
    )


def promote_to_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _compute_safe_sqrt(values: Tensor) -> Tensor:
    """The square root, with a gradient of zero instead of infinity at zero."""
    return values.clamp(min=1e-30).sqrt()


def _compute_masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return values.sum() / max(len(values), 1)
    return (values * mask).sum() / mask.sum().clamp(min=1)
