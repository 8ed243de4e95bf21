"""Means over seeds for each loss and λ, and their paired differences."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from melaflow.covd.settings import Loss
from melaflow.errors import Refusal
from melaflow.evaluation import bootstrap
from melaflow.evaluation.records import AblationArm, AblationMetrics
from melaflow.evaluation.stored import Evaluation

BASELINE = "none"


@dataclass(frozen=True)
class Trial:
    """One training run. `weight` is λ, and `evaluation` the evaluate step's output directory."""

    loss: str
    weight: float
    seed: int
    evaluation: Path


def summarize_trials(trials: list[Trial]) -> AblationMetrics:
    """The contents of ablation.json. An arm is one loss at one λ; the baseline's λ is 0."""
    first = Evaluation.open(trials[0].evaluation)
    by_arm: dict[tuple[str, float], dict[int, bootstrap.Draws]] = defaultdict(dict)
    for trial in sorted(trials, key=lambda trial: trial.seed):
        final = Evaluation.open(trial.evaluation).get_predictions("final")
        if not final["image_id"].equals(first.cases["image_id"]):
            raise Refusal("These trials have different test images. Give them one split.")
        arm = trial.loss, 0.0 if trial.loss == BASELINE else trial.weight
        by_arm[arm][trial.seed] = bootstrap.resample_model(final.assign(group=first.cases["group"]))

    order = sorted(by_arm, key=lambda arm: (get_args(Loss).index(arm[0]), arm[1]))
    means = {arm: _average_seeds(list(by_arm[arm].values())) for arm in order}
    group_count = bootstrap.count_minority_groups(first.cases)
    arms = []
    for (loss, weight), draws in means.items():
        # Each loss is compared with the baseline, and a CovD loss also with its plain form.
        differences = {
            other[0]: bootstrap.summarize_difference(draws, means[other], group_count)
            for other in [(BASELINE, 0.0), (loss.removeprefix("covd_"), weight)]
            if other in means and other[0] != loss
        }
        aucs = {seed: trial["auc"][0] for seed, trial in by_arm[loss, weight].items()}
        fields = dict(bootstrap.summarize_draws(draws, group_count)) | {"lambda": weight}
        arms.append(AblationArm(loss=loss, auc_by_seed=aucs, minus=differences, **fields))
    return AblationMetrics(arms=arms, **first.metrics.model_dump(exclude={"format_version"}))


def _average_seeds(trials: list[bootstrap.Draws]) -> bootstrap.Draws:
    """Each resample of the groups also resamples the seeds, the same ones in every arm."""
    count = len(trials)
    indices = np.random.default_rng(1).integers(count, size=(1 + bootstrap.RESAMPLE_COUNT, count))
    indices[0] = np.arange(count)
    stacked = {key: np.column_stack([draws[key] for draws in trials]) for key in trials[0]}
    return {key: np.take_along_axis(values, indices, 1).mean(1) for key, values in stacked.items()}
