"""Gabor bank and U-Net, and the lesion's position from the U-Net's mask."""

from pathlib import Path
from typing import NamedTuple

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from melaflow.iaoedtt.gabor import GaborBank
from melaflow.training import backbones
from melaflow.training.geometry import compute_cell_centers, resize_images
from melaflow.training.member import Config, StorableModule
from melaflow.training.weights import UNET_ENCODER

_DECODER_CHANNELS = (128, 64, 32, 32, 16)
_MIN_LESION_FRACTION = 0.001
_MARGIN = 1.5
_MIN_HALF_SIDE = 0.4


class Segmenter(StorableModule):
    """Takes (N, 3, S, S) images from 0 to 1, and works at the Gabor bank's size."""

    mean: Tensor
    spread: Tensor

    def __init__(self, gabor: Config, pseudo_masks: bool) -> None:
        super().__init__(gabor=gabor, pseudo_masks=pseudo_masks)
        self.gabor, self.has_pseudo_masks = GaborBank(**gabor), pseudo_masks
        self.area = self.gabor.size**2
        self.unet = smp.Unet(
            "resnet18", encoder_weights=None, in_channels=4, decoder_channels=_DECODER_CHANNELS
        )
        self.register_buffer("mean", torch.tensor(IMAGENET_DEFAULT_MEAN).reshape(3, 1, 1))
        self.register_buffer("spread", torch.tensor(IMAGENET_DEFAULT_STD).reshape(3, 1, 1))

    def load_pretrained(self, weights: Path) -> None:
        """Load the pretrained encoder. The Gabor channel starts with weights of zero."""
        state = backbones.create_backbone(UNET_ENCODER, self.gabor.size, weights).state_dict()
        state["conv1.weight"] = F.pad(state["conv1.weight"], (0, 0, 0, 0, 0, 1))
        self.unet.encoder.load_state_dict(state)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(N, 1, s, s) mask logits, and the Gabor energies."""
        images = resize_images(images, self.gabor.size)
        energies = self.gabor(images)
        channels = torch.cat([(images - self.mean) / self.spread, energies.mean(1, True)], 1)
        return self.unet(channels.contiguous(memory_format=torch.channels_last)), energies


def compute_mask_loss(outputs: tuple[Tensor, Tensor], masks: Tensor) -> Tensor:
    """Cross-entropy plus one minus each image's soft Dice."""
    logits = outputs[0].float()
    predicted = logits.sigmoid()
    dice = (2 * (predicted * masks).sum((1, 2, 3)) + 1) / ((predicted + masks).sum((1, 2, 3)) + 1)
    return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice.mean()


class Lesion(NamedTuple):
    weights: Tensor
    """(N, 1, s, s), near 1 on the lesion and near 0 off it."""
    center: Tensor
    """(N, 2)"""
    radius: Tensor
    """(N, 1), of the disc that is as wide as the lesion's wider side."""

    def compute_windows(self) -> Tensor:
        """(N, 3) squares inside the frame that contain the lesion and a margin of skin."""
        half = (self.radius * _MARGIN).clamp(_MIN_HALF_SIDE, 1.0)
        return torch.cat([self.center.maximum(half - 1).minimum(1 - half), half], 1)


def locate_lesion(mask_logits: Tensor) -> Lesion:
    """The mask's moments, which are robust to specks. An empty mask gives the whole frame."""
    # A steep sigmoid instead of a threshold, so that rounding in a logit can't move the crop.
    weights = (4 * mask_logits.float()).sigmoid()
    empty = weights.mean((2, 3), keepdim=True) < _MIN_LESION_FRACTION
    weights = torch.where(empty, 1.0, weights)
    profiles = torch.cat([weights.sum(2), weights.sum(3)], 1)
    profiles = profiles / profiles.sum(2, keepdim=True)
    axis = compute_cell_centers(weights.shape[-1], weights.device)
    center = (profiles * axis).sum(2)
    variance = (profiles * (axis - center[:, :, None]).square()).sum(2)
    return Lesion(weights, center, 2 * (variance.amax(1, keepdim=True) + 1e-4).sqrt())
