"""Augmentation of whole batches on the training device: one warp and one colour map per image.

An epoch's random numbers are sampled at once, on the CPU. A step then only applies them, so it has
no host work and an epoch can be replayed exactly.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from melaflow.training import geometry

_LUMA = torch.tensor([0.299, 0.587, 0.114])


class AugmentationParameters(NamedTuple):
    transforms: Tensor
    """(N, 2, 3) affine transforms from output to input coordinates."""
    color_transforms: Tensor
    """(N, 3, 4): a colour matrix, and a fourth column that scales the image's mean colour."""
    erased_squares: Tensor
    """(N, 3) squares to erase, as centre x, centre y and half a side."""


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Any rotation and flip, and the limits of the other random changes."""

    zoom: tuple[float, float] = (0.5, 1.05)
    """Range of the side that is shown, as a fraction of the frame or window."""
    stretch: float = 0.2
    """Log of the change of aspect ratio: cameras differ in it, and frames are resized square."""
    shift: float = 0.15
    jitter: float = 0.25
    """Log of the change of brightness, of contrast and of saturation."""
    channel_gain: float = 0.1
    """Log of the change of each colour channel's gain: another lamp or white balance."""
    erase_size: float = 0.3
    """Largest half-side of the square erased from half of the images."""

    def sample(self, windows: Tensor, generator: torch.Generator) -> AugmentationParameters:
        """Random parameters for N images, relative to their (N, 3) crop `windows`."""
        count = len(windows)

        def sample_uniform(limit: float, *shape: int) -> Tensor:
            return (torch.rand(count, *shape, generator=generator) * 2 - 1) * limit

        low, high = map(math.log, self.zoom)
        side = (sample_uniform((high - low) / 2) + (high + low) / 2).exp()
        aspect, angle = sample_uniform(self.stretch / 2).exp(), sample_uniform(math.pi)
        mirror = sample_uniform(1).sign()
        cos, sin = angle.cos(), angle.sin()
        rotation = torch.stack([cos * mirror, -sin, sin * mirror, cos])
        scale = torch.stack([side * aspect, side / aspect], 1)
        transforms = geometry.build_window_transforms(windows)
        transforms[:, :, 2] += sample_uniform(self.shift, 2) * windows[:, 2:]
        linear = scale[:, :, None] * rotation.T.reshape(count, 2, 2)
        transforms[:, :, :2] = transforms[:, :, :2] @ linear

        brightness, contrast, saturation = sample_uniform(self.jitter, 3, 1, 1).exp().unbind(1)
        gain = brightness * sample_uniform(self.channel_gain, 3, 1).exp()
        mix = saturation * torch.eye(3) + (1 - saturation) * _LUMA
        colors = torch.cat([gain * contrast * mix, gain * (1 - contrast)], 2)

        centers, half_sides = sample_uniform(1, 2), sample_uniform(self.erase_size, 1).clamp(min=0)
        return AugmentationParameters(transforms, colors, torch.cat([centers, half_sides], 1))


def augment_batch(pixels: Tensor, parameters: AugmentationParameters, size: int) -> Tensor:
    """(N, S, S, 3) uint8 to augmented (N, 3, size, size) images from 0 to 1, channels-last."""
    transforms, color_transforms, squares = parameters
    images = geometry.warp_images(geometry.to_images(pixels), transforms, size).flatten(2)
    mean = images.mean(2)[:, None]
    matrix, mean_scale = color_transforms[:, :, :3], color_transforms[:, None, :, 3]
    colored = torch.baddbmm(mean * mean_scale, images.mT, matrix.mT).clamp_(0, 1)
    offsets = (geometry.compute_cell_centers(size, pixels.device) - squares[:, :2, None]).abs()
    columns, rows = (offsets < squares[:, 2:, None]).unbind(1)
    erased = (rows[:, :, None] & columns[:, None, :]).reshape(-1, size * size, 1)
    return torch.where(erased, mean, colored).reshape(-1, size, size, 3).permute(0, 3, 1, 2)
