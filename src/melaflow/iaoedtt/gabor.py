"""A bank of complex Gabor filters: the IAOEDTT-MC paper's Eqs. 1 to 4.

The paper passes on only the filtered image. A band-pass filter discards colour, so here the
responses supplement RGB: one more channel for the U-Net, and texture for the elastic net.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from melaflow.training.member import StorableModule

WAVELENGTHS = (3.0, 6.0)
ORIENTATION_COUNT = 4
BANDWIDTH_OCTAVES = 1.5
RADIUS = 9
TEXTURE_FEATURE_COUNT = len(WAVELENGTHS) * 5
_LUMA = (0.299, 0.587, 0.114)


def compute_sigma(wavelength: float, bandwidth: float) -> float:
    """Eq. 4, as it is usually written: the paper's print of it is garbled."""
    octaves = 2**bandwidth
    return wavelength / math.pi * math.sqrt(math.log(2) / 2) * (octaves + 1) / (octaves - 1)


def build_kernel(
    radius: int, wavelength: float, theta: float, sigma: float, gamma: float = 0.5, psi: float = 0.0
) -> Tensor:
    """Eqs. 1 to 3: a complex square of side 2·radius + 1, with a across and b down."""
    a = torch.arange(-radius, radius + 1, dtype=torch.float64)
    b = a[:, None]
    along = a * math.cos(theta) + b * math.sin(theta)
    across = -a * math.sin(theta) + b * math.cos(theta)
    envelope = torch.exp(-(along**2 + gamma**2 * across**2) / (2 * sigma**2))
    return torch.polar(envelope, 2 * math.pi * along / wavelength + psi)


class GaborBank(StorableModule):
    """Takes (N, 3, S, S) images from 0 to 1."""

    filters: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__(size=size, enabled=enabled)
        self.size, self.enabled = size, enabled
        angles = [math.pi * index / ORIENTATION_COUNT for index in range(ORIENTATION_COUNT)]
        sigmas = {length: compute_sigma(length, BANDWIDTH_OCTAVES) for length in WAVELENGTHS}
        grid = itertools.product(WAVELENGTHS, angles)
        kernels = torch.stack([build_kernel(RADIUS, w, theta, sigmas[w]) for w, theta in grid])
        # With a sum of zero, a filter responds to texture and not to the skin's brightness.
        norms = kernels.abs().sum((1, 2), keepdim=True)
        envelopes, kernels = kernels.abs() / norms, kernels / norms
        kernels = kernels - envelopes * kernels.sum((1, 2), keepdim=True)
        self.register_buffer("filters", torch.cat([kernels.real, kernels.imag])[:, None].float())
        self.register_buffer("mean", torch.zeros(len(kernels), 1, 1))
        self.register_buffer("spread", torch.ones(len(kernels), 1, 1))

    def convolve(self, grey: Tensor) -> Tensor:
        """(N, 1, S, S) to the real responses of all filters, then the imaginary ones."""
        return F.conv2d(F.pad(grey, (RADIUS,) * 4, mode="reflect"), self.filters)

    def forward(self, images: Tensor) -> Tensor:
        """(N, filters, S, S) standardised log energies; zeros if the bank is off."""
        if not self.enabled:
            return torch.zeros_like(images[:, :1]).expand(-1, len(self.mean), -1, -1)
        # Fine texture is a few grey levels deep, which bf16 would round away.
        with torch.autocast(images.device.type, enabled=False):
            red, green, blue = images.split(1, 1)
            grey = red * _LUMA[0] + green * _LUMA[1] + blue * _LUMA[2]
            real, imaginary = self.convolve(grey - 0.5).chunk(2, 1)
            energy = (real.square() + imaginary.square() + 1e-6).log()
            return (energy - self.mean) / self.spread

    def fit_standardization(self, images: Tensor) -> None:
        """Give each wavelength's energy mean 0 and standard deviation 1 on `images`."""
        energies = self(images).unflatten(1, (len(WAVELENGTHS), ORIENTATION_COUNT))
        std, mean = torch.std_mean(energies, (0, 2, 3, 4))
        self.mean.copy_(mean.repeat_interleave(ORIENTATION_COUNT)[:, None, None])
        self.spread.copy_(std.clamp(min=1e-3).repeat_interleave(ORIENTATION_COUNT)[:, None, None])


def compute_texture_features(energies: Tensor, lesion: Tensor) -> Tensor:
    """(N, TEXTURE_FEATURE_COUNT), pooled with (N, 1, S, S) weights. Rotation- and flip-invariant.

    For each wavelength: the lesion's energy, its variance, its local and global
    anisotropy, and the energy of the skin around it.
    """

    def pool(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).sum((-2, -1)) / (weights.sum((-2, -1)) + 1)

    by_orientation = energies.unflatten(1, (len(WAVELENGTHS), ORIENTATION_COUNT))
    energy = by_orientation.mean(2)
    inside = pool(energy, lesion)
    oriented = pool(by_orientation, lesion[:, None])
    variance = pool((energy - inside[:, :, None, None]).square(), lesion)
    anisotropy = pool(by_orientation.amax(2) - energy, lesion), oriented.amax(2) - oriented.amin(2)
    return torch.cat([inside, variance, *anisotropy, pool(energy, 1 - lesion)], 1)
