"""The training loop of the U-Net, ResNet50 and the CovD backbones."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from melaflow import events
from melaflow.errors import Refusal
from melaflow.resource_errors import translate_resource_errors
from melaflow.training.augment import Augmentation, AugmentationParameters, augment_batch
from melaflow.training.checkpoint import Checkpoint
from melaflow.training.cuda_graph import CudaGraphStep
from melaflow.training.examples import Examples, sample_epoch_order
from melaflow.training.geometry import resize_images, warp_images
from melaflow.training.hardware import create_autocast, get_device

Objective = Callable[[tuple[Tensor, Tensor], Tensor], Tensor]
"""From the network's outputs, and the images' classes or masks, to the loss."""

_LAYER_GROUP_COUNT = 6
_WARM_UP_FRACTION = 0.08
_MAX_GRADIENT_NORM = 2.0
# An epoch on a GPU can be shorter than the writing of its checkpoint.
_GPU_CHECKPOINT_INTERVAL_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW, with a linear warm-up and a cosine decay."""

    size: int
    """Side in pixels of the network's input."""
    epochs: int
    batch_size: int
    seed: int
    learning_rate: float
    """Peak rate of the last layers."""
    early_sizes: tuple[int, ...] = ()
    """Sizes that precede `size`, each for as many steps as it. Not for examples with masks."""
    first_layer_factor: float = 0.2
    """The first layers' rate relative to that; between them it grows geometrically."""
    weight_decay: float = 0.05
    balance: float = 0.0
    """The oversampling of rare classes: see `sample_epoch_order`."""
    augmentation: Augmentation = Augmentation()  # noqa: RUF009 (frozen)
    divergence_remedy: str = "Try another seed or a larger batch_size."


def fit_network(
    name: str, network: nn.Module, objective: Objective, examples: Examples, recipe: Recipe
) -> list[float]:
    """Train `network` in place, from its checkpoint if it has one. Returns each epoch's loss."""
    oom_message = f"Training {name} ran out of memory. Lower batch_size or image_size."
    with translate_resource_errors(oom_message=oom_message):
        return _run_epochs(name, network, objective, examples, recipe)


