"""The networks that one member has under cross-validation, as a single member."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from melaflow.training.member import Member, MemberOutput, StackedMember

if TYPE_CHECKING:
    from melaflow.training.classifier import Classifier


class FoldEnsemble(Member):
    """The mean of the folds' log odds. `fold_list[k]` was trained without the rows of fold k."""

    def __init__(self, folds: Sequence[Member]) -> None:
        first = folds[0]
        super().__init__(**first.config)
        self.folds = nn.ModuleList(folds)
        self.fold_list = list(folds)
        self.method, self.variant, self.names = first.method, first.variant, first.names
        self.area = first.area
        self.has_pseudo_masks = any(fold.has_pseudo_masks for fold in folds)

    def compute_output(self, pixels: Tensor) -> MemberOutput:
        outputs = [fold.compute_output(pixels) for fold in self.fold_list]
        masks = [each.mask_logits for each in outputs if each.mask_logits is not None]
        return MemberOutput(
            {name: _compute_mean(each.logits[name] for each in outputs) for name in self.names},
            _compute_mean(masks) if masks else None,
        )

    def extract_early_features(self, pixels: Tensor) -> Tensor:
        return self.fold_list[0].extract_early_features(pixels)

    def compute_heat_maps(self, pixels: Tensor) -> Tensor:
        return _compute_mean(fold.compute_heat_maps(pixels) for fold in self.fold_list)

    def compute_gabor_responses(self, pixels: Tensor) -> Tensor | None:
        return self.fold_list[0].compute_gabor_responses(pixels)

    def list_tunable_classifiers(self) -> list["Classifier"]:
        return [each for fold in self.fold_list for each in fold.list_tunable_classifiers()]

    def list_stacked_members(self) -> list[StackedMember]:
        return [each for fold in self.fold_list for each in fold.list_stacked_members()]


def remove_fold_offsets(logits: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    """Out-of-fold (N, L) `logits`, less each fold's offset from the mean of the folds' networks.

    The folds have the same mix of classes and sources, so their mean logits differ by these offsets
    and by sampling noise. The share of the variance that the noise explains is left in. No label is
    used, and the offsets sum to zero, so a threshold on the result applies to the FoldEnsemble.
    """
    by_fold = pd.DataFrame(logits, table.index, dtype=float).groupby(table["fold"])
    means = by_fold.mean()
    noise = by_fold.var().div(table.groupby("fold")["group"].nunique(), axis=0).mean()
    offsets = (means - means.mean()) * (1 - noise / means.var()).clip(lower=0).fillna(0)
    return logits - offsets.loc[table["fold"]].to_numpy(logits.dtype)


def _compute_mean(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).mean(0)
