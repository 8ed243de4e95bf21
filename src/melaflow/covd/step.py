"""Training one backbone with cross-entropy and an embedding loss: the CovD paper's Algorithm 1."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from melaflow.covd.embedding import embedding_loss
from melaflow.covd.feature_map import project_features, sample_rows
from melaflow.covd.member import CovdMember
from melaflow.covd.settings import CovdSettings
from melaflow.dataset.partition import Partition
from melaflow.training import backbones, classifier, weights
from melaflow.training.examples import Examples, RowReader
from melaflow.training.loop import Objective, Recipe, fit_network

# Networks score best at the scale at which they train, about 0.7 of the frame's side. The first
# view is still the whole frame, so that no lesion is cropped out.
_ZOOMS = (1.0, 0.7, 0.8, 0.6, 0.9, 0.65, 0.75, 0.55)


def train_covd(train: Path, backbone: str, settings: CovdSettings, output_directory: Path) -> None:
    """Train on all of train, holdout included: nothing is stacked on this member."""
    data = Partition.open(train)
    member = build_member(data, backbone, settings)
    labels = data.table["label"].to_numpy()
    rows = sample_rows(labels)
    sample = RowReader((data.pixels, rows))
    maps = {"labels": labels[rows].tolist(), "before": project_features(member.classifier, sample)}
    curves = {"covd": {"loss": train_member(member, data, settings)}}
    maps["after"] = project_features(member.classifier, sample)
    member.save(output_directory, {"curves": curves, "feature_maps": {"covd": maps}})


def build_member(data: Partition, backbone: str, settings: CovdSettings) -> CovdMember:
    torch.manual_seed(settings.seed)
    member = CovdMember(
        backbone,
        classes=int(classifier.encode_classes(data.table, settings.targets).max()) + 1,
        size=settings.get_covd_size(data.pixels.shape[1]),
        views=settings.views,
        zooms=_ZOOMS[: settings.views],
    )
    file = weights.locate_weights(backbone, settings.weights)
    member.classifier.load_pretrained(file, freeze_first_layers=settings.freeze_first_layers)
    return member


def train_member(member: CovdMember, data: Partition, settings: CovdSettings) -> list[float]:
    backbone, classes = member.variant, classifier.encode_classes(data.table, settings.targets)
    pixels = RowReader((data.pixels, np.arange(len(classes))))
    inputs = [settings.model_dump_json(exclude={"views"}), repr((backbone, data.pixels.shape))]
    inputs += data.table["content_hash"].tolist()
    sources = classifier.encode_sources(data.table) if settings.balance_sources else None
    examples = Examples(pixels=pixels, classes=classes, sources=sources, checkpoint_inputs=inputs)
    is_progressive = settings.covd_progressive_resizing
    recipe = Recipe(
        size=member.classifier.size,
        epochs=settings.covd_epochs,
        batch_size=settings.batch_size,
        seed=settings.seed,
        learning_rate=settings.covd_learning_rate * backbones.get_learning_rate_factor(backbone),
        early_sizes=classifier.list_progressive_sizes(member.classifier) if is_progressive else (),
        balance=classifier.BALANCE,
        augmentation=backbones.get_augmentation(backbone),
        divergence_remedy="Lower covd_learning_rate or covd_lambda.",
    )
    objective = build_objective(classes, settings)
    return fit_network(backbone, member.classifier, objective, examples, recipe)


def build_objective(all_classes: Tensor, settings: CovdSettings) -> Objective:
    """Eq. 9. The embedding loss uses the logits only as a mask, so the head gets no gradient."""
    cross_entropy = classifier.build_cross_entropy(all_classes)

    def objective(outputs: tuple[Tensor, Tensor], classes: Tensor) -> Tensor:
        logits, features = outputs
        loss = cross_entropy(outputs, classes)
        if settings.covd_loss == "none":
            return loss
        flagged = classifier.compute_melanoma_logit(logits.detach()) > 0
        melanoma = classes == classifier.MELANOMA
        embedding = embedding_loss(features, melanoma, flagged, settings.covd_loss)
        return loss + settings.covd_lambda * embedding

    return objective
