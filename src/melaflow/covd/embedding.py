"""The second term of Eq. 9: mining and one of the embedding losses of the paper's Table 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from melaflow.covd import losses
from melaflow.covd.mining import mine
from melaflow.errors import Refusal, suggest_nearest_name

# Each loss's equation, and whether it has CovD's center and covariance terms.
_LOSSES = {
    "contrastive": (losses.compute_contrastive_terms, False),
    "triplet": (losses.compute_triplet_terms, False),
    "covd_contrastive": (losses.compute_contrastive_terms, True),
    "covd_triplet": (losses.compute_triplet_terms, True),
}


def embedding_loss(
    features: Tensor, melanoma: Tensor, flagged: Tensor, loss: str = "covd_contrastive"
) -> Tensor:
    """The loss of a batch's (N, d) features, scaled to unit length, with α = β = M₁ = M₂ = 1.

    `melanoma` and `flagged` are (N,) masks of the label and of the classifier's prediction. The
    plain losses use the same mined rows, with the melanoma nearest to μ as their anchor.
    """
    if loss not in _LOSSES:
        raise Refusal(f"No embedding loss {loss!r}. {suggest_nearest_name(loss, _LOSSES)}")
    equation, is_covd = _LOSSES[loss]
    features = F.normalize(losses.promote_to_float32(features))
    mined = mine(features, melanoma, flagged)
    center = mined.center
    if not is_covd:
        nearest = mined.distances.masked_fill(~melanoma.bool(), torch.inf).argmin(0, keepdim=True)
        center = features.index_select(0, nearest)
    spread = losses.compute_spreads(features, center)
    near, far = spread.index_select(0, mined.positives), spread.index_select(0, mined.negatives)
    return equation(near, far, 1.0, float(is_covd), 1.0, 1.0, mined.paired)
