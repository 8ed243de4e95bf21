"""The settings of the IAOEDTT-MC method."""

from pydantic import Field

from melaflow.settings import ClassifierSettings, NetworkSettings, SeedSettings, StepSettings


class GaborSettings(StepSettings):
    use_gabor: bool = True
    """Give Gabor responses to the U-Net and the elastic net."""
    unet_size: int = Field(224, ge=32, le=1024, multiple_of=32)
    """Side in pixels at which the Gabor bank and the U-Net see an image."""


class UnetSettings(NetworkSettings):
    unet_epochs: int = Field(12, ge=1, le=10_000)
    """Passes over the masked images for the U-Net."""


class EnsembleSettings(ClassifierSettings):
    use_crop: bool = True
    """Show ResNet50 the lesion with a margin of skin, instead of the whole frame."""
    resnet_size: int = Field(224, ge=32, le=1024)
    """Side in pixels of ResNet50's crop."""
    resnet_epochs: int = Field(16, ge=1, le=10_000)
    """Passes over train for ResNet50."""


class AoaSettings(SeedSettings):
    aoa_evaluations: int = Field(120, ge=4, le=100_000)
    """GRU candidates that AOA may train. Random search gets as many, for comparison."""
