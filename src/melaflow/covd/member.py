"""The CovD member: a classifier of the whole frame and of zoomed views of its centre."""

from collections.abc import Sequence

import torch
from torch import Tensor

from melaflow.training.classifier import Classifier
from melaflow.training.geometry import apply_symmetry, crop_center, resize_images, to_images
from melaflow.training.member import Member, MemberOutput


class CovdMember(Member):
    method = "covd"

    def __init__(
        self, backbone: str, classes: int, size: int, views: int, zooms: Sequence[float] = (1.0,)
    ) -> None:
        """The views cycle through `zooms`, each a fraction of the frame's side."""
        super().__init__(backbone=backbone, classes=classes, size=size, views=views, zooms=[*zooms])
        self.classifier = Classifier(backbone, classes, size)
        self.variant = backbone
        self.area = views * size**2

    def compute_output(self, pixels: Tensor) -> MemberOutput:
        images, zooms, size = to_images(pixels), self.config["zooms"], self.config["size"]
        views = [
            apply_symmetry(crop_center(images, zooms[index % len(zooms)], size), index)
            for index in range(self.config["views"])
        ]
        logit, _, _ = self.classifier.classify_views(torch.stack(views))
        return MemberOutput({"covd": logit})

    def extract_early_features(self, pixels: Tensor) -> Tensor:
        return self.classifier.extract_early_features(to_images(pixels))

    def list_tunable_classifiers(self) -> list[Classifier]:
        return [self.classifier]

    def compute_heat_maps(self, pixels: Tensor) -> Tensor:
        images = resize_images(to_images(pixels), self.classifier.size)
        return resize_images(self.classifier.compute_heat_maps(images), pixels.shape[1])
