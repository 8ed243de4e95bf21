"""Tests a batch of images as a whole against the validation images that set a model's threshold.

The statistic is the squared distance from the batch's mean embedding to the nearest mixture of the
validation sources' means, less its sampling bias: a maximum mean discrepancy with a cosine kernel.
It is 0 for images from those sources in any proportion, and about 1 for copies of one image.
"""

import math
from typing import TYPE_CHECKING, Literal

import numpy as np

from melaflow.records import JsonModel

if TYPE_CHECKING:
    import pandas as pd

    from melaflow.model.drift_reference import DriftReference
    from melaflow.model.scoring import Model

MARGIN = 0.05
"""The largest negligible distance. Without it, any difference is significant in a large batch."""
MAX_IMAGE_COUNT = 2000
"""A larger batch is represented by evenly spaced images."""
_Z_SCORE = 1.645  # One-sided, 95%.


class DriftResult(JsonModel):
    """The outcome of the test. `distance` and `lower_bound` are None if it didn't run."""

    status: Literal["drift", "no_drift", "inconclusive", "too_few", "unavailable"]
    """`drift` if `lower_bound` exceeds MARGIN, and `inconclusive` if only `distance` does.
    `too_few` is for a small batch, and `unavailable` for a model without a reference."""
    groups: int
    """The patients, lesions or ungrouped images that were tested."""
    distance: float | None = None
    lower_bound: float | None = None


def get_sampling_step(image_count: int) -> int:
    return max(1, math.ceil(image_count / MAX_IMAGE_COUNT))


def detect_drift(model: "Model", pixels: np.ndarray, groups: "pd.Series") -> DriftResult:
    """`groups` has the group of each image to test, and is indexed by row of `pixels`."""
    if model.drift_reference is None:
        return DriftResult(status="unavailable", groups=groups.nunique())
    groups = groups.iloc[:: get_sampling_step(len(groups))]
    embeddings = model.compute_drift_embeddings(pixels, groups.index.to_numpy())
    return compare_with_reference(model.drift_reference, embeddings, groups.to_numpy())


def compare_with_reference(
    reference: "DriftReference | None", embeddings: np.ndarray, groups: np.ndarray
) -> DriftResult:
    """`embeddings` are from `Model.compute_drift_embeddings`, with a value in `groups` for each."""
    from melaflow.model.drift_reference import MIN_GROUP_COUNT, average_groups

    group_count = len(set(groups))
    if reference is None:
        return DriftResult(status="unavailable", groups=group_count)
    if group_count < MIN_GROUP_COUNT:
        return DriftResult(status="too_few", groups=group_count)
    rows = average_groups(embeddings, groups)
    offsets = rows.mean(0) - reference.centroids.double().cpu().numpy()
    weights = _find_nearest_mixture(offsets)
    difference = weights @ offsets
    # The covariance of `difference`, if the reference's groups vary as the batch's do.
    inverse_size = 1 / group_count + (weights**2 / reference.group_counts.cpu().numpy()).sum()
    covariance = inverse_size * np.atleast_2d(np.cov(rows.T))
    distance = difference @ difference - covariance.trace()
    variance = 4 * difference @ covariance @ difference + 2 * np.square(covariance).sum()
    lower_bound = distance - _Z_SCORE * math.sqrt(max(variance, 0))
    return DriftResult(
        status=(
            "drift" if lower_bound > MARGIN else "inconclusive" if distance > MARGIN else "no_drift"
        ),
        groups=group_count,
        distance=distance,
        lower_bound=lower_bound,
    )


def _find_nearest_mixture(offsets: np.ndarray) -> np.ndarray:
    """The weights, non-negative with sum 1, that minimise the norm of `weights @ offsets`."""
    from scipy.optimize import nnls

    # The last equation fixes the scale. It doesn't change the ratios of the optimal weights.
    system = np.vstack([offsets.T, np.ones(len(offsets))])
    weights, _ = nnls(system, np.append(np.zeros(offsets.shape[1]), 1))
    return weights / weights.sum()
