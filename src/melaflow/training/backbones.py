"""timm backbones, and how each family is fine-tuned."""

from pathlib import Path
from typing import Any

import timm
from safetensors.torch import load_file
from timm.models import group_parameters

from melaflow.errors import Refusal
from melaflow.training import layers
from melaflow.training.augment import Augmentation

# Stochastic depth, for the families that were pretrained with it.
_DROP_PATH_RATES = {"convnext": 0.2, "tf_efficientnetv2": 0.2, "vit": 0.1}


def create_backbone(name: str, image_size: int, weights: Path | None = None) -> Any:
    """A timm model without its classifier layer."""
    # timm would fetch a name such as "hf-hub:...", and names also come from stored models.
    if ":" in name or not timm.is_model(name):
        raise Refusal(f"timm {timm.__version__} has no backbone {name!r}.")
    options: dict[str, Any] = {}
    for family, rate in _DROP_PATH_RATES.items():
        if name.startswith(family):
            options["drop_path_rate"] = rate
    config = timm.get_pretrained_cfg(name)
    if config is not None and config.fixed_input_size:
        options["img_size"] = image_size
    if weights is not None:
        heads = (config and config.classifier) or ()
        prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
        state = {k: v for k, v in load_file(weights).items() if not k.startswith(prefixes)}
        # Unless both class counts are 0, timm accepts any file and leaves missing weights random.
        overlay = {"state_dict": state, "num_classes": 0}
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    try:
        model: Any = timm.create_model(name, num_classes=0, **options)
    except RuntimeError as error:
        if weights is None:
            raise
        raise Refusal(f"{weights} doesn't hold the weights of {name}. Replace it.") from error
    model.pretrained_cfg.pop("state_dict", None)
    layers.replace_slow_layers(model)
    return model


def get_learning_rate_factor(name: str) -> float:
    """A factor on the learning rate: vision transformers forget their pretraining at a CNN's."""
    return 0.1 if name.startswith(("vit", "deit", "beit", "eva")) else 1.0


def get_augmentation(name: str) -> Augmentation:
    """Stronger colour jitter lowers ResNeSt's AUC, but helps ConvNeXt on external data."""
    if name.startswith(("convnext", "vit")):
        return Augmentation(jitter=0.35, channel_gain=0.2)
    return Augmentation()


def freeze_first_layers(model: Any) -> None:
    """Freeze the first third of timm's layer groups: a CNN's stem and first stage.

    They detect edges and colours, and their large feature maps dominate the backward pass.
    """
    try:
        matcher = model.group_matcher(coarse=True)
    except (AttributeError, AssertionError):  # timm has no groups for a few families.
        return
    groups = list(group_parameters(model, matcher, return_values=True).values())
    for group in groups[: round(len(groups) / 3)]:
        for parameter in group:
            parameter.requires_grad_(False)
