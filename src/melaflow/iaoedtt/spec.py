"""IAOEDTT-MC as the pipeline sees it: four steps."""

from melaflow.iaoedtt.settings import AoaSettings, EnsembleSettings, GaborSettings, UnetSettings
from melaflow.specs import MethodSpec, ResourceRequirements, StepSpec
from melaflow.training.weights import RESNET, UNET_ENCODER

SPEC = MethodSpec(
    name="iaoedtt",
    member="melaflow.iaoedtt.member:IaoedttMember",
    steps=(
        StepSpec(
            name="gabor",
            title="Gabor filter bank",
            function="melaflow.iaoedtt.steps:build_gabor_bank",
            inputs=("train",),
            settings=GaborSettings,
            resources=ResourceRequirements(1, 2, 8),
            uses_gpu=False,
        ),
        StepSpec(
            name="unet",
            title="Train U-Net",
            function="melaflow.iaoedtt.steps:train_unet",
            inputs=("train", "mask_source", "previous"),
            settings=UnetSettings,
            resources=ResourceRequirements(1, 5, 16, retries=3),
            pretrained=UNET_ENCODER,
        ),
        StepSpec(
            name="ensemble",
            title="Train ResNet50 and elastic net",
            function="melaflow.iaoedtt.steps:train_ensemble",
            inputs=("train", "previous"),
            settings=EnsembleSettings,
            resources=ResourceRequirements(1, 6, 24, retries=3),
            pretrained=RESNET,
        ),
        StepSpec(
            name="aoa-gru",
            title="Tune GRU with AOA",
            function="melaflow.iaoedtt.steps:tune_gru",
            inputs=("previous",),
            settings=AoaSettings,
            resources=ResourceRequirements(1, 3, 16, retries=3),
        ),
    ),
)
