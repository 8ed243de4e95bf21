"""ResNet50 on the lesion's crop, the elastic net on its features, and their weighted mean."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from melaflow.iaoedtt.elastic_net import fit_elastic_net
from melaflow.iaoedtt.folds import assign_folds, compute_balanced_log_loss
from melaflow.iaoedtt.gabor import TEXTURE_FEATURE_COUNT, compute_texture_features
from melaflow.iaoedtt.segmenter import Lesion, Segmenter, locate_lesion
from melaflow.training import geometry
from melaflow.training.classifier import Classifier
from melaflow.training.member import Config, StorableModule
from melaflow.training.weights import RESNET

GRID_POINT_COUNT = 1000
RING_COUNT = 4
_OUTER_RING_RADIUS = 1.2
"""The last ring's distance from the lesion's centre, in lesion radii."""


class EnsembleOutput(NamedTuple):
    """The networks' outputs for a batch, which are the stackers' inputs."""

    resnet_logit: Tensor
    features: Tensor
    """(N, d + TEXTURE_FEATURE_COUNT): ResNet50's pooled features, then the Gabor ones."""
    rings: Tensor
    """(N, RING_COUNT, d): ResNet50's feature map pooled from the lesion's centre to its border."""
    mask_logits: Tensor


class StackerFit(NamedTuple):
    """For each of the rows that were fitted, and the result of `search_grid`."""

    logits: Tensor
    """The ensemble's, with the elastic net's out-of-fold predictions."""
    labels: Tensor
    folds: Tensor
    grid: dict[str, Any]


class Ensemble(StorableModule):
    resnet_share: Tensor

    def __init__(self, segmenter: Config, classes: int, size: int, views: int, crop: bool) -> None:
        super().__init__(segmenter=segmenter, classes=classes, size=size, views=views, crop=crop)
        self.segmenter = Segmenter(**segmenter)
        self.area = max(views * size**2, self.segmenter.area)
        self.resnet = Classifier(RESNET, classes, size)
        self.elastic_net = nn.Linear(self.resnet.head.in_features + TEXTURE_FEATURE_COUNT, 1)
        self.register_buffer("resnet_share", torch.tensor(0.5))

    def compute_windows(self, lesion: Lesion) -> Tensor:
        """The (N, 3) crop windows of ResNet50's input."""
        windows = lesion.compute_windows()
        return windows if self.config["crop"] else F.pad(torch.ones_like(lesion.radius), (2, 0))

    def find_windows(self, images: Tensor) -> Tensor:
        return self.compute_windows(locate_lesion(self.segmenter(images)[0]))

    def crop_images(self, images: Tensor, windows: Tensor) -> Tensor:
        transforms = geometry.build_window_transforms(windows)
        return geometry.warp_images(images, transforms, self.resnet.size, "border")

    def fit_stackers(
        self, resnet: Tensor, features: Tensor, table: pd.DataFrame, seed: int
    ) -> StackerFit:
        """Fit the elastic net and `resnet_share`, to rows on which ResNet50 didn't train."""
        labels = torch.tensor(table["label"].to_numpy(np.float32), device=features.device)
        folds = assign_folds(table, seed).to(features.device)
        linear = fit_elastic_net(self.elastic_net, features, labels, folds)
        grid = search_grid(resnet, linear, labels)
        self.resnet_share.fill_(grid["best"])
        logits = compute_weighted_logit(resnet, linear, self.resnet_share)
        return StackerFit(logits, labels, folds, grid)

    def forward(self, pixels: Tensor) -> EnsembleOutput:
        images = geometry.to_images(pixels)
        mask_logits, energies = self.segmenter(images)
        lesion = locate_lesion(mask_logits)
        windows = self.compute_windows(lesion)
        views = geometry.stack_symmetries(self.crop_images(images, windows), self.config["views"])
        logit, features, maps = self.resnet.classify_views(views)
        features = torch.cat([features, compute_texture_features(energies, lesion.weights)], 1)
        weights = _compute_ring_weights(lesion, windows, maps.shape[-1])
        rings = geometry.stack_symmetries(weights, len(views)).flatten(3) @ maps.flatten(3).mT
        return EnsembleOutput(logit, features, rings.mean(0), mask_logits)


def _compute_ring_weights(lesion: Lesion, windows: Tensor, side: int) -> Tensor:
    """(N, RING_COUNT, side, side): each ring's weights over the crop's feature map."""
    axis = geometry.compute_cell_centers(side, windows.device)
    cells = windows[:, :2, None] + windows[:, 2:, None] * axis
    dx, dy = (cells - lesion.center[:, :, None]).square().unbind(1)
    radii = (dx[:, None, :] + dy[:, :, None] + 1e-8).sqrt().flatten(1) / lesion.radius
    gap = _OUTER_RING_RADIUS / (RING_COUNT - 1)
    rings = torch.arange(RING_COUNT, device=windows.device)[:, None] * gap
    return (-2 * ((radii[:, None] - rings) / gap).square()).softmax(2).unflatten(2, (side, side))


def compute_weighted_logit(resnet: Tensor, elastic_net: Tensor, resnet_share: Tensor) -> Tensor:
    """The logit of Eq. 5's mean of two probabilities, with weights."""

    def mix_probabilities(sign: int) -> Tensor:
        first, second = (sign * resnet).sigmoid(), (sign * elastic_net).sigmoid()
        return resnet_share * first + (1 - resnet_share) * second + 1e-12

    return mix_probabilities(1).log() - mix_probabilities(-1).log()


def search_grid(resnet: Tensor, elastic_net: Tensor, labels: Tensor) -> dict[str, Any]:
    """Evaluate the whole grid at once. `best` is ResNet50's weight with the lowest loss."""
    weights = torch.linspace(0, 1, GRID_POINT_COUNT, device=labels.device)
    logits = compute_weighted_logit(resnet, elastic_net, weights[:, None])
    losses = compute_balanced_log_loss(logits, labels)
    positives, negatives = logits[:, labels == 1], logits[:, labels == 0].sort(1).values
    concordant = sum(torch.searchsorted(negatives, positives, right=tie) for tie in (False, True))
    return {
        "weights": weights.tolist(),
        "log_loss": losses.tolist(),
        "auc": (torch.as_tensor(concordant).float().mean(1) / (2 * negatives.shape[1])).tolist(),
        "best": float(weights[losses.argmin()]),
    }
