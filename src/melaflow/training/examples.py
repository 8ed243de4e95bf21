"""Training examples, and the sampler that orders each epoch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from melaflow.training.hardware import get_device

_MAX_FREE_GPU_MEMORY_FRACTION = 0.35


class RowReader:
    """A concatenated view of memory-mapped arrays. Each part is an array and its row indexes."""

    def __init__(self, *parts: tuple[np.ndarray, np.ndarray]) -> None:
        self._arrays = [array for array, _ in parts]
        self._part_indexes = np.repeat(range(len(parts)), [len(rows) for _, rows in parts])
        self._row_indexes = np.concatenate([rows for _, rows in parts])
        self._gpu_cache: Tensor | None = None
        self.image_size: int = self._arrays[0].shape[1]

    def __len__(self) -> int:
        return len(self._row_indexes)

    def read(self, indexes: Sequence[int] | np.ndarray) -> Tensor:
        rows = [self._arrays[self._part_indexes[i]][self._row_indexes[i]] for i in indexes]
        tensor = torch.from_numpy(np.stack(rows))
        if get_device().type == "cuda":
            return tensor.pin_memory().to(get_device(), non_blocking=True)
        return tensor

    def iterate_sequentially(self, batch_size: int) -> Iterator[Tensor]:
        for start in range(0, len(self), batch_size):
            yield self.read(range(start, min(start + batch_size, len(self))))

    def iterate_batches(self, order: Tensor) -> Iterator[Tensor]:
        """The batch for each row of `order`. Rows that fit are moved to the GPU, once."""
        if self._gpu_cache is None and get_device().type == "cuda":
            free, _ = torch.cuda.mem_get_info()
            if 2 * len(self) * self.read([0]).nbytes < free * _MAX_FREE_GPU_MEMORY_FRACTION:
                self._gpu_cache = torch.cat(list(self.iterate_sequentially(256)))
        if self._gpu_cache is None:
            return (self.read(indexes) for indexes in order.numpy())
        return (self._gpu_cache[indexes] for indexes in order.to(get_device()))


@dataclass(frozen=True, kw_only=True)
class Examples:
    pixels: RowReader
    classes: Tensor
    """(N,) class indexes: the targets, unless there are masks."""
    sources: Tensor | None = None
    """(N,) source indexes, for `sample_epoch_order`."""
    masks: RowReader | None = None
    windows: Tensor | None = None
    """(N, 3) crop windows. None selects whole frames."""
    checkpoint_inputs: Sequence[str] = ()
    """The content hashes and settings in the checkpoint's key. Without any, none is written."""

    def get_batch_iterators(self, order: Tensor) -> tuple[Iterable[Tensor], Iterable[Tensor]]:
        """The pixels and the targets of each row of `order`."""
        if self.masks is None:
            return self.pixels.iterate_batches(order), self.classes[order].to(get_device())
        return self.pixels.iterate_batches(order), self.masks.iterate_batches(order)


def sample_epoch_order(
    classes: Tensor,
    count: int,
    balance: float,
    generator: torch.Generator,
    sources: Tensor | None = None,
) -> Tensor:
    """`count` row indexes, stratified so that every batch has the same class proportions.

    A class's frequency is its size to the power 1 − `balance`: at 0 each row occurs once.
    With `sources`, each source that has both gets the same proportion of class 0 to the others.
    """
    pairs = torch.stack([classes, torch.zeros_like(classes) if sources is None else sources])
    keys, strata, sizes = pairs.unique(dim=1, return_inverse=True, return_counts=True)
    class_sizes = classes.bincount()[keys[0]].double()
    weights = _equalize_prevalence(class_sizes ** (1 - balance) * (sizes / class_sizes), *keys)
    edges = (weights.cumsum(0) / weights.sum() * count).round().long()
    quotas = edges.diff(prepend=edges.new_zeros(1)).tolist()
    rows, positions = [], []
    for stratum, quota in enumerate(quotas):
        members = (strata == stratum).nonzero()[:, 0]
        members = members[torch.randperm(len(members), generator=generator)]
        rows.append(members[torch.arange(quota) % len(members)])
        positions.append((torch.arange(quota) + torch.rand(quota, generator=generator)) / quota)
    return torch.cat(rows)[torch.cat(positions).argsort(stable=True)]


def _equalize_prevalence(weights: Tensor, classes: Tensor, sources: Tensor) -> Tensor:
    """Rescale the strata's `weights`, so that the source says nothing about being in class 0.

    A source's share of both sides becomes the geometric mean of its two shares, which repeats few
    rows very often. Each side keeps its total, and so does a source that has only one side.
    """
    cells = ((classes > 0).long(), sources)
    totals = weights.new_zeros(2, int(sources.max()) + 1).index_put(cells, weights, accumulate=True)
    has_both = (totals > 0).all(0)
    shares = totals[:, has_both].prod(0).sqrt()
    targets = totals.clone()
    targets[:, has_both] = totals[:, has_both].sum(1, keepdim=True) * (shares / shares.sum())
    return weights * (targets / totals)[cells]
