"""Detection of out-of-distribution images, such as a photo of a desk or a blank frame.

An image is flagged if its colour statistics, or a network's early features, have a large
Mahalanobis distance from the validation images'. Only means and principal axes are stored.
"""

import torch
from torch import Tensor, nn

from melaflow.training.geometry import to_images

_MAX_AXIS_COUNT = 32
_QUANTILE = 0.995
_LIMIT_FACTOR = 1.5
"""The largest in-distribution squared distance, as a multiple of validation's `_QUANTILE`."""


def compute_color_statistics(pixels: Tensor) -> Tensor:
    """(N, 12): mean, central mean, log deviation and log gradient of three opponent channels."""
    red, green, blue = to_images(pixels).unbind(1)
    planes = torch.stack([(red + green + blue) / 3, red - green, green - blue], 1)
    mean = planes.mean((2, 3), keepdim=True)
    deviation = (planes - mean).abs().mean((2, 3))
    gradient = (planes[:, :, 1:] - planes[:, :, :-1]).abs().mean((2, 3))
    margin = pixels.shape[1] // 4
    center = planes[:, :, margin:-margin, margin:-margin].mean((2, 3))
    texture = (torch.cat([deviation, gradient], 1) + 1e-4).log()
    return torch.cat([mean.flatten(1), center, texture], 1)


class MahalanobisDetector(nn.Module):
    """A Gaussian with a few principal axes and one variance for all other directions."""

    mean: Tensor
    axes: Tensor
    variances: Tensor
    limit: Tensor

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        axis_count = min(_MAX_AXIS_COUNT, dimensions)
        self.register_buffer("mean", torch.zeros(dimensions))
        self.register_buffer("axes", torch.zeros(dimensions, axis_count))
        self.register_buffer("variances", torch.ones(axis_count + 1))
        self.register_buffer("limit", torch.ones(()))

    def forward(self, rows: Tensor) -> Tensor:
        """(N,) squared Mahalanobis distances, as multiples of the limit."""
        offsets = rows - self.mean
        projections = offsets @ self.axes
        residual = (offsets - projections @ self.axes.T).square().sum(1, keepdim=True)
        return (torch.cat([projections.square(), residual], 1) / self.variances).sum(1) / self.limit

    def fit(self, rows: Tensor) -> None:
        """Fit the Gaussian to half of `rows`, and set `limit` on the held-out half."""
        fit_rows, held_out_rows = rows[::2], rows[1::2]
        self.mean.copy_(fit_rows.mean(0))
        offsets = fit_rows - self.mean
        axis_count = min(self.axes.shape[1], len(fit_rows) // 2)
        variances, axes = torch.linalg.eigh((offsets.T @ offsets).double() / len(fit_rows))
        variances, axes = variances.flip(0).clamp(min=0), axes.flip(1)
        self.axes.zero_()[:, :axis_count] = axes[:, :axis_count]
        floor = 1e-6 * variances[0] + 1e-12
        remaining = variances[axis_count:]
        self.variances.fill_(remaining.sum() / max(1, len(remaining)) + floor)
        self.variances[:axis_count] = variances[:axis_count] + floor
        self.limit.fill_(1)
        self.limit.copy_(_LIMIT_FACTOR * self(held_out_rows).quantile(_QUANTILE) + 1e-6)
