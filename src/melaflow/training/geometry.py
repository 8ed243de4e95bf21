"""Resampling whole batches. Coordinates run from -1 to 1 across the frame."""

import torch
import torch.nn.functional as F
from torch import Tensor


def to_images(pixels: Tensor) -> Tensor:
    """(N, S, S, 3) uint8 to (N, 3, S, S) floats from 0 to 1, channels-last."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def resize_images(images: Tensor, size: int, *, antialias: bool = False) -> Tensor:
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=antialias)


def crop_center(images: Tensor, fraction: float, size: int) -> Tensor:
    """The central square whose side is `fraction` of the frame, resized to `size`."""
    side = images.shape[-1]
    margin = round(side * (1 - fraction) / 2)
    return resize_images(images[..., margin : side - margin, margin : side - margin], size)


def compute_cell_centers(size: int, device: torch.device) -> Tensor:
    """The coordinates of `size` cells along one axis."""
    return (torch.arange(size, device=device) * 2 + 1) / size - 1


def build_window_transforms(windows: Tensor) -> Tensor:
    """(N, 3) squares, as centre x, centre y and half a side, to (N, 2, 3) affine transforms."""
    x, y, half = windows.unbind(1)
    zero = torch.zeros_like(half)
    return torch.stack([half, zero, x, zero, half, y], 1).reshape(-1, 2, 3)


def warp_images(images: Tensor, affine: Tensor, size: int, padding: str = "reflection") -> Tensor:
    """Sample (N, C, size, size) images through (N, 2, 3) output-to-input transforms."""
    axis = compute_cell_centers(size, images.device)
    by_x, by_y, offset = affine[:, None, None].unbind(-1)
    grid = by_x * axis[:, None] + offset + by_y * axis[:, None, None]
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def apply_symmetry(images: Tensor, index: int) -> Tensor:
    """One of the square's eight symmetries. The bits of `index` mirror, flip and transpose."""
    images = images.flip(-1) if index & 1 else images
    images = images.flip(-2) if index & 2 else images
    return images.transpose(-1, -2) if index & 4 else images


def stack_symmetries(images: Tensor, count: int) -> Tensor:
    """(count, ...) symmetries of the square: mirrored for 2, also flipped for 4, all for 8."""
    return torch.stack([apply_symmetry(images, index) for index in range(count)])
