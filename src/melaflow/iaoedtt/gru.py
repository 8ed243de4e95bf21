"""GRUs over the lesion's rings, trained a whole population at a time.

The paper names no sequence. Here it is ResNet50's feature map from the lesion's centre outwards,
with the ensemble's output as a further input. The GRU adds a residual to it, which starts
at zero, so an untrained GRU is as good as the ensemble.

M models are rows of one (M, PARAMETER_COUNT) tensor, and narrower ones have units masked out.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from melaflow.iaoedtt.folds import compute_balanced_weights
from melaflow.training.cuda_graph import CudaGraphStep

COMPONENT_COUNT = 24
INPUT_SIZE = COMPONENT_COUNT + 1
MAX_WIDTH = 32
STEP_COUNT, BATCH_SIZE = 80, 64
_SHAPES = (*((rows, 3 * MAX_WIDTH) for rows in (INPUT_SIZE, MAX_WIDTH, 1, 1)), (MAX_WIDTH, 1))
_SIZES = [rows * columns for rows, columns in _SHAPES]
PARAMETER_COUNT = sum(_SIZES)
_BETAS = (0.9, 0.99)


@dataclass(frozen=True)
class Candidate:
    learning_rate: float
    width: int
    dropout: float
    weight_decay: float

    @classmethod
    def from_point(cls, point: np.ndarray) -> Self:
        """Decode a point of the four-dimensional unit cube."""
        rate, width, dropout, decay = point.tolist()
        return cls(
            learning_rate=10 ** (-3.7 + 2.2 * rate),
            width=round(4 * (MAX_WIDTH / 4) ** width),
            dropout=0.7 * dropout,
            weight_decay=10 ** (-2 + 3 * decay),
        )


def unpack_parameters(parameters: Tensor) -> list[Tensor]:
    """Input weights, hidden weights, their biases, and the output weights of M models."""
    parts = parameters.split(_SIZES, 1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, _SHAPES, strict=True)]


def compute_logits(parameters: Tensor, units: Tensor, sequences: Tensor, base: Tensor) -> Tensor:
    """(M, N) logits from (M, N, T, INPUT_SIZE) sequences and the ensemble's (M, N) `base` logits.

    `units` is (M, 1, MAX_WIDTH), 1 for the units in use. The gates are those of `torch.nn.GRU`.
    """
    to_gates, recurrent, input_bias, hidden_bias, output = unpack_parameters(parameters)
    inputs = torch.baddbmm(input_bias, sequences.flatten(1, 2), to_gates)
    hidden = torch.zeros_like(sequences[:, :, 0, :1]) * units
    for step_input in inputs.unflatten(1, (-1, sequences.shape[2])).unbind(2):
        input_gates, input_new = step_input.split(2 * MAX_WIDTH, 2)
        projected = torch.baddbmm(hidden_bias, hidden, recurrent)
        hidden_gates, hidden_new = projected.split(2 * MAX_WIDTH, 2)
        reset, update = (input_gates + hidden_gates).sigmoid().chunk(2, 2)
        new = torch.addcmul(input_new, reset, hidden_new).tanh()
        hidden = torch.addcmul(new, update, hidden - new) * units
    return base + (hidden @ output)[:, :, 0]


def train_population(
    candidates: Sequence[Candidate],
    rows: Tensor,
    sequences: Tensor,
    base_logits: Tensor,
    labels: Tensor,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """Train each of P candidates on each of F masks of rows: parameters and units of P·F models.

    All candidates get the same random numbers, so no result depends on the other candidates.
    """
    device, generator = labels.device, torch.Generator().manual_seed(seed)
    table = torch.tensor([astuple(candidate) for candidate in candidates], device=device)
    rate, width, dropout, decay = table.T.contiguous().repeat_interleave(len(rows), 1)[:, :, None]
    dropout = dropout[:, :, None, None]
    units = (torch.arange(MAX_WIDTH, device=device) < width).float()[:, None]
    initial = torch.rand(PARAMETER_COUNT, generator=generator) * 2 - 1
    initial[-MAX_WIDTH:] = 0
    parameters = (initial.to(device) / width.sqrt()).requires_grad_()
    exp_avg, exp_avg_sq = torch.zeros_like(parameters), torch.zeros_like(parameters)

    # Batches are class-balanced, so the loss needs no weights.
    probabilities = compute_balanced_weights(labels, rows).cpu()
    sampled = torch.multinomial(probabilities, STEP_COUNT * BATCH_SIZE, True, generator=generator)
    batches = sampled.to(device).reshape(-1, STEP_COUNT, BATCH_SIZE).repeat(len(candidates), 1, 1)
    noise = torch.rand(STEP_COUNT, BATCH_SIZE, 1, INPUT_SIZE, generator=generator).to(device)
    counts = torch.arange(1, STEP_COUNT + 1, device=device)

    def step(batch: Tensor, uniform: Tensor, count: Tensor) -> None:
        dropped_out = sequences[batch] * ((uniform >= dropout) / (1 - dropout))
        logits = compute_logits(parameters, units, dropped_out, base_logits[batch])
        loss = F.binary_cross_entropy_with_logits(logits, labels[batch], reduction="sum")
        (gradient,) = torch.autograd.grad(loss / BATCH_SIZE, parameters)
        # AdamW, written out because each model has a rate and a decay of its own.
        with torch.no_grad():
            exp_avg.lerp_(gradient, 1 - _BETAS[0])
            exp_avg_sq.lerp_(gradient.square(), 1 - _BETAS[1])
            denominator = (exp_avg_sq / (1 - _BETAS[1] ** count)).sqrt_().add_(1e-8)
            parameters.mul_(1 - rate * decay)
            parameters.addcdiv_(exp_avg * (rate / (1 - _BETAS[0] ** count)), denominator, value=-1)

    run_step: Callable[..., None] = CudaGraphStep(step) if device.type == "cuda" else step
    for inputs in zip(batches.unbind(1), noise, counts, strict=True):
        run_step(*inputs)
    return parameters.detach(), units
