"""Fine-tuning a model's members under nested cross-validation.

A copy of each member is trained for each pair of folds, without the rows of both. The mean of the
copies' weights is the fine-tuned member (a model soup: Wortsman and others, 2022). The mean of
those that left out fold k scores fold k, and each of them also scores its other fold. So a blend
and a threshold for fold k can be fitted without any use of its rows.
"""

from collections.abc import Sequence
from copy import deepcopy
from itertools import combinations

import numpy as np
from torch import Tensor, nn

from melaflow.dataset.folds import ADAPTATION_FOLD_COUNT, NO_FOLD
from melaflow.dataset.partition import Partition
from melaflow.model.network import Blend
from melaflow.model.tuners import Tuner, create_tuner
from melaflow.settings import FineTuningSettings
from melaflow.training.member import Member

_PAIRS = list(combinations(range(ADAPTATION_FOLD_COUNT), 2))


def fine_tune_network(
    network: Blend, data: Partition, settings: FineTuningSettings
) -> dict[str, np.ndarray]:
    """Fine-tune `network` in place. Returns the members' logits for the N rows that have a fold.

    `parent` is (N, L), from before. `tuned` is (folds, N, L), and is absent if nothing was fitted:
    `tuned[k, i]` is from copies that saw neither fold k nor the fold of row i.
    """
    folds = data.table["fold"][data.table["fold"] != NO_FOLD].to_numpy()
    tuners = [create_tuner(member, data, settings) for member in network.member_list]
    parent, tuned = [], []
    for member, tuner in zip(network.member_list, tuners, strict=True):
        parent.append(tuner.score_member(member, np.full(len(folds), True)))
        tuned.append(
            _fine_tune_member(member, tuner, folds, settings.seed)
            if tuner.is_fitting
            else np.stack([parent[-1]] * ADAPTATION_FOLD_COUNT)
        )
    logits = {"parent": np.concatenate(parent, 1)}
    if any(tuner.is_fitting for tuner in tuners):
        logits["tuned"] = np.concatenate(tuned, 2)
    return logits


def _fine_tune_member(member: Member, tuner: Tuner, folds: np.ndarray, seed: int) -> np.ndarray:
    logits = np.empty((ADAPTATION_FOLD_COUNT, len(folds), len(member.names)), np.float32)
    # For each fold, the summed weight changes of the copies that left it out.
    sums: list[dict[str, Tensor]] = [{} for _ in range(ADAPTATION_FOLD_COUNT)]
    for index, pair in enumerate(_PAIRS):
        copy, label = deepcopy(member), f"{index + 1} of {len(_PAIRS)}"
        pair_seed = (seed * len(_PAIRS) + index) % 2**32
        tuner.fit_member(copy, ~np.isin(folds, pair), pair_seed, label)
        changes = _compute_changes(member, copy)
        for fold, other in (pair, pair[::-1]):
            logits[fold, folds == other] = tuner.score_member(copy, folds == other)
            for key, change in changes.items():
                sums[fold][key] = sums[fold].get(key, 0) + change
    for fold, total in enumerate(sums):
        copy = deepcopy(member)
        _add_mean_changes(copy, [total])
        logits[fold, folds == fold] = tuner.score_member(copy, folds == fold)
    _add_mean_changes(member, sums)
    return logits


def _compute_changes(original: nn.Module, fitted: nn.Module) -> dict[str, Tensor]:
    """Unchanged tensors are left out, so that they take no memory and are never rounded."""
    before = original.state_dict()
    return {
        key: change
        for key, value in fitted.state_dict().items()
        if value.is_floating_point() and (change := value.cpu() - before[key]).any()
    }


def _add_mean_changes(module: nn.Module, sums: Sequence[dict[str, Tensor]]) -> None:
    state, count = module.state_dict(), len(sums) * (ADAPTATION_FOLD_COUNT - 1)
    for total in sums:
        for key, change in total.items():
            state[key].add_(change / count)
