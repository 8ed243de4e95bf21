import math

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from melaflow.iaoedtt import gabor


@given(st.floats(2, 12), st.floats(0, math.pi), st.floats(1, 5), st.floats(0.3, 1), st.floats(0, 3))
def test_kernels_match_opencv(wavelength, theta, sigma, gamma, psi):
    def build_opencv_kernel(phase):
        # OpenCV stores its kernel rotated by 180°.
        return cv2.getGaborKernel((15, 15), sigma, theta, wavelength, gamma, phase)[::-1, ::-1]

    actual = gabor.build_kernel(7, wavelength, theta, sigma, gamma, psi).numpy()
    np.testing.assert_allclose(
        actual, build_opencv_kernel(psi) + 1j * build_opencv_kernel(psi - math.pi / 2), atol=1e-9
    )


def test_a_bandwidth_of_one_octave_gives_the_known_sigma():
    assert gabor.compute_sigma(10, 1) == pytest.approx(5.62, abs=0.01)


def test_the_bank_filters_as_opencv_does():
    bank, image = gabor.GaborBank(32, True), np.random.default_rng(0).random((32, 32), np.float32)
    expected = [cv2.filter2D(image, -1, kernel) for kernel in bank.filters[:, 0].numpy()]
    actual = bank.convolve(torch.from_numpy(image)[None, None])[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_stripes_activate_the_matching_filter_at_any_brightness():
    stripes = 0.1 * torch.sin(torch.arange(48) * 2 * math.pi / gabor.WAVELENGTHS[1])
    image, bank = stripes.expand(1, 3, 48, 48), gabor.GaborBank(48, True)
    assert bank(image + 0.3).mean((0, 2, 3)).argmax() == gabor.ORIENTATION_COUNT
    torch.testing.assert_close(bank(image + 0.3), bank(image + 0.8), atol=0.01, rtol=0)


def test_texture_features_are_rotation_invariant():
    torch.manual_seed(0)
    bank, image, lesion = (
        gabor.GaborBank(32, True),
        torch.rand(1, 3, 32, 32),
        torch.rand(1, 1, 32, 32),
    )
    rotated = gabor.compute_texture_features(bank(image.rot90(1, (2, 3))), lesion.rot90(1, (2, 3)))
    torch.testing.assert_close(
        gabor.compute_texture_features(bank(image), lesion), rotated, atol=1e-3, rtol=0
    )
