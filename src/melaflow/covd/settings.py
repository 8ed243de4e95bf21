"""The settings of the CovD method."""

from typing import Annotated, Literal

from pydantic import Field

from melaflow.settings import ClassifierSettings, Distinct, StepSettings

Loss = Literal["none", "contrastive", "triplet", "covd_contrastive", "covd_triplet"]


class BackboneSettings(StepSettings):
    covd_backbones: Annotated[list[str], Distinct] = Field(
        [
            "resnest14d.gluon_in1k",
            "convnext_tiny.fb_in22k_ft_in1k",
            "tf_efficientnetv2_s.in21k_ft_in1k",
            "vit_small_patch14_dinov2.lvd142m",
        ],
        min_length=1,
    )
    """timm models that are each trained with the CovD loss."""


class CovdSettings(ClassifierSettings):
    covd_loss: Loss = "covd_contrastive"
    """Embedding loss: none, contrastive, triplet, covd_contrastive or covd_triplet."""
    covd_lambda: float = Field(0.2, ge=0, le=100)
    """Weight of the embedding loss beside the cross-entropy."""
    covd_max_size: int = Field(1024, ge=32, le=1024)
    """Pixels a side that a backbone sees, kept between 40% of image_size and all of it."""
    covd_epochs: int = Field(16, ge=1, le=10_000)
    """Passes over train for each backbone."""
    covd_learning_rate: float = Field(8e-4, gt=0, le=10)
    """Peak learning rate of a backbone's last layers. Vision transformers take a tenth of it."""
    covd_progressive_resizing: bool = False
    """Train convolutional backbones on smaller images first, which takes about half the time."""

    def get_covd_size(self, image_size: int) -> int:
        """A greater reduction would alias, since views are sampled without a filter."""
        return min(image_size, max(self.covd_max_size, round(0.4 * image_size)))
