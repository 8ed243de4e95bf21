"""A tuned baseline: timm's loader, AMP, channels-last and a fused optimiser."""

import math
import os
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from timm.data import create_dataset, create_loader
from torch import nn

from melaflow.covd import embedding_loss

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WORKER_COUNT = len(os.sched_getaffinity(0))
SIZE = 224
# Emulated bf16 is slower than float32.
HAS_BF16 = DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
_FLIPPED_DIMENSIONS = ((), (3,), (2,), (2, 3))


def create_model(backbone: str, weights: Path | None) -> nn.Module:
    overlay = {"file": str(weights)} if weights else None
    options = {"img_size": SIZE} if backbone.startswith("vit") else {}
    model = timm.create_model(
        backbone, bool(weights), pretrained_cfg_overlay=overlay, num_classes=2, **options
    )
    return model.to(DEVICE, memory_format=torch.channels_last)


def train_model(
    directory: Path, model: nn.Module, *, size: int, epochs: int, batch_size: int, compiled: bool
) -> nn.Module:
    """`directory` has a subdirectory for each class."""
    torch.backends.cudnn.benchmark = True
    dataset = create_dataset("", str(directory))
    loader = create_loader(
        dataset,
        (3, size, size),
        batch_size,
        is_training=True,
        scale=(0.42, 1.0),
        vflip=0.5,
        color_jitter=0.25,
        re_prob=0.5,
        num_workers=WORKER_COUNT,
        pin_memory=DEVICE.type == "cuda",
        device=DEVICE,
    )
    class_weights = 1 / torch.tensor([label for _, label in dataset.reader.samples]).bincount()
    class_weights = class_weights.to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 8e-4, weight_decay=0.05, fused=True)
    steps = epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda i: min(1, (i + 1) / (0.08 * steps)) * (1 + math.cos(math.pi * i / steps)) / 2,
    )

    def compute_loss(images: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        features = model.forward_head(model.forward_features(images), pre_logits=True)
        logits = model.get_classifier()(features)
        embedding = embedding_loss(features, classes == 0, logits.argmax(1) == 0)
        return F.cross_entropy(logits, classes, class_weights) + 0.2 * embedding

    objective = torch.compile(compute_loss) if compiled else compute_loss
    for _ in range(epochs):
        for images, classes in loader:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_BF16):
                loss = objective(images.contiguous(memory_format=torch.channels_last), classes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return model


def predict_directory(
    models: list[nn.Module], directory: Path, size: int = SIZE, views: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each image's probability of class 0, and its class."""
    loader = create_loader(
        create_dataset("", str(directory)),
        (3, size, size),
        128 if DEVICE.type == "cuda" else 32,
        crop_pct=1.0,
        crop_mode="squash",
        num_workers=WORKER_COUNT,
        device=DEVICE,
    )
    models = [model.eval() for model in models]
    batches = []
    with torch.inference_mode():
        for images, classes in loader:
            images = images.contiguous(memory_format=torch.channels_last)
            flipped = [images.flip(dimensions) for dimensions in _FLIPPED_DIMENSIONS[:views]]
            logits = torch.stack([model(view) for model in models for view in flipped]).mean(0)
            batches.append((logits.softmax(1)[:, 0], classes))
    probabilities, classes = zip(*batches, strict=True)
    return torch.cat(probabilities).cpu(), torch.cat(classes).cpu()
