"""A timm backbone with a linear head over the diagnoses, and its class-weighted loss."""

import math
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from melaflow.errors import Refusal
from melaflow.training import backbones
from melaflow.training.geometry import resize_images
from melaflow.training.hardware import get_device
from melaflow.training.loop import Objective

_EARLY_FEATURE_SIZE = 96
_PROGRESSIVE_FRACTIONS = (0.4, 0.6, 0.8)
# A backbone's total stride. Any other size costs nearly as much as the next multiple.
_SIZE_MULTIPLE = 32
MELANOMA = 0
BALANCE = 0.5
"""Half of the class imbalance, on a log scale, is corrected by sampling, the rest by weights."""


class Classifier(nn.Module):
    """Takes (N, 3, S, S) images from 0 to 1. Class 0 is melanoma."""

    mean: Tensor
    spread: Tensor

    def __init__(self, backbone: str, classes: int, size: int) -> None:
        super().__init__()
        self.backbone = backbones.create_backbone(backbone, size)
        self.backbone_name, self.size = backbone, size
        config = self.backbone.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).reshape(3, 1, 1))
        self.register_buffer("spread", torch.tensor(config["std"]).reshape(3, 1, 1))
        self.head = nn.Linear(self.backbone.head_hidden_size, classes)
        nn.init.normal_(self.head.weight, std=0.005)
        nn.init.zeros_(self.head.bias)

    def load_pretrained(self, weights: Path | None, *, freeze_first_layers: bool) -> None:
        """Load the backbone's `weights`, if given. Randomly initialised layers are never frozen."""
        if weights is not None:
            self.backbone = backbones.create_backbone(self.backbone_name, self.size, weights)
            if freeze_first_layers:
                backbones.freeze_first_layers(self.backbone)

    def extract_early_features(self, images: Tensor) -> Tensor:
        """(N, c) means of the backbone's first stage, on a small copy of the images.

        They serve out-of-distribution detection. Fine-tuned last features respond to any image as
        if it were a lesion.
        """
        fixed = self.backbone.pretrained_cfg.get("fixed_input_size")
        images = resize_images(images, self.size if fixed else min(self.size, _EARLY_FEATURE_SIZE))
        (maps,) = self.backbone.forward_intermediates(
            self._normalize_images(images), indices=[1], stop_early=True, intermediates_only=True
        )
        return maps.mean((2, 3))

    def _normalize_images(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.spread).contiguous(memory_format=torch.channels_last)

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """The backbone's last feature maps, in its own layout."""
        return self.backbone.forward_features(self._normalize_images(images))

    def pool_features(self, maps: Tensor) -> Tensor:
        if maps.ndim == 3:
            return self._to_channels_first(maps).mean((2, 3))
        return self.backbone.forward_head(maps, pre_logits=True)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(N, classes) logits and (N, d) pooled features."""
        features = self.pool_features(self.compute_feature_maps(images))
        return self.head(features), features

    def classify_views(self, views: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of (V, N, 3, S, S): the mean melanoma logit and pooled features, and (V, N, ...) maps."""
        maps = self.compute_feature_maps(views.flatten(0, 1))
        features = self.pool_features(maps)
        logits = compute_melanoma_logit(self.head(features))
        by_view = (len(views), -1)
        logits, features, maps = (t.unflatten(0, by_view) for t in (logits, features, maps))
        return logits.mean(0), features.mean(0), maps

    def compute_heat_maps(self, images: Tensor) -> Tensor:
        """Grad-CAM of the melanoma logit: (N, 1, S, S), not negative, not scaled."""
        with torch.no_grad():
            maps = self.compute_feature_maps(images)
        with torch.enable_grad():
            logits = compute_melanoma_logit(self.head(self.pool_features(maps.requires_grad_())))
            (gradient,) = torch.autograd.grad(logits.sum(), maps)
        importance = self._to_channels_first(gradient).mean((2, 3), keepdim=True)
        heat = (importance * self._to_channels_first(maps.detach())).sum(1, keepdim=True)
        return resize_images(heat.relu(), images.shape[-1])

    def _to_channels_first(self, maps: Tensor) -> Tensor:
        if maps.ndim == 3:
            patches = maps[:, getattr(self.backbone, "num_prefix_tokens", 0) :]
            side = math.isqrt(patches.shape[1])
            return patches.mT.unflatten(2, (side, side))
        channels_last = getattr(self.backbone, "output_fmt", "NCHW") == "NHWC"
        return maps.permute(0, 3, 1, 2) if channels_last else maps


def list_progressive_sizes(classifier: Classifier) -> tuple[int, ...]:
    """The `early_sizes` of progressive resizing that the backbone accepts: none for most ViTs."""

    def accepts_size(size: int) -> bool:
        try:
            with torch.no_grad():
                classifier.eval()(classifier.mean.new_zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError):
            return False
        return True

    multiples = (round(classifier.size * each / _SIZE_MULTIPLE) for each in _PROGRESSIVE_FRACTIONS)
    sizes = (min(classifier.size, max(2, each) * _SIZE_MULTIPLE) for each in multiples)
    return tuple(filter(accepts_size, sizes))


def validate_backbone(backbone: str, size: int) -> None:
    """Refuse a backbone that can't take images of this size, or gives no feature map."""
    try:
        classifier, images = Classifier(backbone, 2, size).eval(), torch.zeros(1, 3, size, size)
        classifier.compute_heat_maps(images)
        classifier.extract_early_features(images)
    except (RuntimeError, AssertionError, ValueError, AttributeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise Refusal(
            f"The backbone {backbone} can't be used at {size} pixels ({cause}). Choose another "
            "backbone, image_size or covd_max_size."
        ) from None


def compute_melanoma_logit(logits: Tensor) -> Tensor:
    """The log odds of melanoma against all other classes together."""
    return logits[:, MELANOMA] - logits[:, MELANOMA + 1 :].logsumexp(1)


def encode_classes(table: pd.DataFrame, targets: str) -> Tensor:
    """Each row's class index: 0 for melanoma, then the other diagnoses that occur."""
    others = table["diagnosis"].astype(str) if targets == "diagnoses" else "other"
    names = pd.Series(others, index=table.index).where(table["label"] == 0, "")
    return torch.from_numpy(pd.factorize(names, sort=True)[0])


def encode_sources(table: pd.DataFrame) -> Tensor:
    """Each row's source index, in an order that doesn't depend on the sources' names."""
    first_hashes = table.groupby("source")["content_hash"].transform("min")
    return torch.from_numpy(pd.factorize(first_hashes, sort=True)[0])


def build_cross_entropy(all_classes: Tensor) -> Objective:
    """Weights melanoma and the rest equally, given that rows are sampled with `BALANCE`."""
    frequencies = all_classes.bincount().float() ** (1 - BALANCE)
    weights = torch.ones_like(frequencies)
    weights[MELANOMA] = frequencies[MELANOMA + 1 :].sum() / frequencies[MELANOMA]
    weights = weights.to(get_device())
    return lambda outputs, classes: F.cross_entropy(outputs[0].float(), classes, weights)
