"""Minority hard sample mining: the CovD paper's Eqs. 12 and 13.

The paper's "large" distance is taken as above the mean of the batch's melanomas. Shapes never
depend on the data, so mining needs no GPU synchronisation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from melaflow.covd.losses import covd_distance, promote_to_float32


class Mined(NamedTuple):
    positives: Tensor
    """(N // 2,) row indexes of hard melanomas, the furthest from the center first."""
    negatives: Tensor
    """(N // 2,) row indexes of false positives, the nearest to the center first."""
    paired: Tensor
    """(N // 2,) mask of the first k positions, where both lists have a hard row."""
    center: Tensor
    """(d,) μ, the mean of the batch's melanomas."""
    distances: Tensor
    """(N,) each row's distance from μ by Eq. 10."""


def mine(
    features: Tensor, melanoma: Tensor, flagged: Tensor, *, m1: float = 1.0, m2: float = 1.0
) -> Mined:
    """Pair the hard rows of (N, d) `features`, given (N,) masks of the label and the prediction."""
    melanoma, flagged = melanoma.bool(), flagged.bool()
    weights = melanoma.to(promote_to_float32(features).dtype) / melanoma.sum().clamp(min=1)
    center = (features * weights[:, None]).sum(0)
    with torch.no_grad():
        distances = covd_distance(features, center, m1=m1, m2=m2)
        far = distances > (distances * weights).sum()
        hard = torch.stack([melanoma & (far | ~flagged), flagged & ~melanoma])
        ranking = torch.stack([-distances, distances]).masked_fill(~hard, torch.inf)
        rows = ranking.argsort(dim=1, stable=True)[:, : len(features) // 2]
        paired = hard.gather(1, rows).all(0)
    return Mined(rows[0], rows[1], paired, center, distances)
