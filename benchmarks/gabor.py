"""The Gabor bank against a loop of cv2.filter2D, with the same filters on the same images."""

import cv2
import numpy as np
import torch

from benchmarks.timing import measure_median_seconds, print_comparison
from melaflow.iaoedtt.gabor import GaborBank
from melaflow.training.hardware import get_device


def compare_with_opencv(count: int, size: int) -> None:
    bank = GaborBank(size, enabled=True)
    filters = bank.filters[:, 0].numpy()
    images = np.random.default_rng(0).random((count, size, size), np.float32)
    bank.to(get_device())
    melaflow_seconds, peer_seconds = measure_median_seconds(
        lambda: bank.convolve(torch.from_numpy(images).to(get_device())[:, None]),
        lambda: [cv2.filter2D(image, -1, kernel) for image in images for kernel in filters],
    )
    print_comparison(
        f"Gabor bank, {count} images of {size} px, {get_device()}", melaflow_seconds, peer_seconds
    )


if __name__ == "__main__":
    compare_with_opencv(32, 96)
    compare_with_opencv(32, 224)
