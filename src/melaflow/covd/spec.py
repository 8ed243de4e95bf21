"""CovD as the pipeline sees it: one step, with one variant for each backbone."""

from typing import Any

from melaflow.covd.settings import BackboneSettings, CovdSettings
from melaflow.specs import MethodSpec, ResourceRequirements, StepSpec


def _validate_backbone(settings: Any, backbone: str) -> None:
    # The defaults run at every size, and a trial forward pass takes seconds.
    if backbone not in BackboneSettings().covd_backbones:
        from melaflow.training.classifier import validate_backbone

        validate_backbone(backbone, settings.get_covd_size(settings.image_size))


SPEC = MethodSpec(
    name="covd",
    member="melaflow.covd.member:CovdMember",
    steps=(
        StepSpec(
            name="covd",
            title="Train with CovD",
            function="melaflow.covd.step:train_covd",
            inputs=("train", "variant"),
            settings=CovdSettings,
            resources=ResourceRequirements(1, 6, 24, retries=3),
            pretrained="{variant}",
        ),
    ),
    variant_settings=BackboneSettings,
    list_variants=lambda settings: settings.covd_backbones,
    validate_variant=_validate_backbone,
)
