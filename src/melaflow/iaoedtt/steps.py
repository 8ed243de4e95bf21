"""The four pipeline steps of the IAOEDTT-MC method. Each output includes the previous one."""

import hashlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from melaflow import events
from melaflow.dataset.partition import Partition
from melaflow.iaoedtt import aoa
from melaflow.iaoedtt.gabor import GaborBank
from melaflow.iaoedtt.settings import AoaSettings, EnsembleSettings, GaborSettings, UnetSettings
from melaflow.training import weights
from melaflow.training.augment import Augmentation
from melaflow.training.examples import Examples, RowReader
from melaflow.training.geometry import resize_images, to_images
from melaflow.training.hardware import get_device
from melaflow.training.loop import Recipe, fit_network

# timm and segmentation-models-pytorch take seconds to import, so each step imports its own parts.

_GABOR_SAMPLE_SIZE = 64
_MIN_MASK_COUNT = 10


def build_gabor_bank(train: Path, settings: GaborSettings, output_directory: Path) -> None:
    """Build the bank, and scale its responses to a sample of train."""
    data = Partition.open(train)
    sample = np.linspace(0, len(data.table) - 1, _GABOR_SAMPLE_SIZE).astype(int)
    bank = GaborBank(settings.unet_size, settings.use_gabor)
    images = to_images(torch.from_numpy(data.pixels[sample]))
    bank.fit_standardization(resize_images(images, settings.unet_size))
    bank.save(output_directory)