def _run_epochs(
    name: str, network: nn.Module, objective: Objective, examples: Examples, recipe: Recipe
) -> list[float]:
    device = get_device()
    on_gpu = device.type == "cuda"
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer, rates, peak_rates = _build_optimizer(network, recipe)
    row_count = len(examples.pixels)
    windows = examples.windows
    if windows is None:
        windows = torch.tensor([0.0, 0.0, 1.0]).expand(row_count, 3)
    checkpoint = None
    if examples.checkpoint_inputs:
        inputs = (repr((recipe, on_gpu)), *examples.checkpoint_inputs)
        tensors = (examples.classes, windows, examples.sources)
        checkpoint = Checkpoint(
            network, optimizer, [*inputs, *(t for t in tensors if t is not None)]
        )
    if losses := checkpoint.restore() if checkpoint else []:
        events.emit_note(f"{name} resumes after epoch {len(losses)} of {recipe.epochs}.")

    # The last batch is padded to the same size, as BatchNorm and CUDA graphs need.
    batch_size = max(2, min(recipe.batch_size, row_count))
    step_count = math.ceil(row_count / batch_size)
    padded_count = step_count * batch_size
    schedule = _build_schedule(recipe.epochs * step_count).to(device).reshape(recipe.epochs, -1)
    loss_sum = torch.zeros((), device=device)

    def step(
        size: int, pixels: Tensor, targets: Tensor, rate_factor: Tensor, *sampled: Tensor
    ) -> None:
        augmentation = AugmentationParameters(*sampled)
        images = augment_batch(pixels, augmentation, recipe.size)
        images = resize_images(images, size, antialias=True)
        if examples.masks is not None:
            targets = warp_images(targets[:, None].float(), augmentation.transforms, recipe.size)
        optimizer.zero_grad()
        with create_autocast():
            loss = objective(network(images), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
        torch.mul(peak_rates, rate_factor, out=rates)
        optimizer.step()
        loss_sum.add_(loss.detach())

    @functools.lru_cache(maxsize=1)  # The previous size's CUDA graph is released.
    def get_step(size: int) -> Callable[..., None]:
        sized_step = functools.partial(step, size)
        return CudaGraphStep(sized_step) if on_gpu else sized_step

    sizes = _build_size_schedule(recipe, schedule.numel()).reshape_as(schedule).tolist()
    saved_at = time.monotonic()
    completed_steps = len(losses) * step_count
    with events.track_progress(f"Training {name}", schedule.numel(), completed_steps) as advance:
        for epoch in range(len(losses), recipe.epochs):
            # Seeded by epoch, so that a resumed run gets the same random numbers.
            # torch's CPU generator reads only the seed's low 32 bits.
            rng = torch.manual_seed((recipe.seed * 1_000_003 + epoch) % 2**32)
            order = sample_epoch_order(
                examples.classes, padded_count, recipe.balance, rng, examples.sources
            )
            sampled = recipe.augmentation.sample(windows[order], rng)
            batches = examples.get_batch_iterators(order.reshape(step_count, batch_size))
            augmentations = (tensor.to(device).split(batch_size) for tensor in sampled)
            steps = zip(sizes[epoch], *batches, schedule[epoch], *augmentations, strict=True)
            for size, *batch in steps:
                get_step(size)(*batch)
                advance(1)
            losses.append(loss_sum.item() / step_count)
            loss_sum.zero_()
            if not math.isfinite(losses[-1]):
                if checkpoint:
                    checkpoint.delete()
                cause = f"The loss of {name} turned NaN in epoch {epoch + 1}."
                raise Refusal(f"{cause} {recipe.divergence_remedy}")
            if len(losses) == recipe.epochs:
                # The last checkpoint stays until it is pruned, as the step can still be killed.
                optimizer.state.clear()
            is_due = not on_gpu or time.monotonic() - saved_at > _GPU_CHECKPOINT_INTERVAL_SECONDS
            if checkpoint and is_due:
                checkpoint.save(losses)
                saved_at = time.monotonic()
    optimizer.zero_grad()
    network.eval()
    return losses


def _build_optimizer(network: nn.Module, recipe: Recipe) -> tuple[AdamW, Tensor, Tensor]:
    """AdamW, the tensor from which it reads each depth's rate, and those rates' peaks."""
    factors = recipe.first_layer_factor ** torch.linspace(1, 0, _LAYER_GROUP_COUNT)
    peaks = (recipe.learning_rate * factors).to(get_device())
    rates = peaks.clone()
    parameters = list(network.parameters())
    groups: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for position, parameter in enumerate(parameters):
        depth = position * _LAYER_GROUP_COUNT // len(parameters)
        groups.setdefault((depth, parameter.ndim > 1), []).append(parameter)
    options = [
        {"params": members, "lr": rates[depth], "weight_decay": recipe.weight_decay * decays}
        for (depth, decays), members in groups.items()
    ]
    return AdamW(options, fused=True, capturable=get_device().type == "cuda"), rates, peaks


def _build_size_schedule(recipe: Recipe, step_count: int) -> Tensor:
    """Each step's input size, counted from the end so that even a single step is at full size."""
    sizes = torch.tensor([*recipe.early_sizes, recipe.size])
    return sizes[-1 - torch.arange(step_count).flip(0) * len(sizes) // step_count]


def _build_schedule(step_count: int) -> Tensor:
    """Each step's learning rate, as a fraction of the peak."""
    progress = (torch.arange(step_count) + 0.5) / step_count
    return (progress / _WARM_UP_FRACTION).clamp(max=1) * (1 + torch.cos(math.pi * progress)) / 2
