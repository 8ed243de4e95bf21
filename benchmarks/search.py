"""AOA's search with batched GRUs, against training the same candidates one after another."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.timing import measure_median_seconds, print_comparison
from melaflow.iaoedtt import aoa, gru
from melaflow.iaoedtt.ensemble import RING_COUNT
from melaflow.iaoedtt.folds import FOLD_COUNT, compute_balanced_log_loss, compute_balanced_weights
from melaflow.iaoedtt.tuning import GruTuner
from melaflow.training.hardware import get_device

ROW_COUNT, BUDGET = 1000, 36


def compute_costs_sequentially(tuner: GruTuner, points: np.ndarray) -> np.ndarray:
    searched = tuner.folds != FOLD_COUNT - 1
    costs = []
    for candidate in map(gru.Candidate.from_point, points):
        held_out = tuner.base_logits.clone()
        for fold in range(FOLD_COUNT - 1):
            scored = tuner.folds == fold
            cell = nn.GRU(gru.INPUT_SIZE, candidate.width, batch_first=True).to(get_device())
            head = nn.Linear(candidate.width, 1, bias=False).to(get_device())
            optimizer = torch.optim.AdamW(
                [*cell.parameters(), head.weight],
                candidate.learning_rate,
                weight_decay=candidate.weight_decay,
                fused=True,
            )
            probabilities = compute_balanced_weights(tuner.labels, searched & ~scored)
            for batch in probabilities.multinomial(gru.STEP_COUNT * gru.BATCH_SIZE, True).split(
                gru.BATCH_SIZE
            ):
                hidden = cell(F.dropout(tuner.sequences[batch], candidate.dropout))[1][0]
                logits = tuner.base_logits[batch] + head(hidden)[:, 0]
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(logits, tuner.labels[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                held_out[scored] += head(cell(tuner.sequences[scored])[1][0])[:, 0]
        costs.append(float(compute_balanced_log_loss(held_out, tuner.labels, searched)))
    return np.array(costs)


if __name__ == "__main__":
    torch.manual_seed(0)
    labels = (torch.rand(ROW_COUNT) < 0.11).float()
    tensors = (
        torch.randn(ROW_COUNT, RING_COUNT, gru.INPUT_SIZE) + 0.2 * labels[:, None, None],
        torch.randn(ROW_COUNT) + 2 * labels - 1,
        labels,
        torch.arange(ROW_COUNT) % FOLD_COUNT,
    )
    tuner = GruTuner(*(tensor.to(get_device()) for tensor in tensors), seed=0)
    tuner.compute_costs(np.full((1, 4), 0.5))
    compute_costs_sequentially(tuner, np.full((1, 4), 0.5))
    melaflow_seconds, peer_seconds = measure_median_seconds(
        lambda: aoa.minimize_cost(tuner.compute_costs, 4, BUDGET, 0),
        lambda: aoa.minimize_cost(
            lambda points: compute_costs_sequentially(tuner, points), 4, BUDGET, 0
        ),
        repeats=1,
        warm_up=False,
    )
    print_comparison(
        f"AOA-GRU search, {BUDGET} candidates, {get_device()}", melaflow_seconds, peer_seconds
    )
