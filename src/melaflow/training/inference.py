"""Running trained networks over many images."""

from collections.abc import Callable, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from melaflow import events
from melaflow.resource_errors import translate_resource_errors
from melaflow.training import layers
from melaflow.training.examples import RowReader
from melaflow.training.hardware import get_device


def optimize_for_inference[Network: nn.Module](network: Network, *, copy: bool = False) -> Network:
    """The network on the device with fused layers. It can no longer be trained or saved."""
    network = (deepcopy(network) if copy else network).eval().requires_grad_(False)
    layers.fold_batch_norms(network)
    if get_device().type == "cpu":
        layers.prefer_onednn(network)
    return network.to(get_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]


def choose_batch_size(area: int) -> int:
    """Few enough images for a CPU's cache to hold their activations, or enough to fill a GPU.

    `area` is the largest pixel count that a network receives per image, summed over its views.
    """
    batch_size_at_224 = 256 if get_device().type == "cuda" else 8
    return max(1, min(256, batch_size_at_224 * 224**2 // area))


def map_batches(
    title: str, pixels: RowReader, function: Callable[[Tensor], Sequence[Tensor]], area: int = 0
) -> list[Tensor]:
    """`function`'s results for all rows, on the CPU.

    Scoring is in float32, not bf16, so that other machines and runtimes reproduce a probability.
    """
    results: list[Tensor] = []
    offset = 0
    oom_message = f"{title} ran out of memory. Lower views or the image sizes."
    batch_size = choose_batch_size(max(area, pixels.image_size**2))
    with (
        translate_resource_errors(oom_message=oom_message),
        torch.no_grad(),
        events.track_progress(title, len(pixels)) as advance,
    ):
        for batch in pixels.iterate_sequentially(batch_size):
            parts = function(batch)
            results = results or [
                torch.empty(len(pixels), *part.shape[1:], dtype=part.dtype) for part in parts
            ]
            for result, part in zip(results, parts, strict=True):
                result[offset : offset + len(batch)] = part
            offset += len(batch)
            advance(len(batch))
    return results