def train_unet(
    train: Path, mask_source: Path, gabor: Path, settings: UnetSettings, output_directory: Path
) -> None:
    """Train on the masked rows outside the holdout, or on pseudo-masks if there are too few."""
    from melaflow.iaoedtt.pseudo_masks import compute_pseudo_masks
    from melaflow.iaoedtt.segmenter import Segmenter, compute_mask_loss

    data, extra = Partition.open(train), Partition.open(mask_source)
    is_training = ~data.table["holdout"].to_numpy(bool)
    parts = [
        (data, np.flatnonzero(is_training & data.table["has_mask"].to_numpy(bool))),
        (extra, np.flatnonzero(extra.table["has_mask"].to_numpy(bool))),
    ]
    count = sum(len(rows) for _, rows in parts)
    use_pseudo_masks = count < _MIN_MASK_COUNT
    if use_pseudo_masks:
        events.emit_note(f"Train has {count} lesion masks, so the U-Net learns from pseudo-masks.")
        parts = [(data, np.flatnonzero(is_training))]
        masks = RowReader((compute_pseudo_masks(data.pixels), parts[0][1]))
    else:
        # Few masks are repeated, so that an epoch has enough steps.
        parts = [(part, np.tile(rows, max(1, is_training.sum() // count))) for part, rows in parts]
        masks = RowReader(*((part.masks, rows) for part, rows in parts))

    bank, _ = GaborBank.load(gabor)
    torch.manual_seed(settings.seed)
    segmenter = Segmenter(bank.config, use_pseudo_masks)
    segmenter.gabor = bank
    if file := weights.locate_weights(weights.UNET_ENCODER, settings.weights):
        segmenter.load_pretrained(file)
    mask_digest = hashlib.sha256(repr((bank.config, data.pixels.shape, use_pseudo_masks)).encode())
    for part, rows in parts:
        for row in rows:
            mask_digest.update(part.masks[row])
    hashes = [digest for part, rows in parts for digest in part.table["content_hash"].iloc[rows]]
    examples = Examples(
        pixels=RowReader(*((part.pixels, rows) for part, rows in parts)),
        classes=torch.zeros(len(masks), dtype=torch.long),
        masks=masks,
        checkpoint_inputs=[mask_digest.hexdigest(), *hashes],
    )
    recipe = Recipe(
        size=bank.size,
        epochs=settings.unet_epochs,
        batch_size=max(2, settings.batch_size // 2),
        seed=settings.seed,
        learning_rate=3e-3,
        augmentation=Augmentation(zoom=(0.8, 1.15), erase_size=0),
    )
    losses = fit_network("U-Net", segmenter, compute_mask_loss, examples, recipe)
    segmenter.save(output_directory, {"curves": {"unet": {"loss": losses}}})


def train_ensemble(
    train: Path, unet: Path, settings: EnsembleSettings, output_directory: Path
) -> None:
    """Fine-tune ResNet50 outside the holdout; fit the elastic net and the grid on the holdout."""
    from melaflow.iaoedtt.ensemble import Ensemble
    from melaflow.iaoedtt.segmenter import Segmenter
    from melaflow.training.classifier import (
        BALANCE,
        build_cross_entropy,
        encode_classes,
        encode_sources,
    )
    from melaflow.training.inference import map_batches

    data = Partition.open(train)
    is_holdout = data.table["holdout"].to_numpy(bool)
    classes = encode_classes(data.table[~is_holdout], settings.targets)
    segmenter, history = Segmenter.load(unet)
    torch.manual_seed(settings.seed)
    model = Ensemble(
        segmenter.config,
        classes=int(classes.max()) + 1,
        size=settings.resnet_size,
        views=settings.views,
        crop=settings.use_crop,
    )
    file = weights.locate_weights(weights.RESNET, settings.weights)
    model.resnet.load_pretrained(file, freeze_first_layers=settings.freeze_first_layers)
    model.segmenter = segmenter
    model.to(get_device()).eval()

    pixels = RowReader((data.pixels, np.flatnonzero(~is_holdout)))
    (windows,) = map_batches(
        "Finding lesions", pixels, lambda b: [model.find_windows(to_images(b))], segmenter.area
    )
    inputs = [repr(data.pixels.shape), *data.table["content_hash"][~is_holdout]]
    sources = encode_sources(data.table[~is_holdout]) if settings.balance_sources else None
    examples = Examples(
        pixels=pixels, classes=classes, sources=sources, windows=windows, checkpoint_inputs=inputs
    )
    recipe = Recipe(
        size=settings.resnet_size,
        epochs=settings.resnet_epochs,
        batch_size=settings.batch_size,
        seed=settings.seed,
        learning_rate=1.5e-3,
        balance=BALANCE,
        augmentation=Augmentation(zoom=(0.75, 1.15)),
    )
    losses = fit_network("ResNet50", model.resnet, build_cross_entropy(classes), examples, recipe)

    holdout = RowReader((data.pixels, np.flatnonzero(is_holdout)))
    outputs = map_batches("Encoding the holdout", holdout, lambda b: model(b)[:3], model.area)
    resnet, features, rings = (tensor.to(get_device()) for tensor in outputs)
    fit = model.fit_stackers(resnet, features, data.table[is_holdout], settings.seed)
    history["grid"] = fit.grid
    history["curves"]["resnet50"] = {"loss": losses}
    model.save(output_directory, history)
    stacked = {"rings": rings, "answers": fit.logits, "labels": fit.labels, "folds": fit.folds}
    (output_directory / "holdout.safetensors").write_bytes(safetensors.torch.save(stacked))


def tune_gru(ensemble: Path, settings: AoaSettings, output_directory: Path) -> None:
    """Tune the GRU on the holdout's features, and complete the member."""
    from melaflow.iaoedtt.ensemble import Ensemble
    from melaflow.iaoedtt.member import IaoedttMember
    from melaflow.iaoedtt.tuning import GruTuner

    trained, history = Ensemble.load(ensemble)
    holdout = safetensors.torch.load_file(ensemble / "holdout.safetensors", str(get_device()))
    torch.manual_seed(settings.seed)
    member = IaoedttMember(trained.config)
    member.ensemble = trained
    member.components.to(get_device())
    member.fit_components(holdout["rings"])
    base_logits, labels = holdout["answers"], holdout["labels"]
    sequences = member.build_sequences(holdout["rings"], base_logits).detach()
    tuner = GruTuner(sequences, base_logits, labels, holdout["folds"], settings.seed)
    best, aoa_log = tuner.search("AOA", aoa.minimize_cost, settings.aoa_evaluations)
    _, random_log = tuner.search("random search", aoa.search_randomly, settings.aoa_evaluations)
    member.gru_parameters, member.gru_units = tuner.train(best[None], torch.ones_like(labels)[None])
    member.save(output_directory, history | {"search": {"aoa": aoa_log, "random": random_log}})
