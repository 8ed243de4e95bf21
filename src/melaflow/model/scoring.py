"""Inference with a trained model. Evaluation and prediction both score through `Model.score`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from melaflow import events
from melaflow.model.description import ModelDescription
from melaflow.model.drift_reference import extract_thumbnail_features
from melaflow.model.network import FINAL, Blend
from melaflow.sources.stream import DecodedImage, ImageInput, stream_inputs
from melaflow.training.examples import RowReader
from melaflow.training.inference import choose_batch_size, map_batches, optimize_for_inference

COLUMNS = ["path", "image_id", "probability", "flagged", "error", "unfamiliar", "run", "threshold"]


@dataclass(frozen=True)
class Scores:
    probabilities: dict[str, np.ndarray]
    """(N,) for each of the model's names."""
    is_outlier: np.ndarray
    """(N,) True where an image is out-of-distribution."""
    masks: np.ndarray | None
    """(N, S, S) True on the lesion; None without a U-Net."""


@dataclass(frozen=True)
class PredictionBatch:
    """`table` is indexed by position in the stream. The other fields have the rows of `scored`."""

    table: pd.DataFrame
    pixels: np.ndarray
    masks: np.ndarray | None
    previews: list[Any]

    @property
    def scored(self) -> pd.DataFrame:
        return self.table[self.table["error"].isna()]


class Model:
    """Methods that take `pixels` expect (N, image_size, image_size, 3) uint8 RGB."""

    def __init__(
        self, network: Blend, description: ModelDescription, run_name: str | None = None
    ) -> None:
        self.run_name = run_name
        self.network = optimize_for_inference(network)
        self.description, self.names = description, network.names
        self.image_size, self.thresholds = description.image_size, description.thresholds
        self.drift_reference = None if network.drift_reference.is_empty else network.drift_reference

    def score(self, pixels: np.ndarray, *, final_only: bool = False) -> Scores:
        """With `final_only`, members without weight don't run, so `masks` can be missing."""
        skipped = self.network.list_unweighted_members() if final_only else []

        def score_batch(batch: Tensor) -> list[Tensor]:
            logits, mask_logits = self.network.run_members(batch, skipped)
            masks = [] if mask_logits is None else [mask_logits > 0]
            outliers = self.network.detect_out_of_distribution(
                *self.network.extract_statistics(batch)
            )
            return [self.network.compute_probabilities(logits), outliers, *masks]

        if not len(pixels):
            return Scores({name: np.empty(0) for name in self.names}, np.empty(0, bool), None)
        rows, area = _create_reader(pixels), self.network.area
        probabilities, is_outlier, *masks = map_batches("Scoring", rows, score_batch, area)
        by_name = dict(zip(self.names, probabilities.double().numpy().T, strict=True))
        return Scores(
            {FINAL: by_name[FINAL]} if final_only else by_name,
            is_outlier.numpy(),
            masks[0].numpy() if masks else None,
        )

    def compute_drift_embeddings(self, pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(rows, axes) for the indexes `rows` of `pixels`. No axes without a `drift_reference`."""
        if self.drift_reference is None or not len(rows):
            return np.empty((len(rows), self.network.drift_reference.whitening.shape[-1]))
        reader = RowReader((pixels, rows))
        features = extract_thumbnail_features(self.network.member_list[0], reader)
        return self.drift_reference(features).cpu().numpy()

    def compute_heat_maps(self, pixels: np.ndarray) -> np.ndarray:
        """(N, S, S) from 0 to 1: the members' Grad-CAM maps, weighted by `blend_weights`."""

        def normalize_maps(maps: Tensor) -> Tensor:
            return maps / (maps.amax((1, 2), keepdim=True) + 1e-12)

        def blend_maps(batch: Tensor) -> list[Tensor]:
            weights = [self.description.blend_weights[n[-1]] for n in self.network.names_by_member]
            weighted = [
                weight * normalize_maps(member.compute_heat_maps(batch)[:, 0])
                for weight, member in zip(weights, self.network.member_list, strict=True)
                if weight
            ]
            return [normalize_maps(torch.stack(weighted).sum(0))]

        if not len(pixels):
            return np.empty(pixels.shape[:3], np.float32)
        rows, area = _create_reader(pixels), self.network.area
        return map_batches("Drawing heat maps", rows, blend_maps, area)[0].numpy()

    def compute_gabor_responses(self, pixels: np.ndarray) -> np.ndarray | None:
        """(N, s, s) standardised Gabor energy; None for a model without the bank."""
        batch = _create_reader(pixels).read(range(len(pixels)))
        energies = (member.compute_gabor_responses(batch) for member in self.network.member_list)
        return next((energy.cpu().numpy() for energy in energies if energy is not None), None)

    def predict(self, paths: ImageInput | Iterable[ImageInput]) -> pd.DataFrame:
        """A row for each image, in order. One that can't be read gets an `error` and no score.

        `paths` are files, directories, zips and s3:// prefixes, or images in memory: PIL images,
        uint8 RGB arrays and the bytes of image files.
        """
        tables = [batch.table for batch in self.stream(paths)]
        return pd.concat(tables or [self._predict_batch([], 0, False).table], ignore_index=True)

    def stream(self, paths: ImageInput | Iterable[ImageInput]) -> Iterator[PredictionBatch]:
        """`predict`, a batch at a time and in constant memory."""
        return self.predict_batches(stream_inputs(paths, self.image_size))

    def predict_batches(
        self, images: Iterable[DecodedImage], *, with_masks: bool = False
    ) -> Iterator[PredictionBatch]:
        batch_size = max(32, choose_batch_size(self.image_size**2))
        with events.track_progress("Scoring", None) as advance:
            for index, batch in enumerate(batched(images, batch_size)):
                yield self._predict_batch(batch, index * batch_size, with_masks)
                advance(len(batch))

    def _predict_batch(
        self, images: Sequence[DecodedImage], first_row: int, with_masks: bool
    ) -> PredictionBatch:
        rows = range(first_row, first_row + len(images))
        readable = {row: each for row, each in enumerate(images, first_row) if not each.error}
        shape = (-1, self.image_size, self.image_size, 3)
        pixels = np.array([each.pixels for each in readable.values()], np.uint8).reshape(shape)
        scores = self.score(pixels, final_only=not with_masks)
        probability, threshold = scores.probabilities[FINAL], self.thresholds[FINAL]
        columns = (
            pd.Series([image.path or None for image in images], rows, "string"),
            pd.Series([image.image_id for image in images], rows, "string"),
            pd.Series(probability, [*readable]),
            pd.Series(probability >= threshold, [*readable], "boolean"),
            pd.Series([image.error or None for image in images], rows, "string"),
            pd.Series(scores.is_outlier, [*readable], "boolean"),
            pd.Series(self.run_name, rows, "string"),
            pd.Series(threshold, rows, float),
        )
        table = pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)), index=rows)
        previews = [image.preview for image in readable.values()]
        return PredictionBatch(table, pixels, scores.masks, previews)


def _create_reader(pixels: np.ndarray) -> RowReader:
    return RowReader((pixels, np.arange(len(pixels))))
