import numpy as np
import pytest
import torch

from melaflow.iaoedtt.pseudo_masks import compute_pseudo_mask
from melaflow.iaoedtt.segmenter import locate_lesion
from melaflow.training.geometry import compute_cell_centers


def draw_disc(x, y, radius, size=64):
    axis = compute_cell_centers(size, torch.device("cpu"))
    return (axis - x) ** 2 + (axis[:, None] - y) ** 2 < radius**2


def compute_window(mask):
    return locate_lesion(torch.where(mask, 10.0, -10.0)[None, None]).compute_windows()[0].tolist()


def test_the_crop_contains_the_lesion_with_a_margin():
    assert compute_window(draw_disc(0.2, -0.1, 0.4)) == pytest.approx([0.2, -0.1, 0.6], abs=0.02)


def test_the_crop_stays_inside_the_frame():
    assert compute_window(draw_disc(0.85, 0, 0.1)) == pytest.approx([0.6, 0, 0.4], abs=0.02)


def test_an_empty_mask_falls_back_to_the_whole_frame():
    assert compute_window(draw_disc(0, 0, 0)) == pytest.approx([0, 0, 1])


def test_a_pseudo_mask_finds_the_lesion_and_not_the_dark_corners():
    lesion, pixels = draw_disc(0.1, 0, 0.45).numpy(), np.full((64, 64, 3), 200, np.uint8)
    pixels[lesion], pixels[~draw_disc(0, 0, 1.2).numpy()] = 90, 0
    assert (compute_pseudo_mask(pixels) != lesion).mean() < 0.02
