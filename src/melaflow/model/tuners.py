"""How `adapt` fits and scores the copies of one member.

Masks select among the rows that have a fold. Rows without one are images that the parent has seen.
"""

from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from melaflow.dataset.folds import NO_FOLD
from melaflow.dataset.partition import Partition
from melaflow.settings import FineTuningSettings
from melaflow.training import backbones
from melaflow.training.classifier import (
    BALANCE,
    build_cross_entropy,
    compute_melanoma_logit,
    encode_classes,
)
from melaflow.training.examples import Examples, RowReader
from melaflow.training.inference import map_batches, optimize_for_inference
from melaflow.training.loop import Recipe, fit_network
from melaflow.training.member import Member


class Tuner(Protocol):
    is_fitting: bool
    """False if `fit_member` would change nothing."""

    def fit_member(self, member: Member, mask: np.ndarray, seed: int, label: str) -> None:
        """Fit `member` in place, to no row with a fold outside `mask`."""

    def score_member(self, member: Member, mask: np.ndarray) -> np.ndarray:
        """(rows in `mask`, names) logits."""


def create_tuner(member: Member, data: Partition, settings: FineTuningSettings) -> Tuner:
    if member.list_stacked_members():
        return _StackerTuner(member, data)
    return _NetworkTuner(member, data, settings)


class _NetworkTuner:
    """Fine-tunes a member's classifiers, also on the rows without a fold."""

    def __init__(self, member: Member, data: Partition, settings: FineTuningSettings) -> None:
        self.is_fitting = bool(settings.adapt_epochs and member.list_tunable_classifiers())
        self._data, self._settings = data, settings
        self._rows = np.flatnonzero(data.table["fold"] != NO_FOLD)

    def fit_member(self, member: Member, mask: np.ndarray, seed: int, label: str) -> None:
        """The loss is binary, since the clinic's diagnoses need not be the head's classes."""
        data, settings = self._data, self._settings
        rows = np.delete(np.arange(len(data.table)), self._rows[~mask])
        classes = encode_classes(data.table.iloc[rows], "binary")
        cross_entropy = build_cross_entropy(classes)
        examples = Examples(pixels=RowReader((data.pixels, rows)), classes=classes)

        def compute_loss(outputs: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
            logit = compute_melanoma_logit(outputs[0].float())
            return cross_entropy((F.pad(logit[:, None], (0, 1)), outputs[1]), targets)

        for classifier in member.list_tunable_classifiers():
            backbone = classifier.backbone_name
            backbones.freeze_first_layers(classifier.backbone)
            rate_factor = backbones.get_learning_rate_factor(backbone)
            recipe = Recipe(
                size=classifier.size,
                epochs=settings.adapt_epochs,
                batch_size=settings.adapt_batch_size,
                seed=seed,
                learning_rate=settings.adapt_learning_rate * rate_factor,
                balance=BALANCE,
                augmentation=backbones.get_augmentation(backbone),
                divergence_remedy="Lower adapt_learning_rate.",
            )
            fit_network(f"{backbone}, {label}", classifier, compute_loss, examples, recipe)

    def score_member(self, member: Member, mask: np.ndarray) -> np.ndarray:
        optimized = optimize_for_inference(member, copy=True)

        def score_batch(pixels: Tensor) -> list[Tensor]:
            return [_stack_logits(optimized.compute_output(pixels).logits)]

        reader = RowReader((self._data.pixels, self._rows[mask]))
        return map_batches("Scoring", reader, score_batch, member.area)[0].numpy()


class _StackerTuner:
    """Refits a member's stackers on the CPU, to outputs of its networks that are computed once.

    It leaves out the rows without a fold, since those networks may have trained on them.
    """

    is_fitting = True

    def __init__(self, member: Member, data: Partition) -> None:
        rows = np.flatnonzero(data.table["fold"] != NO_FOLD)
        reader, self._table = RowReader((data.pixels, rows)), data.table.iloc[rows]
        self._inputs = [
            map_batches("Encoding images", reader, each.extract_stacker_inputs, member.area)
            for each in optimize_for_inference(member, copy=True).list_stacked_members()
        ]

    def fit_member(self, member: Member, mask: np.ndarray, seed: int, label: str) -> None:
        for each, inputs in zip(member.list_stacked_members(), self._inputs, strict=True):
            each.refit_stackers([tensor[mask] for tensor in inputs], self._table[mask], seed)

    @torch.no_grad()
    def score_member(self, member: Member, mask: np.ndarray) -> np.ndarray:
        """The mean over the stacked members, as in a FoldEnsemble."""
        logits = [
            _stack_logits(each.compute_stacked_logits([tensor[mask] for tensor in inputs]))
            for each, inputs in zip(member.list_stacked_members(), self._inputs, strict=True)
        ]
        return torch.stack(logits).mean(0).numpy()


def _stack_logits(logits: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(logits.values()), 1)
