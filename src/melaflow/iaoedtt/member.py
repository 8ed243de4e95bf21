"""The IAOEDTT-MC member: Gabor, U-Net, crop, ResNet50, elastic net and GRU as one module."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor, nn

from melaflow.iaoedtt import gru
from melaflow.iaoedtt.ensemble import Ensemble, compute_weighted_logit
from melaflow.training import geometry
from melaflow.training.member import Config, MemberOutput, StackedMember


class IaoedttMember(StackedMember):
    method = "iaoedtt"
    names = ("resnet50", "elasticnet", "ensemble", "aoa_gru")
    gru_parameters: Tensor
    gru_units: Tensor

    def __init__(self, ensemble: Config) -> None:
        super().__init__(ensemble=ensemble)
        self.ensemble = Ensemble(**ensemble)
        self.has_pseudo_masks = self.ensemble.segmenter.has_pseudo_masks
        self.area = self.ensemble.area
        self.components = nn.Linear(self.ensemble.resnet.head.in_features, gru.COMPONENT_COUNT)
        self.register_buffer("gru_parameters", torch.zeros(1, gru.PARAMETER_COUNT))
        self.register_buffer("gru_units", torch.ones(1, 1, gru.MAX_WIDTH))

    def fit_components(self, rings: Tensor) -> None:
        """Reduce rings to their principal components, with a mean variance of 1."""
        rows = rings.flatten(0, 1)
        mean = rows.mean(0)
        count = min(gru.COMPONENT_COUNT, len(rows))
        _, _, axes = torch.svd_lowrank(rows - mean, count, niter=6)
        axes = axes / (((rows - mean) @ axes).std() + 1e-6)
        with torch.no_grad():
            self.components.weight.zero_()[:count] = axes.T
            self.components.bias.copy_(-self.components.weight @ mean)

    def build_sequences(self, rings: Tensor, base_logits: Tensor) -> Tensor:
        """(N, RING_COUNT, gru.INPUT_SIZE), from the rings and the ensemble's logits."""
        probability = base_logits.sigmoid()[:, None, None].expand(-1, rings.shape[1], 1)
        return torch.cat([self.components(rings), 4 * probability - 2], 2)

    def compute_output(self, pixels: Tensor) -> MemberOutput:
        *inputs, mask_logits = self.ensemble(pixels)
        mask_logits = geometry.resize_images(mask_logits, pixels.shape[1])[:, 0]
        return MemberOutput(self.compute_stacked_logits(inputs), mask_logits)

    def extract_stacker_inputs(self, pixels: Tensor) -> Sequence[Tensor]:
        return self.ensemble(pixels)[:3]

    def compute_stacked_logits(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        resnet, features, rings = inputs
        elastic_net = self.ensemble.elastic_net(features)[:, 0]
        base = compute_weighted_logit(resnet, elastic_net, self.ensemble.resnet_share)
        sequences = self.build_sequences(rings, base)[None]
        tuned = gru.compute_logits(self.gru_parameters, self.gru_units, sequences, base[None])[0]
        return dict(zip(self.names, (resnet, elastic_net, base, tuned), strict=True))

    def refit_stackers(self, inputs: Sequence[Tensor], table: pd.DataFrame, seed: int) -> None:
        """The GRU stays: it adds a residual, and the weights of several GRUs can't be averaged."""
        resnet, features, _ = inputs
        self.ensemble.fit_stackers(resnet, features, table, seed)

    def extract_early_features(self, pixels: Tensor) -> Tensor:
        return self.ensemble.resnet.extract_early_features(geometry.to_images(pixels))

    def compute_heat_maps(self, pixels: Tensor) -> Tensor:
        images = geometry.to_images(pixels)
        windows = self.ensemble.find_windows(images)
        heat = self.ensemble.resnet.compute_heat_maps(self.ensemble.crop_images(images, windows))
        center, half = windows.split(2, 1)
        inverse = geometry.build_window_transforms(torch.cat([-center / half, 1 / half], 1))
        return geometry.warp_images(heat, inverse, pixels.shape[1], "zeros")

    def compute_gabor_responses(self, pixels: Tensor) -> Tensor | None:
        bank = self.ensemble.segmenter.gabor
        images = geometry.resize_images(geometry.to_images(pixels), bank.size)
        return bank(images).mean(1) if bank.enabled else None
