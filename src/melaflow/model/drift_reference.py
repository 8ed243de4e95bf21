"""The summary of a model's validation images against which a batch is tested for drift.

Each image becomes a unit vector: a network's early features on a thumbnail, whitened along their
principal axes. Only those axes and each source's mean vector are stored.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from melaflow.training.examples import RowReader
from melaflow.training.geometry import resize_images
from melaflow.training.inference import map_batches
from melaflow.training.member import Member

MIN_GROUP_COUNT = 10
"""The fewest patients or lesions whose mean is stored or tested."""
_BUFFER_NAMES = ("mean", "whitening", "centroids", "group_counts")
_MAX_AXIS_COUNT = 32
_THUMBNAIL_SIZE = 32
"""At full size, JPEG chroma subsampling alone moves the features more than another clinic does."""


def extract_thumbnail_features(member: Member, pixels: RowReader) -> Tensor:
    """(N, c) early features of `member`, which must be on the inference device."""

    def extract_batch(batch: Tensor) -> list[Tensor]:
        planes = batch.permute(0, 3, 1, 2).float()
        thumbnails = resize_images(planes, _THUMBNAIL_SIZE, antialias=True)
        return [member.extract_early_features(thumbnails.round().byte().permute(0, 2, 3, 1))]

    return map_batches("Extracting drift features", pixels, extract_batch)[0]


def average_groups(embeddings: np.ndarray, groups: Any) -> np.ndarray:
    """A row for each distinct value in `groups`, since a group's images are not independent."""
    return pd.DataFrame(embeddings).groupby(np.asarray(groups)).mean().to_numpy(np.float64)


class DriftReference(nn.Module):
    """Empty in a model of release 0.1, and in one with too few validation groups.

    It is no part of the state_dict, whose keys release 0.1 requires to be its own.
    """

    mean: Tensor
    whitening: Tensor
    """(c, axes)"""
    centroids: Tensor
    """(sources, axes): the mean over each source's groups."""
    group_counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.set_tensors({})

    @property
    def is_empty(self) -> bool:
        return not len(self.centroids)

    def forward(self, features: Tensor) -> Tensor:
        """(N, axes) unit vectors, whose bounded length limits the effect of any one image."""
        return F.normalize((features.to(self.mean.device) - self.mean) @ self.whitening)

    def fit(self, features: Tensor, table: pd.DataFrame) -> None:
        """Replace the reference. `table` has the `source` and `group` of each row of `features`."""
        self.set_tensors({})
        group_count = table["group"].nunique()
        if group_count < 2 * MIN_GROUP_COUNT:
            return
        self.mean = features.mean(0)
        variances, axes = torch.linalg.eigh(features.double().T.cov().reshape(len(self.mean), -1))
        axis_count = min(_MAX_AXIS_COUNT, group_count // 3)
        variances = variances[-axis_count:].clamp(min=1e-6 * float(variances[-1]) + 1e-12)
        self.whitening = (axes[:, -axis_count:] / variances.sqrt()).float().contiguous()

        embeddings, groups = self(features).numpy(), table["group"].to_numpy()
        is_large = table.groupby("source")["group"].transform("nunique") >= MIN_GROUP_COUNT
        # The small sources together count as one, with the code -1.
        codes = np.where(is_large, pd.factorize(table["source"], sort=True)[0], -1)
        masks = [codes == code for code in np.unique(codes)]
        sources = [average_groups(embeddings[mask], groups[mask]) for mask in masks]
        sources = [rows for rows in sources if len(rows) >= MIN_GROUP_COUNT]
        self.centroids = torch.from_numpy(np.stack([rows.mean(0) for rows in sources])).float()
        self.group_counts = torch.tensor([float(len(rows)) for rows in sources])

    def get_tensors(self) -> dict[str, Tensor]:
        return dict(self.named_buffers())

    def set_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Take the result of `get_tensors`, whatever its shapes. `{}` empties the reference."""
        for name in _BUFFER_NAMES:
            self.register_buffer(name, tensors.get(name, torch.zeros(0)), persistent=False)
